"""This instance's proven engine, as the gateway reaches it."""

import asyncio
from collections.abc import Callable

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from guarded_vllm.engine.client import EngineClient
from guarded_vllm.gateway.request import EngineName
from guarded_vllm.gateway.sockets import is_long_work
from guarded_vllm.gateway.upstream import PIECE, Body, Sending, Upstream, bit_by_bit, session_over
from guarded_vllm.gateway.wire import Target
from guarded_vllm.process.files import PinnedSocket
from guarded_vllm.tasks import Tasks

HEALTH_TIMEOUT = 5.0
SECOND_LOOK = 1.0


class OwnEngine(Upstream):
    def __init__(self, target: Target, tasks: Tasks, on_death: Callable[["OwnEngine"], None]) -> None:
        super().__init__(EngineName(target.engine), target.abilities, tasks, lambda: on_death(self))
        self.launch = target.launch
        self._socket = PinnedSocket(*target.socket_paths)
        self.client = EngineClient(target.launch, self._socket.path)
        # On a kept connection, a request could meet vLLM's idle timeout and look like a death.
        self.session = session_over(aiohttp.UnixConnector(self._socket.path, force_close=True, limit=0))

    async def revived(self) -> None:
        await asyncio.sleep(SECOND_LOOK)
        while not (await self.client.get("/health", HEALTH_TIMEOUT)).worked:
            await asyncio.sleep(SECOND_LOOK)
        self.is_dead = False

    def abandon(self) -> None:
        super().abandon()
        self._tasks.start("Closing the engine's connections", self._close)

    async def _send(
        self, sending: Sending, method: str, path: str, headers: CIMultiDict[str], body: Body
    ) -> aiohttp.ClientResponse:
        data: object = body
        if isinstance(body, list):
            data = bit_by_bit(body) if sum(map(len, body)) > PIECE else b"".join(body)
        before = is_long_work.set(method == "POST")
        try:
            return await self.session.request(
                method, url_of(path), headers=headers, data=data or None, allow_redirects=False
            )
        finally:
            is_long_work.reset(before)

    async def _ask_health(self) -> bool:
        health = await self.client.get("/health", HEALTH_TIMEOUT)
        if health.says_dead:
            self._note_death()
        return self.is_dead or bool(health.status)

    async def _close(self) -> None:
        await self.session.close()
        await self.client.close()
        self._socket.close()


def url_of(path: str) -> URL:
    return URL(f"http://vllm{path}", encoded=True)
