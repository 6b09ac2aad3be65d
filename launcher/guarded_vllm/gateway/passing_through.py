"""Relay a request that is neither held nor sent again."""

from aiohttp import web

from guarded_vllm.gateway import refusals
from guarded_vllm.gateway.reply import Reply
from guarded_vllm.gateway.request import ClientRequest
from guarded_vllm.gateway.upstream import BROKEN, Body, Upstream, forwarded
from guarded_vllm.tasks import Tasks


async def pass_through(
    http: web.BaseRequest, request: ClientRequest, upstream: Upstream, tasks: Tasks
) -> web.StreamResponse:
    """Send the request once, and keep nothing of it."""
    reply = Reply(http, tasks)
    body: Body = http.content.iter_any() if http.body_exists else []
    try:
        with upstream.sending() as sending:
            async with await sending.request(
                http.method, http.rel_url.raw_path_qs, forwarded(http), body
            ) as answer:
                await reply.copy(answer)
    except BROKEN:
        if not reply.has_begun:
            raise (
                refusals.unanswered()
                if request.loads_the_engine
                else refusals.unavailable(refusals.NOT_READY)
            ) from None
        reply.cut()
    return reply.response
