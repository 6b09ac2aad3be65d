"""An engine that the gateway sends requests to: its own, in own_engine.py, or a peer's."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from guarded_vllm.gateway.peers import proofs
from guarded_vllm.gateway.request import EngineName
from guarded_vllm.gateway.wire import Abilities
from guarded_vllm.hooks.guarded_vllm_resume import HEADER
from guarded_vllm.tasks import Tasks
from guarded_vllm.waiting import until

LONGEST_DOUBT = 30.0
BROKEN = (aiohttp.ClientError, OSError)
PIECE = 256 << 10
HEADER_LIMITS: dict[str, Any] = {"max_line_size": 64 << 10, "max_field_size": 64 << 10}  # As uvicorn's.
_HOP_BY_HOP = (
    "connection",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "expect",
)
_FORWARDING = (
    "forwarded",
    "x-real-ip",
    "x-forwarded-for",
    "x-forwarded-proto",
    "x-forwarded-host",
    "x-forwarded-port",
)

Pieces = list[bytes | memoryview]
Body = Pieces | AsyncIterable[bytes]
Send = Callable[["Sending", str, str, CIMultiDict[str], Body], Awaitable[aiohttp.ClientResponse]]


class NotSent(aiohttp.ClientError):
    """The engine was gone before the request left."""


class Cut(aiohttp.ClientError):
    """The gateway itself took the request off the engine."""


class Sending:
    """One request's time on an engine. Whatever it waits for, `cut` ends the wait."""

    def __init__(self, send: Send) -> None:
        task = asyncio.current_task()
        assert task
        self.task = task
        self.is_cut = False
        self.was_taken = False
        """It is kept for peers alone, which ask for the body only once they have taken the request."""
        self._send = send
        self._answer: aiohttp.ClientResponse | None = None

    @property
    def has_the_whole_answer(self) -> bool:
        return self._answer is not None and self._answer.content.is_eof()

    async def request(
        self, method: str, path: str, headers: CIMultiDict[str], body: Body
    ) -> aiohttp.ClientResponse:
        if isinstance(body, list) and (length := sum(map(len, body))):
            headers["Content-Length"] = str(length)
        self._answer = None
        self._answer = await self._send(self, method, path, headers, body)
        return self._answer

    def cut(self) -> None:
        if not self.is_cut:
            self.is_cut = True
            self.task.cancel()


class Upstream(ABC):
    def __init__(
        self, name: EngineName, abilities: Abilities, tasks: Tasks, on_death: Callable[[], None]
    ) -> None:
        self.name = name
        self.abilities = abilities
        self.is_dead = False
        self.sendings: set[Sending] = set()
        self._tasks = tasks
        self._on_death = on_death
        self._health_is_known: asyncio.Event | None = None

    @contextmanager
    def sending(self) -> Iterator[Sending]:
        """Every use of the engine happens in this block, which raises Cut once the engine is given up."""
        if self.is_dead:
            raise NotSent
        sending = Sending(self._send)
        self.sendings.add(sending)
        try:
            yield sending
        except asyncio.CancelledError:
            if sending.is_cut and sending.task.uncancel() == 0:
                raise Cut from None
            raise
        finally:
            self.sendings.discard(sending)

    async def has_died(self) -> bool:
        """Ask this after any error. A thousand streams that end at once share one question."""
        if not self.is_dead:
            if self._health_is_known is None:
                self._health_is_known = asyncio.Event()
                self._tasks.start("Asking an engine's health", self._ask_until_known, self)
            await self._health_is_known.wait()
        return self.is_dead

    def abandon(self) -> None:
        """Cut every request that still waits for this engine, as those in a hung one do."""
        self._note_death()
        self._tasks.cancel(self)
        for sending in self.sendings:
            if not sending.has_the_whole_answer:
                sending.cut()

    @abstractmethod
    async def _send(
        self, sending: Sending, method: str, path: str, headers: CIMultiDict[str], body: Body
    ) -> aiohttp.ClientResponse: ...

    @abstractmethod
    async def _ask_health(self) -> bool:
        """Note a death, and return whether the engine's state is known now."""

    def _note_death(self) -> None:
        if not self.is_dead:
            self.is_dead = True
            self._on_death()
        self._end_the_question()

    def _end_the_question(self) -> None:
        if self._health_is_known:
            self._health_is_known.set()
        self._health_is_known = None

    async def _ask_until_known(self) -> None:
        """A server that is being killed drops the connection, and refuses only a later one."""
        try:
            await until(self._ask_health, LONGEST_DOUBT)
        finally:
            self._end_the_question()


def session_over(connector: aiohttp.BaseConnector) -> aiohttp.ClientSession:
    """Return a session that adds nothing to a request, and changes nothing of an answer."""
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        **HEADER_LIMITS,
    )


async def bit_by_bit(body: Pieces) -> AsyncIterator[bytes]:
    """Sent whole, a large body would be copied into the socket's buffer."""
    for piece in body:
        for start in range(0, len(piece), PIECE):
            yield bytes(piece[start : start + PIECE])


def client_address(request: web.BaseRequest) -> str:
    return (request.remote or "").removeprefix("::ffff:")


def end_to_end(headers: CIMultiDictProxy[str], *also_without: str) -> CIMultiDict[str]:
    dropped = {*_HOP_BY_HOP, *also_without}
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


def forwarded(request: web.BaseRequest, *, is_from_a_peer: bool = False) -> CIMultiDict[str]:
    """Return the client's headers, with its true address in place of any that it claims, and no past."""
    if is_from_a_peer:  # That has been done there, and the past is the peer's own.
        return end_to_end(request.headers, proofs.HEADER)
    headers = end_to_end(request.headers, *_FORWARDING, HEADER)
    headers["X-Forwarded-Proto"] = request.scheme
    if request.remote:
        headers["X-Forwarded-For"] = client_address(request)
    return headers
