"""Take each request in, and decide how it travels."""

import hmac
import secrets
from functools import partial

from aiohttp import HttpVersion11, web

from guarded_vllm.gateway import refusals, routes, websocket
from guarded_vllm.gateway.bodies import Budget, Upload
from guarded_vllm.gateway.dispatcher import Dispatcher
from guarded_vllm.gateway.passing_through import pass_through
from guarded_vllm.gateway.peers import proofs
from guarded_vllm.gateway.peers.peer import OFFER
from guarded_vllm.gateway.proxy import Exchange
from guarded_vllm.gateway.request import ClientRequest
from guarded_vllm.gateway.resume.resumer import resumer_for
from guarded_vllm.gateway.upstream import client_address
from guarded_vllm.gateway.wire import Settings

RETRY_AFTER = "10"


class RequestHandler:
    def __init__(self, settings: Settings, dispatcher: Dispatcher) -> None:
        self._largest_body = settings.options.gateway_max_body
        self._may_buffer = settings.options.gateway_buffer_streams
        self._budget = Budget(settings.options)
        self._dispatcher = dispatcher

    async def __call__(self, http: web.BaseRequest) -> web.StreamResponse:
        method = "WEBSOCKET" if websocket.is_asked_for(http) else http.method
        request = ClientRequest(
            method,
            http.path.removeprefix(self._dispatcher.instructions.access.root_path),
            http.content_length or 0,
        )
        try:
            if proofs.HEADER in http.headers:
                return await self._answer_a_peer(http, request)
            if (response := self._answer_without_an_engine(http, request)) is None:
                return await self._answer(http, request)
        except refusals.Refusal as refusal:
            response = _as_response(refusal)
            request.fate = refusal.fate if request.loads_the_engine else None
        finally:
            self._dispatcher.count(request)
        response.headers.update(self._dispatcher.instructions.access.cors.headers_for(http.headers))
        return response

    async def _answer_a_peer(self, http: web.BaseRequest, request: ClientRequest) -> web.StreamResponse:
        """Its request goes to our engine now or not at all, so nothing loops. vLLM judges the API key."""
        dispatcher = self._dispatcher
        own = dispatcher.peers.proofs
        shown = http.headers[proofs.HEADER]
        if own.is_a_greeting(shown):
            offer = OFFER.dump_json(dispatcher.offer)
            return web.Response(body=offer, headers={proofs.HEADER: own.of_an_offer(offer, shown)})
        if not (body_hash := own.hash_proven_by(shown, dispatcher.offer.engine)):
            response = _as_response(refusals.not_a_peer())
            response.headers[proofs.HEADER] = proofs.PROTOCOL
            return response
        request.is_from_a_peer = True
        request.hash = body_hash
        if request.size > self._largest_body:
            raise refusals.too_large(self._largest_body)
        with dispatcher.visit(request), self._budget.account_for(request):
            engine = dispatcher.at_once(request)
            await _invite_the_body(http)
            upload = Upload(http, request, self._largest_body)
            return await self._exchange_for(http, request, upload).run_once(engine)

    def _answer_without_an_engine(self, http: web.BaseRequest, request: ClientRequest) -> web.Response | None:
        if self._dispatcher.has_an_engine:
            return None
        if (
            http.method == "OPTIONS"
            and "Origin" in http.headers
            and "Access-Control-Request-Method" in http.headers
        ):
            granted = self._dispatcher.instructions.access.cors.preflight(http.headers)
            return (
                web.Response(text="OK", headers=granted)
                if granted
                else web.Response(status=400, text="Disallowed CORS request")
            )
        known = self._dispatcher.constant_answers.get(request.route) if http.method == "GET" else None
        may_see = self._has_the_key(http) or not request.route.startswith(routes.NEEDS_A_KEY)
        return web.json_response(known) if known and may_see else None

    async def _answer(self, http: web.BaseRequest, request: ClientRequest) -> web.StreamResponse:
        if request.size > self._largest_body:
            raise refusals.too_large(self._largest_body)
        with self._dispatcher.visit(request):
            if request.route in routes.NEVER_HELD or not self._has_the_key(http):
                return await self._without_holding(http, request)
            self._dispatcher.require_space(request)
            if websocket.is_asked_for(http):
                return await websocket.relay(http, await self._dispatcher.own_in_turn(request))
            with self._budget.account_for(request):
                return await self._exchange(http, request)

    async def _exchange(self, http: web.BaseRequest, request: ClientRequest) -> web.StreamResponse:
        upload = Upload(http, request, self._largest_body)
        await _invite_the_body(http)
        await upload.keep_if_it_fits(self._budget, partial(self._dispatcher.require_space, request))
        return await self._exchange_for(http, request, upload).run()

    def _exchange_for(self, http: web.BaseRequest, request: ClientRequest, upload: Upload) -> Exchange:
        request.client = client_address(http)
        request.content_type = http.headers.get("Content-Type", "")
        request.id = http.headers.get("X-Request-Id") or _new_id(request)
        new_resumer = partial(
            resumer_for,
            request,
            take_memory=partial(self._budget.takes_beside_the_body, request),
            may_buffer=self._may_buffer and request.is_kept,
        )
        return Exchange(http, request, upload, new_resumer, self._dispatcher)

    async def _without_holding(self, http: web.BaseRequest, request: ClientRequest) -> web.StreamResponse:
        """Nothing of it is kept, so a stranger costs no memory. vLLM itself judges the key."""
        try:
            upstream = self._dispatcher.at_once(request)
        except refusals.Refusal:
            if request.route.startswith(routes.NEEDS_A_KEY) and http.method != "OPTIONS":
                raise refusals.unauthorized() from None
            raise
        if websocket.is_asked_for(http):
            return await websocket.relay(http, upstream)
        await _invite_the_body(http)
        return await pass_through(http, request, upstream, self._dispatcher.tasks)

    def _has_the_key(self, http: web.BaseRequest) -> bool:
        scheme, _, key = http.headers.get("Authorization", "").partition(" ")
        shown = (key if scheme.lower() == "bearer" else http.headers.get("X-Api-Key", "")).encode(
            errors="surrogateescape"
        )
        keys = [key.encode(errors="surrogateescape") for key in self._dispatcher.instructions.access.keys]
        return not keys or any(hmac.compare_digest(shown, key) for key in keys)


def _as_response(refusal: refusals.Refusal) -> web.Response:
    headers = {"Retry-After": RETRY_AFTER} if refusal.status == 503 else {}
    return web.Response(
        status=refusal.status, body=refusal.body, headers=headers, content_type="application/json"
    )


async def _invite_the_body(http: web.BaseRequest) -> None:
    if http.headers.get("Expect", "").lower() == "100-continue" and http.version == HttpVersion11:
        await http.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        http.writer.output_size = 0  # The answer itself has not begun.


def _new_id(request: ClientRequest) -> str:
    """vLLM's crash dump then names the request. An id in the body is left to stand."""
    may_have_one = not request.is_kept or b'"request_id"' in request.body
    return secrets.token_hex(8) if routes.TAKES_AN_ID.fullmatch(request.route) and not may_have_one else ""
