"""Show one incident on one page, for an operator or for vLLM's bug tracker."""

import re
import shlex
from collections.abc import Sequence
from itertools import pairwise

from guarded_vllm.diagnosis.diagnosis import GUARD_DIED
from guarded_vllm.reporting.times import duration, moment
from guarded_vllm.reporting.wording import account, named
from guarded_vllm.state.schemas import Incident, Outcome

BEFORE_SHARING = (
    "Keys and request lines are left out, but an exception can quote a client. Read this before you share it."
)
LONGEST_TITLE = 160
_OUTCOMES: dict[Outcome, str] = {
    "pending": "not recovered yet",
    "worked": "recovered",
    "failed again": "the next start failed too, or gave wrong answers",
    "came back": "recovered, but the fault returned",
    "gave up": "the guard gave up",
    "stopped": "stopped before it recovered",
    "observed": "the engine was left running",
}
_WHAT_SHORTENS = {
    "noticing": "A lower --stall-timeout finds a hang sooner.",
    "clearing": "A lower --max-backoff shortens the pause between failures in a row.",
    "imports": "--standby does vLLM's imports ahead of a failure.",
    "weights": "Keep the model on a fast local disk, or on the cards with `vllm preload` where vLLM has it.",
    "compiling": "Keep VLLM_CACHE_ROOT on a disk that lasts, and warm it with `guarded-vllm drill`.",
    "graphs": "A lower --max-num-seqs, or fewer cudagraph_capture_sizes, leaves fewer graphs to capture.",
    "warming up": "A lower --max-num-batched-tokens shortens vLLM's trial run.",
    "shakedown": "--no-shakedown skips the trial requests, and leaves the engine unproven.",
}


def as_text(incident: Incident) -> list[str]:
    lines = [f"Incident {incident.id} of {incident.instance}"]
    lines += [
        f"  {label:<9} {text}"
        for label, text in (
            *_failure(incident),
            *_sender(incident),
            *_response(incident),
            *_machine(incident),
        )
    ]
    for title, block in _blocks(incident):
        lines += ["", f"{title}:", *(f"  {line}" for line in block)]
    return lines


def as_markdown(incident: Incident, environment: Sequence[str]) -> list[str]:
    """The shape is that of https://github.com/vllm-project/vllm/tree/main/.github/ISSUE_TEMPLATE."""

    def listed(facts: list[tuple[str, str]]) -> list[str]:
        return [f"{label}: {text}" for label, text in facts]

    lines = [
        f"# [Bug]: {_title(incident)}",
        "",
        f"<!-- {BEFORE_SHARING} -->",
        "",
        "### Your current environment",
    ]
    lines += _fenced(listed(_machine(incident)))
    lines += ["", "<details>", "<summary>The output of <code>vllm collect-env</code></summary>"]
    lines += [*_fenced(environment or ["It could not be run for this report."]), "", "</details>"]
    lines += ["", "### 🐛 Describe the bug", *_fenced(listed(_failure(incident)))]
    response = [fact for fact in _response(incident) if fact[0] in ("Decision", "Change", "Outcome")]
    for title, block in (
        *_blocks(incident),
        ("What guarded-vllm, which supervises it, did", listed(response)),
    ):
        lines += ["", f"#### {title}", *_fenced(block)]
    return lines


def outcome_in_words(incident: Incident) -> str:
    if incident.fault_returned_after is not None:
        return f"recovered, but the fault returned after {duration(incident.fault_returned_after)}"
    if incident.outcome == "worked" and incident.request:
        return "recovered by refusing the request"
    return _OUTCOMES[incident.outcome]


def _title(incident: Incident) -> str:
    """An error can quote a client, so what Markdown or HTML would obey is left out."""
    cause = incident.cause
    pairs = pairwise(incident.argv)
    model = next((word for before, word in pairs if before == "serve" and not word.startswith("-")), "vLLM")
    error = (cause.evidence if cause.line else None) or cause.explanation
    phase = "at start-up" if incident.served_for is None else "while serving"
    return re.sub(r"[`<>\[\]@*]", "", f"{model} fails {phase}: {error}")[:LONGEST_TITLE]


def _fenced(block: Sequence[str]) -> list[str]:
    fence = "`" * (1 + max(map(len, ["``", *re.findall("`+", "\n".join(block))])))
    return ["", f"{fence}text", *block, fence]


def _failure(incident: Incident) -> list[tuple[str, str]]:
    cause = incident.cause
    served = incident.served_for
    request = incident.request
    phase = "while starting" if served is None else f"after serving for {duration(served)}"
    phase = "when it was found" if cause.signature == GUARD_DIED else phase
    return _present(
        When=f"{moment(incident.at)}, {phase}",
        Cause=named(cause),
        Evidence=cause.evidence,
        Request=f"sha256 {request.hash} ({request.shape})" if request else None,
    )


def _sender(incident: Incident) -> list[tuple[str, str]]:
    """These facts are for the operator, and stay out of the report that is shared."""
    request = incident.request
    return _present(Id=request.request_id, User=request.user, Client=request.client) if request else []


def _response(incident: Incident) -> list[tuple[str, str]]:
    return _present(
        Advice=incident.cause.advice,
        Decision=incident.decision,
        Change="; ".join(incident.changes),
        Outcome=outcome_in_words(incident),
        Downtime=None if incident.downtime is None else duration(incident.downtime),
        **_where_the_time_went(incident),
        Requests=account(incident.requests) if incident.requests else None,
    )


def _where_the_time_went(incident: Incident) -> dict[str, str | None]:
    seconds = {} if incident.downtime is None else incident.time_spent
    can_be_shortened = (part for part in seconds if not (part == "imports" and incident.with_standby))
    largest = max(can_be_shortened, key=seconds.__getitem__, default="")
    parts = ", ".join(f"{part} {each:g} s" for part, each in seconds.items())
    return {"Time": parts, "Faster": _WHAT_SHORTENS.get(largest)}


def _machine(incident: Incident) -> list[tuple[str, str]]:
    versions = ", ".join(f"{name} {version}" for name, version in incident.versions.items())
    return _present(Versions=versions, Hardware=incident.hardware)


def _blocks(incident: Incident) -> list[tuple[str, Sequence[str]]]:
    blocks = {
        "Command": [shlex.join(incident.argv)] if incident.argv else [],
        "Variables": [f"{name}={shlex.quote(value)}" for name, value in sorted(incident.env.items())],
        "What the engine was doing": [each for each in incident.activity if each != incident.cause.evidence],
        "Driver messages": incident.driver_messages,
        "Log": incident.log,
        "Stacks": incident.stacks,
    }
    return [(title, block) for title, block in blocks.items() if block]


def _present(**facts: str | None) -> list[tuple[str, str]]:
    return [(label, text) for label, text in facts.items() if text]
