"""Take one request to its answer, across as many engines as that needs."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from guarded_vllm.engine import adapters
from guarded_vllm.gateway import keep_alives, refusals
from guarded_vllm.gateway.bodies import Upload, as_kept
from guarded_vllm.gateway.dispatcher import Dispatcher, Running
from guarded_vllm.gateway.kv_blocks import forget_remote_blocks
from guarded_vllm.gateway.own_engine import OwnEngine
from guarded_vllm.gateway.peers import proofs
from guarded_vllm.gateway.reply import Reply, is_event_stream
from guarded_vllm.gateway.request import ClientRequest, Past
from guarded_vllm.gateway.resume.resumer import Resumer
from guarded_vllm.gateway.resume.sse import CLOSING, END, FAILURE, NOT_CONTINUED, TOO_BUSY, ending_in
from guarded_vllm.gateway.upstream import BROKEN, Body, Cut, NotSent, Sending, Upstream, forwarded
from guarded_vllm.gateway.wire import Abilities, AdapterChanged
from guarded_vllm.hooks.guarded_vllm_resume import PREFIX
from guarded_vllm.launch.evaluation import has_trait

LARGEST_ADAPTER_CALL = 16 << 10
# Until its head is sent, a request can still get a status of the gateway's own.
HEAD_TIMEOUT = 2.0
PAUSE_WHEN_BUSY = 0.5
_ABOUT_THE_PEER = (401, 403, 404, 413, 429)
_NEVER_LEFT = (NotSent, aiohttp.ClientConnectorError)


class _AskAgain(Exception):
    """The request goes back into the queue."""


class Exchange:
    def __init__(
        self,
        http: web.BaseRequest,
        request: ClientRequest,
        upload: Upload,
        new_resumer: Callable[[Abilities], Resumer],
        dispatcher: Dispatcher,
    ) -> None:
        self._http = http
        self._request = request
        self._upload = upload
        self._new_resumer = new_resumer
        self._dispatcher = dispatcher
        self._reply = Reply(http, dispatcher.tasks)
        self._keep_alives = keep_alives.KeepAlives(
            request, min(dispatcher.instructions.models.names, default="")
        )
        self._resumer: Resumer
        self._was_cut = False
        self._keys_at_arrival = dispatcher.instructions.access.keys

    async def run(self) -> web.StreamResponse:
        request = self._request
        try:
            while not await self._is_answered_by(await self._dispatcher.in_turn(request, self._begin_early)):
                if self._resumer.has_all_tokens:
                    await self._send_the_missing_end()
                    request.fate = "resumed"
                    request.succeeded = True
                    break
                if self._resumer.has_sent_unrepeatable_tokens:
                    raise refusals.unavailable(NOT_CONTINUED)
                await self._reply.keep_alive(self._keep_alives.next)
        except refusals.Refusal as refusal:
            if not self._reply.has_begun:
                raise
            is_lost = self._was_cut and refusal.status != 422
            request.fate = "lost" if is_lost else refusal.fate or request.fate
            await self._send(
                ending_in(refusal, request.route, self._resumer.events_sent if request.answered else 0)
            )
        finally:
            self._reply.stop_keeping_alive()
        return self._reply.response

    async def run_once(self, engine: OwnEngine) -> web.StreamResponse:
        if not await self._is_answered_by(engine):
            raise refusals.unanswered()
        return self._reply.response

    async def _begin_early(self) -> None:
        """Begin a stream that has long been held, so that nothing on its way times out.

        That fixes its status at 200, so a request that vLLM is likely to reject waits on in silence.
        """
        request = self._request
        if self._reply.has_begun or request.route not in keep_alives.ROUTES or not request.may_stream:
            return
        is_for_our_model = request.model == "" or request.model in self._dispatcher.peers.own_models
        if is_for_our_model and request.fields().get("stream") is True:
            await self._reply.begin_a_stream(
                self._dispatcher.instructions.access.cors.headers_for(self._http.headers)
            )
            await self._reply.keep_alive(self._keep_alives.next)

    async def _send(self, events: bytes) -> None:
        if events:
            self._reply.stop_keeping_alive()
            await self._reply.write(self._keep_alives.fitted(events))

    async def _send_the_missing_end(self) -> None:
        for piece in self._resumer.missing_end():
            await self._send(piece)

    @property
    def _can_go_on(self) -> bool:
        if not self._request.is_replayable:
            return False
        if self._request.answered:
            return self._reply.is_event_stream and self._resumer.can_be_continued
        return self._reply.is_event_stream or not self._reply.has_begun

    @property
    def _would_go_on_unharmed(self) -> bool:
        return self._can_go_on and not self._resumer.has_to_repeat_itself

    def _is_sure_to_go_on(self) -> bool:
        """Only its first token shows whether a stream can be resumed, and that may come at any moment."""
        resumer = self._resumer
        is_known = resumer.has_sent_a_token or resumer.is_buffering or not self._request.may_stream
        return is_known and self._would_go_on_unharmed

    def _interrupt(self, sending: Sending) -> None:
        if self._would_go_on_unharmed:
            sending.cut()

    async def _is_answered_by(self, upstream: Upstream) -> bool:
        """Return False where the request has to wait, and go on later."""
        request = self._request
        is_a_peer = not isinstance(upstream, OwnEngine)
        if not request.answered:
            self._resumer = self._new_resumer(upstream.abilities)
        elif request.past and not is_a_peer and not request.past.fits_our_own(upstream.abilities):
            raise refusals.unavailable(refusals.ANOTHER_MODEL)
        sending = None
        request.engines.append(upstream.name)
        try:
            with upstream.sending() as sending:
                self._dispatcher.running[request] = Running(
                    partial(self._interrupt, sending), self._is_sure_to_go_on
                )
                try:
                    await self._ask(upstream, sending)
                finally:
                    del self._dispatcher.running[request]
        except _AskAgain:
            pass
        except BROKEN as error:
            if is_a_peer and not (sending and sending.was_taken):
                self._pass_over(upstream, PAUSE_WHEN_BUSY)
            elif not await self._goes_on_after(error, upstream):
                return True
        else:
            return True
        if not request.past and self._resumer.has_sent_a_token:
            request.past = Past(upstream.abilities, is_a_peer, self._resumer.needs_the_hook)
        return False

    def _pass_over(self, peer: Upstream, seconds: float) -> None:
        """The request never reached that peer's engine."""
        self._request.engines.pop()
        self._request.passed_over[peer.name] = asyncio.get_running_loop().time() + seconds

    async def _goes_on_after(self, error: Exception, upstream: Upstream) -> bool:
        """Where it does not, this ends the reply."""
        if self._upload.refusal:
            raise self._upload.refusal from None
        was_interrupted = isinstance(error, Cut) and not upstream.is_dead
        has_died = not was_interrupted and await self._has_died(upstream)
        if has_died and isinstance(error, _NEVER_LEFT):
            self._request.engines.pop()
            return True
        if was_interrupted or (has_died and self._can_go_on):
            self._was_cut = True
            return True
        if not self._reply.has_begun:
            raise refusals.unanswered() from None
        if not self._reply.client_has_left:
            self._request.fate = "lost"
        self._reply.cut()
        return False

    async def _has_died(self, upstream: Upstream) -> bool:
        if (upstream.is_dead or await upstream.has_died()) and isinstance(upstream, OwnEngine):
            self._request.outage = upstream.name.engine
        return upstream.is_dead

    async def _ask(self, upstream: Upstream, sending: Sending) -> None:
        request = self._request
        path = self._http.rel_url.raw_path_qs
        headers = forwarded(self._http, is_from_a_peer=request.is_from_a_peer)
        body: Body
        if request.id:
            headers["X-Request-Id"] = request.id
        if self._reply.has_begun:
            headers.popall("Accept-Encoding", None)
        if isinstance(upstream, OwnEngine):
            self._prepare_for_our_engine(upstream, headers)
        else:
            headers[proofs.HEADER] = self._dispatcher.peers.proofs.of_a_request(request.hash, upstream.name)
        if request.is_kept:
            path, body = await self._resumer.next_sending(request, path, headers, upstream.abilities, sending)
        else:
            body = self._upload.passing_on(partial(self._dispatcher.require_an_allowed_body, request))
        async with await sending.request(request.method, path, headers, body) as answer:
            if not isinstance(upstream, OwnEngine):
                self._take_a_peers_answer(answer, upstream)
            if request.is_inference and is_event_stream(answer):
                await self._relay_events(answer, upstream)
            else:
                await self._relay_whole(answer, upstream)

    def _prepare_for_our_engine(self, engine: OwnEngine, headers: CIMultiDict[str]) -> None:
        request = self._request
        if self._is_late and request.is_inference and has_trait("kv-connector", engine.launch):
            forget_remote_blocks(request)
        keys = self._dispatcher.instructions.access.keys
        if keys and keys != self._keys_at_arrival:  # Its key was right when it came, before a reload.
            headers["Authorization"] = f"Bearer {keys[0]}"
        request.fate = ("resumed" if request.answered else "replayed") if self._was_cut else None

    def _take_a_peers_answer(self, answer: aiohttp.ClientResponse, peer: Upstream) -> None:
        """Our engine may take what a peer with another key or launch rejects. A quarantine is final."""
        is_rejected = 400 <= answer.status < 500 and answer.status != 422
        is_like_ours = peer.abilities.identity == self._dispatcher.instructions.models.identity
        if is_rejected and (answer.status in _ABOUT_THE_PEER or not is_like_ours):
            self._pass_over(peer, math.inf)
            raise _AskAgain
        self._request.fate = "refused" if answer.status == 422 else "handed_over"

    @property
    def _is_late(self) -> bool:
        return self._was_cut or self._request.was_held

    async def _relay_whole(self, answer: aiohttp.ClientResponse, upstream: Upstream) -> None:
        request = self._request
        first = await _first_chunk(answer)
        if answer.status >= 500:
            await self._ask_again_if_that_helps(first, upstream)
        request.was_rejected = answer.status >= 400
        if request.was_rejected and self._was_cut and request.is_inference:
            request.fate = "lost"
        if answer.status == 200 and request.route in (adapters.LOAD, adapters.UNLOAD):
            self._note_adapter()
        if self._reply.has_begun:
            raise refusals.passed_on(answer.status, first + await answer.read())
        await self._reply.begin(answer)
        request.answered = True
        request.succeeded = answer.status == 200  # A client may leave as soon as it has read all.
        if request.succeeded and request.is_inference:
            self._dispatcher.note_output(upstream)
        await self._reply.write(first)
        await self._reply.copy(answer)

    async def _ask_again_if_that_helps(self, error: bytes, upstream: Upstream) -> None:
        """Queue the request again if its engine has died, or is only too busy for the gateway's backlog."""
        request = self._request
        is_too_busy = TOO_BUSY.search(error) and self._can_go_on
        if is_too_busy and not isinstance(upstream, OwnEngine):
            request.fate = None
            self._pass_over(upstream, PAUSE_WHEN_BUSY)
            raise _AskAgain
        # A request that the gateway never delayed gets vLLM's own answer, as it would without the gateway.
        if is_too_busy and self._is_late:
            request.was_rejected = True
            request.not_before = asyncio.get_running_loop().time() + PAUSE_WHEN_BUSY
            raise _AskAgain
        if await self._has_died(upstream):
            if self._can_go_on:
                self._was_cut = True
                raise _AskAgain
            request.fate = "lost"

    def _note_adapter(self) -> None:
        if self._request.size <= LARGEST_ADAPTER_CALL and "lora_name" in self._request.fields():
            self._dispatcher.channel.send(AdapterChanged(as_kept(self._request)))
        self._dispatcher.refresh_constant_answers()

    async def _relay_events(self, answer: aiohttp.ClientResponse, upstream: Upstream) -> None:
        request = self._request
        has_failed = False
        if not (pending := await _first_chunk(answer)):
            await self._reply.begin(answer)
        is_first_chunk = True  # The API server writes a stream's opening by itself, even in a hang.
        while True:
            *events, pending = pending.split(b"\n\n")
            sound = list(takewhile(lambda event: not FAILURE.search(event), events))
            is_failing = len(sound) < len(events)
            has_failed |= is_failing
            # vLLM closes the open block before its error too, so only the next event shows what that means.
            while sound and CLOSING.match(sound[-1]):
                sound.pop()
            request.succeeded |= not has_failed and bool(sound and END.match(sound[-1]))
            if not has_failed and (request.succeeded or (sound and not is_first_chunk)):
                self._dispatcher.note_output(upstream)
            is_first_chunk &= not sound
            await self._pass_on(answer, sound)
            rest = events[len(sound) :]
            if is_failing:
                await self._ask_again_if_that_helps(next(filter(FAILURE.search, rest)), upstream)
                await self._pass_on(answer, rest)
            else:
                pending = b"\n\n".join([*rest, pending])
            if not (chunk := await answer.content.readany()):
                break
            pending += chunk
        if not self._resumer.has_ended:
            await self._ask_again_if_that_helps(b"", upstream)
        request.succeeded = not (has_failed or request.fate == "lost")
        await self._reply.begin(answer)
        await self._send_the_missing_end()
        self._reply.stop_keeping_alive()
        await self._send(pending)

    async def _pass_on(self, answer: aiohttp.ClientResponse, events: list[bytes]) -> None:
        if not all(event.startswith(PREFIX) and not self._request.is_from_a_peer for event in events):
            await self._reply.begin(answer)
            self._request.answered |= not all(event.startswith(b":") for event in events)
        await self._send(b"".join(map(self._resumer.passed, events)))
        if self._resumer.is_buffering and not self._resumer.has_ended:
            await self._reply.keep_alive(self._keep_alives.next)


async def _first_chunk(answer: aiohttp.ClientResponse) -> bytes:
    with suppress(TimeoutError):
        async with asyncio.timeout(HEAD_TIMEOUT):
            return await answer.content.readany()
    return b""
