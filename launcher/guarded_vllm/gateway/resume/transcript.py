"""Without the hook, a transcript records a plain stream's text and ids, and fits a continuation to it."""

import json
import re
from array import array
from collections.abc import Callable, Sequence
from io import StringIO
from typing import Any

from guarded_vllm.gateway import refusals
from guarded_vllm.gateway.resume.eligibility import ResumableRequest
from guarded_vllm.gateway.resume.sse import DONE, NOT_CONTINUED, as_event

BYTES_EACH = 4  # An id takes this many, and so does a character in a StringIO.
SPARE_MEMORY = 4096
# Inside a JSON string the quotes are escaped, so this never matches a model's text.
_IDS = re.compile(rb'("(?:prompt_)?token_ids": ?)\[[\d, ]*\]')


class Transcript:
    events_sent = 0  # Only the Responses API numbers its events, and no transcript serves that.
    is_buffering = False
    has_to_repeat_itself = has_sent_unrepeatable_tokens = False

    def __init__(self, resumable: ResumableRequest, take_memory: Callable[[int], bool]) -> None:
        """`take_memory` asks whether the transcript may have this many bytes in all."""
        self.resumable = resumable
        self.prompt = array("i")
        self.tokens = array("i")
        self.has_all_tokens = False
        self.has_ended = False
        self._take_memory = take_memory
        self._memory_taken = 0
        self._prompt_length = 0
        self._token_count = 0
        self._text = StringIO()
        self._identity: dict[str, Any] = {}
        self._is_whole = True
        """Every event was understood, and had room."""
        self._has_usage = False
        self._is_continued = False
        self._sent_before: list[int] = []
        """The client has these ids, and the continuation generates them again."""

    @property
    def text(self) -> str:
        return self._text.getvalue()

    @property
    def has_sent_a_token(self) -> bool:
        return self._prompt_length > 0

    @property
    def can_be_continued(self) -> bool:
        return self._is_whole and bool(self.prompt)

    def passed(self, event: bytes) -> bytes:
        """Note an event of vLLM's, and return it as the client is to see it."""
        self.has_ended |= event == DONE.strip()
        if not event.startswith(b"data: {"):
            return event + b"\n\n"
        try:
            chunk = json.loads(event[6:])
            if self._is_continued:
                chunk = self._as_original(chunk)
            self._note(chunk)
        except (ValueError, LookupError, TypeError, AttributeError):  # An error event, or an unknown form.
            self._is_whole = False
            return self._without_ids(event)
        if self._is_continued:
            event = as_event(self._less_the_ids_sent_before(chunk)).strip()
        return b"" if self._only_carries_ids(chunk) else self._without_ids(event)

    def continue_from(self, kept_tokens: int) -> None:
        """The later tokens are part of a character that was not sent yet."""
        if self.resumable.wants_ids:
            self._sent_before[:0] = self.tokens[kept_tokens:]
        del self.tokens[kept_tokens:]
        self._token_count = kept_tokens
        self._is_continued = True

    def missing_end(self) -> list[bytes]:
        """Return the last events of a stream that was cut after its last token."""
        if self.has_ended or not self.has_all_tokens:
            return []
        usage = {**self._identity, "choices": [], "usage": self._counts(self._token_count)}
        lacks_usage = self.resumable.wants_usage and not self._has_usage
        return [as_event(usage), DONE] if lacks_usage else [DONE]

    def _note(self, chunk: dict[str, Any]) -> None:
        self._has_usage = not chunk["choices"]
        for choice in chunk["choices"]:
            if not self._identity:
                self._identity = {key: chunk[key] for key in ("id", "object", "created", "model")}
            if not self._prompt_length:
                self.prompt.extend(chunk.get("prompt_token_ids") or choice.get("prompt_token_ids") or ())
                self._prompt_length = len(self.prompt)
            ids = choice.get("token_ids") or ()
            self._token_count += len(ids)
            self._keep(
                ids, (choice["delta"].get("content") if self.resumable.is_chat else choice["text"]) or ""
            )
            self._is_whole &= not any(
                value for key, value in choice.get("delta", {}).items() if key not in ("role", "content")
            )
            self.has_all_tokens |= bool(choice.get("finish_reason")) and self.can_be_continued

    def _keep(self, ids: Sequence[int], text: str) -> None:
        if not self._is_whole:
            return
        self.tokens.extend(ids)
        self._text.write(text)
        size = BYTES_EACH * (len(self.prompt) + len(self.tokens) + self._text.tell())
        if size <= self._memory_taken:
            return
        self._memory_taken = size + SPARE_MEMORY
        if not self._take_memory(self._memory_taken):
            self._is_whole = False
            del self.prompt[:], self.tokens[:]
            self._text = StringIO()
            self._take_memory(0)

    def _as_original(self, chunk: dict[str, Any]) -> dict[str, Any]:
        choices = [self._choice_as_original(choice) for choice in chunk["choices"]]
        chunk = {**chunk, **self._identity, "choices": choices}
        if usage := chunk.get("usage"):
            usage |= self._counts(
                self._token_count + sum(len(each.get("token_ids") or ()) for each in choices)
            )
            if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
                details["cached_tokens"] = min(details["cached_tokens"], self._prompt_length)
        return chunk

    def _choice_as_original(self, choice: dict[str, Any]) -> dict[str, Any]:
        if not self.resumable.is_chat:
            return choice | {"prompt_token_ids": None}
        kept = (
            "logprobs",
            "finish_reason",
            *(["stop_reason"] if choice["finish_reason"] else []),
            "token_ids",
        )
        return {"index": 0, "delta": {"content": choice["text"]}, **{key: choice.get(key) for key in kept}}

    def _less_the_ids_sent_before(self, chunk: dict[str, Any]) -> dict[str, Any]:
        for choice in chunk["choices"]:
            while self._sent_before and choice.get("token_ids"):
                if choice["token_ids"].pop(0) != self._sent_before.pop(0):
                    raise refusals.unavailable(NOT_CONTINUED)
        return chunk

    def _only_carries_ids(self, chunk: dict[str, Any]) -> bool:
        """Where a parser holds text back, vLLM sends a chunk only to those who asked for ids."""
        choices = chunk["choices"]
        return (
            not self.resumable.wants_ids
            and choices
            and choices[0].get("delta") == {}
            and not choices[0].get("finish_reason")
        )

    def _without_ids(self, event: bytes) -> bytes:
        return (event if self.resumable.wants_ids else _IDS.sub(rb"\1null", event)) + b"\n\n"

    def _counts(self, generated: int) -> dict[str, int]:
        prompt = self._prompt_length
        return {"prompt_tokens": prompt, "total_tokens": prompt + generated, "completion_tokens": generated}
