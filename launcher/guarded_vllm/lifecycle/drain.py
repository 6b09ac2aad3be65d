"""The steps of `drain` and `undrain`. Being drained is the same in every phase, and outlasts a restart."""

from dataclasses import replace

from guarded_vllm.lifecycle import reload
from guarded_vllm.lifecycle.actions import AwaitRequests, EndCommand, RecheckEngine
from guarded_vllm.lifecycle.events import DrainAsked, RequestsAwaited
from guarded_vllm.lifecycle.state import Phase, State, Transition
from guarded_vllm.reporting.wording import note


def asked(state: State, event: DrainAsked, now: float) -> Transition:
    if refusal := _refusal(state):
        return state.doing(EndCommand(event.command, False, refusal))
    # The engine that still serves is the quickest way to finish the requests that a reload holds.
    cancels = event.before_a_stop and state.reload_step in reload.BEFORE_THE_CHANGE_OVER
    state, cancelling = reload.cancelled(state, now) if cancels else state.doing()
    is_stopping = state.phase is Phase.STOPPING
    seconds = state.setup.launch.shutdown_timeout if is_stopping else state.setup.launch.time_to_finish
    options = state.setup.options
    how = "New requests go to a peer, or get 503" if options.gateway_peer else "New requests get 503"
    how = how if options.gateway else "Without --gateway, vLLM still takes new requests"
    return state.doing(
        *cancelling,
        note(
            f"The instance is out of rotation, and not ready. {how}.",
            f"Running requests have {seconds:g} s to finish. A longer --shutdown-timeout raises that.",
        ),
        AwaitRequests(event.command, seconds, "unfinished"),
        is_drained=True,
        record=replace(state.record, drains=state.record.drains + (not state.is_drained)),
        waiting_drains=(*state.waiting_drains, event.command),
    )


def requests_awaited(state: State, event: RequestsAwaited) -> Transition:
    said = note("No request is left.") if event.left == 0 else reload.requests_left(event.left)
    others = tuple(each for each in state.waiting_drains if each != event.command)
    return state.doing(said, EndCommand(event.command, event.left == 0), waiting_drains=others)


def undrained(state: State, command: int) -> Transition:
    if refusal := _refusal(state):
        return state.doing(EndCommand(command, False, refusal))
    is_in_doubt = state.is_drained and state.phase is Phase.SERVING and state.attempt.suspicion
    failing = ", so the drain that was waiting has failed" if state.waiting_drains else ""
    state, giving_up = given_up(state)
    return state.doing(
        *([RecheckEngine(state.attempt.engine)] if is_in_doubt else []),
        EndCommand(command, True),
        is_drained=False,
    ).after(note(f"The instance is back in rotation{failing}."), *giving_up)


def given_up(state: State) -> Transition:
    """Fail the drains that still wait."""
    return state.doing(*(EndCommand(each, False) for each in state.waiting_drains), waiting_drains=())


def _refusal(state: State) -> str | None:
    if state.setup.options.leader:
        return reload.FOLLOWS_ITS_LEADER
    return reload.IS_STOPPING if state.phase is Phase.ENDED else None
