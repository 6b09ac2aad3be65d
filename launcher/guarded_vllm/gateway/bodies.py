"""Request bodies are kept for a replay within one budget. One that has no room is passed on unkept."""

import asyncio
import base64
import hashlib
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

from aiohttp import web

from guarded_vllm.gateway import refusals
from guarded_vllm.gateway.request import SMALL_BODY, ClientRequest
from guarded_vllm.launch.options import Options
from guarded_vllm.state.instance_files import InstanceFiles
from guarded_vllm.state.schemas import KeptRequest

LONGEST_SILENCE = 30.0
KEPT_FOR_SMALL_BODIES = 0.1
MOST_STORED_KILLERS = 20


class Budget:
    def __init__(self, options: Options) -> None:
        room_for_the_largest = math.ceil(options.gateway_max_body / (1 - KEPT_FOR_SMALL_BODIES)) + 1
        self._total = max(options.gateway_hold_bytes, room_for_the_largest)
        self._taken: dict[ClientRequest, int] = {}
        self._used = 0

    @contextmanager
    def account_for(self, request: ClientRequest) -> Iterator[None]:
        self._taken[request] = 0
        try:
            yield
        finally:
            request.body = b""
            self._used -= self._taken.pop(request)

    def takes_the_body(self, request: ClientRequest) -> bool:
        return self._takes(request, request.size, may_use_all=request.size <= SMALL_BODY)

    def takes_beside_the_body(self, request: ClientRequest, size: int) -> bool:
        """Ask for room for a stream's past or buffer, of this size in all."""
        return self._takes(request, len(request.body) + size, may_use_all=False)

    def _takes(self, request: ClientRequest, size: int, *, may_use_all: bool) -> bool:
        used = self._used - self._taken[request] + size
        limit = self._total if may_use_all else self._total * (1 - KEPT_FOR_SMALL_BODIES)
        if used > max(limit, self._used):
            return False
        self._taken[request] = size
        self._used = used
        return True


class Upload:
    """One request's body, as it arrives."""

    def __init__(self, http: web.BaseRequest, request: ClientRequest, largest: int) -> None:
        self.refusal: refusals.Refusal | None = None
        """Why `passing_on` broke off. aiohttp hides the exception of a body that it is sending."""
        self._http = http
        self._request = request
        self._largest = largest
        self._digest = hashlib.sha256()
        self._received = 0
        self._beginning = b""

    async def keep_if_it_fits(self, budget: Budget, check_space: Callable[[], None]) -> None:
        """A stated length is taken whole, so that many uploads do not each run out of room halfway."""
        request = self._request
        with BytesIO() as body:  # An exception's traceback would otherwise keep it.
            while budget.takes_the_body(request):
                if not (chunk := await self._next_chunk()):
                    request.body = body.getvalue()
                    request.is_kept = True
                    return
                body.write(chunk)
                if self._received > request.size:  # Its length was not stated.
                    request.size = self._received
                    check_space()
            self._beginning = body.getvalue()

    async def passing_on(self, check_hash: Callable[[], None]) -> AsyncIterator[bytes]:
        """Yield a body that is not kept. Its last piece waits until the hash is known to be allowed."""
        last = self._beginning
        self._beginning = b""
        try:
            while chunk := await self._next_chunk():
                if last:
                    yield last
                last = chunk
            check_hash()
        except refusals.Refusal as refusal:
            self.refusal = refusal
            raise
        yield last

    async def _next_chunk(self) -> bytes:
        try:
            async with asyncio.timeout(LONGEST_SILENCE):
                chunk = await self._http.content.readany()
        except TimeoutError:
            raise refusals.upload_stalled() from None
        self._received += len(chunk)
        if self._received > self._largest:
            raise refusals.too_large(self._largest)
        self._digest.update(chunk)
        if not chunk and not self._request.is_from_a_peer:  # A peer states the hash of its client's body.
            self._request.hash = self._digest.hexdigest()
        return chunk


def as_kept(request: ClientRequest) -> KeptRequest:
    try:
        body = request.body.decode()
        is_base64 = False
    except UnicodeDecodeError:
        body = base64.b64encode(request.body).decode()
        is_base64 = True
    return KeptRequest(request.route, body, is_base64, request.content_type or "application/json", request.id)


def store_a_killer(request: ClientRequest, files: InstanceFiles) -> None:
    """Store its body, under --gateway-keep-killers. This call blocks."""
    (file := files.killer(request.hash)).save(as_kept(request))
    with suppress(OSError):
        for old in sorted(file.path.parent.glob("*.json"), key=lambda path: path.stat().st_mtime)[
            :-MOST_STORED_KILLERS
        ]:
            old.unlink()
