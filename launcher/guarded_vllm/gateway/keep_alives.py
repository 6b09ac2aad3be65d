"""Events that say nothing, in the form of a stream's own API. This is pure.

An SSE comment would not do: `vllm bench serve` stops reading at one, and LangChain's timer ignores it.
"""

import json
import re
import secrets

from guarded_vllm.gateway.request import ClientRequest
from guarded_vllm.gateway.resume.sse import as_event
from guarded_vllm.launch.endpoint import CHAT, COMPLETIONS, MESSAGES, RESPONSES

ROUTES = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)
COMMENT = b": waiting for the engine\n\n"
PING = b'event: ping\ndata: {"type":"ping"}\n\n'
KEPT_OF_THE_FIRST_EVENT = 1024
# Inside a JSON string the quotes are escaped, so none of these matches a model's text.
_STRING = rb'"(?:[^"\\]|\\.){0,500}"'
_CHUNK_HEAD = re.compile(
    rb'data: \{"id":%b,"object":%b,"created":\d+,"model":%b' % (_STRING, _STRING, _STRING)
)
_RESPONSE_HEAD = re.compile(rb'"response":\{"id":(%b),"created_at":([\d.]+)' % _STRING)
_SEQUENCE_NUMBER = re.compile(rb'("sequence_number": ?)(\d{1,20})')
_CREATED = re.compile(rb'(^event: |"type": ?")response\.created', re.MULTILINE)
_CHOICE = re.compile(rb'"choices":\[\{"index":(\d+)')
_EMPTY_CHOICE = {
    CHAT: b',"choices":[{"index":%b,"delta":{"content":""},"logprobs":null,"finish_reason":null}]}\n\n',
    COMPLETIONS: (
        b',"choices":[{"index":%b,"text":"","logprobs":null,"finish_reason":null,"stop_reason":null}]}\n\n'
    ),
}


class KeepAlives:
    """Every event for the client passes through `fitted`, so that these and vLLM's make one stream."""

    def __init__(self, request: ClientRequest, default_model: str) -> None:
        self._default_model = default_model
        self._request = request
        self._first = self._last = b""
        self._made_up_head = b""
        """A keep-alive came first, so it chose the stream's id and time."""
        self._numbers_taken = 0

    def next(self, now: float) -> bytes:
        route = self._request.route
        if route in _EMPTY_CHOICE:
            return self._empty_chunk(now)
        if route == RESPONSES:
            return self._response_in_progress(now)
        return PING if route == MESSAGES else COMMENT

    def fitted(self, events: bytes) -> bytes:
        if b"data: " in events:
            self._first = self._first or events[:KEPT_OF_THE_FIRST_EVENT]
            self._last = events
        if self._request.route == RESPONSES:
            return self._renumbered(events)
        return _CHUNK_HEAD.sub(lambda _: self._made_up_head, events) if self._made_up_head else events

    def _empty_chunk(self, now: float) -> bytes:
        """It belongs to the choice that came last. If that has ended, none is known to be open."""
        last_event = self._last.rstrip().rpartition(b"\n\n")[2]
        choice = _CHOICE.search(last_event)
        if last_event and (not choice or b'"finish_reason":"' in last_event):
            return COMMENT
        return self._chunk_head(now) + _EMPTY_CHOICE[self._request.route] % (choice[1] if choice else b"0")

    def _chunk_head(self, now: float) -> bytes:
        if self._made_up_head:
            return self._made_up_head
        if head := _CHUNK_HEAD.search(self._first):
            return head[0]
        request = self._request
        is_chat = request.route == CHAT
        own_id = request.id or request.fields().get("request_id") or secrets.token_hex(8)
        fields = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{own_id}",
            "object": "chat.completion.chunk" if is_chat else "text_completion",
            "created": int(now),
            "model": request.model or self._default_model,
        }
        self._made_up_head = as_event(fields).removesuffix(b"}\n\n")
        return self._made_up_head

    def _response_in_progress(self, now: float) -> bytes:
        request = self._request
        is_the_first = not (self._first or self._numbers_taken)
        if is_the_first:
            own_id = request.fields().get("request_id") or f"resp_{secrets.token_hex(8)}"
            request.response_id = json.dumps(own_id).encode()
        head = _RESPONSE_HEAD.search(self._first)
        response = {
            "id": json.loads(head[1] if head else request.response_id or b'""'),
            "object": "response",
            "created_at": json.loads(head[2]) if head else int(now),
            "model": request.model or self._default_model,
            "status": "in_progress",
            "output": [],
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
        }
        numbers = _SEQUENCE_NUMBER.findall(self._last)
        number = (int(numbers[-1][1]) + 1 if numbers else 0) + self._numbers_taken
        self._numbers_taken += 1
        kind = "response.created" if is_the_first else "response.in_progress"
        return b"event: %b\n" % kind.encode() + as_event(
            {"type": kind, "sequence_number": number, "response": response}
        )

    def _renumbered(self, events: bytes) -> bytes:
        if self._request.response_id:  # A stream is created only once.
            events = _CREATED.sub(rb"\1response.in_progress", events)
        taken = self._numbers_taken
        return (
            _SEQUENCE_NUMBER.sub(lambda each: b"%b%d" % (each[1], int(each[2]) + taken), events)
            if taken
            else events
        )
