"""The policy decides after a failure whether to restart, and how, or to give up. It is pure."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from guarded_vllm.diagnosis.diagnosis import HOOK_FAILED, Category, Diagnosis
from guarded_vllm.errors import Exit
from guarded_vllm.hardware.vendors import vendor_of
from guarded_vllm.launch.hooks import WITHOUT_THE_HOOK
from guarded_vllm.recovery.candidates import RecoveryContext, candidates
from guarded_vllm.recovery.evidence import Suspect
from guarded_vllm.recovery.history import AppliedRemedy, History, Streak
from guarded_vllm.recovery.probation import restored
from guarded_vllm.recovery.remedies import SAFE_MODE, Step

STABLE_AFTER = 600
DAY = 24 * 3600
SAFE_MODE_BY_RESTART = 3
LONGEST_STREAK_KEPT = 64

CRASHES: tuple[Category, ...] = (
    "kernel_fault",
    "graph_capture",
    "compile",
    "collective",
    "hang",
    "engine_bug",
)
OFTEN_ONE_OFF: tuple[Category, ...] = ("hang", "engine_bug", "unexplained")
SET_UP_WRONG: tuple[Category, ...] = ("config", "model", "install")


@dataclass(frozen=True)
class Failure:
    cause: Diagnosis
    served_for: float | None = None
    """It is None where the engine was never ready."""
    defect: str | None = None
    """The driver's own word that a card needs a person."""
    model_cached: bool = False
    requests_in_flight: int = 0
    lone_suspect: Suspect | None = None
    suspects_manner: str = ""
    """That request was alone on the engine, after being at a death of this manner."""
    has_a_standby: bool = False

    @property
    def after_stable_service(self) -> bool:
        return self.served_for is not None and self.served_for >= STABLE_AFTER


class Decision(NamedTuple):
    history: History
    reason: str
    exit_code: Exit | None = None
    """None means restart."""
    pause: float = 0
    folders_to_move: tuple[str, ...] = ()


def decide(failure: Failure, before: History, context: RecoveryContext, now: float) -> Decision:
    if failure.cause.from_outside and not failure.defect:
        return blameless_restart(
            failure, before, context, "Restarting unchanged, because a signal from outside is nobody's fault."
        )
    if failure.cause.signature == HOOK_FAILED and failure.served_for is None and context.options.gateway:
        return Decision(before, f"Restarting without the hook. {WITHOUT_THE_HOOK}.")
    history = _recorded(failure, before, context, now)
    if failure.defect:
        return Decision(history, f"{failure.defect}.", Exit.HARDWARE)
    if proven_set := restored(history, failure.cause, context, was_stable=failure.after_stable_service):
        returning = [each for each in proven_set.taken if each not in history.taken]
        names = _names(returning)
        is_back = all(each.confirmed for each in returning)
        outcome = "The fault came back" if is_back else "The start failed"
        decision = Decision(proven_set, f"{outcome} without {names}. Restarting with it.")
    elif failure.cause.passing:
        decision = _retry(failure.cause, history, context, now)
    elif failure.cause.category in (*SET_UP_WRONG, "host_resources"):
        decision = _set_up_wrong(failure.cause, history, context, now)
    elif failure.after_stable_service:
        recurring = now - before.last_seen.get(failure.cause.signature, now - 2 * DAY) <= DAY
        decision = _rare_fault(failure.cause, recurring, history, context, now)
    else:
        decision = _climb(failure.cause, history, context, now)
    return decision if decision.exit_code else _within_limits(decision, failure.cause, context)


def blameless_restart(failure: Failure, history: History, context: RecoveryContext, reason: str) -> Decision:
    """The restart backs off, but is no step toward giving up unless the user has set the limit."""
    streak = Streak() if failure.after_stable_service else history.streak
    history = replace(
        history, streak=replace(streak, blameless=min(streak.blameless + 1, LONGEST_STREAK_KEPT))
    )
    # A start that dies in silence may have been killed, but may as well never get further.
    is_doubtful = failure.served_for is None and failure.cause.signature not in ("killed", "frozen")
    if context.options.was_set("max_restarts") or is_doubtful:
        counted = replace(
            history, streak=replace(history.streak, first_cause=_cause_to_name(failure, streak, history))
        )
        return _within_limits(Decision(counted, reason), failure.cause, context)
    return Decision(
        history, reason, pause=pause_after(len(streak.categories) + history.streak.blameless, context)
    )


def pause_after(failures_in_a_row: int, context: RecoveryContext) -> float:
    """Return 0, 1, 2, 4... seconds, or for cards that need a pause, that pause doubled each time."""
    longest = context.options.max_backoff
    failures_in_a_row = min(failures_in_a_row, LONGEST_STREAK_KEPT)
    if shortest := vendor_of(context.launch.platform).shortest_pause:
        return max(shortest, min(longest, shortest * 2.0 ** (failures_in_a_row - 1)))
    return min(longest, 2.0 ** (failures_in_a_row - 2)) if failures_in_a_row > 1 else 0


def _recorded(failure: Failure, history: History, context: RecoveryContext, now: float) -> History:
    cause = failure.cause
    streak = Streak() if failure.after_stable_service else history.streak
    failed_starts = streak.failed_starts
    if failure.served_for is None and not cause.passing:
        failed_starts = tuple(dict.fromkeys((*failed_starts, context.under(history.steps).fingerprint())))
    streak = replace(
        streak,
        categories=(*streak.categories[-LONGEST_STREAK_KEPT:], cause.category),
        first_cause=_cause_to_name(failure, streak, history),
        failed_starts=failed_starts,
    )
    if failure.after_stable_service:
        history = history.ready()  # A headless node has no other proof.
    # A guess under which its fault comes back begins its probation again.
    taken = (
        replace(each, served=0) if each.cause.signature == cause.signature else each for each in history.taken
    )
    return replace(
        history, taken=tuple(taken), streak=streak, last_seen=history.last_seen | {cause.signature: now}
    )


def _cause_to_name(failure: Failure, streak: Streak, history: History) -> Diagnosis:
    """Name the latest cause, unless it is a failed start that says nothing or may be a remedy's fault."""
    category = failure.cause.category
    may_be_a_remedys_fault = category in SET_UP_WRONG and history.taken and not history.proven
    adds_nothing = failure.served_for is None and (category == "unexplained" or may_be_a_remedys_fault)
    return streak.first_cause if streak.first_cause and adds_nothing else failure.cause


def _within_limits(decision: Decision, cause: Diagnosis, context: RecoveryContext) -> Decision:
    streak = decision.history.streak
    if streak.restarts >= context.options.max_restarts:
        hint = _consent_hint(cause, decision.history, context)
        reason = f"vLLM still fails, and --max-restarts {streak.restarts} allows no more restarts.{hint}"
        return Decision(decision.history, reason, Exit.TRY_LATER)
    history = replace(decision.history, streak=replace(streak, restarts=streak.restarts + 1))
    return decision._replace(
        history=history, pause=pause_after(len(streak.categories) + streak.blameless, context)
    )


def _retry(cause: Diagnosis, history: History, context: RecoveryContext, now: float) -> Decision:
    if steps := open_steps(cause, history, context):
        return take(steps[0], cause, history, context, now)
    return Decision(history, "Restarting unchanged, because the cause may go away by itself.")


def _set_up_wrong(cause: Diagnosis, history: History, context: RecoveryContext, now: float) -> Decision:
    if history.proven:
        return Decision(history, "Restarting unchanged, because this launch has served before.")
    if steps := open_steps(cause, history, context):
        return take(steps[0], cause, history, context, now)
    if history.taken and history.streak.restarts == 0:
        reason = f"Starting without {_names(list(history.taken))}, in case a remedy is at fault."
        return Decision(history.without(history.taken), reason)
    if history.taken and cause.category in SET_UP_WRONG:
        return _withdraw(history.taken[-1], history, context, now)
    if history.taken or history.ever_ready:
        return Decision(history, "Restarting unchanged, because no remedy applies.")
    return Decision(
        history, f"No restart can help.{_consent_hint(cause, history, context)}", Exit.NEEDS_A_PERSON
    )


def _rare_fault(
    cause: Diagnosis, recurring: bool, history: History, context: RecoveryContext, now: float
) -> Decision:
    """Hours of full speed are worth more than a rare restart, so each remedy must earn its place alone."""
    # One that was taken again after proving futile is needed for the start itself, and stays.
    tried = history.futile.get(cause.signature, ())
    failed = [
        each
        for each in history.taken
        if each.cause.signature == cause.signature and each.step.name not in tried
    ]
    history = history.finding_futile(failed)
    preface = f"The fault returned under {_names(failed)}, which is withdrawn. " if failed else ""
    steps = [
        step
        for step in open_steps(cause, history, context)
        if step.name not in history.futile.get(cause.signature, ())
    ]
    if cause.category == "unexplained" or (cause.category in OFTEN_ONE_OFF and not recurring):
        return Decision(history, f"{preface}Restarting unchanged, because the engine had been stable.")
    if not recurring and context.options.fallback == "smallest":
        affordable = [
            step for step in steps if step.name in cause.names or not context.book[step.name].costly
        ]
        if steps and not affordable:
            return Decision(
                history,
                f"{preface}Restarting unchanged, because the remedies left would slow the server, "
                "and this fault has come only once in 24 hours.",
            )
        steps = affordable
    if not steps:
        return Decision(history, f"{preface}Restarting at the same speed, because no remedy is left to try.")
    decision = take(steps[0], cause, history, context, now)
    return decision._replace(reason=preface + decision.reason)


def _climb(cause: Diagnosis, history: History, context: RecoveryContext, now: float) -> Decision:
    """The engine is not stable yet, so remedies add up."""
    categories = history.streak.categories
    fallback = context.options.fallback
    steps = open_steps(cause, history, context)
    safe_mode = [step for step in steps if step.name == SAFE_MODE]
    if (
        safe_mode
        and cause.category in CRASHES
        and sum(each in CRASHES for each in categories) >= SAFE_MODE_BY_RESTART
    ):
        return take(safe_mode[0], cause, history, context, now)
    one_off = cause.category == "unexplained" or (cause.category in OFTEN_ONE_OFF and fallback == "smallest")
    has_one_cure = cause.only_these and cause.names
    if one_off and categories.count(cause.category) == 1 and not has_one_cure:
        return Decision(history, "Restarting unchanged, because this is often a one-off.")
    if steps:
        return take(steps[0], cause, history, context, now)
    if culprit := _memory_remedy_behind(cause, history, context):
        return _withdraw(culprit, history, context, now)
    hint = _consent_hint(cause, history, context)
    if history.proven or fallback != "smallest" or cause.category in ("unexplained", "device_lost"):
        why = "as --fallback says" if fallback == "unchanged" else "because no remedy is left to try"
        return Decision(history, f"Restarting unchanged, {why}.{hint}")
    return Decision(history, f"No permitted remedy is left to try.{hint}", Exit.TRY_LATER)


def _withdraw(culprit: AppliedRemedy, history: History, context: RecoveryContext, now: float) -> Decision:
    """The failure is this remedy's fault: go back to its cause, and try the next."""
    history = history.finding_futile([culprit])
    history = replace(
        history, streak=replace(history.streak, withdrawn=(*history.streak.withdrawn, culprit.step.name))
    )
    preface = f"This failure came with {culprit.step.name}, which is withdrawn."
    if steps := open_steps(culprit.cause, history, context):
        decision = take(steps[0], culprit.cause, history, context, now)
        return decision._replace(reason=f"{preface} {decision.reason}")
    if context.under(history.steps).fingerprint() not in history.streak.failed_starts:
        return Decision(history, f"{preface} Restarting without it.")
    hint = _consent_hint(culprit.cause, history, context)
    return Decision(history, f"{preface} No permitted remedy is left to try.{hint}", Exit.TRY_LATER)


def open_steps(cause: Diagnosis, history: History, context: RecoveryContext) -> list[Step]:
    # The memory share moves one way only, so that it cannot swing.
    moved = {*history.streak.withdrawn, *(step.name for step in history.steps)}
    steps = [
        step
        for step in candidates(cause, context.under(history.steps), context)
        if context.permits(step)
        and step.name not in history.streak.withdrawn
        and context.book[step.name].opposes not in moved
        and context.under([*history.steps, step]).fingerprint() not in history.streak.failed_starts
    ]
    # A remedy that computes can be taken again, but after two turns the next gets its chance.
    return sorted(steps, key=lambda step: sum(each.name == step.name for each in history.steps) // 2)


def _memory_remedy_behind(
    cause: Diagnosis, history: History, context: RecoveryContext
) -> AppliedRemedy | None:
    opposite = {"out_of_memory": "kv_cache", "kv_cache": "out_of_memory"}.get(cause.category)
    behind = [
        each
        for each in history.taken
        if each.cause.category == opposite and context.book[each.step.name].memory
    ]
    return behind[-1] if behind else None


def take(step: Step, cause: Diagnosis, history: History, context: RecoveryContext, now: float) -> Decision:
    remedy = context.book[step.name]
    if remedy.moves_the_cache and cause.cache_folders:
        # If a fresh compilation fails as well, the cache was not the cause, so this is not tried again.
        streak = replace(history.streak, withdrawn=(*history.streak.withdrawn, step.name))
        reason = (
            f"Restarting with {' and '.join(cause.cache_folders)} moved aside, in case that cache is damaged."
        )
        return Decision(replace(history, streak=streak), reason, folders_to_move=cause.cache_folders)
    cost = context.book.cost_of(step, context.under(history.steps))
    reason = f"Restarting with {step.name} (cost: {cost})."
    return Decision(history.adding(AppliedRemedy(step, cause, now)), f"{reason} {remedy.reason}".strip())


def _consent_hint(cause: Diagnosis, history: History, context: RecoveryContext) -> str:
    steps = candidates(cause, context.under(history.steps), context)
    wanted = [
        step.name for step in steps if context.needs_consent(step) and step.name not in context.options.deny
    ]
    return (
        f" {wanted[0]} may help, but clients or peers can see it. Enable it with --allow {wanted[0]}."
        if wanted
        else ""
    )


def _names(taken: list[AppliedRemedy]) -> str:
    return " and ".join(dict.fromkeys(each.step.name for each in taken))
