"""Judge a condition for a launch. The answer is true, false, or unknown where a fact is missing."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from guarded_vllm.errors import GuardError, suggestion
from guarded_vllm.launch import arguments, patterns
from guarded_vllm.launch.conditions import Condition
from guarded_vllm.launch.facts import defaults, facts
from guarded_vllm.launch.figures import FIGURES
from guarded_vllm.launch.launch import Launch
from guarded_vllm.launch.model import Model
from guarded_vllm.versions import within


@dataclass(frozen=True)
class Unknown:
    """It counts as false, so that a condition that cannot be evaluated applies nothing."""

    missing: str

    def __bool__(self) -> bool:
        return False


Truth = bool | Unknown


def holds(condition: Condition, launch: Launch) -> Truth:
    return _all(_parts(condition, launch))


def any_holds(conditions: Iterable[Condition], launch: Launch) -> Truth:
    return _negated(_all(_negated(holds(each, launch)) for each in conditions))


def has_trait(name: str, launch: Launch) -> Truth:
    return holds(facts().traits[name].when, launch)


def has_extensible_cache(launch: Launch) -> bool | None:
    """Return None where that depends on a KV connector and on the machine."""
    if not has_trait("may-extend-its-cache", launch):
        return False
    return None if "kv-transfer-config" in launch.flags else True


def in_force(name: str, launch: Launch, *, guessing: bool = False) -> object:
    """Return the value of a variable or dotted flag, with vLLM's default filled in. It can be Unknown.

    With `guessing`, a default that depends on something unknown is passed over.
    """
    values, doubt = _possible_values(name, launch)
    return values[-1] if guessing or len(values) == 1 else doubt


def figure(name: str, launch: Launch) -> float | None:
    return FIGURES[name](launch, lambda flag: patterns.as_number(str(in_force(flag, launch))))


def require_known_traits(conditions: Iterable[Condition], where: str) -> None:
    for name in (name for each in conditions for name in each.all_traits()):
        if name not in facts().traits:
            raise GuardError(f"{where}: there is no trait named {name!r}. {suggestion(name, facts().traits)}")


def _parts(condition: Condition, launch: Launch) -> Iterator[Truth]:
    yield within(launch.release, condition.versions)
    yield launch.platform in (condition.platforms or [launch.platform])
    if condition.devices is not None:
        yield patterns.fits(launch.world_size, condition.devices)
    yield not (condition.card and launch.platform == "cpu")
    for name, expected in condition.card or ():
        if expected is not None:
            value = getattr(launch.card, name)
            yield Unknown("the card") if value is None else patterns.fits(value, expected)
    if condition.driver:
        yield _driver_is_within(launch.driver, condition.driver)
    for path, pattern in condition.as_written.items():
        value = _at(launch.flags, path)
        yield patterns.fits(None if value is None else str(value), {patterns.MATCHES: pattern})
    for name, expected in (*_expected_flags(condition, launch), *condition.env.items()):
        values, doubt = (
            ([_given(name, launch)], False) if expected is None else _possible_values(name, launch)
        )
        answers = {patterns.fits(value, expected) for value in values}
        yield answers.pop() if len(answers) == 1 else doubt
    yield from _of_a_config(condition.model, launch.model, "the model's config.json")
    yield from _of_a_config(condition.draft, launch.draft, "the draft's config.json")
    yield from (has_trait(name, launch) for name in condition.traits)
    for name, expected in condition.figures.items():
        number = figure(name, launch)
        yield Unknown(f"the figure {name}") if number is None else patterns.fits(number, expected)
    if condition.any_of:
        yield any_holds(condition.any_of, launch)
    yield _negated(any_holds(condition.none_of, launch))


def _possible_values(name: str, launch: Launch) -> tuple[list[object], Truth]:
    """Return the values that a setting may have, the likeliest last, and what is missing to choose."""
    given = _given(name, launch)
    values: list[object] = []
    doubt: Truth = False
    for default in defaults().get(name, ()):
        truth = (default.forced or given is None) and holds(default.when, launch)
        if truth:
            return [*values, default.sets[name]], doubt
        if isinstance(truth, Unknown):
            values.append(default.sets[name])
            doubt = truth
    return [*values, given], doubt


def _expected_flags(condition: Condition, launch: Launch) -> Iterator[tuple[str, object]]:
    """Yield each flag under its long name, however the condition spells it."""
    if isinstance(condition.args, list):
        yield from arguments.leaves(arguments.parse(condition.args, launch.vocabulary))
        return
    for key, expected in condition.args.items():
        head, dot, path = key.partition(".")
        spelling = (head if head.startswith("-") else f"--{head}").replace("_", "-")
        flag = launch.vocabulary.exactly(spelling)
        is_inverted = flag and flag.negated and isinstance(expected, bool)
        yield (
            (flag.name if flag else spelling.lstrip("-")) + dot + path,
            not expected if is_inverted else expected,
        )


def _of_a_config(wanted: Mapping[str, object], model: Model, what: str) -> Iterator[Truth]:
    for path, expected in wanted.items():
        value = _at(model.settings, path)
        is_known = model.config and not (model.is_partial and value is None)
        yield patterns.fits(value, expected) if is_known else Unknown(what)


def _driver_is_within(driver: str | None, versions: str) -> Truth:
    try:
        return within(Version(driver or ""), versions)
    except InvalidVersion:
        return Unknown("the driver's version")


def _given(name: str, launch: Launch) -> object:
    value = _at(launch.flags, name)
    return launch.env.get(name, launch.inherited.get(name)) if value is None else value


def _at(settings: object, path: str) -> object:
    for key in path.split("."):
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings


def _all(truths: Iterable[Truth]) -> Truth:
    result: Truth = True
    for truth in truths:
        if truth is False:
            return False
        result = result and truth
    return result


def _negated(truth: Truth) -> Truth:
    return truth if isinstance(truth, Unknown) else not truth
