"""The steps of a reload.

While the old engine serves, the new launch is checking, then preparing as a standby, and then the old
engine's requests are finishing. After the change-over it is starting, and if that fails, returning to the old
launch. Where no engine serves, it goes from the checks straight to starting.
"""

from dataclasses import replace

from guarded_vllm.diagnosis.diagnosis import Diagnosis
from guarded_vllm.engine.events import StandbyLost
from guarded_vllm.launch.endpoint import api_keys
from guarded_vllm.launch.hooks import obstacle_to_parking
from guarded_vllm.launch.launch import Launch
from guarded_vllm.lifecycle import engines, standby
from guarded_vllm.lifecycle.actions import AwaitRequests, CheckReload, DiscardStandby, EndCommand, SkipPause
from guarded_vllm.lifecycle.events import CheckedSetup, ReloadAsked
from guarded_vllm.lifecycle.role import Role
from guarded_vllm.lifecycle.state import ENDING, OWN_COMMAND, Phase, Reload, State, Transition
from guarded_vllm.recovery.prevention import gained_and_lost
from guarded_vllm.reporting.wording import (
    Message,
    cause_lines,
    check_warning,
    faults_gained_and_lost,
    note,
    still_overriding,
    warning,
)
from guarded_vllm.state.schemas import Incident, ReloadOutcome

# A rollback is given this multiple of the old launch's last start, and this long to end the new engine.
ROLLBACK_MARGIN = 1.25
TIME_TO_CLEAR = 3.0
BEFORE_THE_CHANGE_OVER = ("checking", "checked", "preparing", "finishing")
FOLLOWS_ITS_LEADER = "This node follows its leader. Run the command on the leader."
IS_STOPPING = "The guard is stopping."
_NO_TIME_LEFT = (
    "Held requests would soon run out of time. If the new launch needs longer, raise --gateway-hold-seconds."
)


def requests_left(count: int | None) -> Message:
    if count is None:
        return warning("The time is up, and the guard cannot tell whether requests are still running.")
    return warning(f"The time is up, and some requests ({count}) are still running.")


def asked(state: State, event: ReloadAsked) -> Transition:
    if refusal := _refusal(state):
        return state.doing(EndCommand(event.command, False, refusal))
    said = note("Reloading. The new launch is being checked.")
    return state.doing(said, CheckReload(event.command, event.words), reload=Reload(event.command))


def replacing_the_engine(state: State, incident: Incident, now: float) -> Transition:
    """Take the steps of a reload up to the change-over. With no other launch, there is no rollback."""
    state = replace(state, reload=Reload(OWN_COMMAND, incident=incident))
    said = note("Replacing the engine, as a reload does.")
    if standby.is_ready_for(state, _new_role(state)):
        return _finishing(state, now).after(said)
    return standby.discarded(state).after(said).then(_preparing, now)


def is_worse_than_the_old_launch(state: State) -> bool:
    """A new launch has given wrong answers. Tell whether a rollback would help."""
    if not (state.reload and state.reload.step == "starting"):
        return False
    return not (state.reload.answers_before and state.reload.answers_before.verdict == "wrong")


def checked(state: State, new: CheckedSetup) -> Transition:
    old = state.setup
    version = new.setup.installation.version
    changes = [f"vLLM {version or 'of unknown version'}"] if version != old.installation.version else []
    changes += state.role.succeeded_by(new).next_launch.differences_from(state.role.running_launch)
    old_keys = api_keys(old.launch)
    new_keys = api_keys(new.setup.launch)
    if new_keys != old_keys:  # Masked, the two look the same.
        changes.append("the API key")
    loses_its_key = old_keys and not new_keys
    kept = [each for each in new.setup.reload_arguments if each in old.reload_arguments]
    faults = faults_gained_and_lost(*gained_and_lost(state.role.known_faults, new.prevention.met))
    return state.with_reload(step="checked", new=new).doing(
        *map(check_warning, new.warnings),
        note(
            "The new launch passes the checks." if changes else "The launch is the same as before.",
            *(f"Change: {each}" for each in changes),
            *faults,
        ),
        *([warning("The new launch has no API key, so it will answer anyone.")] if loses_its_key else []),
        *([still_overriding(kept)] if kept else []),
        *(warning(each) for each in new.setup.notes if each not in old.notes),
        earlier_secrets=state.secrets.union(new.setup.secrets),
    )


def refused(state: State, *reasons: str) -> Transition:
    if state.reload and state.reload.incident:
        return _ended(
            state, warning("The new engine fails to start, so the old one stays.", *reasons), "refused"
        )
    return _ended(state, warning("The reload is refused, and the old launch stays.", *reasons), "refused")


def advanced(state: State, now: float) -> Transition:
    """After every step, move the reload on as far as the state allows."""
    if not state.reload:
        return state.doing()
    if state.phase in ENDING:
        return _ended(state, warning("The reload is given up, because the guard is ending."))
    match state.reload.step:
        case "checked" if state.phase is Phase.SERVING:
            return _preparing(state, now)
        case "checked" if state.phase is not Phase.EXAMINING:  # That failure is the old launch's.
            return _changing_over(state, now).after(
                note("No engine serves, so the new launch is started now.")
            )
        case "finishing" if _is_out_of_time(state):
            return _ended(
                state, warning("The reload is given up, and the old engine serves on.", _NO_TIME_LEFT)
            )
        case "starting" if state.phase is Phase.SERVING:
            return _ended(
                standby.with_its_losses_forgotten(state), note("The reload is done."), outcome="done"
            )
        case "starting" if state.reload.has_time_for_a_rollback and _is_out_of_time(state):
            return _rolled_back(
                state,
                warning("The new launch is still not ready, so the old one is started again.", _NO_TIME_LEFT),
                now,
            )
        case "returning" if state.phase is Phase.SERVING:
            return _ended(state, warning("The reload is rolled back, and the old launch serves again."))
    return state.doing()


def cancelled(state: State, now: float) -> Transition:
    if state.reload_step in BEFORE_THE_CHANGE_OVER:
        return _ended(state, warning("The reload is cancelled, and the old launch stays."))
    if state.reload_step == "starting":
        return _rolled_back(
            state, warning("The reload is cancelled, so the old launch is started again."), now
        )
    return state.doing()


def new_engine_parked(state: State, seconds: float, now: float) -> Transition:
    assert state.reload
    assert state.reload.standby
    state = state.with_reload(standby=replace(state.reload.standby, parked_after=seconds))
    return _finishing(state, now).after(note(f"The new launch is prepared after {seconds:.0f} s."))


def new_engine_lost(state: State, loss: StandbyLost, now: float) -> Transition:
    """A launch that has failed is refused. One that cannot wait beside the old engine follows it."""
    discarding = _without_the_new_engine(state)
    if loss.cause and state.reload_step in BEFORE_THE_CHANGE_OVER:
        return discarding.then(refused, *cause_lines(loss.cause))
    if state.reload_step != "preparing":
        return discarding
    if loss.lacks_ram and state.standby:
        said = note("The RAM does not hold both the standby and the new launch, so a rollback will be cold.")
        return discarding.then(standby.discarded).after(said).then(_preparing, now)
    said = warning(f"The new launch starts only after the old one has ended. {loss.reason}")
    return discarding.after(said).then(_finishing, now)


def requests_awaited(state: State, left: int | None, now: float) -> Transition:
    return _changing_over(state, now).after(*([] if left == 0 else [requests_left(left)]))


def engine_failed(state: State) -> Transition:
    """Recovery comes first. Only the failure of the new launch is the reload's own business."""
    if state.reload_step not in ("preparing", "finishing", "returning"):
        return state.doing()
    return _ended(
        state, warning("The reload is given up, because the old launch has failed and is being recovered.")
    )


def new_launch_failed(state: State, cause: Diagnosis, now: float) -> Transition:
    said = warning("The new launch has failed, so the old one is started again.", *cause_lines(cause))
    return _rolled_back(state, said, now)


def _refusal(state: State) -> str | None:
    launch = state.setup.launch
    obstacles = {
        FOLLOWS_ITS_LEADER: state.setup.options.leader,
        IS_STOPPING: state.phase in ENDING,
        "A reload is under way. Try again once `guarded-vllm status` no longer shows it.": state.reload,
        "The first launch is still being checked. Try again in a moment.": state.phase is Phase.PREPARING,
        "A launch on several nodes cannot be reloaded. Restart the guard on each node.": (
            launch.has_unseen_workers and not launch.uses_ray
        ),
    }
    return next((obstacle for obstacle, is_there in obstacles.items() if is_there), None)


def _new_role(state: State) -> Role:
    """It is made from the role in force each time, so that a `reset` or a release meanwhile holds."""
    assert state.reload
    if incident := state.reload.incident:
        handling = state.role.handle_wrong_answers(incident.cause, incident.at, is_in_service=True)
        return handling.reaction.role if handling else state.role
    assert state.reload.new
    return state.role.succeeded_by(state.reload.new)


def _preparing(state: State, now: float) -> Transition:
    role = _new_role(state)
    if obstacle := obstacle_to_parking(role.setup.launch):
        said = note(f"The new launch starts only after the old one has ended, because {obstacle}.")
        return _finishing(state, now).after(said)
    prepared, (state, actions) = standby.started(state, role)
    said = note("Starting the new launch as far as its devices, while the old one serves.")
    return state.with_reload(step="preparing", standby=prepared).doing(said, *actions)


def _finishing(state: State, now: float) -> Transition:
    assert state.reload
    setup = state.setup
    if not setup.options.gateway:  # The prepared engine has no port, and has only proved the arguments.
        said = warning(
            "The port closes until the new engine is ready, because there is no --gateway.",
            f"Running requests get {setup.launch.shutdown_timeout} s, as --shutdown-timeout says.",
        )
        return _without_the_new_engine(state).after(said).then(_changing_over, now)
    seconds = setup.launch.time_to_finish
    keeps_the_model = _as_clients_see(setup.launch) == _as_clients_see(_new_role(state).setup.launch)
    who = (
        "Running ones that cannot be resumed"
        if keeps_the_model
        else "The model, its name or its context changes, so running ones"
    )
    new_ones = "go to a peer, or are held" if setup.options.gateway_peer else "are held"
    return state.with_reload(step="finishing").doing(
        note(f"New requests {new_ones}. {who} have {seconds:g} s to finish."),
        AwaitRequests(state.reload.command, seconds, "at risk" if keeps_the_model else "running"),
    )


def _as_clients_see(launch: Launch) -> object:
    return launch.model_key, launch.flags.get("served-model-name"), launch.flags.get("max-model-len")


def _changing_over(state: State, now: float) -> Transition:
    assert state.reload
    if state.reload.incident:
        return _replaced(state, state.reload.incident, now)
    was_serving = state.phase is Phase.SERVING
    has_time = was_serving or not _is_out_of_time(state)
    state, ending = _without_a_pause(state, now)
    starting = state.with_reload(
        step="starting",
        previous=state.role,
        have_served_before=state.have_served,
        has_time_for_a_rollback=has_time,
        answers_before=state.answers,
    )
    return starting.doing(
        *ending,
        role=_new_role(state),
        is_recovering=state.is_recovering and not was_serving,
        have_served=frozenset(),  # The same arguments may now meet another vLLM, or other weights.
        answers=None,
    )


def _replaced(state: State, incident: Incident, now: float) -> Transition:
    """From here on it is a recovery like any other, with a full shakedown."""
    assert state.reload
    state = replace(state, role=_new_role(state), standby=state.reload.standby or state.standby, reload=None)
    state, ending = _without_a_pause(state, now)
    record = state.record.opening(replace(incident, at=now), is_restarting=True)
    return state.doing(*ending, record=record, is_recovering=True, have_served=frozenset())


def _rolled_back(state: State, why: Message, now: float) -> Transition:
    assert state.reload
    assert state.reload.previous
    previous = state.reload.previous
    have_served = state.reload.have_served_before
    state = replace(state, answers=state.reload.answers_before)
    state, actions = _without_the_new_engine(state).then(_without_a_pause, now)
    returning = state.with_reload(step="returning", previous=None)
    return returning.doing(why, *actions, role=previous.returning_after(state.role), have_served=have_served)


def _without_a_pause(state: State, now: float) -> Transition:
    """Have the next start come as soon as the devices are free."""
    if state.phase is Phase.WAITING:
        return state.doing(SkipPause())
    if state.phase is not Phase.SERVING:
        return engines.restart(state, 0, now, "kill")  # vLLM ignores SIGTERM while it starts.
    return engines.restart(state, 0, now, "stop" if state.setup.options.gateway else "drain")


def _is_out_of_time(state: State) -> bool:
    """Tell whether the request that has waited longest has only just the time left for a rollback.

    Where the hold is too short for a start and its rollback together, giving up early would save nobody.
    """
    assert state.reload
    old = state.reload.previous or state.role
    hold = old.setup.options.gateway_hold_seconds
    rollback = ROLLBACK_MARGIN * old.start_seconds + TIME_TO_CLEAR
    if not old.start_seconds or hold <= old.start_seconds + rollback:
        return False
    start_ahead = old.start_seconds if state.reload.step == "finishing" else 0
    return hold - state.gateway.longest_present_wait <= start_ahead + rollback


def _without_the_new_engine(state: State) -> Transition:
    if not (state.reload and state.reload.standby):
        return state.doing()
    return state.with_reload(standby=None).doing(DiscardStandby(state.reload.standby.engine))


def _ended(state: State, said: Message, outcome: ReloadOutcome = "given_up") -> Transition:
    assert state.reload
    command = state.reload.command
    record = state.record.after_a_reload("rolled_back" if state.reload.step == "returning" else outcome)
    state, discarding = _without_the_new_engine(state)
    if command == OWN_COMMAND:
        return state.doing(*discarding, said, reload=None)
    return state.doing(*discarding, said, EndCommand(command, outcome == "done"), reload=None, record=record)
