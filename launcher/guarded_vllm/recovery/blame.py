"""Decide about a death that a client's request may have caused.

Many requests that hit one bug are many killers, and not a broken engine. Each killer's one replay tests the
next untried remedy, which is withdrawn if the replay fails too.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from guarded_vllm.errors import Exit
from guarded_vllm.recovery.candidates import RecoveryContext
from guarded_vllm.recovery.evidence import FailureReport, Suspect
from guarded_vllm.recovery.history import AppliedRemedy, History, Streak
from guarded_vllm.recovery.policy import (
    Decision,
    Failure,
    blameless_restart,
    decide,
    open_steps,
    pause_after,
    take,
)
from guarded_vllm.recovery.remedies import Step

_OUT_OF_RAM = ("host-out-of-memory", "oom-killed")


class Death(NamedTuple):
    """A failure with clients' requests in flight, with the history before it."""

    failure: Failure
    before: History
    on_trial: tuple[AppliedRemedy, ...]
    """These remedies were taken for it, and the replay of its requests tests them."""
    earlier: tuple[AppliedRemedy, ...] = ()
    """These were taken for the deaths before it whose suspects have not all been answered."""


class Killer(NamedTuple):
    request: Suspect
    manner: str
    identity: str
    """It is known to crash only this launch."""
    until: float
    """When its quarantine ends. It is 0 once that has happened."""
    cured_by: tuple[Step, ...] = ()
    """It was released because another request passed under these."""


def could_be_a_requests_fault(failure: Failure | FailureReport) -> bool:
    cause = failure.cause
    return failure.served_for is not None and not (failure.defect or cause.from_outside or cause.passing)


def could_strike_a_peer(report: FailureReport) -> bool:
    """A host's fault is that host's own. But one request, such as a long video, can use up any host's RAM."""
    cause = report.cause
    is_the_hosts = cause.category == "host_resources" and cause.signature not in _OUT_OF_RAM
    return could_be_a_requests_fault(report) and not is_the_hosts


def after_a_conviction(
    first: Death, second: Failure, history: History, context: RecoveryContext, false_cures: Collection[Step]
) -> Decision:
    """One request has caused both deaths, so neither counts against the engine."""
    guesses = _unnamed((*first.earlier, *first.on_trial), second, history)
    disproved = [each for each in history.taken if each in guesses or each.step in false_cures]
    pardoned = replace(
        history.finding_futile(disproved),
        streak=Streak() if first.failure.after_stable_service else first.before.streak,
        last_seen={name: at for name, at in first.before.last_seen.items() if name in history.last_seen},
        proven=True,
    )
    how = (
        f"without {', '.join(each.step.name for each in disproved)}, which did not help"
        if disproved
        else "unchanged"
    )
    return Decision(
        pardoned,
        f"One request crashed the engine twice and is now refused. Restarting {how}.",
        pause=pause_after(1, context),
    )


def with_suspects(
    failure: Failure,
    history: History,
    context: RecoveryContext,
    now: float,
    last: Death | None,
    *,
    has_killers: bool,
) -> Decision:
    """`has_killers` says that requests are known to crash the engine in this way."""
    cause = failure.cause
    if has_killers and last and last.failure.cause.manner == cause.manner:
        history = history.finding_futile(_unnamed(last.on_trial, failure, history))
    tried = history.futile.get(cause.signature, ())
    untried = [step for step in open_steps(cause, history, context) if step.name not in tried]
    if has_killers:
        decision = (
            take(untried[0], cause, history, context, now)
            if untried
            else Decision(history, "Restarting unchanged.")
        )
        return blameless_restart(
            failure,
            decision.history,
            context,
            f"Earlier requests crashed the engine with this same error. {decision.reason}",
        )
    decision = _without_giving_up(failure, history, context, now)
    cheap = [step for step in untried if not context.book[step.name].costly]
    # An exception is seldom chance, and the replay is the one occasion to test a remedy against it.
    if (
        cause.category == "engine_bug"
        and cheap
        and not decision.exit_code
        and decision.history.taken == history.taken
    ):
        return take(cheap[0], cause, decision.history, context, now)._replace(pause=decision.pause)
    return decision


def confirming(history: History, passed: Collection[AppliedRemedy]) -> History:
    return replace(
        history,
        taken=tuple(replace(each, confirmed=True) if each in passed else each for each in history.taken),
    )


def _without_giving_up(failure: Failure, history: History, context: RecoveryContext, now: float) -> Decision:
    """The engine passes its trials, so by default these deaths are no step toward giving up."""
    if context.options.was_set("max_restarts"):
        return decide(failure, history, context, now)
    restarts = 0 if failure.after_stable_service else history.streak.restarts
    decision = decide(failure, replace(history, streak=replace(history.streak, restarts=0)), context, now)
    if decision.exit_code == Exit.TRY_LATER:
        return blameless_restart(
            failure, history, context, "Restarting unchanged, because no remedy is left to try."
        )
    return decision._replace(
        history=replace(decision.history, streak=replace(decision.history.streak, restarts=restarts))
    )


def _unnamed(remedies: Collection[AppliedRemedy], failure: Failure, history: History) -> list[AppliedRemedy]:
    """A remedy that the evidence names stays, whatever a replay shows."""
    return [
        each
        for each in remedies
        if each in history.taken and each.is_guess and each.step.name not in failure.cause.names
    ]
