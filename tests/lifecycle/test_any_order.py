"""Failures, commands and timers in any order. After each step the views agree with each other and the state."""

from collections import Counter
from dataclasses import replace
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st
from support.builders import cause
from support.guard import ILLEGAL_ACCESS, SAMPLER_FAULT
from support.world import BOOK, DIED, NOBODY, World, alone, follower, in_flight, leader

from guarded_vllm.cluster.reports import LeaderStatus
from guarded_vllm.diagnosis.diagnosis import Diagnosis
from guarded_vllm.diagnosis.run import Observation
from guarded_vllm.engine import events as engine
from guarded_vllm.errors import Exit
from guarded_vllm.gateway.wire import Report
from guarded_vllm.lifecycle import actions, events
from guarded_vllm.lifecycle.state import OWN_COMMAND, RUNNING, Phase
from guarded_vllm.recovery.evidence import FailureReport
from guarded_vllm.recovery.remedies import Step
from guarded_vllm.state.schemas import RequestCounts

ILLEGAL = cause(ILLEGAL_ACCESS)
CAUSES = [ILLEGAL, ILLEGAL, cause(SAMPLER_FAULT), *(Diagnosis(each, each) for each in ("hang", "config"))]
CLIENTS = [NOBODY, in_flight(3), alone("killer", ILLEGAL)]
BEGINNINGS = [
    leader(standby=True, gateway=True),
    leader(gateway=True, gateway_hold_seconds=60),
    leader("""--speculative-config '{"method": "mtp"}'"""),
    leader(observe=True, gateway=True),
    follower(),
]


class Chaos(World):
    """Each move does one thing that could happen now, and nothing where it could not."""

    def __init__(self, prepared):
        super().__init__(prepared)
        self.counted = Counter()
        self.is_drained = False
        self.reset_remedies = set()
        self.released = False

    def send(self, event):
        asked = super().send(event)
        was_taken = not any(isinstance(each, actions.EndCommand) and each.refusal for each in asked)
        if isinstance(event, events.DrainAsked | events.UndrainAsked) and was_taken:
            self.is_drained = isinstance(event, events.DrainAsked)
        if isinstance(event, engine.Examined):  # A failure may teach anew what was reset or released.
            self.reset_remedies = set()
            self.released = False
        if isinstance(event, engine.SpeculationUseless | engine.AnswersChecked | events.SuspectsPassed):
            self.reset_remedies = set()
        assert_the_views_agree(self)
        return asked

    def deliver(self, pick):
        if not self.owed:
            return
        event = self.owed[pick % len(self.owed)]
        if isinstance(event, engine.EngineEvent):  # The events of one engine keep their order.
            event = next(each for each in self.owed if getattr(each, "engine", None) == event.engine)
        self.owed.remove(event)
        match event:
            case engine.Examined():
                served_for = 5 if self.state.attempt.ready else None
                failure = FailureReport(
                    self.state.role.running_launch, CAUSES[pick % 5], self.now, served_for
                )
                event = replace(event, report=failure)
                self.send(events.GatewayReported(CLIENTS[pick % 3]._replace(engine=event.engine)))
            case engine.Spawned() if pick == 14:
                event = engine.SpawnFailed(event.engine, "It is gone.", Exit.NEEDS_A_PERSON)
            case engine.StandbyParked() if pick > 10:
                event = engine.StandbyLost(
                    event.engine, "No.", CAUSES[0] if pick == 11 else None, pick == 12, pick == 13
                )
            case engine.Rechecked():
                event = replace(event, works=pick % 2)
            case events.ReloadChecked() if pick == 14:
                event = events.ReloadRefused(event.command, ("No.",))
            case events.RequestsAwaited():
                event = replace(event, left=(0, 0, 2, None)[pick % 4])
        self.send(event)

    def settle_all(self, pick):
        for _ in range(8):
            self.deliver(pick % 10)

    def become_ready(self, pick):
        if self.state.phase is Phase.STARTING:
            self.send(engine.BecameReady(self.engine, 1, engine.ServedModel()))
            if pick % 3:
                self.hear_the_gateway(is_open=True)

    def misbehave(self, pick):
        number = self.engine - (pick == 0)
        signs = [
            engine.Exited(number, DIED),
            engine.Exited(number, DIED),
            engine.Suspected(number, Observation("stalled", "It is still.")),
            engine.SpeculationUseless(number, "figures"),
            engine.RestChanged(number, "paused"),
        ]
        if self.state.phase in (*RUNNING, Phase.EXAMINING, Phase.CLEARING, Phase.STOPPING):
            self.send(signs[pick % 5])

    def hear_of_the_answers(self, pick):
        if self.state.phase in RUNNING and not self.state.setup.options.leader:
            self.now += 60 * (pick % 2)
            self.answer(*[("wrong", "cold"), ("wrong", "cached"), ("passed",), ("unjudged",)][pick % 6 % 4])

    def command(self, pick):
        kind, *fields = [
            (events.DrainAsked, False),
            (events.DrainAsked, True),
            (events.UndrainAsked,),
            (events.ReloadAsked, ()),
            (events.ReloadAsked, ("--seed", str(pick))),
            (events.VerifyAsked,),
        ][pick % 6]
        self.ask(kind, *fields)

    def reload_on(self, pick):
        self.ask(events.ReloadAsked, ("--seed", str(pick)))
        for _ in range(pick % 6):
            self.deliver(0)

    def cancel(self, pick):
        self.send(events.ReloadCancelled(len(self.commands) - pick % 2))

    def forget(self, pick):
        if self.stored and pick % 2 and self.state.phase is not Phase.ENDED:
            names = self.stored.remedies
            self.reset()
            self.reset_remedies = names
        elif self.state.phase is not Phase.ENDED:
            self.send(events.QuarantineEnded("killer"))
            self.released = True

    def fire_a_timer(self, pick):
        timer = self.timers.pop(pick % len(self.timers)) if self.timers else None
        if timer and not (isinstance(timer, engine.EngineEvent) and timer.engine not in self.engines):
            self.send(timer)

    def hear_from_the_gateway(self, pick):
        if not self.state.setup.options.gateway:
            return
        if pick == 0:
            self.send(events.GatewayLost("silent"))
            return
        self.counted["lost"] += pick % 2
        counts = {(None, self.state.record.outage, self.engine)[pick % 3]: RequestCounts(lost=pick % 2)}
        self.send(
            events.GatewayReported(Report(self.engine, pick % 4 > 0, longest_present_wait=4 * pick), counts)
        )

    def hear_from_elsewhere(self, pick):
        news = [
            LeaderStatus("starting", f"attempt-{self.engine}"),
            LeaderStatus("serving", f"attempt-{self.engine - 1}"),
            LeaderStatus("recovering", None),
            events.DriverReported(None),
            events.SuspectsPassed(ILLEGAL.manner),
            events.JobFailed("A job"),
            *(engine.StandbyLost(each, "It has no room.") for each in self.standbys),
        ]
        self.send(events.DriverReported("It needs a reset") if pick == 14 else news[pick % len(news)])


def assert_the_views_agree(world):
    state = world.state
    status = world.status
    instructions = world.instructions
    has_a_gateway = state.setup.options.gateway

    # Ready means that a new request is served now.
    would_admit = instructions.target and not (
        instructions.closed_because or instructions.is_drained or instructions.holds_new_requests
    )
    if status.is_ready:
        assert would_admit
        assert state.phase is Phase.SERVING
    elif would_admit and not state.setup.options.leader:
        assert has_a_gateway
        assert state.is_gateway_down or not (state.gateway.is_open and state.gateway.engine == world.engine)
    if state.reload_step == "finishing":
        assert not would_admit
    if not status.drained and state.phase is not Phase.PREPARING:  # The timing begins with the first step.
        assert (status.unready_since is None) == status.is_ready

    # Requests go only to the engine that has the devices, and only once it is proven.
    if instructions.target:
        assert instructions.target.engine == world.engine
        assert state.phase in (Phase.SERVING, Phase.STOPPING, Phase.ENDED)
        assert state.attempt.ready
    assert (status.vllm_pid is not None) == (status.attempt is not None)
    assert (status.vllm_pid == world.engine) == (state.phase in RUNNING) or state.phase is Phase.STOPPING
    assert bool(instructions.closed_because) == (status.state in ("stopping", "stopped", "failed"))

    # Each of these facts has one home.
    assert status.drained == instructions.is_drained == world.is_drained
    assert (status.standby != "none") == bool(world.standbys)
    assert instructions.quarantined == {each.request.hash for each in state.role.quarantined}
    assert not (world.released and instructions.quarantined)
    assert not (world.stored and world.reset_remedies & world.stored.remedies)
    if state.phase in RUNNING:
        steps = [remedy_step(each) for each in status.remedies]
        assert BOOK.applied(state.setup.launch, steps).same_as(world.launch)
    if has_a_gateway:
        assert status.requests.lost == world.counted["lost"]
        assert sum(each.requests.lost for each in world.incidents) <= status.requests.lost
    assert status.restarts <= len(world.said(kind="failure") + world.said(kind="wrong_answers"))
    assert len({each.id for each in world.incidents}) == len(world.incidents)

    # Every command ends exactly once.
    ended = [each.command for each in world.done if isinstance(each, actions.EndCommand)]
    waiting = [
        *state.waiting_drains,
        *state.verifications,
        *([state.reload.command] if status.reloading else []),
    ]
    assert sorted(ended + [each for each in waiting if each != OWN_COMMAND]) == world.commands


def remedy_step(remedy):
    return Step(remedy.name, remedy.number, remedy.omitting)


MOVES = [
    *[Chaos.deliver] * 4,
    *[Chaos.settle_all, Chaos.become_ready] * 3,
    *[Chaos.misbehave, Chaos.command, Chaos.reload_on, Chaos.hear_of_the_answers] * 2,
    Chaos.cancel,
    Chaos.forget,
    Chaos.fire_a_timer,
    Chaos.hear_from_the_gateway,
    Chaos.hear_from_elsewhere,
]


@settings(max_examples=250)
@given(st.sampled_from(BEGINNINGS), st.integers(0, 10**9))
def test_the_views_agree_after_every_step_and_a_stop_always_ends(beginning, seed):
    """The world itself fails if an engine is started beside another, or is ended twice."""
    world = Chaos(beginning)
    random = Random(seed)
    for _ in range(70):
        world.now += 10
        random.choice(MOVES)(world, random.randrange(15))
        assert world.owed or world.state.phase in (*RUNNING, Phase.IDLE, Phase.ENDED)
        assert world.owed or not world.state.waiting_drains
        assert world.owed or world.state.reload_step in (None, "starting", "returning")

    starts = world.said(kind="starting")
    world.send(events.StopRequested())
    while world.owed:
        world.deliver(0)
    assert world.state.phase is Phase.ENDED
    assert world.said(kind="starting") == starts
    assert not world.engines
    assert not world.standbys
    assert world.state.waiting_drains == world.state.verifications == ()
    assert all(each.outcome != "pending" for each in world.incidents)
