"""The steps from a sign of failure to the decision about it."""

from dataclasses import replace

from guarded_vllm.diagnosis.diagnosis import Diagnosis
from guarded_vllm.diagnosis.run import Observation
from guarded_vllm.engine.events import SpawnFailed
from guarded_vllm.gateway.wire import Report
from guarded_vllm.lifecycle import engines, reload
from guarded_vllm.lifecycle.actions import ExamineEngine
from guarded_vllm.lifecycle.record import incident_of
from guarded_vllm.lifecycle.role import GiveUp
from guarded_vllm.lifecycle.state import Phase, State, Transition
from guarded_vllm.recovery.blame import could_strike_a_peer
from guarded_vllm.recovery.evidence import FailureReport
from guarded_vllm.reporting import wording

SICK_CARD = "sick-card"
REPORT_AGAIN_AFTER = 3600


def suspected(state: State, seen: Observation, now: float) -> Transition:
    """The engine has not exited, so ending it is a choice. A drain and --observe leave it running."""
    may_end_it = state.setup.options.may.end_an_engine
    if may_end_it and not (state.is_drained and state.phase is Phase.SERVING):
        return examine(state, seen, now)
    attempt = state.attempt
    if may_end_it and not (attempt.suspicion and attempt.suspicion.signature == SICK_CARD):
        state = state.with_attempt(suspicion=seen)
    if now - attempt.left_alone_at.get(seen.signature, now - REPORT_AGAIN_AFTER) < REPORT_AGAIN_AFTER:
        return state.doing()
    state = state.with_attempt(left_alone_at={**attempt.left_alone_at, seen.signature: now})
    if not may_end_it:
        return state.doing(ExamineEngine(attempt.engine, seen, keeps_running=True))
    text = "vLLM seems to have failed, and is left alone until `guarded-vllm undrain`."
    return state.doing(wording.warning(text, f"Evidence: {seen.evidence}"))


def rechecked(state: State, works: bool, now: float) -> Transition:
    """After `undrain`, an engine that was left alone is ended, unless it has come back by itself."""
    seen = state.attempt.suspicion
    assert seen
    if works and seen.signature != SICK_CARD:
        return state.with_attempt(suspicion=None, left_alone_at={}).doing(wording.note("vLLM answers again."))
    return suspected(state, seen, now)


def examine(state: State, seen: Observation, now: float) -> Transition:
    state, ending_a_reload = reload.engine_failed(engines.out_of_service(state, now))
    return state.doing(
        *ending_a_reload,
        ExamineEngine(state.attempt.engine, seen),
        phase=Phase.EXAMINING,
        is_recovering=state.is_recovering or state.reload_step != "starting",
    )


def spawn_failed(state: State, event: SpawnFailed, now: float) -> Transition:
    if state.reload_step == "starting":
        return reload.new_launch_failed(state, Diagnosis("install", "cannot-spawn", event.message), now)
    if not state.role.has_served:
        return engines.give_up(state, GiveUp(event.exit_code, event.message), now)
    explanation = "vLLM has served, and now cannot be started."
    cause = Diagnosis("install", "cannot-spawn", explanation, evidence=event.message, passing=True)
    report = FailureReport(state.role.running_launch, cause, now)
    return reload.engine_failed(replace(state, is_recovering=True)).then(examined, report, now)


def examined(state: State, report: FailureReport, now: float, *, keeps_running: bool = False) -> Transition:
    handling = state.role.handle(
        report,
        state.gateway if state.gateway.engine == state.attempt.engine else Report(),
        now,
        has_a_standby=bool(state.standby and state.standby.parked_after is not None),
        keeps_running=keeps_running,
    )
    then = handling.reaction.then
    gives_up = isinstance(then, GiveUp)
    is_a_new_launch = state.reload_step == "starting" and not (keeps_running or report.defect)
    if is_a_new_launch and (gives_up or not state.role.knows_the_cure_for(report.cause)):
        return reload.new_launch_failed(state, report.cause, now)
    incident = incident_of(report, handling, state.setup, state.secrets)
    record = (
        state.record.observing(incident)
        if keeps_running
        else state.record.opening(incident, is_restarting=not gives_up)
    )
    # Giving up says the reason itself.
    response = [] if gives_up else [handling.decision, *(f"Change: {each}" for each in handling.changes)]
    said = wording.failure(report, handling.killer, response, keeps_running=keeps_running)
    state = replace(state, record=record, last_crash=handling.crash or state.last_crash)
    if report.served_for is not None and not (keeps_running or could_strike_a_peer(report)):
        state = replace(state, blameless_end=state.attempt.engine)
    return engines.following(state, handling.reaction, now).after(said)
