"""The client's side of one request."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from aiohttp import ClientResponse, HttpVersion11, web

from guarded_vllm.gateway.upstream import end_to_end
from guarded_vllm.tasks import Tasks

KEEP_ALIVE_EVERY = 5.0
LONGEST_WRITE = 600.0  # A client that reads nothing for this long is cut off.
WRITTEN_WITHOUT_WAITING = 16 << 10


class Reply:
    def __init__(self, request: web.BaseRequest, tasks: Tasks) -> None:
        self.response = web.StreamResponse()
        self.is_event_stream = False
        self._request = request
        self._tasks = tasks
        self._is_kept_alive = False

    @property
    def has_begun(self) -> bool:
        return self.response.prepared

    @property
    def client_has_left(self) -> bool:
        return self._request.transport is None or self._request.transport.is_closing()

    async def begin(self, answer: ClientResponse) -> None:
        """Send this answer's head, unless an earlier answer's was sent."""
        if not self.has_begun:
            self.is_event_stream = is_event_stream(answer)
            await self._send_the_head(answer.status, answer.reason, end_to_end(answer.headers))

    async def begin_a_stream(self, headers: Mapping[str, str]) -> None:
        """Send a stream's head before any engine has answered."""
        self.is_event_stream = True
        await self._send_the_head(200, None, {"Content-Type": "text/event-stream; charset=utf-8", **headers})

    async def _send_the_head(self, status: int, reason: str | None, headers: Mapping[str, str]) -> None:
        self.response = web.StreamResponse(status=status, reason=reason, headers=headers)
        if self._request.version < HttpVersion11:  # There, only the close marks the end of a stream.
            self.response.force_close()
        await self.response.prepare(self._request)

    async def write(self, data: bytes) -> None:
        if not data:
            return None
        transport = self._request.transport
        if not transport or transport.get_write_buffer_size() + len(data) < WRITTEN_WITHOUT_WAITING:
            return await self.response.write(data)  # A timer for each token would cost more than the write.
        try:
            async with asyncio.timeout(LONGEST_WRITE):
                await self.response.write(data)
        except TimeoutError:
            transport.abort()
            raise

    async def copy(self, answer: ClientResponse) -> None:
        await self.begin(answer)
        async for chunk in answer.content.iter_any():
            await self.write(chunk)

    async def keep_alive(self, event_at: Callable[[float], bytes]) -> None:
        """The first event goes at once, since a hang may have kept the stream silent for long already."""

        async def keep_writing() -> None:
            with suppress(OSError):
                while True:
                    await asyncio.sleep(KEEP_ALIVE_EVERY)
                    await self.write(event_at(time.time()))

        if self.is_event_stream and not self._is_kept_alive:
            self._is_kept_alive = True
            self._tasks.start("Keeping a stream alive", keep_writing, self)
            with suppress(OSError):
                await self.write(event_at(time.time()))

    def stop_keeping_alive(self) -> None:
        if self._is_kept_alive:
            self._is_kept_alive = False
            self._tasks.cancel(self)

    def cut(self) -> None:
        """A body that lacks its end must not look whole."""
        if self._request.transport:
            self._request.transport.close()


def is_event_stream(answer: ClientResponse) -> bool:
    plain = "Content-Encoding" not in answer.headers
    return answer.status == 200 and answer.content_type == "text/event-stream" and plain
