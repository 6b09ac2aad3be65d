"""Find where a cut stream's tokens and text agree, and write the request that goes on."""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from multidict import CIMultiDict

from guarded_vllm.gateway import refusals
from guarded_vllm.gateway.request import ClientRequest
from guarded_vllm.gateway.resume.eligibility import asking_for_ids
from guarded_vllm.gateway.resume.sse import NOT_CONTINUED
from guarded_vllm.gateway.resume.transcript import Transcript
from guarded_vllm.gateway.upstream import NotSent, Pieces, Sending
from guarded_vllm.gateway.wire import Abilities
from guarded_vllm.launch.endpoint import COMPLETIONS

PROMPT_TAIL = 8
LONGEST_ROLLBACK = 32
_MARKER = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")


class ByTranscript(Transcript):
    """Ask for the token ids, and after a crash send them as the prompt of a completion."""

    needs_the_hook = False

    async def next_sending(
        self,
        request: ClientRequest,
        path: str,
        headers: CIMultiDict[str],
        engine: Abilities,
        sending: Sending,
    ) -> tuple[str, Pieces]:
        headers.popall("Accept-Encoding", None)
        if not request.answered:
            return path, [asking_for_ids(request.body)]
        detokenized = partial(_detokenized, sending, headers, self.resumable.carried.get("model"))
        self.continue_from(await _tokens_behind_the_text(self, detokenized))
        return COMPLETIONS, [_continuation(self, engine.context)]


def _continuation(transcript: Transcript, context: int | None) -> bytes:
    resumable = transcript.resumable
    prompt = transcript.prompt
    room = (context or 0) - len(prompt)
    left = min(room, resumable.max_tokens or room) - len(transcript.tokens)
    if left < 1:
        raise refusals.unavailable(NOT_CONTINUED)
    fields = resumable.carried | {
        "prompt": [*prompt, *transcript.tokens],
        "max_tokens": left,
        "return_token_ids": True,
    }
    return json.dumps(fields).encode()


async def _detokenized(
    sending: Sending, headers: CIMultiDict[str], model: object, tokens: Sequence[int]
) -> str:
    body = json.dumps({"model": model, "tokens": tokens}).encode()
    async with await sending.request("POST", "/detokenize", headers.copy(), [body]) as answer:
        if answer.status >= 500:
            raise NotSent
        with suppress(ValueError, LookupError, TypeError):
            return str(json.loads(await answer.read())["prompt"])
    raise refusals.unavailable(NOT_CONTINUED)


async def _tokens_behind_the_text(
    transcript: Transcript, detokenized: Callable[[Sequence[int]], Awaitable[str]]
) -> int:
    """Text lags its tokens inside a character. Where the two never agree, something else shaped the text."""
    # A token's text can depend on what precedes it.
    tail = transcript.prompt[-PROMPT_TAIL:]
    tokens = transcript.tokens
    before = await detokenized([*tail])
    sent = transcript.text
    runs_past_its_end = transcript.resumable.carried.get("ignore_eos")
    for count in range(len(tokens), max(len(tokens) - LONGEST_ROLLBACK, -1), -1):
        text = (await detokenized([*tail, *tokens[:count]])).removeprefix(before)
        if sent in (text, _less_skipped_markers(text, sent) if runs_past_its_end else text):
            return count
        if not text.endswith("\ufffd"):
            break
    raise refusals.unavailable(NOT_CONTINUED)


def _less_skipped_markers(text: str, sent: str) -> str:
    """/detokenize shows the special tokens that a stream leaves out."""
    return _MARKER.sub(lambda marker: marker[0] if marker[0] in sent else "", text)
