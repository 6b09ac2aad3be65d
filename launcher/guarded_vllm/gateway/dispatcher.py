"""Connect the admission machine to the clock, the engines, the guard and the tasks that serve clients."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, assert_never

from guarded_vllm.gateway import refusals, routes
from guarded_vllm.gateway.account import Account
from guarded_vllm.gateway.admission import Admission
from guarded_vllm.gateway.bodies import store_a_killer
from guarded_vllm.gateway.orders import (
    Admit,
    HandOver,
    Interrupt,
    NameSuspect,
    Order,
    Refuse,
    ReportPassed,
    SendTrial,
    Turn,
)
from guarded_vllm.gateway.own_engine import OwnEngine
from guarded_vllm.gateway.peers.directory import Peers
from guarded_vllm.gateway.peers.offers import Offer, models_in
from guarded_vllm.gateway.peers.possible_killers import PossibleKillers
from guarded_vllm.gateway.request import ClientRequest, EngineName
from guarded_vllm.gateway.upstream import Upstream
from guarded_vllm.gateway.wire import (
    Channel,
    Instructions,
    Passed,
    Ping,
    Report,
    Settings,
    Target,
    Trouble,
    Update,
)
from guarded_vllm.recovery.evidence import Suspect
from guarded_vllm.state.instance_files import InstanceFiles
from guarded_vllm.state.schemas import RequestCounts
from guarded_vllm.tasks import Tasks
from guarded_vllm.waiting import in_thread, until

COUNTS_WAIT_AT_MOST = 0.05
CONSTANT_ANSWER_TIMEOUT = 30.0
LONG_WAIT = 15.0
TRIAL = "trial"


class Running(NamedTuple):
    """What can be done with a request that is on an engine."""

    interrupt: Callable[[], None]
    """It takes the request off the engine and queues it again, if it can go on later."""
    is_sure_to_go_on: Callable[[], bool]


class Alone(NamedTuple):
    suspect: Suspect | None = None
    earlier_manner: str = ""


class Dispatcher:
    def __init__(
        self, settings: Settings, instructions: Instructions, channel: Channel, tasks: Tasks
    ) -> None:
        self.instructions = instructions
        self.channel = channel
        self.tasks = tasks
        self.running: dict[ClientRequest, Running] = {}
        self.constant_answers: dict[str, object] = {}
        """The last engine gave these, by route."""
        self._loop = asyncio.get_running_loop()
        self._killers = PossibleKillers()
        self.peers = Peers(settings, self._killers, tasks, self._warn, self._advance_soon, self._note_end)
        self._admission = Admission(settings.options, self.peers.choice_for)
        self._keeps_killers = settings.options.gateway_keep_killers
        self._files = InstanceFiles(settings.folder, self._warn_from_a_thread)
        self._upstream: OwnEngine | None = None
        self._last_target: Target | None = None
        self._alone = Alone()
        self._body_to_keep: ClientRequest | None = None
        self._turns: dict[ClientRequest, asyncio.Future[Upstream]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._account = Account()
        self._last_ping = 0
        self._was_open = False
        self.follow(instructions)

    @property
    def has_an_engine(self) -> bool:
        return self._upstream is not None and not self._upstream.is_dead

    @property
    def offer(self) -> Offer:
        instructions = self.instructions
        own = self._upstream
        offer = Offer(self.peers.proofs.gateway, blameless_end=instructions.blameless_end)
        if not own or own.is_dead:
            return offer
        models = self.peers.listed_by_our_engine
        is_ready = (
            self._admission.is_open
            and bool(models)
            and not (instructions.is_drained or instructions.is_resting)
        )
        return replace(
            offer, engine=own.name.engine, is_ready=is_ready, models=models, abilities=own.abilities
        )

    def follow(self, instructions: Instructions) -> None:
        self.instructions = instructions
        admission = self._admission
        admission.closed_because = instructions.closed_because
        admission.quarantined = instructions.quarantined
        admission.is_drained = instructions.is_drained
        admission.holds_new_requests = instructions.holds_new_requests
        admission.search.is_suspended = instructions.is_resting
        admission.models = self.peers.served = instructions.models
        self._killers.blameless.add(EngineName(instructions.blameless_end))
        if (killer := self._body_to_keep) and killer.hash in instructions.quarantined:
            self.tasks.start(
                "Keeping a killer's body", partial(in_thread, store_a_killer, killer, self._files)
            )
            self._body_to_keep = None
        target = instructions.target
        if self._upstream and (target is None or target.engine != self._upstream.name.engine):
            self._upstream.abandon()
            self._upstream = None
        if target and not self._upstream:
            self._open(target)
        self._advance()

    def answer(self, ping: Ping) -> None:
        self._last_ping = ping.number
        self._advance()  # Should an error have lost the timer, the waits still end.
        self._send_an_update()

    def count(self, request: ClientRequest) -> None:
        """The request has ended."""
        if request.is_counted or request.is_from_a_peer or not (request.fate or request.was_held):
            return
        request.is_counted = True
        fates = {request.fate: 1} if request.fate else {}
        self._add_to_the_account(request, RequestCounts(**fates, total_wait=request.seconds_held))
        self._account.note_the_end_of(request)

    def note_output(self, upstream: Upstream) -> None:
        self._killers.engine_gave_output(upstream.name)
        if upstream is self._upstream:
            self._admission.engine_gave_output(self._loop.time())

    def refresh_constant_answers(self) -> None:
        async def refresh(upstream: OwnEngine) -> None:
            for route in routes.CONSTANT:
                if (answer := await upstream.client.get(route, CONSTANT_ANSWER_TIMEOUT)).worked:
                    self.constant_answers[route] = answer.body
            self.peers.listed_by_our_engine = models_in(self.constant_answers.get("/v1/models"))

        if self._upstream:
            self.tasks.start("Reading the models", partial(refresh, self._upstream), self._upstream)

    @contextmanager
    def visit(self, request: ClientRequest) -> Iterator[None]:
        self._admission.arrived(request)
        try:
            yield
        finally:
            self._turns.pop(request, None)
            self._killers.left(request)
            for order in self._admission.left(request, self._loop.time()):
                self._carry_out(order)
            if self._admission.search.step != "off":
                self._advance_soon()

    def require_space(self, request: ClientRequest) -> None:
        if not (self._admission.has_space_for(request) or self.peers.has_a_ready_one):
            raise refusals.no_space()

    def require_an_allowed_body(self, request: ClientRequest) -> None:
        if refusal := self._admission.refusal_of_the_body(request, self._loop.time()):
            raise refusal

    def at_once(self, request: ClientRequest) -> OwnEngine:
        """Return the engine for a request that may not wait."""
        return self._own(self._engine_for(self._admission.ask_without_waiting(request, self._loop.time())))

    async def own_in_turn(self, request: ClientRequest) -> OwnEngine:
        """Return the engine for a request whose body is not kept, so that it never goes to a peer."""
        return self._own(await self.in_turn(request))

    async def in_turn(
        self, request: ClientRequest, after_a_long_wait: Callable[[], Awaitable[None]] | None = None
    ) -> Upstream:
        began = self._loop.time()
        answer = self._admission.ask(request, began)
        if request.outage is None and not (isinstance(answer, Admit | Refuse) or request.came_while_drained):
            request.outage = self._outage
        if answer:
            return self._engine_for(answer)
        if not request.was_held:
            request.was_held = True
            self._add_to_the_account(request, RequestCounts(held=1))
        held_before = request.seconds_held
        self._turns[request] = turn = asyncio.Future[Upstream]()
        self._advance_soon()
        try:
            await asyncio.wait([turn], timeout=max(LONG_WAIT - held_before, 0))
            if after_a_long_wait and not turn.done():
                await after_a_long_wait()
            return await turn
        except (asyncio.CancelledError, ConnectionError):  # Its client has left.
            request.fate = "abandoned"
            raise
        finally:
            turn.cancel()
            waited = round(held_before + self._loop.time() - began, 1)
            self._add_to_the_account(request, RequestCounts(longest_wait=waited))

    async def close(self, timeout: float) -> None:
        """Refuse those who wait, give the others time to finish, and count those who did not."""

        async def is_empty() -> bool:
            return not self._admission.present

        self._admission.closed_because = self._admission.closed_because or "The server has stopped."
        self._advance()
        await until(is_empty, timeout)
        for request in self._admission.present:
            if request.loads_the_engine:
                request.fate = "lost"
                self.count(request)
        self._send_an_update()

    @property
    def _outage(self) -> int | None:
        """Return the engine whose end keeps requests waiting. A reload's hold may end with no outage."""
        if self._upstream and self._upstream.is_dead:
            return self._upstream.name.engine
        return None if self.instructions.holds_new_requests else self.instructions.outage

    def _open(self, target: Target) -> None:
        if self._last_target and self._last_target.abilities.identity != target.abilities.identity:
            self._admission.suspects.forget_all()
        self._last_target = target
        self._upstream = OwnEngine(target, self.tasks, self._note_death)
        self._alone = Alone()
        self._body_to_keep = None
        self._was_open = False
        self._admission.engine_came_up(target.last_crash, self._loop.time())
        self.refresh_constant_answers()

    def _add_to_the_account(self, request: ClientRequest, counts: RequestCounts) -> None:
        outage = request.outage
        if outage is None and not (self._admission.is_open or request.came_while_drained):
            outage = self._outage
        if self._account.is_empty:
            self._loop.call_later(COUNTS_WAIT_AT_MOST, self._send_the_counts)
        self._account.add(outage, counts)

    def _send_the_counts(self) -> None:
        """While the guard reads nothing, they add up here and go with the answer to its next ping."""
        if not (self._account.is_empty or self.channel.has_a_backlog):
            self._send_an_update()

    def _send_an_update(self) -> None:
        admission = self._admission
        now = self._loop.time()
        running = [self.running.get(each) for each in admission.running if each.loads_the_engine]
        report = Report(
            engine=self._last_target.engine if self._last_target else 0,
            is_open=admission.is_open,
            unfinished=sum(each.loads_the_engine for each in admission.present),
            at_peers=sum(each.loads_the_engine for each in admission.at_peers),
            waiting=admission.waiting,
            running=len(running),
            at_risk=sum(not (each and each.is_sure_to_go_on()) for each in running),
            longest_present_wait=admission.longest_present_wait(now),
            suspects=len(admission.last_requests(now).ran_for),
            alone=self._alone.suspect,
            alone_after=self._alone.earlier_manner,
            peers=self.peers.conditions,
        )
        self.channel.send(Update(self._last_ping, report, *self._account.taken()))
        self._was_open = admission.is_open

    def _warn(self, warning: str) -> None:
        self.channel.send(Trouble(warning))

    def _warn_from_a_thread(self, warning: str) -> None:
        self._loop.call_soon_threadsafe(self._warn, warning)

    def _engine_for(self, turn: Turn) -> Upstream:
        if isinstance(turn, Refuse):
            raise turn.refusal
        if isinstance(turn, HandOver):
            return self.peers.engine(turn.peer)
        assert self._upstream
        return self._upstream

    @staticmethod
    def _own(engine: Upstream) -> OwnEngine:
        assert isinstance(engine, OwnEngine)
        return engine

    def _advance_soon(self) -> None:
        """A thousand streams that end at once cost one pass over the queue."""
        self._wake(self._loop.time())

    def _advance(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        for order in self._admission.advance(self._loop.time()):
            self._carry_out(order)
        self._wake(self._admission.wake_at)
        if self._admission.is_open != self._was_open:
            self._send_an_update()

    def _wake(self, at: float) -> None:
        if at < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(at, self._advance)

    def _carry_out(self, order: Order) -> None:
        match order:
            case Admit(request) | HandOver(request) | Refuse(request):
                if not (turn := self._turns.pop(request)).done():
                    try:
                        turn.set_result(self._engine_for(order))
                    except refusals.Refusal as refusal:
                        turn.set_exception(refusal)
            case Interrupt(request):
                if running := self.running.get(request):
                    running.interrupt()
            case SendTrial():
                assert self._upstream
                self.tasks.start("Sending a trial request", partial(self._send_trial, self._upstream), TRIAL)
            case NameSuspect(request, manner):
                # It is copied, since a request that leaves lets its body go.
                self._body_to_keep = replace(request) if request and self._keeps_killers else None
                self._alone = Alone(request.as_suspect() if request else None, manner)
                self._send_an_update()
            case ReportPassed(manner):
                self.channel.send(Passed(manner))
            case _:
                assert_never(order)

    async def _send_trial(self, upstream: OwnEngine) -> None:
        answer = await upstream.client.work(timeout=2 * self._admission.longest_hang)
        if answer.worked:
            self.note_output(upstream)
        if not await upstream.has_died():
            self._admission.search.trial_ended(answer.worked)
            self._advance_soon()

    def _note_end(self, upstream: Upstream) -> None:
        self._killers.engine_ended(upstream.name, self._admission.present)

    def _note_death(self, upstream: OwnEngine) -> None:
        self._note_end(upstream)
        self.tasks.cancel(TRIAL)
        self._admission.engine_died(self._loop.time())
        self.tasks.start("Asking a dead engine again", partial(self._reopen_if_it_lives, upstream), upstream)
        self._advance_soon()

    async def _reopen_if_it_lives(self, upstream: OwnEngine) -> None:
        """Only the guard replaces an engine, and it may not have seen what the gateway saw."""
        await upstream.revived()
        self._killers.engine_lives(upstream.name)
        self._alone = Alone()
        self._admission.engine_came_up(None, self._loop.time())
        self._advance_soon()
