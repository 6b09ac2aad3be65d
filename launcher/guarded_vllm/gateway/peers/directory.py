"""Keep track of all the peers that --gateway-peer stands for, and choose one for a request."""

import asyncio
import itertools
import socket
from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn

import aiohttp
from yarl import URL

from guarded_vllm.cluster.key import KEY_VARIABLE
from guarded_vllm.gateway.peers import offers
from guarded_vllm.gateway.peers.offers import Models, Offer
from guarded_vllm.gateway.peers.peer import Address, Peer, PeerEngine
from guarded_vllm.gateway.peers.possible_killers import PossibleKillers
from guarded_vllm.gateway.peers.proofs import Proofs
from guarded_vllm.gateway.request import ClientRequest, EngineName
from guarded_vllm.gateway.tls import context_for_peers
from guarded_vllm.gateway.upstream import Upstream
from guarded_vllm.gateway.wire import ServedModels, Settings
from guarded_vllm.state.schemas import PeerCondition
from guarded_vllm.tasks import Tasks
from guarded_vllm.waiting import in_thread

GREET_EVERY = 0.5
LOOK_UP_EVERY = 5.0
_ADVICE: dict[PeerCondition, str] = {
    "not a peer": "does not answer as a peer. Give it --gateway and this release of guarded-vllm.",
    "another key": f"has no node key, or another. Give every replica the same {KEY_VARIABLE}.",
    "another model": "serves another model, so it gets no requests from here.",
}


class Peers:
    def __init__(
        self,
        settings: Settings,
        killers: PossibleKillers,
        tasks: Tasks,
        warn: Callable[[str], None],
        on_news: Callable[[], None],
        on_death: Callable[[Upstream], None],
    ) -> None:
        self.proofs = Proofs(settings.node_key)
        self.served = ServedModels()
        self.listed_by_our_engine: Models = {}
        self._killers = killers
        self._tasks = tasks
        self._warn = warn
        self._on_news = on_news
        self._on_death = on_death
        self._peers: dict[URL, Peer] = {}
        self._turns = itertools.count()
        self._said: dict[URL, str] = {}
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        for url in map(URL, settings.options.gateway_peer):
            tasks.start("Looking for peers", partial(self._keep_looking_up, url, settings), self)

    @property
    def own_models(self) -> Models:
        return {**self.listed_by_our_engine, **dict.fromkeys(self.served.names, "")}

    @property
    def conditions(self) -> dict[str, PeerCondition]:
        return {str(url): self._condition_of(peer) for url, peer in self._peers.items()}

    @property
    def has_a_ready_one(self) -> bool:
        return any(self._ready())

    def choice_for(self, request: ClientRequest, now: float) -> EngineName | None:
        """The peers that suit a request take turns."""
        ready = list(self._ready())
        if not (ready and offers.any_replica_can_serve(request, self.served)):
            return None
        names = [
            engine.name
            for offer, engine in ready
            if request.passed_over.get(engine.name, 0) <= now
            and self._killers.may_go_to(engine.name, request)
            and offers.suits(offer, request, self.own_models)
        ]
        return names[next(self._turns) % len(names)] if names else None

    def engine(self, name: EngineName) -> PeerEngine:
        return next(engine for _, engine in self._ready() if engine.name == name)

    def _ready(self) -> Iterator[tuple[Offer, PeerEngine]]:
        for peer in self._peers.values():
            if isinstance(peer.answer, Offer) and peer.engine and self._condition_of(peer) == "ready":
                yield peer.answer, peer.engine

    def _condition_of(self, peer: Peer) -> PeerCondition:
        if not isinstance(offer := peer.answer, Offer):
            return offer
        if not offer.is_ready:
            return "not ready"
        return "ready" if offers.has_the_same_model(offer, self.own_models, self.served) else "another model"

    async def _keep_looking_up(self, url: URL, settings: Settings) -> NoReturn:
        tls = await in_thread(context_for_peers, settings.tls) if url.scheme == "https" else None
        known: set[URL] = set()
        while True:
            listed = await self._addresses_of(url)
            for each in listed - self._peers.keys():
                self._add(Address(each, url.raw_host or "", tls))
                known.add(each)
            # A pod leaves its Service's name before it stops, and the name's server can be down.
            for each in [each for each in known - listed if self._has_gone(self._peers[each])]:
                self._tasks.cancel(self._peers.pop(each))
                self._said.pop(each, None)
                known.remove(each)
            await asyncio.sleep(LOOK_UP_EVERY)

    async def _addresses_of(self, url: URL) -> set[URL]:
        try:
            found = await in_thread(socket.getaddrinfo, url.raw_host, url.port, 0, socket.SOCK_STREAM)
        except OSError:
            self._say_once(
                url, f"The name of the peer {url} does not resolve. It is looked up until it does."
            )
            return set()
        return {url.with_host(str(address[0])) for *_, address in found}

    @staticmethod
    def _has_gone(peer: Peer) -> bool:
        return not (peer.engine or isinstance(peer.answer, Offer))

    def _add(self, address: Address) -> None:
        async def keep_greeting() -> NoReturn:
            while True:
                await peer.greet()
                await asyncio.sleep(GREET_EVERY if self._is_quick_to_greet(peer) else LOOK_UP_EVERY)

        peer = Peer(address, self._session, self.proofs, self._tasks, self._take_news, self._on_death)
        self._peers[address.url] = peer
        self._tasks.start("Greeting a peer", keep_greeting, peer)

    @staticmethod
    def _is_quick_to_greet(peer: Peer) -> bool:
        """A server that is no peer logs each greeting."""
        return peer.answer not in ("not a peer", "this instance")

    def _take_news(self, peer: Peer) -> None:
        url = peer.address.url
        if isinstance(offer := peer.answer, Offer):
            self._killers.blameless.add(EngineName(offer.blameless_end, offer.gateway))
            self._killers.engine_lives(offer.engine_name)
        if advice := _ADVICE.get(self._condition_of(peer)):
            self._say_once(url, f"The peer {url} {advice}")
        elif peer.answer == "unreachable" and peer.certificate_problem:
            self._say_once(
                url, f"The certificate of the peer {url} is not trusted: {peer.certificate_problem}."
            )
        self._on_news()

    def _say_once(self, url: URL, warning: str) -> None:
        if self._said.get(url) != warning:
            self._said[url] = warning
            self._warn(warning)
