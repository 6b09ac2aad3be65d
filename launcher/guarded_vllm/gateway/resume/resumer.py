"""The two ways to resume a stream, behind one protocol: by the hook's past, or by a transcript."""

from collections.abc import Callable
from typing import Protocol

from multidict import CIMultiDict

from guarded_vllm.gateway.request import ClientRequest
from guarded_vllm.gateway.resume.continuation import ByTranscript
from guarded_vllm.gateway.resume.eligibility import continuable
from guarded_vllm.gateway.resume.recording import Recording
from guarded_vllm.gateway.resume.sse import END
from guarded_vllm.gateway.upstream import Pieces, Sending
from guarded_vllm.gateway.wire import Abilities
from guarded_vllm.hooks.guarded_vllm_resume import HEADER
from guarded_vllm.launch.endpoint import RESPONSES


class Resumer(Protocol):
    """It sees every event of one request's stream, and writes each sending of that request."""

    events_sent: int
    has_ended: bool
    is_buffering: bool
    needs_the_hook: bool

    @property
    def has_sent_a_token(self) -> bool: ...

    @property
    def has_all_tokens(self) -> bool: ...

    @property
    def can_be_continued(self) -> bool: ...

    @property
    def has_to_repeat_itself(self) -> bool:
        """It would be generated again from its start, and any tokens sent would have to come out the same."""

    @property
    def has_sent_unrepeatable_tokens(self) -> bool:
        """It would have to repeat tokens that chance picked, so it is not worth waiting for an engine."""

    async def next_sending(
        self,
        request: ClientRequest,
        path: str,
        headers: CIMultiDict[str],
        engine: Abilities,
        sending: Sending,
    ) -> tuple[str, Pieces]:
        """Return the path and the body, and change the headers to suit."""

    def passed(self, event: bytes) -> bytes:
        """Note an event of vLLM's, and return what the client is to get for it now."""

    def missing_end(self) -> list[bytes]:
        """vLLM will send no more. Return what the client still lacks."""


def resumer_for(
    request: ClientRequest, engine: Abilities, *, take_memory: Callable[[int], bool], may_buffer: bool
) -> Resumer:
    if request.is_from_a_peer:
        return ByThePeer(take_memory, has_hook=False)
    has_hook = _has_hook(request, engine)
    fields = request.fields() if request.may_stream and not has_hook else {}
    if resumable := continuable(request.route, fields, engine.defaults):
        return ByTranscript(resumable, take_memory)
    return ByRecording(take_memory, has_hook=has_hook, may_buffer=may_buffer)


class ByRecording(Recording):
    """Send the same request again, with its past where the engine has the hook."""

    needs_the_hook = True

    async def next_sending(
        self,
        request: ClientRequest,
        path: str,
        headers: CIMultiDict[str],
        engine: Abilities,
        sending: Sending,
    ) -> tuple[str, Pieces]:
        past = self.rewind()
        if not _has_hook(request, engine):
            return path, self._body_under_its_first_id(request)
        headers.popall("Accept-Encoding", None)
        headers[HEADER] = str(sum(map(len, past)))
        return path, [*past, *self._body_under_its_first_id(request)]

    def _body_under_its_first_id(self, request: ClientRequest) -> Pieces:
        """vLLM then stores a response under the id that the client has. An id in the body still wins."""
        body = request.body
        first_id = request.response_id or next(iter(self.made_up), b"")
        if request.route != RESPONSES or not first_id.startswith(b'"resp_'):
            return [body]
        return [b'{"request_id":%b,' % first_id, memoryview(body)[body.index(b"{") + 1 :]]


class ByThePeer(ByRecording):
    """The peer that handed the request over resumes it, so it gets every event and note as they are."""

    def passed(self, event: bytes) -> bytes:
        self.has_ended |= bool(END.match(event))
        return event + b"\n\n"


def _has_hook(request: ClientRequest, engine: Abilities) -> bool:
    return request.route in engine.hooked_routes and request.may_stream
