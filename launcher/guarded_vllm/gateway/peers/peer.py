"""One address of a peer: greet it, and send requests to the engine that it offers."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

import aiohttp
from multidict import CIMultiDict
from pydantic import TypeAdapter, ValidationError
from yarl import URL

from guarded_vllm.gateway.peers.offers import Offer
from guarded_vllm.gateway.peers.proofs import HEADER, Proofs
from guarded_vllm.gateway.upstream import Body, NotSent, Pieces, Sending, Upstream, bit_by_bit, session_over
from guarded_vllm.state.schemas import PeerCondition
from guarded_vllm.tasks import Tasks

OFFER = TypeAdapter(Offer)
GREETING_TIMEOUT = aiohttp.ClientTimeout(1.0)
MOST_MISSED_GREETINGS = 5
LARGEST_OFFER = 4 << 20


class Address(NamedTuple):
    url: URL
    """Its host is an IP address."""
    host_name: str
    tls: ssl.SSLContext | None

    @property
    def how_to_connect(self) -> dict[str, Any]:
        return {"ssl": self.tls, "server_hostname": self.host_name} if self.tls else {}


class PeerEngine(Upstream):
    def __init__(
        self,
        offer: Offer,
        address: Address,
        greet: Callable[[], Awaitable[bool]],
        tasks: Tasks,
        on_death: Callable[[], None],
    ) -> None:
        super().__init__(offer.engine_name, offer.abilities, tasks, on_death)
        self._address = address
        self._greet = greet
        self._session = session_over(aiohttp.TCPConnector(force_close=True, limit=0))

    def cut_untaken_requests(self) -> None:
        for sending in self.sendings:
            if not sending.was_taken:
                sending.cut()

    def abandon(self) -> None:
        super().abandon()
        self._tasks.start("Closing a peer's connections", self._session.close)

    async def _send(
        self, sending: Sending, method: str, path: str, headers: CIMultiDict[str], body: Body
    ) -> aiohttp.ClientResponse:
        """The body waits for "100 Continue", so a request that a frozen peer never took can go on."""

        async def once_invited(pieces: Pieces) -> AsyncIterator[bytes]:
            sending.was_taken = True
            async for piece in bit_by_bit(pieces):
                yield piece

        assert isinstance(body, list)
        sending.was_taken = False
        answer = await self._session.request(
            method,
            URL(f"{self._address.url}{path}", encoded=True),
            headers=headers,
            data=once_invited(body) if any(body) else None,
            expect100=any(body),
            allow_redirects=False,
            **self._address.how_to_connect,
        )
        if answer.status >= 400 and not sending.was_taken:
            answer.close()
            raise NotSent
        sending.was_taken = True
        return answer

    async def _ask_health(self) -> bool:
        return await self._greet() or self.is_dead


class Peer:
    def __init__(
        self,
        address: Address,
        session: aiohttp.ClientSession,
        proofs: Proofs,
        tasks: Tasks,
        on_news: Callable[["Peer"], None],
        on_death: Callable[[Upstream], None],
    ) -> None:
        self.address = address
        self.answer: Offer | PeerCondition = "unreachable"
        """Its last offer, or why it made none."""
        self.engine: PeerEngine | None = None
        self.certificate_problem = ""
        self._session = session
        self._proofs = proofs
        self._tasks = tasks
        self._on_news = on_news
        self._on_death = on_death
        self._missed_greetings = 0
        self._one_at_a_time = asyncio.Lock()

    async def greet(self) -> bool:
        """Return False where it stays in doubt whether the peer's engine lives."""
        async with self._one_at_a_time:
            try:
                self.answer = await self._answer()
                self._missed_greetings = 0
            except (aiohttp.ClientError, OSError) as error:
                self.answer = "unreachable"
                self._missed_greetings += 1
                if isinstance(error, aiohttp.ClientConnectorCertificateError):
                    self.certificate_problem = getattr(error.certificate_error, "verify_message", "")
                elif isinstance(getattr(error, "os_error", None), ConnectionRefusedError):
                    self._missed_greetings = MOST_MISSED_GREETINGS
            is_in_doubt = 0 < self._missed_greetings < MOST_MISSED_GREETINGS
            if not is_in_doubt:
                self._follow_its_engine()
            elif self.engine:
                self.engine.cut_untaken_requests()
            self._on_news(self)
            return not is_in_doubt

    async def _answer(self) -> Offer | PeerCondition:
        """The route is one that any vLLM has, so that a server which is no peer logs no error."""
        greeting = self._proofs.greeting()
        async with self._session.get(
            self.address.url / "health",
            headers={HEADER: greeting},
            timeout=GREETING_TIMEOUT,
            allow_redirects=False,
            **self.address.how_to_connect,
        ) as answer:
            if HEADER not in answer.headers or not 0 < (answer.content_length or 0) <= LARGEST_OFFER:
                return "not a peer"
            offer = await answer.read()
        if not self._proofs.is_of_the_offer(answer.headers[HEADER], offer, greeting):
            return "another key"
        try:
            checked = OFFER.validate_json(offer)
        except ValidationError:
            return "not a peer"
        return "this instance" if checked.gateway == self._proofs.gateway else checked

    def _follow_its_engine(self) -> None:
        offer = self.answer if isinstance(self.answer, Offer) and self.answer.engine else None
        if self.engine and not (offer and offer.engine_name == self.engine.name):
            self.engine.abandon()
            self.engine = None
        if offer and not self.engine:
            engine = PeerEngine(offer, self.address, self.greet, self._tasks, lambda: self._on_death(engine))
            self.engine = engine
