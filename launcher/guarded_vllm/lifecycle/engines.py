"""The steps that start an engine, replace it, and end the last one."""

from dataclasses import replace

from guarded_vllm.engine.events import Ending, Trials
from guarded_vllm.errors import Exit
from guarded_vllm.launch.evaluation import has_trait
from guarded_vllm.lifecycle import standby
from guarded_vllm.lifecycle.actions import EndEngine, StartEngine, Wait
from guarded_vllm.lifecycle.role import GiveUp, Reaction, Restart
from guarded_vllm.lifecycle.state import RUNNING, WITHOUT_ENGINE, Attempt, Phase, State, Transition
from guarded_vllm.reporting import wording
from guarded_vllm.reporting.wording import Message, note


def following(state: State, reaction: Reaction, now: float) -> Transition:
    """Do what the role has decided."""
    state = replace(state, role=reaction.role)
    match reaction.then:
        case GiveUp() as reason:
            transition = give_up(state, reason, now)
        case Restart(pause):
            is_recovering = state.is_recovering or (state.phase in RUNNING and not state.reload)
            transition = restart(replace(state, is_recovering=is_recovering), pause, now)
        case None:
            transition = start(state, now) if state.phase is Phase.IDLE else state.doing()
    return transition.after(*reaction.actions)


def wait(state: State) -> Transition:
    said = [note(f"Waiting {state.pause:.3g} s before the next start.")] if state.pause else []
    return state.doing(*said, Wait(state.pause), phase=Phase.WAITING)


def start(state: State, now: float) -> Transition:
    role, launch, actions = state.role.next_start(now)
    if launch is None:
        said = [] if state.phase is Phase.IDLE else [note("Waiting for the leader's next attempt.")]
        return state.doing(*said, role=role, phase=Phase.IDLE)
    prepared, (state, discarding) = standby.taken_for(replace(state, role=role), launch)
    attempt = Attempt(
        prepared.engine if prepared else state.engines_numbered + 1,
        launch.fingerprint(),
        tuple(each.name for each in role.remedies),
        head_start=(prepared and prepared.parked_after) or 0,
    )
    trials = Trials(
        are_brief=attempt.fingerprint in state.have_served or not role.setup.options.may.send_hard_trials,
        try_the_hook=role.hook == "untried",
        lost_its_weights=role.has_served and bool(has_trait("gets-its-weights-from-a-trainer", launch)),
        seconds_per_prompt_token=state.seconds_per_prompt_token,
        copying=state.copying.by_model,
    )
    return state.doing(
        *actions,
        *discarding,
        StartEngine(attempt.engine, launch, role.setup, role.hook != "off", trials),
        phase=Phase.SPAWNING,
        attempt=attempt,
        engines_numbered=max(attempt.engine, state.engines_numbered),
    )


def out_of_service(state: State, now: float) -> State:
    """From here on the engine gets no request, and its events are late."""
    if state.phase is Phase.SERVING:
        state = replace(state, record=replace(state.record, outage=state.attempt.engine), last_crash=None)
    return replace(state.with_attempt(spawned=None), role=state.role.without_an_engine(now))


def restart(state: State, pause: float, now: float, ending: Ending = "stop") -> Transition:
    state = replace(state, pause=pause)
    if state.phase in WITHOUT_ENGINE:
        return wait(state)
    if state.phase is Phase.CLEARING:
        return state.doing()
    ending = "kill" if state.phase is Phase.EXAMINING else ending
    state = out_of_service(_ended_on_purpose(state), now)
    return state.doing(EndEngine(state.attempt.engine, ending), phase=Phase.CLEARING)


def give_up(state: State, reason: GiveUp, now: float) -> Transition:
    said = wording.gave_up(
        reason.exit_code, reason.reason, *wording.cause_lines(reason.cause), *reason.details
    )
    record = replace(state.record.closed("gave up"), last_cause=reason.cause or state.record.last_cause)
    return leave(replace(state, record=record, last_words=said), reason.exit_code, now).after(said)


def leave(state: State, exit_code: Exit, now: float) -> Transition:
    """A serving engine stays in service until it has gone, so that its requests can finish."""
    state = replace(state, exit_code=exit_code, role=state.role.without_an_engine(now))
    if state.phase in WITHOUT_ENGINE:
        return end(state)
    if state.phase is Phase.CLEARING:
        return state.doing(phase=Phase.STOPPING)
    endings: dict[Phase, Ending] = {Phase.SERVING: "drain", Phase.EXAMINING: "kill"}
    return _ended_on_purpose(state).doing(
        EndEngine(state.attempt.engine, endings.get(state.phase, "stop")), phase=Phase.STOPPING
    )


def end(state: State) -> Transition:
    said = [] if state.exit_code else [Message("stopped", "Stopped.")]
    return state.doing(*said, phase=Phase.ENDED, record=state.record.closed("stopped"))


def _ended_on_purpose(state: State) -> State:
    is_sound = state.phase is Phase.SERVING and not state.attempt.suspicion
    return replace(state, blameless_end=state.attempt.engine) if is_sound else state
