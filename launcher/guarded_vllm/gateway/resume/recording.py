"""A recording holds what is needed to send a stream's request again and drop the events that the client has.

It is pure and parses nothing. The hook's notes are kept as they come, and events are counted and summed.
"""

import re
import zlib
from collections.abc import Callable

from guarded_vllm.gateway import refusals
from guarded_vllm.gateway.resume.sse import END, NOT_CONTINUED, OPENING
from guarded_vllm.hooks.guarded_vllm_resume import DIFFERS, NOTE, PREFIX, RESTARTS, SAMPLES

PIECE = 4096
# vLLM makes these up anew at each sending.
_MADE_UP = re.compile(
    rb'("(?:id|item_id|call_id|created|created_at|signature|system_fingerprint)": ?)'
    rb'("[^"\\]{0,200}"|\d{1,20})'
)


class Recording:
    def __init__(
        self, take_memory: Callable[[int], bool], *, has_hook: bool, may_buffer: bool = False
    ) -> None:
        """`take_memory` asks whether the recording may have this many bytes in all."""
        self.events_sent = 0
        self.has_ended = False
        self._restarts = self._samples = False
        self.is_buffering = may_buffer and not has_hook
        self.made_up: list[bytes] = []
        """The client has seen these ids and times, in this order."""
        self._take_memory = take_memory
        self._may_buffer = may_buffer
        self._has_whole_past = has_hook
        self._openings = self._made_up_in_openings = self._sum_sent = 0
        self._kept: list[bytes] = []
        """The past or, while it buffers, the events."""
        self._size = 0
        self._position = self._sum = 0
        self._as_seen: dict[bytes, bytes] = {}

    @property
    def has_sent_a_token(self) -> bool:
        return self.events_sent > self._openings

    @property
    def can_be_continued(self) -> bool:
        return self._has_whole_past or not self.has_sent_a_token

    @property
    def has_all_tokens(self) -> bool:
        return self.has_ended

    @property
    def has_to_repeat_itself(self) -> bool:
        return self._restarts and not self.is_buffering

    @property
    def has_sent_unrepeatable_tokens(self) -> bool:
        return self._samples and self.has_sent_a_token

    def rewind(self) -> list[bytes]:
        """Prepare for the stream to come again from its first event, and return its past."""
        if not self.has_sent_a_token:  # Any answer will do.
            self._release()
            del self.made_up[self._made_up_in_openings :]
        self._position = self._sum = 0
        self._as_seen = {}
        return list(self._kept)

    def passed(self, event: bytes) -> bytes:
        """Note an event of vLLM's, and return what the client is to get for it now."""
        if event.startswith(PREFIX):
            self._take_comment(event)
            return b""
        if not event or event.startswith(b":"):
            return event + b"\n\n"
        event = _MADE_UP.sub(self._as_first_sent, event) + b"\n\n"
        self._position += 1
        if self._position <= self._openings:
            return b""
        if self._position - 1 == self.events_sent == self._openings and OPENING.search(event):
            self.events_sent = self._openings = self._position
            self._made_up_in_openings = len(self.made_up)
            return event
        if self._position <= self.events_sent:
            self._compare(event)
            return b""
        self.has_ended |= bool(END.match(event))
        if self.is_buffering and self._keep(event):
            return b""
        buffered = self.missing_end() if self.is_buffering else []
        self._sum = self._sum_sent = self._sum + zlib.crc32(event)
        self.events_sent = self._position
        return b"".join([*buffered, event])

    def missing_end(self) -> list[bytes]:
        """vLLM has sent all that it will, or no more can be kept. Return the events that were buffered."""
        if self._position < self.events_sent:
            raise refusals.unavailable(NOT_CONTINUED)
        if not self.is_buffering:
            return []
        self.is_buffering = self._has_whole_past = False
        self.events_sent = self._position
        return self._release()

    def _compare(self, event: bytes) -> None:
        """A sum ignores the order, which between the choices of several prompts is chance."""
        self._sum += zlib.crc32(event)
        if self._position == self.events_sent and self._sum != self._sum_sent:
            raise refusals.unavailable(NOT_CONTINUED)

    def _take_comment(self, comment: bytes) -> None:
        if comment == DIFFERS:
            raise refusals.unavailable(NOT_CONTINUED)
        self._restarts |= comment == RESTARTS
        self._samples |= comment == SAMPLES
        if comment == RESTARTS and self._may_buffer and not self.has_sent_a_token:
            self.is_buffering = True
        elif (
            comment.startswith(NOTE)
            and self._has_whole_past
            and not self.is_buffering
            and not self._keep(comment.removeprefix(PREFIX) + b"\n")
        ):
            self._has_whole_past = False
            self._release()

    def _keep(self, data: bytes) -> bool:
        if not self._kept or len(self._kept[-1]) >= PIECE:
            if not self._take_memory(self._size + len(data)):
                return False
            self._kept.append(b"")
        self._kept[-1] += data
        self._size += len(data)
        return True

    def _release(self) -> list[bytes]:
        kept = self._kept
        self._kept = []
        self._size = 0
        self._take_memory(0)
        return kept

    def _as_first_sent(self, field: re.Match[bytes]) -> bytes:
        """A replay makes its values up in the same order, so the nth new one stands for the nth old one."""
        if (value := field[2]) not in self._as_seen:
            if len(self._as_seen) == len(self.made_up):
                self.made_up.append(value)
            self._as_seen[value] = self.made_up[len(self._as_seen)]
        return field[1] + self._as_seen[value]
