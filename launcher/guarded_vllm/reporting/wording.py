"""The words for starts, failures and recoveries. It has no I/O, so the life cycle uses it."""

import json
import shlex
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from guarded_vllm.diagnosis.diagnosis import Diagnosis
from guarded_vllm.engine.events import ServedModel
from guarded_vllm.errors import Exit
from guarded_vllm.launch.checks.verdict import Check
from guarded_vllm.launch.endpoint import CHAT, Endpoint, api_keys
from guarded_vllm.launch.launch import Launch
from guarded_vllm.launch.resolution import Setup
from guarded_vllm.recovery.evidence import FailureReport, Suspect
from guarded_vllm.recovery.given import GIVEN
from guarded_vllm.redaction import MASK
from guarded_vllm.reporting.times import duration
from guarded_vllm.state.schemas import FATES, AnswerResult, Fate, Kind, RemedyInForce, RequestCounts, latest

STOPPING = "Stopping. A second signal stops at once."


class Message(NamedTuple):
    kind: Kind
    text: str = ""
    details: tuple[str, ...] = ()


def note(text: str, *details: str) -> Message:
    return Message("note", text, details)


def warning(text: str, *details: str) -> Message:
    return Message("warning", text, details)


def check_warning(check: Check) -> Message:
    refusal = [f"Without --observe, the guard would exit {check.exit_code}."] if check.exit_code else []
    return (note if check.verdict == "ok" else warning)(check.message, *check.fix_lines, *refusal)


def faults_gained_and_lost(gained: list[str], lost: list[str]) -> list[str]:
    changes = (("gains", gained), ("loses", lost))
    return [f"It {verb} these known faults: {', '.join(names)}." for verb, names in changes if names]


def starting(launch: Launch, *, from_a_standby: bool) -> Message:
    verb = "Releasing the standby" if from_a_standby else "Starting"
    return Message("starting", f"{verb}: {launch.masked().as_typed}")


def reloads_forgotten(arguments: Sequence[str]) -> Message:
    return warning(
        f"The last guard was reloaded with arguments that this launch lacks: {' '.join(arguments)}",
        "To keep them, add them to the command that starts the guard, or to its profile or --config file.",
        *(["A masked value cannot be compared, so check it yourself."] if MASK in "".join(arguments) else []),
    )


def still_overriding(arguments: Sequence[str]) -> Message:
    flag = arguments[0].partition(" ")[0].partition("=")[0]
    example = flag.replace("--no-", "--", 1) if flag.startswith("--") else "--model"
    return note(
        f"These arguments of an earlier reload still beat the launch's own: {' '.join(arguments)}",
        f"To undo one, give it with nothing after `=`, as in `guarded-vllm reload {example}=`.",
    )


def requests_ended(requests: Sequence[tuple[str, float | None, Fate | None]]) -> Message:
    """Each request has its id, its wait if it was held, and its fate."""

    def story(waited: float | None, fate: Fate | None) -> str:
        return ", ".join(filter(None, [None if waited is None else f"held for {waited:.1f} s", fate]))

    details = tuple(
        f"{request_id or 'no id'}: {story(waited, fate)}" for request_id, waited, fate in requests
    )
    return Message("requests", "These requests have ended after a wait or a failure.", details)


def progress(stage: str, seconds: float) -> Message:
    return Message("progress", f"Starting for {seconds:.0f} s: {stage}.")


def ready(address: str, seconds: float, model_to_try: ServedModel | None, setup: Setup) -> Message:
    hint = (f"Try: {_curl_line(model_to_try, setup)}",) if model_to_try else ()
    return Message("ready", f"Ready{f' at {address}' if address else ''} after {seconds:.0f} s.", hint)


def degraded(remedies: Sequence[RemedyInForce], setup: Setup, *, is_running: bool) -> Message:
    folder = ["--state-dir", str(setup.options.state_dir)] if setup.options.state_dir else []
    where = shlex.join(["--name", setup.name, *folder])
    reset = "`guarded-vllm reset` on the leader" if setup.options.leader else f"`guarded-vllm reset {where}`"
    then = "start the guard again" if setup.launch.has_unseen_workers else f"`guarded-vllm restart {where}`"
    remedies = latest(remedies)
    reasons = (f"{each}, {origin(each)}; cost: {each.cost}. It is {standing(each)}." for each in remedies)
    is_learned = any(each.signature != GIVEN.signature for each in remedies)
    undo = f"run {reset} and then {then}" if is_learned else "start the guard without --remedy"
    names = ", ".join(each.name for each in remedies)
    return Message(
        "degraded" if is_running else "note",
        f"{'Running' if is_running else 'Starting'} degraded, with {names}.",
        (*reasons, f"To undo, {undo}."),
    )


def failure(
    report: FailureReport, killer: Suspect | None, response: Sequence[str], *, keeps_running: bool
) -> Message:
    details = [f"Evidence: {report.cause.evidence}"]
    details += [f"Driver: {each}" for each in report.driver_messages[-3:]]
    details += [f"Seen: {each}" for each in report.activity[:1] if each != report.cause.evidence]
    if killer:
        details.append(f"Request: {killer.hash[:16]} ({killer.shape}); see `guarded-vllm quarantine`.")
    when = "while starting" if report.served_for is None else f"after serving for {report.served_for:.0f} s"
    failed = "seems to have failed" if keeps_running else "failed"
    return Message("failure", f"vLLM {failed} {when}: {named(report.cause)}", (*details, *response))


def only_observed(reason: str, exit_code: Exit | None, changes: Sequence[str], *, keeps_running: bool) -> str:
    """Say what the guard would have done about a failure without --observe."""
    done = "The engine is left running." if keeps_running else "No remedy is taken."
    verb = f"exit {exit_code}" if exit_code else "end it" if keeps_running else "decide"
    listed = f" Change: {'; '.join(changes)}." if changes else ""
    return f"{done} Without --observe, the guard would {verb}: {reason}{listed}"


def useless_speculation(figures: str, plan: str) -> Message:
    return Message("useless_speculation", f"Speculation is useless: {figures}. {plan}")


def answer_result(result: AnswerResult) -> str:
    outcome = {"passed": "passed", "wrong": "failed", "unjudged": "could not judge"}[result.verdict]
    return f"The answer check {outcome}. {result.summary}"


def unkillable(pids: Sequence[int]) -> Message:
    listed = ", ".join(map(str, pids))
    return warning(
        f"SIGKILL has not ended these processes, which are probably stuck in the driver: {listed}."
    )


def gave_up(exit_code: Exit, reason: str, *details: str) -> Message:
    return Message("gave_up", f"Giving up (exit {exit_code}). {reason}", details)


def job_failed(job: str, error: str, frames: Sequence[str]) -> Message:
    """`error` begins with its type. A plain OSError is a lack of descriptors or the like, and no bug."""
    plea = "It is tried again" if error.startswith("OSError") else "Please report this"
    return warning(f"{job} met an error. {plea}: {error}", *frames)


def frames_of(error: BaseException) -> tuple[str, ...]:
    return tuple("".join(traceback.format_exception(error, limit=-5, chain=False)).splitlines())


def what_a_stop_cuts(launch: Launch) -> str:
    if launch.shutdown_timeout:
        return f"A stop gives the requests in flight {launch.shutdown_timeout} s to finish."
    cure = "Set --shutdown-timeout, or stop" if "shutdown-timeout" in launch.vocabulary.flags else "Stop"
    return f"A stop by a signal cuts the requests in flight. {cure} it with `guarded-vllm stop`."


def origin(remedy: RemedyInForce) -> str:
    if remedy.signature == GIVEN.signature:
        return "from --remedy"
    return f"after the failure {remedy.signature!r}"


def standing(remedy: RemedyInForce) -> str:
    """Say whether a remedy is a guess, and when it will be tried without."""
    if remedy.confirmed:
        return "confirmed, so it stays"
    if remedy.probation_left is None:
        return (
            "a guess; the leader decides on it"
            if remedy.costly
            else "a guess, which stays because it is cheap"
        )
    guess = "a guess; the next `up` or `reload` leaves it out"
    if not remedy.probation_left:
        return guess
    return f"{guess} once it has served for {duration(remedy.probation_left)} more, or if the launch changes"


def account(counts: RequestCounts) -> str:
    fates = ", ".join(f"{getattr(counts, fate)} {fate.replace('_', ' ')}" for fate in FATES)
    return f"{fates}; the longest wait was {duration(counts.longest_wait)}"


def cause_lines(cause: Diagnosis | None) -> tuple[str, ...]:
    lines = {"Cause": named(cause), "Evidence": cause.evidence, "Fix": cause.advice} if cause else {}
    return tuple(f"{label}: {text}" for label, text in lines.items() if text)


def named(cause: Diagnosis) -> str:
    where = f" on {cause.node}" if cause.node else ""
    return f"{cause.category} ({cause.signature}){where}. {cause.explanation}"


def _curl_line(model: ServedModel, setup: Setup) -> str:
    endpoint = Endpoint.of(setup.launch)
    body = {"model": model.name, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 32}
    chat = [endpoint.url + CHAT, "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    socket = ["--unix-socket", endpoint.uds] if endpoint.uds else []
    key = ' -H "Authorization: Bearer $KEY"' if api_keys(setup.launch) else ""
    return shlex.join(["curl", *socket, *(chat if model.chats else [f"{endpoint.url}/v1/models"])]) + key
