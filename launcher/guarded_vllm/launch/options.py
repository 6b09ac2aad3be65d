"""The guard's own options are declared here once, for the command line, the environment and profiles."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from guarded_vllm.datafiles import Schema, first_problem
from guarded_vllm.errors import GuardError
from guarded_vllm.launch.arguments import size
from guarded_vllm.launch.kubernetes import is_service_link

VARIABLE_PREFIX = "GUARDED_VLLM_"
FallbackMode = Literal["smallest", "safe", "unchanged"]


def _names(value: object) -> list[str]:
    return [
        name
        for item in (value if isinstance(value, list | tuple) else [value])
        for name in re.findall(r"[^\s,]+", str(item))
    ]


def _version(text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion:
        raise ValueError(f"{text!r} is not a version such as 0.32.0") from None


def _instance_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.@-]{0,199}", text, re.ASCII):
        raise ValueError(f"{text!r} cannot name a folder. Use letters, digits, '.', '_' and '-'")
    return text


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected a URL that begins with http:// or https://")
    return text


def _peer_url(text: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(_url(text))
        (parts.hostname or "").encode("idna")
        if not (parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc):
            return f"{parts.scheme}://{parts.netloc}"
    raise ValueError("give only the scheme, host and port of a gateway, as in http://10.0.0.2:8000")


def _size(value: object) -> int:
    if (number := size(str(value))) is None:
        raise ValueError(f"{value!r} is not a size such as 500000, 64k or 100M")
    return number


def _option(default: Any, metavar: str, description: str, **limits: Any) -> Any:
    return Field(default, title=metavar, description=description, **limits)


Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Url = Annotated[str, AfterValidator(_url)]
PeerUrls = Annotated[Names, AfterValidator(lambda urls: tuple(map(_peer_url, urls)))]
Size = Annotated[int, BeforeValidator(_size)]
Seconds = Annotated[float, Field(allow_inf_nan=False)]


class Permissions(NamedTuple):
    """What the guard may do to a server. `Options.may` is the one place that says what --observe forbids."""

    change_the_launch: bool
    """It may add remedies, hooks, detected settings and settings for its own work."""
    refuse_a_launch: bool
    end_an_engine: bool
    """It may end an engine that has not exited."""
    isolate_requests: bool
    send_hard_trials: bool
    """These could crash an engine that would have served without the guard."""


class Options(Schema):
    profile: str | None = _option(None, "NAME|FILE", "The hardware profile. Default: detected.")
    vllm: str | None = _option(
        None, "COMMAND", "vLLM's command. Default: the vllm beside the guard, else on PATH."
    )
    vllm_version: Annotated[str, BeforeValidator(str), AfterValidator(_version)] | None = _option(
        None, "V", "vLLM's version. Default: from its package metadata."
    )
    fallback: FallbackMode = _option(
        "smallest",
        "smallest|safe|unchanged",
        "After a failure, try the smallest remedy first, go straight to safe mode, or change nothing.",
    )
    allow: Names = _option((), "REMEDY", "Permit a remedy that clients can see. May be repeated.")
    remedy: Names = _option((), "NAME[=N]", "Start with this remedy in force, as confirmed. May be repeated.")
    deny: Names = _option((), "NAME", "Forbid a remedy, or turn a known fault off. May be repeated.")
    max_restarts: int = _option(
        5, "N", "Give up after this many restarts in a row. Ten minutes of service reset the count.", ge=0
    )
    max_backoff: Seconds = _option(60, "S", "The longest pause before a restart.", ge=0)
    startup_timeout: Seconds = _option(
        600,
        "S",
        "End a start that shows no progress for this long. A busy engine with no output gets as long.",
        gt=0,
    )
    stall_timeout: Seconds = _option(
        60, "S", "An engine counts as hung once it has shown neither progress nor work for this long.", gt=0
    )
    probation: Seconds = _option(
        86400,
        "S",
        "Seconds of service before the guard tries again without an unproven, costly remedy.",
        ge=0,
    )
    observe: bool = _option(
        False, "", "Only record what would be done, and restart an engine that exits unchanged."
    )
    checks: bool = _option(True, "", "Check the machine and the model before launch.")
    shakedown: bool = _option(True, "", "Send trial requests before reporting ready.")
    answer_check: bool = _option(
        True, "", "Check that the model's answers are right. Default: on, unless --no-shakedown."
    )
    name: Annotated[str, AfterValidator(_instance_name)] | None = _option(
        None, "NAME", "This instance's name. Default: its port."
    )
    state_dir: Path | None = _option(
        None, "FOLDER", "Where state is kept. Default: $STATE_DIRECTORY, else the XDG state folder."
    )
    log_format: Literal["text", "json"] = _option("text", "text|json", "The form of the guard's own lines.")
    status_port: int | None = _option(
        None, "P", "Serve /livez, /readyz, /status and /metrics here.", ge=1, le=65535
    )
    webhook: Url | None = _option(None, "URL", "Post failures and recoveries here.")
    leader: Url | None = _option(None, "URL", "On a --headless node: follow the guard with this status port.")
    standby: bool = _option(
        False, "", "Keep a spare vLLM with its imports done, for faster restarts. Implies --gateway."
    )
    gateway: bool = _option(False, "", "Own vLLM's port, and carry requests across restarts.")
    gateway_peer: PeerUrls = _option(
        (), "URL", "Another replica's gateway, which serves while this engine cannot. May be repeated."
    )
    gateway_hold_requests: int = _option(1024, "N", "The most new requests that wait for the engine.", ge=0)
    gateway_hold_bytes: Size = _option(
        256 << 20, "SIZE", "The most memory for the request bodies that are kept to be sent again.", ge=0
    )
    gateway_hold_seconds: Seconds = _option(600, "S", "The longest that a request waits.", ge=0)
    gateway_max_body: Size = _option(100 << 20, "SIZE", "The largest request body.", gt=0)
    gateway_release_rate: Seconds = _option(
        50, "N", "Send a new engine this many waiting requests a second.", gt=0
    )
    gateway_isolation_seconds: Seconds = _option(
        60,
        "S",
        "After a crash, retry its requests one by one for at most this long. 0 turns quarantine off.",
        ge=0,
    )
    gateway_quarantine_seconds: Seconds = _option(
        3600, "S", "How long a request is refused once it has crashed vLLM twice.", ge=0
    )
    gateway_keep_killers: bool = _option(
        False, "", "Store the body of a quarantined request, readable by the owner alone."
    )
    gateway_buffer_streams: bool = _option(
        False, "", "If a stream could not be resumed after a crash, deliver it only once it is whole."
    )

    @property
    def may(self) -> Permissions:
        acts = not self.observe
        return Permissions(
            change_the_launch=acts,
            refuse_a_launch=acts,
            end_an_engine=acts,
            isolate_requests=acts,
            send_hard_trials=acts or self.was_set("shakedown"),
        )

    @property
    def checks_answers(self) -> bool:
        return self.answer_check and (self.shakedown or self.was_set("answer_check"))

    def was_set(self, name: str) -> bool:
        """A limit that the user chose holds even where the guard would soften its default."""
        return name in self.model_fields_set

    def as_words(self) -> Iterator[str]:
        """Yield the options that were set, but for the webhook, whose URL is a secret."""
        for name, value in self:
            flag = name.replace("_", "-")
            if name not in self.model_fields_set or name == "webhook":
                continue
            if isinstance(value, bool):
                yield f"--{flag}" if value else f"--no-{flag}"
            else:
                yield from (f"--{flag}={each}" for each in (value if isinstance(value, tuple) else [value]))

    def over(self, weaker: "Options") -> "Options":
        """Return these options, completed from weaker ones. The lists of remedies add up."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        lists = {name: getattr(weaker, name) + getattr(self, name) for name in ("allow", "deny", "remedy")}
        return weaker.model_copy(update=given | lists)


def is_fixed(option: str) -> bool:
    """Tell whether a reload must leave it as it is. The guard's ports, files and processes rest on these."""
    return option.startswith(
        ("name", "state_dir", "log_format", "status_port", "webhook", "leader", "observe", "gateway")
    )


def config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) / "guarded-vllm"


def state_root(chosen: Path | None) -> Path:
    service = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
    own = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "guarded-vllm"
    return Path(os.path.expanduser(chosen or service or own)).absolute()


def given_options(command_line: Mapping[str, object], environment: Mapping[str, str]) -> Options:
    """`command_line` has a key for each option that the command takes."""
    variables = {name: environment.get(VARIABLE_PREFIX + name.upper(), "") for name in command_line}
    given = {name: value for name, value in command_line.items() if value not in (None, [], ())}
    return _checked(given, "--").over(
        _checked(
            {name: text for name, text in variables.items() if text and not is_service_link(text)},
            VARIABLE_PREFIX,
        )
    )


def _checked(values: Mapping[str, object], prefix: str) -> Options:
    try:
        return Options.model_validate(values)
    except ValidationError as error:
        key, problem = first_problem(error)
        written = key if prefix == "--" else key.upper().replace("-", "_")
        raise GuardError(f"{prefix}{written}: {problem}.") from None
