"""A Launch holds everything that one start of vLLM is made of, and where each part came from."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import Version

from guarded_vllm.hardware.devices import Card, Platform
from guarded_vllm.launch import arguments
from guarded_vllm.launch.arguments import Value, Verbatim
from guarded_vllm.launch.model import Model
from guarded_vllm.launch.vocabulary import Vocabulary, vocabulary_of
from guarded_vllm.redaction import MASK, is_masked, is_secret, masked

DEFAULT_PORT = 8000
_MATTERS = re.compile(
    r"(VLLM|HF|HUGGING_FACE|TRANSFORMERS|TOKENIZERS|MODELSCOPE|CUDA|NCCL|GLOO|TORCH\w*|PYTORCH|TRITON|FLASHINFER|RAY"
    r"|ZE|ZES|CCL|SYCL|UR|ONEAPI|FI|I_MPI|HSA|HIP|ROCR|ROCM|OMP|KMP|UCX|LMCACHE)_|LD_(LIBRARY_PATH|PRELOAD)$"
)

LEAST_TIME_TO_FINISH = 30


class Origin(NamedTuple):
    name: str
    reason: str = ""
    source: str = ""


@dataclass(frozen=True)
class Launch:
    release: Version
    platform: Platform
    command: tuple[str, ...] = ("vllm",)
    flags: Mapping[str, Value] = field(default_factory=dict)
    inherited: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str | None] = field(default_factory=dict)
    """The guard sets these. None removes an inherited variable."""
    origins: Mapping[str, tuple[Origin, ...]] = field(default_factory=dict)
    """The key is a flag or variable. A JSON flag has one origin for each layer that added keys to it."""
    card: Card = field(default_factory=Card)
    driver: str | None = None
    model: Model = field(default_factory=Model)
    draft: Model = field(default_factory=Model)
    lacks: frozenset[str] = frozenset()
    """The release's vocabulary has these flags and variables, and the installed vLLM does not."""

    @property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.release)

    @property
    def argv(self) -> list[str]:
        return [*self.command, "serve", *arguments.emit(self.flags)]

    @property
    def as_typed(self) -> str:
        """Return the command with the guard's variables, as a person would give it to a shell."""
        assignments = (
            f"{name}={shlex.quote(value)}" for name, value in self.env.items() if value is not None
        )
        return " ".join([*assignments, shlex.join(self.argv)])

    @property
    def environment(self) -> dict[str, str]:
        return {name: value for name, value in {**self.inherited, **self.env}.items() if value is not None}

    @property
    def engine_environment(self) -> dict[str, str]:
        """Return the variables that matter to vLLM and its libraries."""
        return {
            name: value
            for name, value in self.environment.items()
            if name in self.env or matters_to_vllm(name)
        }

    @property
    def cache_folder(self) -> Path:
        variables = self.environment
        caches = Path(variables.get("XDG_CACHE_HOME") or Path(variables.get("HOME", "/")) / ".cache")
        return Path(os.path.expanduser(variables.get("VLLM_CACHE_ROOT") or caches / "vllm"))

    @property
    def port(self) -> int:
        return self.number("port") or DEFAULT_PORT

    @property
    def world_size(self) -> int:
        """Return how many devices the whole launch uses, on all its nodes."""
        total = 1
        for kind in ("tensor", "pipeline", "data", "prefill-context"):
            total *= self.number(f"{kind}-parallel-size") or 1
        return total

    @property
    def uses_ray(self) -> bool:
        return "ray" in (self.text("distributed-executor-backend"), self.text("data-parallel-backend"))

    @property
    def local_devices(self) -> int | None:
        """Return how many of the devices are on this node, or None where Ray decides."""
        ranks = self.number("data-parallel-size") or 1
        external = "data-parallel-rank" in self.flags or self.flags.get("data-parallel-external-lb") is True
        ranks_here = self.number("data-parallel-size-local")
        if self.uses_ray:
            return None
        if (nodes := self.number("nnodes") or 1) > 1:
            return max(self.world_size // nodes, 1)
        return self.world_size // ranks * ((1 if external else ranks) if ranks_here is None else ranks_here)

    @property
    def has_unseen_workers(self) -> bool:
        """Tell whether Ray or another node runs a part of it, which the guard cannot look at."""
        return self.local_devices is None or self.local_devices < self.world_size

    @property
    def shutdown_timeout(self) -> int:
        return max(self.number("shutdown-timeout") or 0, 0)

    @property
    def model_key(self) -> tuple[str | None, ...]:
        """Token ids and adapters carry over only between launches for which this is the same."""
        return tuple(map(self.text, ("model", "revision", "tokenizer", "tokenizer-revision")))

    @property
    def time_to_finish(self) -> int:
        """A drain or a reload gives the running requests this many seconds."""
        return max(LEAST_TIME_TO_FINISH, self.shutdown_timeout)

    @property
    def served_names(self) -> frozenset[str]:
        """Clients ask for the model by these. There are none where the launch names no model."""
        names = self.flags.get("served-model-name") or self.text("model") or ()
        return frozenset(names if isinstance(names, tuple) else [str(names)])

    @property
    def speculation(self) -> dict[str, Any]:
        shortcuts = {key: value for key in ("method", "model") if (value := self.text(f"spec-{key}"))}
        return self.keys("speculative-config") | shortcuts

    @property
    def drafts_with_a_model(self) -> bool:
        """Tell whether a model writes the drafts. Where they are looked up, a low acceptance costs little."""
        how = str(self.speculation.get("method") or self.speculation.get("model") or "")
        return bool(self.speculation) and not how.startswith(("ngram", "[ngram]", "suffix"))

    def text(self, name: str) -> str | None:
        """Return a flag's value, or the first of a list's."""
        match self.flags.get(name):
            case str(value) | (str(value), *_):
                return value
        return None

    def number(self, name: str) -> int | None:
        return arguments.size(self.text(name) or "")

    def is_on(self, variable: str) -> bool:
        return self.environment.get(variable, "").strip().lower() in ("1", "true", "yes", "on")

    def keys(self, name: str) -> dict[str, Any]:
        value = self.flags.get(name)
        return value if isinstance(value, dict) else {}

    def can_take(self, name: str) -> bool:
        """Tell whether the guard may add this flag or `VLLM_` variable."""
        return (name in self.vocabulary.flags or name in self.vocabulary.variables) and name not in self.lacks

    def with_flags(self, update: Mapping[str, Value | None], origin: Origin) -> "Launch":
        flags = dict(self.flags)
        origins = dict(self.origins)
        for name, value in update.items():
            if value is None:
                flags = _without(flags, name)
            elif isinstance(value, dict) and _adds_to(flags.get(name), value):
                flags[name] = arguments.merged(flags[name], value)
                origins[name] = (*origins[name], origin)
            else:
                flags[name] = value
                origins[name] = (origin,)
        return replace(self, flags=flags, origins=origins)

    def with_env(self, update: Mapping[str, str | None], origin: Origin) -> "Launch":
        origins = {**self.origins, **dict.fromkeys(update, (origin,))}
        return replace(self, env={**self.env, **update}, origins=origins)

    def same_as(self, other: "Launch") -> bool:
        return self.flags == other.flags and self.environment == other.environment

    def settings_that_differ(self, other: "Launch") -> set[str]:
        """Return the variables and flags, with each key of a JSON flag under its dotted name."""
        own, others = (dict(arguments.leaves({**each.environment, **each.flags})) for each in (self, other))
        return {name for name in own.keys() | others.keys() if own.get(name) != others.get(name)}

    def changes_a_value_of(self, earlier: "Launch") -> bool:
        """Tell whether a setting that the earlier launch has is different here, or gone."""
        given = dict(arguments.leaves({**earlier.environment, **earlier.flags}))
        return not self.settings_that_differ(earlier).isdisjoint(given)

    def fingerprint(self) -> str:
        """Return a hash that is the same for two launches that differ only in the order of their settings."""
        public = {name: value for name, value in {**self.flags, **self.env}.items() if not is_secret(name)}
        settings = json.dumps(public, sort_keys=True, default=repr)
        return hashlib.sha256(settings.encode()).hexdigest()[:16]

    def differences_from(self, before: "Launch") -> list[str]:
        """Return what a person would type, or take out, to get from that launch to this one."""
        old = before.masked()
        new = self.masked()
        old_env = old.environment
        new_env = new.environment
        return [
            *(f"{name}={value}" for name, value in new_env.items() if old_env.get(name) != value),
            *(f"unset {name}" for name in old_env if name not in new_env),
            *(
                arguments.typed(name, value)
                for name, value in new.flags.items()
                if old.flags.get(name) != value
            ),
            *(
                f"remove --{'no-' if value is False else ''}{name}"
                for name, value in old.flags.items()
                if name not in new.flags
            ),
        ]

    def overrides(self, before: "Launch") -> list[str]:
        """Return the user's own settings in that launch that this one changes."""
        own_flags = (
            name
            for name in before.flags
            if not before.origins[name][-1].name.startswith(("profile", "remedy"))
        )
        return [
            *(f"--{name}" for name in own_flags if self.flags.get(name) != before.flags[name]),
            *(
                name
                for name, value in self.env.items()
                if name not in before.env and self.inherited.get(name, value) != value
            ),
        ]

    def secrets(self) -> set[str]:
        return {*_secrets_in(self.flags), *_secrets_in(self.environment)}

    def masked(self) -> "Launch":
        """Return the same launch, fit to be shown or stored."""
        return replace(
            self,
            flags=without_secrets(self.flags),
            env=without_secrets(self.env),
            inherited=without_secrets(self.inherited),
        )


def matters_to_vllm(variable: str) -> bool:
    return bool(_MATTERS.match(variable))


def _adds_to(earlier: Value | None, later: dict[str, Any]) -> bool:
    """Keys merge, but the settings of one speculative method make no sense for another."""
    return isinstance(earlier, dict) and later.get("method", earlier.get("method")) == earlier.get("method")


def _without(mapping: Mapping[str, Any], path: str) -> dict[str, Any]:
    head, _, rest = path.partition(".")
    if rest and isinstance(mapping.get(head), dict):
        inner = _without(mapping[head], rest)
        return {**mapping, head: inner} if inner or not mapping[head] else _without(mapping, head)
    return {key: value for key, value in mapping.items() if key != path}


def _secrets_in(value: object, secret: bool = False) -> Iterator[str]:
    match value:
        case Mapping():
            for key, inner in value.items():
                yield from _secrets_in(inner, is_masked(str(key)))
        case Verbatim():
            yield from _secrets_in(value.values, secret)
        case tuple() | list():
            for item in value:
                yield from _secrets_in(item, secret)
        case str() if secret and value:
            yield value


def without_secrets(value: Any, secret: bool = False) -> Any:
    match value:
        case Mapping():
            return {key: without_secrets(inner, is_masked(str(key))) for key, inner in value.items()}
        case Verbatim(words) if secret:
            return Verbatim((words[0].partition("=")[0], MASK))
        case Verbatim(words):
            return Verbatim(without_secrets(words))
        case tuple() | list():
            return type(value)(without_secrets(item, secret) for item in value)
        case str():
            return MASK if secret else masked(value)
        case int() if secret and not isinstance(value, bool):
            return MASK
    return value
