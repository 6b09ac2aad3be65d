"""A middleware that lets the gateway resume a stream on a new engine.

While a stream runs, it sends the gateway a note of each delta, as an SSE comment. After a crash the gateway
sends the request again with those notes, which are its past. The deltas then pass through vLLM's own parsers
once more, and the model goes on from their token ids.

vLLM is imported only inside functions, so that a change in it can fail a resumption but never a launch.
"""

import asyncio
import copy
import json
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any

HEADER = "x-guarded-vllm-past"
"""It asks for notes. Its value says how many bytes of the request's body are the past."""
PREFIX = b": guarded-vllm "
NOTE = PREFIX + b"["
"""A note is `[call, [[index, ids, more?], ...], more?]`, where `call` counts the calls of `generate`."""
RESTARTS = PREFIX + b"restarts"
"""This stream cannot go on from its ids, so it is resumed only if it comes out the same again."""
SAMPLES = PREFIX + b"samples"
"""This follows RESTARTS where chance picks the tokens, so that the stream would not come out the same."""
DIFFERS = PREFIX + b"differs"
ABORTED = PREFIX + b"aborted"

# Under these, the engine must see the answer from its first token.
_NEED_THE_WHOLE_ANSWER = ("structured_outputs", "trace_decode_token_ids", "prompt_logprob_token_ids")
_OF_THE_PROMPT = ("num_cached_tokens", "num_cache_creation_tokens")
_OF_A_CHOICE = ("finish_reason", "stop_reason")

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Outputs = AsyncGenerator[Any, None]

_current: ContextVar["_Stream | None"] = ContextVar("stream", default=None)


class Middleware:
    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app
        self._is_installed = False

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"]) if scope["type"] == "http" else {}
        if (stated := headers.get(HEADER.encode())) is None:
            return await self._app(scope, receive, send)
        if not self._is_installed and (client := getattr(scope["app"].state, "engine_client", None)):
            client.generate = partial(_generate, client, client.generate)
            self._is_installed = True
        past, receive = await _split_off(int(stated), receive)
        scope["headers"] = [
            (name, b"%d" % (int(value) - len(past)) if name == b"content-length" else value)
            for name, value in scope["headers"]
            if name != HEADER.encode()
        ]
        token = _current.set(stream := _Stream(past, send))
        try:
            return await self._app(scope, receive, stream.send)
        finally:
            _current.reset(token)


async def _split_off(length: int, receive: Receive) -> tuple[bytes, Receive]:
    """Return the first bytes of the body, and a `receive` that gives the rest."""
    head = bytearray()
    last = []
    while len(head) < length:
        last = [await receive()]
        head += last[0].get("body", b"")
        if not last[0].get("more_body"):
            break

    async def the_rest() -> Message:
        return last.pop() | {"body": bytes(head[length:])} if last else await receive()

    return bytes(head[:length]), the_rest if length else receive


class _Stream:
    """One HTTP request, which makes one call of `generate` for each prompt."""

    def __init__(self, past: bytes, send: Send) -> None:
        self.calls = 0
        self.past: dict[int, list[bytes]] = {}
        for line in past.splitlines():
            self.past.setdefault(int(line[1 : line.index(b",")]), []).append(line)
        self.is_replayed = asyncio.Event()
        if not self.past:
            self.is_replayed.set()
        self._send = send
        self._unsent: list[bytes] = []
        self._is_event_stream = False
        self._is_between_events = True

    def tell(self, comment: bytes) -> None:
        """The comment goes out ahead of the next event."""
        self._unsent.append(comment + b"\n\n")

    def tell_that_it_restarts(self, params: Any) -> None:
        self.tell(RESTARTS)
        if params.temperature > 0 and params.seed is None and params.top_k != 1:
            self.tell(SAMPLES)

    def note(self, call: int, output: Any, *, is_first: bool) -> None:
        if any(each.finish_reason in ("abort", "error") for each in output.outputs):
            self.tell(ABORTED)
            return
        try:
            self.tell(PREFIX + _as_note(call, output, is_first))
        except Exception as error:  # The gateway finds the gap if it ever resumes this stream.
            print(f"guarded-vllm: A stream cannot be noted: {type(error).__name__}.", file=sys.stderr)

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = dict(message["headers"])
            is_plain = not headers.keys() & {b"content-encoding", b"content-length"}
            self._is_event_stream = is_plain and b"text/event-stream" in headers.get(b"content-type", b"")
        elif self._is_event_stream and (body := bytes(message.get("body", b""))):
            if self._is_between_events:
                message = message | {"body": b"".join([*self._unsent, body])}
                self._unsent = []
            self._is_between_events = body.endswith(b"\n\n")
        await self._send(message)


def _generate(client: Any, generate: Callable[..., Outputs], *arguments: Any, **options: Any) -> Outputs:
    stream = _current.get()
    if not (stream and len(arguments) == 3 and arguments[1].output_kind.name == "DELTA"):
        return generate(*arguments, **options)
    prompt, params, request_id = arguments
    if not (isinstance(prompt, dict) and prompt.get("type") in ("token", "multimodal")):
        stream.tell_that_it_restarts(params)  # Embeddings and an encoder's input cannot be extended by ids.
        return generate(*arguments, **options)
    call = stream.calls
    stream.calls = stream.calls + 1
    if _needs_the_whole_answer(params):
        stream.tell_that_it_restarts(params)
    if call not in stream.past:
        return _noted(stream, call, generate(*arguments, **options), is_first=True)
    tokenizer = client.output_processor.tokenizer if params.detokenize else None
    answer = _Answer(prompt, params, request_id, tokenizer)
    return _resumed(stream, call, answer, partial(generate, **options))


async def _noted(stream: _Stream, call: int, outputs: Outputs, *, is_first: bool) -> Outputs:
    await stream.is_replayed.wait()  # The gateway takes the first events for those that the client has.
    async with aclosing(outputs):
        async for output in outputs:
            stream.note(call, output, is_first=is_first)
            is_first = False
            yield output


async def _resumed(
    stream: _Stream, call: int, answer: "_Answer", generate: Callable[..., Outputs]
) -> Outputs:
    for line in stream.past[call]:
        yield answer.replayed(*json.loads(line)[1:])
        await asyncio.sleep(0)  # A long past must not hold up the server's other work.
    del stream.past[call]
    if not stream.past:
        stream.is_replayed.set()
    try:
        async with aclosing(_noted(stream, call, answer.rest(generate), is_first=False)) as outputs:
            async for output in outputs:
                yield output
    except _Differs:
        stream.tell(DIFFERS)


class _Differs(Exception):
    """The new engine cannot give the answer that the client has a part of."""


class _Answer:
    """One call of `generate` that has a past. Its own detokenizers carry the text over the seam."""

    def __init__(self, prompt: dict[str, Any], params: Any, request_id: str, tokenizer: Any) -> None:
        from vllm.v1.engine.detokenizer import IncrementalDetokenizer

        self._prompt = prompt
        self._params = params
        self._request_id = request_id
        request = SimpleNamespace(
            request_id=request_id,
            sampling_params=params,
            prompt_token_ids=prompt["prompt_token_ids"],
            prompt_embeds=None,
        )
        self._unfinished = {
            index: IncrementalDetokenizer.from_new_request(tokenizer, request) for index in range(params.n)
        }
        self._of_the_prompt: dict[str, Any] = {}

    def replayed(self, choices: list[list[Any]], more: dict[str, Any] | None = None) -> Any:
        from vllm.outputs import CompletionOutput, RequestOutput

        outputs = []
        for index, ids, *rest in choices:
            fields = rest[0] if rest else {}
            logprobs = _logprobs_from(fields.pop("logprobs", None))
            outputs.append(self._with_text(CompletionOutput(index, "", ids, None, logprobs, **fields)))
        prompt_logprobs = _logprobs_from(more.pop("prompt_logprobs", None)) if more else None
        self._of_the_prompt |= more or {}
        return self._as_original(RequestOutput("", None, None, prompt_logprobs, outputs, False))

    async def rest(self, generate: Callable[..., Outputs]) -> Outputs:
        from vllm.utils.async_utils import merge_async_iterators

        choices = [self._rest_of(index, generate) for index in self._unfinished]
        if choices:
            async with aclosing(merge_async_iterators(*choices)) as merged:
                async for _, output in merged:
                    # Its text is read only now, so that no other choice is seen to finish before its turn.
                    self._with_text(output.outputs[0])
                    yield self._as_original(output)

    async def _rest_of(self, index: int, generate: Callable[..., Outputs]) -> Outputs:
        past = list(self._unfinished[index].output_token_ids)
        given, expected = ([], past) if _needs_the_whole_answer(self._params) else (past, [])
        prompt = self._prompt | {"prompt_token_ids": [*self._prompt["prompt_token_ids"], *given]}
        request_id = f"{index}_{self._request_id}" if self._params.n > 1 else self._request_id
        async with aclosing(generate(prompt, self._params_for(index, len(given)), request_id)) as outputs:
            async for output in outputs:
                (choice,) = output.outputs
                repeated = list(choice.token_ids[: len(expected)])
                if repeated != expected[: len(repeated)]:
                    raise _Differs
                del expected[: len(repeated)]
                choice.index = index
                _keep(choice, slice(len(repeated), None))
                if expected and choice.finish_reason in ("stop", "length"):
                    raise _Differs
                if choice.token_ids or choice.finish_reason:
                    yield output
                    if index not in self._unfinished:  # A stop string lay across the seam.
                        return

    def _params_for(self, index: int, tokens_given: int) -> Any:
        params = copy.copy(self._params)
        params.n = 1
        params.prompt_logprobs = None
        params.min_tokens = max(params.min_tokens - tokens_given, 0)
        if params.max_tokens is not None:
            params.max_tokens -= tokens_given
            if params.max_tokens < 1:  # A remedy has shortened the context.
                raise _Differs
        if params.seed is not None:
            params.seed += index  # vLLM seeds its choices so.
        if params.extra_args:  # The blocks that a peer had prefilled are gone.
            params.extra_args = {
                key: each for key, each in params.extra_args.items() if key != "kv_transfer_params"
            }
        return params

    def _with_text(self, choice: Any) -> Any:
        detokenizer = self._unfinished[choice.index]
        ids = list(choice.token_ids)
        before = detokenizer.num_output_tokens()
        ends_on_a_token = choice.finish_reason == "stop" and not isinstance(choice.stop_reason, str)
        if stop_string := detokenizer.update(ids, ends_on_a_token):
            choice.finish_reason = "stop"
            choice.stop_reason = stop_string
            _keep(choice, slice(detokenizer.num_output_tokens() - before))
        choice.text = detokenizer.get_next_output_text(bool(choice.finish_reason), True)
        if choice.finish_reason:
            del self._unfinished[choice.index]
        return choice

    def _as_original(self, output: Any) -> Any:
        output.request_id = self._request_id
        output.finished = not self._unfinished
        output.prompt = self._prompt.get("prompt")
        output.prompt_token_ids = self._prompt["prompt_token_ids"]
        vars(output).update(self._of_the_prompt)
        return output


def _needs_the_whole_answer(params: Any) -> bool:
    return any(getattr(params, name, None) is not None for name in _NEED_THE_WHOLE_ANSWER)


def _keep(choice: Any, tokens: slice) -> None:
    choice.token_ids = choice.token_ids[tokens]
    choice.logprobs = choice.logprobs and choice.logprobs[tokens]


def _as_note(call: int, output: Any, is_first: bool) -> bytes:
    choices = [
        [each.index, list(each.token_ids), *_more(each, _OF_A_CHOICE, "logprobs")] for each in output.outputs
    ]
    more = _more(output, _OF_THE_PROMPT, "prompt_logprobs") if is_first else ()
    return json.dumps([call, choices, *more], separators=(",", ":")).encode()


def _more(owner: Any, names: tuple[str, ...], logprobs: str) -> Iterator[dict[str, Any]]:
    """Yield those of the fields that are set, unless none is."""
    fields = {name: value for name in names if (value := getattr(owner, name, None)) is not None}
    if (positions := getattr(owner, logprobs)) is not None:
        fields[logprobs] = [
            position
            and [[token, each.logprob, each.rank, each.decoded_token] for token, each in position.items()]
            for position in positions
        ]
    if fields:
        yield fields


def _logprobs_from(positions: list[Any] | None) -> list[Any] | None:
    from vllm.logprobs import Logprob

    return positions and [
        position and {token: Logprob(*fields) for token, *fields in position} for position in positions
    ]
