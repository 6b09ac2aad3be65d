"""Decide, with no I/O, which requests wait, go to a peer or are refused, and in what order the others run.

The methods only take note. `advance` then says what to do, and `wake_at` when to ask again.
"""

import math
from collections.abc import Callable
from itertools import zip_longest

from guarded_vllm.gateway import refusals, routes
from guarded_vllm.gateway.killer_search import KillerSearch
from guarded_vllm.gateway.orders import Admit, HandOver, Order, Refuse, ReportPassed, Turn
from guarded_vllm.gateway.request import SMALL_BODY, ClientRequest, EngineName
from guarded_vllm.gateway.suspects import MOST_SUSPECTS, LastRequests, Suspects
from guarded_vllm.gateway.wire import Crash, ServedModels
from guarded_vllm.launch.options import Options

MOST_DEATHS = 4
PEERS_VERDICT_WITHIN = 3.0
RELEASE_EVERY = 0.02


class Admission:
    def __init__(
        self,
        options: Options,
        peer_for: Callable[[ClientRequest, float], EngineName | None] = lambda *_: None,
    ) -> None:
        self.suspects = Suspects()
        self.search = KillerSearch(
            options.gateway_isolation_seconds if options.may.isolate_requests else 0, self.suspects
        )
        self.closed_because: str | None = None
        self.is_drained = False
        self.holds_new_requests = False
        self.quarantined: frozenset[str] = frozenset()
        self.models = ServedModels()
        self.present: dict[ClientRequest, int] = {}
        """Each request has its place in the order of arrival."""
        self.running: set[ClientRequest] = set()
        self.at_peers: set[ClientRequest] = set()
        self.wake_at = math.inf
        self.longest_hang = max(options.startup_timeout, options.stall_timeout)
        """The guard ends a hung engine within this time."""
        self._options = options
        self._peer_for = peer_for
        self._engine_is_up = False
        self._arrivals = 0
        self._waiting_since: dict[ClientRequest, float] = {}
        self._last_output_at = 0.0
        self._left_since_output: dict[ClientRequest, float] = {}
        """These left the engine unfinished. A hang is found only after its cause may have timed out."""
        self._at_last_death = LastRequests({})
        self._next_release = 0.0
        self._released = 0

    @property
    def is_open(self) -> bool:
        is_shut = self.closed_because or self.holds_new_requests
        return self._engine_is_up and not is_shut and self.search.step == "off"

    @property
    def waiting(self) -> int:
        return len(self._waiting_since)

    def longest_present_wait(self, now: float) -> float:
        return max(
            (each.seconds_held + now - since for each, since in self._waiting_since.items()), default=0
        )

    def last_requests(self, now: float) -> LastRequests:
        """Return the requests that could have caused the engine's death, or could if it died now."""
        if not self._engine_is_up:
            return self._at_last_death
        gone = (
            each for each, left_at in self._left_since_output.items() if now - left_at <= self.longest_hang
        )
        requests = (each for each in (*gone, *self.running) if each.is_inference and each.hash)
        return LastRequests({each: now - each.admitted_at for each in requests}, now - self._last_output_at)

    def engine_came_up(self, crash: Crash | None, now: float) -> None:
        if crash:
            self.suspects.judge(self._at_last_death, self.present, crash, now)
        self._engine_is_up = True
        self._at_last_death = LastRequests({})
        self.engine_gave_output(now)

    def engine_gave_output(self, now: float) -> None:
        self._last_output_at = now
        self._left_since_output.clear()

    def engine_died(self, now: float) -> None:
        self._at_last_death = self.last_requests(now)
        self._engine_is_up = False
        self.running = set()
        self.search.begin_afresh()

    def arrived(self, request: ClientRequest) -> None:
        self._arrivals += 1
        self.present[request] = self._arrivals
        request.came_while_drained = self.is_drained

    def left(self, request: ClientRequest, now: float) -> list[Order]:
        del self.present[request]
        self._take_off_the_engine(request, now)
        request.seconds_held += now - self._waiting_since.pop(request, now)
        manner = self.suspects.clear(request) if request.succeeded and request.is_inference else None
        return [ReportPassed(manner)] if manner else []

    def has_space_for(self, request: ClientRequest) -> bool:
        """A body that is still arriving counts. A request that an engine has had keeps its place anyway."""
        if request.was_admitted or self._is_open_to(request):
            return True
        held = [each.size for each in self.present if not each.was_admitted]
        # The budget keeps room for small bodies, so large ones do not crowd them out here either.
        size = sum(each for each in held if each <= SMALL_BODY or request.size > SMALL_BODY)
        return len(held) <= self._options.gateway_hold_requests and size <= self._options.gateway_hold_bytes

    def ask_without_waiting(self, request: ClientRequest, now: float) -> Admit | Refuse:
        if self._is_drained_for(request):
            return Refuse(request, refusals.unavailable(refusals.DRAINED))
        if not self._is_open_to(request):
            return Refuse(request, refusals.unavailable(self.closed_because or refusals.NOT_READY))
        return self._admitting(request, now)

    def ask(self, request: ClientRequest, now: float) -> Turn | None:
        """The request wants the engine, for the first time or again. None means that it waits."""
        if self.is_drained and request in self.at_peers:  # If that peer was only killed, another may take it.
            request.not_before = now + PEERS_VERDICT_WITHIN
        self._take_off_the_engine(request, now)
        if turn := self._turn_without_our_engine(request, now):
            return turn
        if self._is_open_to(request) and now >= request.not_before and not self.search.wants(request, now):
            return self._admitting(request, now)
        if not self.has_space_for(request):
            return Refuse(request, refusals.no_space())
        self._waiting_since[request] = now
        return None

    def advance(self, now: float) -> list[Order]:
        orders: list[Order] = []
        for request in list(self._waiting_since):
            late = Refuse(request, refusals.waited_too_long()) if now >= self._deadline_of(request) else None
            if turn := self._turn_without_our_engine(request, now) or late:
                orders.append(self._ending_the_wait(turn, now))
        wake_times = [math.inf]
        if self._engine_is_up and not self.holds_new_requests:
            waiting = {
                each: self._waiting_since[each]
                for each in sorted(self._waiting_since, key=self.present.__getitem__)
                if now >= each.not_before
            }
            wake_times += [each.not_before for each in self._waiting_since if now < each.not_before]
            searching = self.search.advance(waiting, self.running, now)
            orders += [
                self._ending_the_wait(each, now) if isinstance(each, Admit) else each for each in searching
            ]
            if self.search.step == "off" and waiting:
                orders += self._release(list(waiting), now)
                wake_times += [self._next_release] if self._waiting_since else []
            wake_times.append(self.search.wake_at)
        self.wake_at = min([*wake_times, *map(self._deadline_of, self._waiting_since)])
        return orders

    def _release(self, waiting: list[ClientRequest], now: float) -> list[Order]:
        """New requests take turns with those that were in flight, so that neither kind waits long."""
        if now < self._next_release:
            return []
        rate = self._options.gateway_release_rate
        batch = max(1, int(rate * RELEASE_EVERY))
        queues = [[each for each in waiting if each.was_admitted == was] for was in (False, True)]
        in_turns = [
            each
            for pair in zip_longest(*(queues[::-1] if self._released % 2 else queues))
            for each in pair
            if each
        ]
        self._next_release = now + batch / rate
        self._released += 1
        return [self._ending_the_wait(Admit(each), now) for each in in_turns[:batch]]

    def _ending_the_wait(self, order: Turn, now: float) -> Order:
        order.request.seconds_held += now - self._waiting_since.pop(order.request)
        return self._admitting(order.request, now) if isinstance(order, Admit) else order

    def _admitting(self, request: ClientRequest, now: float) -> Admit:
        self.running.add(request)
        request.was_admitted = True
        request.admitted_at = now
        request.was_rejected = False
        return Admit(request)

    def _take_off_the_engine(self, request: ClientRequest, now: float) -> None:
        is_unfinished = request.is_inference and not (request.succeeded or request.was_rejected)
        if request in self.running and is_unfinished and len(self._left_since_output) < MOST_SUSPECTS:
            self._left_since_output[request] = now
        self.running.discard(request)
        self.at_peers.discard(request)

    def _deadline_of(self, request: ClientRequest) -> float:
        return self._waiting_since[request] + self._options.gateway_hold_seconds - request.seconds_held

    def _is_open_to(self, request: ClientRequest) -> bool:
        """Reading goes on while work is held. A health check answers for work, so it is held to the same."""
        only_reads = not (request.loads_the_engine or request.route in routes.HEALTH)
        return self.is_open or (self._engine_is_up and not self.closed_because and only_reads)

    def _is_drained_for(self, request: ClientRequest) -> bool:
        # A drain does not wait for the requests at peers, so they may not come back.
        is_new_work = request.loads_the_engine and (
            request.came_while_drained or any(each.gateway for each in request.engines)
        )
        return self.is_drained and (is_new_work or request.route in routes.HEALTH)

    def _turn_without_our_engine(self, request: ClientRequest, now: float) -> HandOver | Refuse | None:
        if refusal := self.refusal_of_the_body(request, now):
            return Refuse(request, refusal)
        is_drained = self._is_drained_for(request)
        if self._is_open_to(request) and not is_drained:
            return None
        is_too_late = self.closed_because and not (request.engines or request.was_held)
        if not is_too_late and (peer := self._peer_for(request, now)):
            self.at_peers.add(request)
            request.was_admitted = True
            request.was_rejected = False
            return HandOver(request, peer)
        if self.closed_because:
            return Refuse(request, refusals.unavailable(self.closed_because))
        if is_drained:
            return (
                Refuse(request, refusals.unavailable(refusals.DRAINED)) if now >= request.not_before else None
            )
        refusal = self._refusal_by_the_next_launch(request)
        return Refuse(request, refusal) if refusal else None

    def _refusal_by_the_next_launch(self, request: ClientRequest) -> refusals.Refusal | None:
        """Give now the error that a wait would only put off."""
        past = request.past
        if past and not past.is_a_peers and past.made_by.model_key != self.models.model_key:
            return refusals.unavailable(refusals.ANOTHER_MODEL)
        if self.models.removed and request.model in self.models.removed:
            return refusals.model_removed(request.model)
        return None

    def refusal_of_the_body(self, request: ClientRequest, now: float) -> refusals.Refusal | None:
        if request.is_convicted or (request.is_inference and request.hash in self.quarantined):
            return refusals.quarantined(request.hash)
        suspicion = self.suspects.of(request, now)  # It outlasts the request, for a client that retries.
        if max(request.deaths, suspicion.deaths if suspicion else 0) >= MOST_DEATHS:
            return refusals.too_many_deaths(MOST_DEATHS)
        return None
