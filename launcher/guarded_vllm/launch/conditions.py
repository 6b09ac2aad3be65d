"""The one language in which profiles, remedies, signatures and checks say which launches they are for."""

import difflib
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, model_validator

from guarded_vllm.datafiles import Schema
from guarded_vllm.errors import suggestion
from guarded_vllm.hardware.devices import Link, Platform
from guarded_vllm.launch import patterns
from guarded_vllm.launch.figures import FIGURES
from guarded_vllm.launch.vocabulary import FLAGS_EVER, kinds_ever
from guarded_vllm.versions import Versions

Expected = Annotated[Any, AfterValidator(patterns.checked)]


def _number(expected: object) -> object:
    alternatives = expected if isinstance(expected, list) else [expected]
    for each in alternatives:
        if isinstance(each, bool) or not (patterns.is_a_range(each) or patterns.as_number(str(each))):
            raise ValueError(f'expected a number or a range such as ">=8.9", and not {each!r}')
    return expected


Numbers = Annotated[Expected, BeforeValidator(_number)]


def _dotted(written: object) -> dict[str, object]:
    """Nested keys mean the same as dotted ones."""

    def leaves(mapping: Mapping[Any, object], prefix: str) -> Iterator[tuple[str, object]]:
        for key, value in mapping.items():
            is_nested = isinstance(value, dict) and not _resembles(
                " ".join(map(str, value)), [patterns.MATCHES]
            )
            if isinstance(value, dict) and value and is_nested:
                yield from leaves(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value

    if not isinstance(written, dict):
        raise ValueError("expected `name: value` lines")
    return dict(leaves(written, ""))


def _flags(written: object) -> object:
    if isinstance(written, str | list):
        return words_of(written)
    flags = _dotted(written)
    for name in flags:
        _require_no_typo(name)
    return flags


def words_of(written: str | list[object]) -> list[str]:
    if isinstance(written, str):
        return shlex.split(written.replace("\\\n", " "))
    # `- --max-model-len 4096` is one item to YAML and two words to its author.
    items = map(str, written)
    return [
        word for item in items for word in (shlex.split(item) if re.match(r"-[^\s=]+\s", item) else [item])
    ]


def _resembles(name: str, known: list[str]) -> bool:
    return bool(difflib.get_close_matches(name, known, 1, cutoff=0.85))


def _require_no_typo(key: str, other_keys: Sequence[str] = ()) -> None:
    """A name with a hyphen may be a flag of a fork, so it is refused only where it resembles a known one."""
    name = key.partition(".")[0].replace("_", "-")
    known = [*other_keys, *FLAGS_EVER]
    if not (name.startswith("-") or kinds_ever(name)) and ("-" not in name or _resembles(name, known)):
        nearest = suggestion(name, known, list_all=False) or (other_keys and suggestion(name, other_keys))
        raise ValueError(f"unknown key {key!r}. {nearest or 'Write the flag of a fork with its dashes.'}")


def _figures(written: dict[str, object]) -> dict[str, object]:
    figures = {name.replace("-", "_"): expected for name, expected in written.items()}
    for name in figures.keys() - FIGURES.keys():
        raise ValueError(f"unknown key {name!r}. {suggestion(name, FIGURES)}")
    return figures


Settings = Annotated[dict[str, Expected], BeforeValidator(_dotted)]


class CardCondition(Schema):
    name: Expected = None
    memory: Numbers = None
    capability: Numbers = None
    link: Link | None = None


class Condition(Schema):
    """Every key that is given must hold. docs/profiles.md explains them."""

    # Built at once, its validator is shared by all the schemas that hold a condition.
    model_config = ConfigDict(defer_build=False)

    versions: Versions = ""
    platforms: tuple[Platform, ...] = ()
    card: CardCondition | None = None
    devices: Numbers = None
    driver: Versions = ""
    model: Settings = {}
    draft: Settings = {}
    args: Annotated[Any, BeforeValidator(_flags)] = {}
    """It is a mapping of flags to what is expected of them, or a list of words."""
    env: Settings = {}
    figures: Annotated[dict[str, Numbers], AfterValidator(_figures)] = {}
    as_written: dict[str, str] = {}
    """Patterns for flags, with no default filled in. A file gives these at the top of the condition."""
    traits: tuple[str, ...] = ()
    any_of: "tuple[Condition, ...]" = ()
    none_of: "tuple[Condition, ...]" = ()
    reason: str = ""
    source: str = ""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        """A bare name is a trait's, and a key that is a flag has a pattern for that flag."""
        if isinstance(data, str):
            return {"traits": [data]}
        if not isinstance(data, dict):
            return data
        keys = [name.replace("_", "-") for name in cls.model_fields if name != "as_written"]
        own: dict[str, Any] = {}
        as_written = {}
        for key, value in ((str(key), value) for key, value in data.items() if value is not None):
            head, _, rest = key.partition(".")
            if head.replace("_", "-") not in keys:
                _require_no_typo(key, keys)
                as_written[key.removeprefix("--")] = value
            elif rest:
                own[head] = _dotted(own.get(head, {})) | {rest: value}
            else:
                own[key.replace("-", "_")] = value
        return own | {"as_written": as_written}

    @model_validator(mode="after")
    def _has_usable_patterns(self) -> Self:
        flags = self.args if isinstance(self.args, dict) else {}
        written = {name: {patterns.MATCHES: pattern} for name, pattern in self.as_written.items()}
        for name, expected in (*flags.items(), *written.items()):
            try:
                patterns.checked(expected)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return self

    def with_its_parts(self) -> "Iterator[Condition]":
        yield self
        for each in (*self.any_of, *self.none_of):
            yield from each.with_its_parts()

    def all_traits(self) -> Iterator[str]:
        return (name for each in self.with_its_parts() for name in each.traits)


ALWAYS = Condition.model_construct()
