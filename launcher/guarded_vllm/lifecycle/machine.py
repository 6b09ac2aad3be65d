"""The whole life cycle of an instance, as one pure function: (state, event) -> (state, actions).

    PREPARING -> WAITING -> SPAWNING -> STARTING -> SERVING
                  ^   |        ^           |           |
                  |   +-> IDLE-+           +-----+-----+
                  |                              v
                  +-------- CLEARING <------ EXAMINING

A stop, or giving up, leads from any phase to ENDED, through STOPPING if there is an engine.
A reload leads from any phase with an engine to CLEARING.
"""

from dataclasses import replace

from guarded_vllm.cluster.reports import LeaderStatus
from guarded_vllm.diagnosis.run import Observation
from guarded_vllm.engine.events import (
    AnswersChecked,
    BecameReady,
    EngineEvent,
    Examined,
    Exited,
    Gone,
    HookTried,
    Progressed,
    ProgressSeen,
    Rechecked,
    RequestsCorrupted,
    RestChanged,
    Spawned,
    SpawnFailed,
    SpeculationUseless,
    StandbyLost,
    StandbyParked,
    Suspected,
    Unkillable,
)
from guarded_vllm.errors import Exit
from guarded_vllm.gateway.wire import Report
from guarded_vllm.launch.hooks import WITHOUT_THE_HOOK
from guarded_vllm.lifecycle import answers, drain, engines, failures, last_guard, reload, standby, views
from guarded_vllm.lifecycle.actions import CheckEngine, Hurry, SurveyDevices
from guarded_vllm.lifecycle.events import (
    AnswerCheckDue,
    Command,
    DrainAsked,
    DriverReported,
    Event,
    GatewayLost,
    GatewayReported,
    JobFailed,
    PreparationFailed,
    Prepared,
    QuarantineEnded,
    ReloadAsked,
    ReloadCancelled,
    ReloadChecked,
    ReloadRefused,
    RemediesReset,
    RequestsAwaited,
    StandbysTurnCame,
    StopRequested,
    SuspectsPassed,
    TimerFired,
    UndrainAsked,
    VerifyAsked,
    WaitEnded,
)
from guarded_vllm.lifecycle.follower import Follower
from guarded_vllm.lifecycle.leader import Leader
from guarded_vllm.lifecycle.observer import Observer
from guarded_vllm.lifecycle.role import GiveUp, Restart, Role
from guarded_vllm.lifecycle.state import RUNNING, Phase, State, Transition
from guarded_vllm.recovery.history import History
from guarded_vllm.recovery.state import RecoveryState
from guarded_vllm.reporting import wording
from guarded_vllm.reporting.wording import Message, note, warning
from guarded_vllm.state.schemas import RequestCounts


class ImpossibleEvent(Exception):
    """The event is not late, and cannot happen in this phase. That is a bug of the guard's."""


def step(state: State, event: Event, now: float) -> Transition:
    if isinstance(event, EngineEvent | StandbyParked | StandbyLost) and event.engine > state.engines_numbered:
        raise ImpossibleEvent(f"{type(event).__name__} names the engine {event.engine}, which never was.")
    if is_late(state, event):
        return state.doing()
    decided = _decided(state, event, now).then(_announcing_readiness, state, now)
    settled = decided.then(reload.advanced, now).then(standby.kept_in_line)
    settled = settled.then(answers.without_stranded_commands).then(_timing, now)
    return settled.then(drain.given_up) if settled.state.phase is Phase.ENDED else settled


def _timing(state: State, now: float) -> Transition:
    return state.doing(record=state.record.timing(now, is_ready=views.has_a_ready_engine(state)))


def is_late(state: State, event: Event) -> bool:
    """Tell whether the event answers something that the machine has since left behind."""
    phase = state.phase
    match event:
        case Command() | GatewayReported() | JobFailed():
            return False
        case _ if phase is Phase.ENDED:
            return True
        case EngineEvent(engine) if engine != state.attempt.engine:
            return True
        case Gone() | Unkillable():
            return False
        case Examined(keeps_running=False):
            return phase in (Phase.CLEARING, Phase.STOPPING)
        case Rechecked() if phase is Phase.SERVING:
            return state.attempt.suspicion is None
        case AnswerCheckDue(_, checks) if checks != state.attempt.answer_checks:
            return True
        case EngineEvent():
            return phase in (Phase.EXAMINING, Phase.CLEARING, Phase.STOPPING)
        case StandbyParked(engine) | StandbyLost(engine):
            standbys = (state.standby, state.reload and state.reload.standby)
            return all(each.engine != engine for each in standbys if each)
        case StandbysTurnCame():
            return state.next_standby == "given up"
        case ReloadChecked(command) | ReloadRefused(command) | RequestsAwaited(command):
            return not state.is_under_way(command)
        case ReloadCancelled(command):
            return not state.reload or command != state.reload.command
        case SuspectsPassed():
            return phase is not Phase.SERVING
        case LeaderStatus() | DriverReported():
            return phase is Phase.STOPPING
    return False


def _decided(state: State, event: Event, now: float) -> Transition:
    phase = state.phase
    match event:
        case StopRequested():
            return state.doing(Hurry()) if phase is Phase.STOPPING else _stop(state, now)

        case Prepared() if phase is Phase.PREPARING:
            reaction = _role_for(event).react(event, now)
            first_steps = last_guard.noticed(replace(state, copying=event.copying), event.last_status, now)
            return first_steps.then(
                engines.following, reaction._replace(then=reaction.then or Restart()), now
            )
        case PreparationFailed(exit_code, reason, details, last_status) if phase is Phase.PREPARING:
            first_steps = last_guard.noticed(state, last_status, now)
            return first_steps.then(engines.give_up, GiveUp(exit_code, reason, details=details), now)

        case WaitEnded() if phase is Phase.WAITING:
            return engines.start(state, now)
        case Spawned() if phase is Phase.SPAWNING:
            return _spawned(state, event, now)
        case SpawnFailed() if phase is Phase.SPAWNING:
            return failures.spawn_failed(state, event, now)
        case Progressed(_, stage, seconds) if phase is Phase.STARTING:
            return state.with_attempt(stage=stage).doing(wording.progress(stage, seconds))
        case HookTried(problem=problem) if phase is Phase.STARTING:
            said = (
                [warning(f"{WITHOUT_THE_HOOK}, because the hook failed its trial: {problem}.")]
                if problem
                else []
            )
            return state.doing(*said, role=replace(state.role, hook="off" if problem else "proven"))
        case BecameReady() if phase is Phase.STARTING:
            return _ask_the_role(_serving(state, event, now), event, now).then(answers.began_to_serve)

        case SpeculationUseless() if phase in RUNNING:
            return _ask_the_role(state.with_attempt(has_useless_speculation=True), event, now)
        case AnswersChecked() if phase in RUNNING:
            return answers.checked(state, event, now)
        case AnswerCheckDue() if phase is Phase.SERVING:
            return answers.due(state, now)
        case VerifyAsked(command):
            return answers.verify_asked(state, command)
        case RequestsCorrupted(count=count) if phase is Phase.SERVING:
            return answers.corrupted(state, count)
        case RestChanged(resting=resting) if phase in RUNNING:
            text = f"vLLM is {resting}, so its silence is no hang." if resting else "vLLM is awake again."
            return state.with_attempt(resting=resting).doing(note(text))
        case SuspectsPassed() | ProgressSeen() | TimerFired() if phase is Phase.SERVING:
            return _ask_the_role(state, event, now)
        case RemediesReset() | QuarantineEnded() | LeaderStatus():
            return _ask_the_role(state, event, now)

        case Exited(seen=seen) if phase in RUNNING:
            return failures.examine(state, seen, now)
        case Suspected(seen=seen) if phase in RUNNING:
            return failures.suspected(state, seen, now)
        case Rechecked(works=works) if phase is Phase.SERVING:
            return failures.rechecked(state, works, now)
        case DriverReported():
            return _after_the_drivers_word(state, event, now)
        case Examined(report=report, keeps_running=True) if phase in RUNNING:
            return failures.examined(state, report, now, keeps_running=True)
        case Examined(report=report, keeps_running=False) if phase is Phase.EXAMINING:
            return failures.examined(state, report, now)

        case Unkillable(pids=pids) if phase is Phase.CLEARING:
            return state.doing(wording.unkillable(pids), SurveyDevices())
        case Gone() if phase is Phase.CLEARING:
            return engines.wait(state)
        case Unkillable(pids=pids) if phase is Phase.STOPPING:
            return engines.end(state).after(wording.unkillable(pids))
        case Gone() if phase is Phase.STOPPING:
            return engines.end(state)

        case StandbysTurnCame() if state.next_standby == "due":
            return standby.on_its_turn(state)
        case StandbyParked(engine, seconds) if state.standby and engine == state.standby.engine:
            return standby.parked(state, seconds)
        case StandbyLost(engine) if state.standby and engine == state.standby.engine:
            return standby.lost(state, event)
        case StandbyParked(_, seconds) if state.reload_step == "preparing":
            return reload.new_engine_parked(state, seconds, now)
        case StandbyLost():
            return reload.new_engine_lost(state, event, now)

        case DrainAsked():
            return drain.asked(state, event, now)
        case UndrainAsked(command):
            return drain.undrained(state, command)
        case RequestsAwaited(command) if command in state.waiting_drains:
            return drain.requests_awaited(state, event)
        case ReloadAsked():
            return reload.asked(state, event)
        case ReloadChecked(_, checked) if state.reload_step == "checking":
            return reload.checked(state, checked)
        case ReloadRefused(_, reasons) if state.reload_step == "checking":
            return reload.refused(state, *reasons)
        case RequestsAwaited(_, left) if state.reload_step == "finishing":
            return reload.requests_awaited(state, left, now)
        case ReloadCancelled():
            return reload.cancelled(state, now)

        case GatewayReported(report, counts):
            said = [note("The gateway answers again.")] if state.is_gateway_down else []
            record = state.record.counting(counts, state.attempt.engine) if counts else state.record
            return state.doing(*said, gateway=report, is_gateway_down=False, record=record)
        case GatewayLost():
            return _without_the_gateway(state, event)
        case JobFailed(job):
            errors = {**state.record.errors, job: state.record.errors.get(job, 0) + 1}
            return state.doing(record=replace(state.record, errors=errors))
    raise ImpossibleEvent(f"{type(event).__name__} cannot happen in the phase {phase.name}.")


def _role_for(prepared: Prepared) -> Role:
    checked = prepared.checked
    setup = checked.setup
    if setup.options.leader:
        return Follower(setup=setup, book=checked.context.book)
    if not setup.options.may.change_the_launch:
        return Observer(setup=setup, context=checked.context, history=History())
    recovery = RecoveryState.resumed(checked.context, checked.identity, prepared.learned)
    return Leader.of(checked, recovery, prepared.boot)


def _ask_the_role(state: State, event: Event, now: float) -> Transition:
    return engines.following(state, state.role.react(event, now), now)


def _stop(state: State, now: float) -> Transition:
    farewell = state.role.react(StopRequested(), now).actions if state.phase is Phase.SERVING else ()
    return engines.leave(state, Exit.STOPPED, now).after(Message("stopping", wording.STOPPING), *farewell)


def _spawned(state: State, event: Spawned, now: float) -> Transition:
    role = state.role
    from_a_standby = event.was_a_standby and state.setup.options.standby  # A reload parks its engine too.
    said = [wording.starting(event.launch, from_a_standby=from_a_standby)]
    if role.left_out and not state.is_recovering:
        names = ", ".join(role.left_out)
        said.append(
            note(f"Starting without {names}, whose probation has ended. It comes back if its fault does.")
        )
    if role.remedies:
        said.append(wording.degraded(role.remedies, role.setup, is_running=False))
    state = replace(
        state.with_attempt(spawned=event), phase=Phase.STARTING, record=state.record.after_a_spawn(now)
    )
    return _ask_the_role(state, event, now).after(*said)


def _serving(state: State, event: BecameReady, now: float) -> State:
    return replace(
        state.with_attempt(ready=event, ready_at=now),
        phase=Phase.SERVING,
        role=replace(state.role, start_seconds=state.attempt.head_start + event.seconds),
        have_served=state.have_served | {state.attempt.fingerprint},
        seconds_per_prompt_token=event.seconds_per_prompt_token or state.seconds_per_prompt_token,
        record=state.record.with_times(event.time_spent),
    )


def _announcing_readiness(state: State, before: State, now: float) -> Transition:
    """A follower is ready only with its leader, and an outage lasts until a new request would be served."""
    if not views.is_serving(state):
        return (
            state.doing(is_recovering=True)
            if views.is_serving(before) and state.phase is Phase.SERVING
            else state.doing()
        )
    attempt = state.attempt
    assert attempt.ready
    is_new = not views.is_serving(before)
    said = []
    if is_new:
        model_to_try = None if before.role.has_served else attempt.ready.model
        seconds = attempt.ready.seconds + now - attempt.ready_at
        said.append(wording.ready(views.address(state), seconds, model_to_try, state.setup))
    if state.record.down_since is not None and (
        not state.setup.options.gateway or views.gateway_is_open(state)
    ):
        state = replace(state, record=state.record.recovered(now))
        if attempt.replace_after is None:
            seconds = state.record.recovery_seconds[0]
            said.append(Message("recovered", f"Recovered {seconds:.0f} s after the failure."))
    if is_new and state.role.remedies:
        said.append(wording.degraded(state.role.remedies, state.setup, is_running=True))
    return state.doing(*said)


def _after_the_drivers_word(state: State, event: DriverReported, now: float) -> Transition:
    if state.phase in RUNNING and event.defect:
        return failures.suspected(state, Observation(failures.SICK_CARD, event.defect), now)
    if state.phase in RUNNING:
        return state.doing(CheckEngine(state.attempt.engine))
    if state.phase is Phase.EXAMINING or not state.setup.options.may.refuse_a_launch:
        return state.doing()  # The examination asks the driver itself.
    return _ask_the_role(state, event, now)


def _without_the_gateway(state: State, event: GatewayLost) -> Transition:
    texts = {
        "silent": "The gateway does not answer, so the instance is not ready.",
        "frozen": "The gateway has stopped answering, and is killed.",
        "ended": f"The gateway ended ({event.exit_status}), and is replaced.",
    }
    if event.how == "ended":  # The requests on its connections have ended with it.
        lost: dict[int | None, RequestCounts] = {None: RequestCounts(lost=state.gateway.unfinished)}
        state = replace(state, gateway=Report(), record=state.record.counting(lost, state.attempt.engine))
    return state.doing(warning(texts[event.how]), is_gateway_down=True)
