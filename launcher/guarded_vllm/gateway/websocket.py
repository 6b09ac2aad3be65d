"""WebSockets pass through. They hold state, so one that a crash ends is not opened again."""

import asyncio

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web
from multidict import CIMultiDictProxy

from guarded_vllm.gateway import refusals
from guarded_vllm.gateway.own_engine import OwnEngine, url_of
from guarded_vllm.gateway.reply import LONGEST_WRITE
from guarded_vllm.gateway.upstream import end_to_end, forwarded
from guarded_vllm.waiting import first_of

LARGEST_MESSAGE = 16 << 20  # As uvicorn's.
_HANDSHAKE = [f"sec-websocket-{name}" for name in ("key", "accept", "version", "extensions", "protocol")]
Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


def is_asked_for(request: web.BaseRequest) -> bool:
    return request.method == "GET" and request.headers.get("Upgrade", "").lower() == "websocket"


async def relay(request: web.BaseRequest, upstream: OwnEngine) -> web.StreamResponse:
    offered = request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
    client: web.WebSocketResponse | None = None
    code = int(WSCloseCode.SERVICE_RESTART)
    reason = ""
    try:
        with upstream.sending():
            async with upstream.session.ws_connect(
                url_of(request.rel_url.raw_path_qs),
                headers=end_to_end(CIMultiDictProxy(forwarded(request)), *_HANDSHAKE),
                protocols=offered,
                max_msg_size=LARGEST_MESSAGE,
            ) as engine:
                protocols = [engine.protocol] if engine.protocol else []
                client = web.WebSocketResponse(protocols=protocols, max_msg_size=LARGEST_MESSAGE)
                await client.prepare(request)
                code, reason = await first_of(_copy(client, engine), _copy(engine, client))
                await engine.close(code=code, message=reason.encode())
    except aiohttp.WSServerHandshakeError as refusal:
        return web.Response(status=refusal.status)
    except (aiohttp.ClientError, OSError):
        pass
    if client is None:
        raise refusals.unavailable(refusals.NOT_READY)
    await client.close(code=code, message=reason.encode())
    return client


async def _copy(source: Socket, sink: Socket) -> tuple[int, str]:
    """Return how the source closed."""
    while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
        async with asyncio.timeout(LONGEST_WRITE):
            await (sink.send_str if message.type is WSMsgType.TEXT else sink.send_bytes)(message.data)
    if message.type is WSMsgType.CLOSE:
        return message.data or WSCloseCode.OK, message.extra or ""
    return WSCloseCode.SERVICE_RESTART, ""
