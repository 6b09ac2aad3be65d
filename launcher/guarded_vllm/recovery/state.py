"""All that one run of the guard knows about remedies. Each event gives the next value."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from guarded_vllm.diagnosis.diagnosis import Diagnosis
from guarded_vllm.hardware.devices import Machine
from guarded_vllm.launch.endpoint import is_headless
from guarded_vllm.launch.launch import Launch
from guarded_vllm.recovery import wrong_answers
from guarded_vllm.recovery.blame import (
    Death,
    Killer,
    after_a_conviction,
    confirming,
    could_be_a_requests_fault,
    with_suspects,
)
from guarded_vllm.recovery.candidates import RecoveryContext
from guarded_vllm.recovery.given import GIVEN, with_the_given
from guarded_vllm.recovery.history import AppliedRemedy, History
from guarded_vllm.recovery.inheritance import carried_over
from guarded_vllm.recovery.learned import DefectiveCard, Entry, Learned, worth_remembering
from guarded_vllm.recovery.policy import Decision, Failure, decide, pause_after
from guarded_vllm.recovery.probation import after_service, at_a_planned_start, probation_left, restored
from guarded_vllm.recovery.remedies import Step

MOST_KILLERS = 500
NO_SPECULATION = Step("no-speculation")


class Response(NamedTuple):
    """What is done about one failure."""

    decision: Decision
    remedies: tuple[str, ...]
    """The remedies that are newly taken."""
    last: Launch
    following: Launch
    has_suspects: bool = False
    killer: Killer | None = None


@dataclass(frozen=True)
class RecoveryState:
    context: RecoveryContext
    identity: str
    learned: Learned
    """What remedies.json should hold."""
    history: History
    """Its remedies are those of the running engine, so the policy judges a launch that really ran."""
    to_add: tuple[AppliedRemedy, ...] = ()
    to_forget: tuple[AppliedRemedy, ...] = ()
    """With `to_add`, the changes that wait for the next start."""
    defers_changes: bool = False
    """The next start is a standby as it is, or a rollback, so those changes wait for the start after it."""
    given_up_on: tuple[str, ...] = ()
    deaths: dict[str, Death] = field(default_factory=dict)
    """For each manner of death, the last one that a request may have caused."""
    killers: tuple[Killer, ...] = ()
    cured: tuple[Killer, ...] = ()
    inherited: tuple[AppliedRemedy, ...] = ()
    """These remedies came from the launch that a reload replaced."""
    serving_since: float | None = None
    """The service from this time on is not counted toward probation yet."""

    @classmethod
    def resumed(cls, context: RecoveryContext, identity: str, learned: Learned) -> Self:
        model = context.launch.masked().text("model") or ""
        context = replace(
            context,
            served_length=learned.served_lengths.get(model, 0),
            earlier_cures=learned.cures_from_elsewhere(identity),
        )
        entry = learned.entries.get(identity, Entry())
        history = entry.resumed(context)
        if entry.gave_up_at is None:  # After giving up, a start is still part of the recovery.
            history = at_a_planned_start(history, context)
        return cls(
            context, identity, learned, with_the_given(history, context), given_up_on=entry.given_up_on
        )

    @property
    def entry(self) -> Entry:
        return self.learned.entries.get(self.identity, Entry())

    @property
    def next_history(self) -> History:
        history = self.history.without(self.to_forget)
        added = tuple(each for each in self.to_add if each.step not in history.steps)
        return replace(history, taken=(*history.taken, *added))

    @property
    def next_launch(self) -> Launch:
        return self.context.under(self.next_history.steps)

    @property
    def next_probation_end(self) -> float | None:
        """Return the seconds of service until the next guess ends its probation."""
        return min(
            filter(None, (probation_left(each, self.context) for each in self.history.taken)), default=None
        )

    def defect_from_last_run(self, boot: str, machine: Machine, in_use: Machine) -> str | None:
        """A card that ended the last run is left alone until it reports healthy, or until a reboot."""
        card = self.learned.sick_card
        if card is None or card.boot != boot:
            return None
        if in_use.defect:
            return card.sickness
        fewer = f"{card.sickness}. To go on with fewer cards, run `guarded-vllm reset`"
        return fewer if len(machine.devices) < card.cards else None

    def pause_left_from_last_run(self, now: float) -> float:
        if self.entry.gave_up_at is None:
            return 0
        pause = pause_after(len(self.history.streak.categories), self.context)
        return max(0, min(pause, pause - (now - self.entry.gave_up_at)))

    def with_defect(self, card: DefectiveCard | None) -> Self:
        return replace(self, learned=replace(self.learned, sick_card=card))

    @property
    def quarantined(self) -> tuple[Killer, ...]:
        return tuple(each for each in self.killers if each.until and each.identity == self.identity)

    def succeeded_by(self, context: RecoveryContext, identity: str, *, keeps_remedies: bool) -> Self:
        """Return the state of the launch that a reload puts in this one's place."""
        new = self.resumed(context, identity, self.learned)
        have_served = [each.step for each in self.entry.learned] if keeps_remedies else []
        # What the new launch has learned for itself, for or against a remedy, comes first.
        known = {each.step.name for each in (*new.history.taken, *new.history.left_out)}
        known.update(*new.history.futile.values())
        offered = (
            each
            for each in self.next_history.taken
            if each.step in have_served and each.step.name not in known
        )
        inherited = tuple(
            replace(each, step=new.context.step(each.step.name, each.step.number))
            for each in carried_over(offered, self.context, new.context)
        )
        history = replace(
            new.history, taken=(*new.history.taken, *inherited), ever_ready=self.history.ever_ready
        )
        if new.entry.is_inherited:
            inherited = history.taken
        return replace(new, history=history, inherited=inherited, killers=self.killers)

    def returning_after(self, failed: "RecoveryState") -> Self:
        """Take over again from a reload that has failed, with any `reset` or release that came meanwhile."""
        state = self.after_reset(self.learned, failed.learned)
        return replace(state, killers=failed.killers, defers_changes=True)

    def knows_the_cure_for(self, cause: Diagnosis) -> bool:
        """A new launch may need a remedy that the old one had, or that probation has just left out."""
        is_untried = all(each.cause.signature != cause.signature for each in self.history.taken)
        was_left_out = restored(self.history, cause, self.context, was_stable=False) is not None
        return was_left_out or (is_untried and cause.signature in self.context.earlier_cures)

    def starting(self) -> Self:
        if self.defers_changes:
            return replace(self, defers_changes=False)
        return replace(self, history=self.next_history, to_add=(), to_forget=())

    def counting_service(self, now: float, *, goes_on: bool) -> Self:
        if self.serving_since is None:
            return self
        history = after_service(self.history, max(0, now - self.serving_since))
        state = replace(self, history=history, serving_since=now if goes_on else None)
        return state._learning() if self.next_probation_end is not None else state

    def after_ready(self, context_length: int | None, now: float) -> Self:
        own_killers = tuple(each for each in self.killers if each.identity == self.identity)
        state = replace(self, serving_since=now, killers=own_killers)
        if not is_headless(self.context.launch):  # There, ready only means that it runs.
            state = replace(state, history=state.history.ready())
        if context_length:
            lengths = state.learned.served_lengths | {
                self.context.launch.masked().text("model") or "": context_length
            }
            context = replace(state.context, served_length=context_length)
            state = replace(state, context=context, learned=replace(state.learned, served_lengths=lengths))
        return state._learning()

    def after_useless_speculation(self, figures: str, now: float, *, serving: bool) -> Self | None:
        """Drop speculation from the next start. Return None where that is not permitted."""
        if not self.context.permits(NO_SPECULATION):
            return None
        remedy = AppliedRemedy(
            NO_SPECULATION,
            Diagnosis("none", "useless-speculation", evidence=figures, names=(NO_SPECULATION.name,)),
            now,
        )
        state = replace(self, to_add=(*self.to_add, remedy))
        return state._learning() if serving else state

    def after_wrong_answers(
        self, cause: Diagnosis, now: float, *, is_in_service: bool
    ) -> tuple[Self, Response] | None:
        """Return None where this engine is to serve on. Otherwise the changes wait for the next start."""
        context = self.context
        before = self.history
        decision = wrong_answers.decide(
            cause, self.next_history, self.entry.learned, context, now, is_in_service=is_in_service
        )
        if not decision:
            return None
        wanted = decision.history
        state = replace(
            self,
            history=replace(wanted, taken=before.taken),
            to_add=tuple(each for each in wanted.taken if each not in before.taken),
            to_forget=tuple(each for each in before.taken if each not in wanted.taken),
        )
        decision = decision._replace(pause=pause_after(1, context))
        added = tuple(each.step.name for each in state.to_add)
        return state._storing(), Response(decision, added, context.under(before.steps), state.next_launch)

    def after_reset(self, before: Learned, after: Learned) -> Self:
        """Follow a change that `reset` made to remedies.json."""
        old, new = (each.entries.get(self.identity, Entry()) for each in (before, after))
        # Until a new launch has served, what it has inherited is filed only under the old one.
        inherited = {each.step.name for each in self.inherited} & (before.remedies - after.remedies)
        names = (old.remedies - new.remedies) | inherited
        history = self.history
        entry = self.entry
        if self.identity not in after.entries:
            history = replace(history, futile={}, last_seen={})
            entry = Entry()
        for name in names:
            entry = entry.forgetting(name)
        return replace(
            self,
            learned=replace(after, served_lengths=self.learned.served_lengths).storing(self.identity, entry),
            context=replace(self.context, earlier_cures=after.cures_from_elsewhere(self.identity)),
            history=history.forgetting_left_out(*names),
            to_add=tuple(each for each in self.to_add if each.step.name not in names),
            to_forget=(*self.to_forget, *(each for each in history.taken if each.step.name in names)),
        )

    def after_failure(self, failure: Failure, now: float) -> tuple[Self, Response]:
        is_its_fault = failure.served_for is None and not (failure.defect or failure.cause.from_outside)
        if (
            is_its_fault
            and wrong_answers.on_trial(self.next_history, self.entry.learned)
            and (withdrawal := self.after_wrong_answers(failure.cause, now, is_in_service=False))
        ):
            return withdrawal
        context = replace(self.context, model_cached=failure.model_cached)
        before = self.history
        manner = failure.cause.manner
        state = self
        killer = None
        first = self.deaths.get(manner)
        has_suspects = failure.requests_in_flight > 0 and could_be_a_requests_fault(failure)
        suspect = failure.lone_suspect
        if has_suspects and first and suspect and failure.suspects_manner == manner:
            cures = [
                step for each in self.cured if each.request.hash == suspect.hash for step in each.cured_by
            ]
            decision = after_a_conviction(first, failure, before, context, cures)
            killer = Killer(suspect, manner, self.identity, now + context.options.gateway_quarantine_seconds)
            state = replace(
                self,
                killers=(*self.killers[-MOST_KILLERS:], killer),
                to_add=tuple(
                    each for each in self.to_add if not (each.is_guess and each.cause.manner == manner)
                ),
                deaths=self.deaths | {manner: first._replace(on_trial=(), earlier=())},
            )
        elif has_suspects:
            known = any(each.manner == manner for each in self.killers)
            decision = with_suspects(failure, before, context, now, first, has_killers=known)
            on_trial = tuple(each for each in decision.history.taken if each not in before.taken)
            earlier = (*first.earlier, *first.on_trial) if first and not failure.after_stable_service else ()
            death = Death(failure, before, on_trial, tuple(each for each in earlier if each in before.taken))
            state = replace(self, deaths=self.deaths | {manner: death})
        else:
            decision = decide(failure, before, context, now)
        state = replace(state, history=decision.history)
        after = before if decision.exit_code else state.next_history
        if failure.has_a_standby and failure.after_stable_service and not decision.exit_code:
            state, decision = state._with_the_standby(self.next_history.taken, decision, manner)
            after = state.history
        response = Response(
            decision,
            tuple(each.step.name for each in after.taken if each not in before.taken),
            context.under(before.steps),
            context.under(after.steps),
            has_suspects,
            killer,
        )
        return state._storing(gave_up_at=now if decision.exit_code else None), response

    def _with_the_standby(
        self, prepared: tuple[AppliedRemedy, ...], decision: Decision, manner: str
    ) -> tuple[Self, Decision]:
        """A ready standby comes first. What was decided goes into the next one, for the fault's return."""
        wanted = self.next_history
        to_add = tuple(each for each in wanted.taken if all(each.step != other.step for other in prepared))
        to_forget = tuple(each for each in prepared if each.step not in wanted.steps)
        if not (to_add or to_forget):
            return replace(self, history=wanted, to_add=(), to_forget=()), decision
        changes = [
            *(f"with {each.step.name}" for each in to_add),
            *(f"without {each.step.name}" for each in to_forget),
        ]
        reason = (
            "Restarting from the standby as it is, because the engine had been stable. "
            f"The next standby is prepared {' and '.join(changes)}."
        )
        untested = {manner: self.deaths[manner]._replace(on_trial=())} if manner in self.deaths else {}
        state = replace(
            self,
            history=replace(wanted, taken=prepared),
            to_add=to_add,
            to_forget=to_forget,
            defers_changes=True,
            deaths=self.deaths | untested,
        )
        return state, decision._replace(reason=reason)

    def after_suspects_passed(self, manner: str) -> tuple[Self, tuple[str, ...]]:
        """Every suspect of a death has been answered since. Also return the remedies so confirmed."""
        death = self.deaths.get(manner)
        has_killers = any(each.manner == manner for each in self.killers)
        # Where no killer is known, the death may have been chance or load, which proves no costly remedy.
        passed = [
            each
            for each in (death.on_trial if death else ())
            if each in self.history.taken and (has_killers or not self.context.book[each.step.name].costly)
        ]
        settled = {manner: death._replace(on_trial=(), earlier=())} if death else {}
        state = replace(self, deaths=self.deaths | settled)
        if not passed:
            return state, ()
        steps = tuple(each.step for each in passed)
        cured = (each._replace(cured_by=steps) for each in self.killers if each.manner == manner)
        state = replace(
            state,
            history=confirming(self.history, passed),
            killers=tuple(each for each in self.killers if each.manner != manner),
            cured=(*self.cured, *cured)[-MOST_KILLERS:],
        )
        return state._learning(), tuple(step.name for step in steps)

    def releasing(self, body_hash: str) -> Self:
        return replace(
            self,
            killers=tuple(
                each._replace(until=0) if each.request.hash == body_hash else each for each in self.killers
            ),
        )

    @property
    def _history_to_keep(self) -> History:
        """A costly remedy that only a killer's replay was to test is not kept until that has passed.

        Nor is one that only --remedy gave.
        """
        known = (
            death
            for manner, death in self.deaths.items()
            if any(each.manner == manner for each in self.killers)
        )
        untested = [
            each
            for death in known
            for each in death.on_trial
            if each.is_guess and self.context.book[each.step.name].costly
        ]
        return self.next_history.without(
            [*untested, *(each for each in self.next_history.taken if each.cause == GIVEN)]
        )

    def _learning(self) -> Self:
        """Remember the remedies under which the engine serves."""
        history = self._history_to_keep
        context = self.context
        # This launch failed in the last run and works now, so someone fixed it. Do not credit the remedies.
        if self.next_launch.fingerprint() in self.given_up_on:
            return self._storing()
        # The remedies that this run may not use were left aside, not outgrown.
        unused = tuple(each for each in self.entry.learned if not context.permits(each.step))
        return self._with_entry(Entry((*unused, *worth_remembering(history, context)), history))

    def _storing(self, gave_up_at: float | None = None) -> Self:
        """Store the history. What was learned stays, less what has been found futile since."""
        history = self._history_to_keep
        confirmed = {each.step: each for each in history.taken if each.confirmed}
        kept = (
            each
            for each in self.entry.learned
            if each in history.taken or each.step.name not in history.futile.get(each.cause.signature, ())
        )
        learned = (*(each for each in kept if each.step not in confirmed), *confirmed.values())
        lasting = replace(history, taken=worth_remembering(history, self.context))
        return self._with_entry(Entry(learned, lasting, gave_up_at))

    def _with_entry(self, entry: Entry) -> Self:
        history = entry.history
        remedies = (*entry.learned, *history.taken, *history.left_out)
        has_its_own = (
            entry.gave_up_at or history.futile or any(each not in self.inherited for each in remedies)
        )
        entry = replace(entry, is_inherited=not has_its_own)
        return replace(self, learned=self.learned.storing(self.identity, entry))
