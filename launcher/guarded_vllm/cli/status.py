import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from guarded_vllm.cli.instances import measurements, readable_instances
from guarded_vllm.cli.output import indented, show, show_json, table
from guarded_vllm.cli.parameters import AsJson, taking
from guarded_vllm.errors import GuardError
from guarded_vllm.launch.options import Options
from guarded_vllm.recovery.history import AppliedRemedy
from guarded_vllm.recovery.learned import Entry, Learned
from guarded_vllm.recovery.measured import Measurement
from guarded_vllm.reporting.times import duration, moment
from guarded_vllm.reporting.wording import account, answer_result, named, origin, standing
from guarded_vllm.state.control_socket import ControlRequest, ask_guard
from guarded_vllm.state.folder import Folder
from guarded_vllm.state.instance_files import InstanceFiles
from guarded_vllm.state.schemas import RemedyInForce, State, Status


@dataclass(frozen=True)
class Instance:
    status: Status
    alive: bool
    folder: str
    measured: dict[str, Measurement]

    @property
    def was_killed(self) -> bool:
        return not self.alive and self.status.lacks_an_end

    @property
    def needs_no_attention(self) -> bool:
        status = self.status
        has_wrong_answers = status.answers and status.answers.verdict == "wrong"
        lacks_a_peer = any(each not in ("ready", "this instance") for each in status.peers.values())
        worth_showing = (
            status.remedies,
            status.errors,
            status.resting,
            status.quarantined,
            status.reloading,
            status.reload_arguments,
            status.corrupted_requests,
            status.useless_speculation,
            has_wrong_answers,
            lacks_a_peer,
        )
        return self.alive and status.is_ready and not any(worth_showing)


@taking("name", "state_dir")
def command(
    given: Options,
    running: Annotated[
        bool, typer.Option("--running", help="Leave out the instances whose guard has ended.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show each instance's state. Exits 0 only while all of them serve."""
    found = readable_instances(given, given.name)
    instances = [each for files in found if (each := _instance(files, found)) and (each.alive or not running)]
    if as_json:
        show_json({"instances": [_fields(each) for each in instances]})
    elif not instances:
        named = f" named {given.name!r}" if given.name else ""
        show(f"No instance{named} was found. If `up` was given --state-dir, give it here too.")
    else:
        brief = [each for each in instances if len(instances) > 1 and each.needs_no_attention]
        show(*table([_in_one_line(each) for each in brief]))
        for each in (each for each in instances if each not in brief):
            show(f"{each.status.name}: {_headline(each)}", *indented(table(list(_rows(each)))))
    raise typer.Exit(0 if instances and all(each.status.is_ready for each in instances) else 1)


def _instance(files: InstanceFiles, all_found: list[InstanceFiles]) -> Instance | None:
    alive = files.folder.has_live_guard()
    status = files.status().load()
    if status is None and not alive:
        return None
    status = status or _asked_of_the_guard(files.folder)
    if not alive:
        # What counts now is what the next start would run with, and `reset` may have changed that.
        entry = (files.learned().load() or Learned()).entries.get(status.identity, Entry())
        kept = {each.step.name: each for each in (*entry.learned, *entry.history.taken)}
        remedies = tuple(_as_learned(each, kept[each.name]) for each in status.remedies if each.name in kept)
        state: State = "stopped" if status.exit_code == 0 else "failed"
        status = replace(status, state=state, remedies=remedies, standby="none", reloading=False)
    return Instance(status, alive, str(files.folder.path), measurements(all_found, status.identity))


def _asked_of_the_guard(folder: Folder) -> Status:
    """On a full disk, the guard cannot store its status."""
    with suppress(GuardError):
        return ask_guard(folder, ControlRequest("status"), Status) or Status(folder.name)
    return Status(folder.name)


def _as_learned(remedy: RemedyInForce, learned: AppliedRemedy) -> RemedyInForce:
    """An earlier release stored neither field, so its costly guesses have the whole probation before them."""
    is_unstated = remedy.probation_left is None and remedy.costly and learned.is_guess
    return replace(
        remedy,
        confirmed=not learned.is_guess,
        probation_left=Options().probation if is_unstated else remedy.probation_left,
    )


def _fields(instance: Instance) -> dict[str, object]:
    status = instance.status
    return asdict(status) | {
        "guard_alive": instance.alive,
        "uptime": round(time.time() - status.started_at) if instance.alive else None,
        "folder": instance.folder,
        "remedies": [
            {**asdict(each), "measured": instance.measured.get(each.name)} for each in status.remedies
        ],
    }


def _headline(instance: Instance) -> str:
    status = instance.status
    if instance.was_killed:
        return f"failed: its guard is dead. `guarded-vllm stop --name {status.name}` ends what it left."
    if not status.pid:
        return (
            f"unknown: its guard is alive, but has stored no status. Is the disk of {instance.folder} full?"
        )
    if status.exit_code:
        return f"failed: its guard gave up with exit {status.exit_code}"
    if status.state == "serving" and status.gateway_down:
        return "not ready: vLLM serves, but the gateway does not answer and is being replaced"
    if status.state == "serving" and status.drained:
        return "drained: vLLM runs, but is out of rotation until `guarded-vllm undrain`"
    if status.state == "serving" and status.holding:
        return "not ready: vLLM runs, but new requests are held for the moment"
    if status.state == "serving" and status.resting:
        return f"serving, but {status.resting}: vLLM answers no inference until it is woken or resumed"
    if status.state == "serving" and status.answers and status.answers.verdict == "wrong":
        return "serving wrong answers: see `guarded-vllm verify`"
    if status.state == "serving":
        since = duration(time.time() - (status.ready_at or 0))
        return f"serving for {since}, degraded" if status.remedies else f"serving for {since}"
    return f"{status.state} ({status.phase})" if status.phase and instance.alive else status.state


def _in_one_line(instance: Instance) -> tuple[str, ...]:
    status = instance.status
    headline = f"{status.name}: {_headline(instance)}"
    return headline, _model_and_address(status), status.cards, f"restarts: {status.restarts}"


def _model_and_address(status: Status) -> str:
    return " at ".join(filter(None, [status.model or "vLLM's default", status.address]))


def _rows(instance: Instance) -> Iterator[tuple[str, str]]:
    status = instance.status
    cause = instance.status.last_cause
    where = ["--name", status.name, "--state-dir", str(Path(instance.folder).parent)]
    if not status.pid:
        return
    for number, line in enumerate(status.exit_message):
        yield "" if number else "it said", line
    yield "model", _model_and_address(status)
    if status.cards:
        yield "cards", status.cards
    yield "vLLM", f"{status.vllm_version or 'of unknown version'}, profile {status.profile}"
    if instance.alive:
        yield "guard", f"pid {status.pid}, up {duration(time.time() - status.started_at)}"
    if instance.alive and status.reloading:
        yield "reload", "under way"
    if instance.alive and status.reload_arguments:
        yield "reloaded with", f"{' '.join(status.reload_arguments)} (until the guard exits)"
    if instance.alive and status.drained and status.state != "serving":
        yield "drained", "it stays out of rotation until `guarded-vllm undrain`"
    if status.standby != "none":
        yield "standby", status.standby
    yield "restarts", str(status.restarts)
    if status.requests:
        yield "requests", account(status.requests)
    if instance.alive and status.quarantined:
        yield "quarantine", f"some requests are refused ({status.quarantined}); see `guarded-vllm quarantine`"
    for address, condition in status.peers.items() if instance.alive else ():
        yield "peer", f"{address}: {condition}"
    if status.answers:
        yield "answers", f"At {moment(status.answers.at)}: {answer_result(status.answers)}"
    if status.corrupted_requests:
        yield "corrupted", f"vLLM found NaN in the logits of some requests ({status.corrupted_requests})"
    if cause:
        yield "last cause", named(cause)
    if status.last_incident:
        yield "", f"See: guarded-vllm incidents {status.last_incident} {shlex.join(where)}"
    for each in status.latest_remedies:
        measured = f"; {instance.measured[each.name]}" if each.name in instance.measured else ""
        since = f"since {moment(each.since)}, " if each.since else ""
        yield "remedy", f"{each}, {since}{origin(each)}"
        yield "", f"cost: {each.cost}{measured}"
        yield "", standing(each)
    if status.remedies:
        yield "for replicas", " ".join(each.as_option for each in status.latest_remedies)
    for name in status.left_out:
        yield "left out", f"{name}, after its probation; it comes back if its fault does"
    if status.observing:
        yield "mode", "--observe: the guard only records what it would do"
    for name in status.precautions:
        yield "precaution", f"{name}, against a known fault"
    if status.useless_speculation:
        yield "speculation", "useless: almost no drafts are accepted"
    for job in status.errors:
        yield "guard's error", f"{job} met an error. The guard's log has the traceback."
    yield "state in", instance.folder
    if not instance.alive:
        yield "", f"To forget this instance, run: guarded-vllm remove {shlex.join(where)}"
