"""What the gateway knows of one request, for as long as it has it."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from guarded_vllm.gateway import routes
from guarded_vllm.gateway.wire import Abilities
from guarded_vllm.recovery.evidence import Suspect
from guarded_vllm.state.schemas import Fate

SMALL_BODY = 1 << 20
# Parsing stops every other stream. Its time goes with the number of values, far more than with the bytes.
LARGEST_PARSED = 8 << 20
MOST_VALUES_PARSED = 200_000
LONGEST_LABEL = 100
_STREAMS = re.compile(rb'"stream"\s*+:\s*+(?!false|null)')
_COUNTED = ("messages", "tools")
_QUOTED = ("stream", "n", "max_tokens", "max_completion_tokens", "temperature", "top_p", "top_k", "logprobs")
_NAMED = ("response_format", "structured_outputs", "prompt_logprobs", "prompt_embeds", "logit_bias", "stop")


class EngineName(NamedTuple):
    engine: int
    gateway: str = ""
    """It is empty for this instance's own engines."""


class Past(NamedTuple):
    """A client has tokens of its stream, so only an engine like the one that made them can go on."""

    made_by: Abilities
    is_a_peers: bool
    needs_the_hook: bool

    def fits_our_own(self, engine: Abilities) -> bool:
        """A reload may change vLLM's version under a stream, since there is nowhere else to go."""
        if self.is_a_peers:
            return engine.past_fingerprint == self.made_by.past_fingerprint
        return engine.model_key == self.made_by.model_key


@dataclass(eq=False)
class ClientRequest:
    method: str
    route: str
    size: int = 0
    body: bytes = b""
    is_kept: bool = False
    """Its whole body is in memory, so that it can be sent again."""
    hash: str = ""
    """It is empty until the whole body has been read."""
    id: str = ""
    """Its X-Request-Id, which the gateway gives it where it has no id of its own."""
    client: str = ""
    content_type: str = ""
    came_while_drained: bool = False
    seconds_held: float = 0
    not_before: float = 0
    """vLLM was too busy for it, so it waits until this time."""
    was_admitted: bool = False
    admitted_at: float = 0
    outage: int | None = None
    """The engine whose end last cut it or kept it waiting."""
    was_held: bool = False
    fate: Fate | None = None
    """It is counted under this when it ends."""
    is_counted: bool = False
    is_from_a_peer: bool = False
    """That peer holds it, resumes it and counts it, and this gateway does none of these."""
    engines: list[EngineName] = field(default_factory=list)
    """These have had it."""
    passed_over: dict[EngineName, float] = field(default_factory=dict)
    """Each of these peers has turned it down, and is not asked again before this time."""
    past: Past | None = None
    response_id: bytes = b""
    """On the Responses API, a keep-alive has given the client this id, as JSON, before any engine did."""
    is_convicted: bool = False
    deaths: int = 0
    """It was a suspect of this many deaths that nothing else explains."""
    answered: bool = False
    """Some engine has sent a part of its answer."""
    was_rejected: bool = False
    """The API server turned its last sending down, so that it never reached the engine."""
    succeeded: bool = False

    @cached_property
    def is_inference(self) -> bool:
        return self.method == "POST" and bool(routes.INFERENCE.fullmatch(self.route))

    @cached_property
    def loads_the_engine(self) -> bool:
        only_reads = self.method in ("GET", "HEAD", "OPTIONS") or self.route in routes.NEVER_HELD
        return not (only_reads or routes.TEXT_WORK.fullmatch(self.route))

    @property
    def is_replayable(self) -> bool:
        return self.is_kept and (self.is_inference or not self.loads_the_engine)

    @cached_property
    def may_stream(self) -> bool:
        """Ask this only once the body has been read."""
        return self.is_inference and bool(_STREAMS.search(self.body))

    @cached_property
    def model(self) -> str | None:
        """It is "" where the body names none, and None where the body cannot be parsed."""
        fields = self.fields()
        return str(fields.get("model") or "") if fields else None

    def fields(self) -> dict[str, Any]:
        """Return nothing for a body that is no JSON object, or that would take long to parse."""
        if len(self.body) > LARGEST_PARSED or sum(map(self.body.count, (b",", b"["))) > MOST_VALUES_PARSED:
            return {}
        try:
            fields = json.loads(self.body.decode())
        except (ValueError, RecursionError):
            return {}
        return fields if isinstance(fields, dict) else {}

    def known_id(self) -> str:
        return self._id_given({} if self.id else self.fields())

    def _id_given(self, fields: dict[str, Any]) -> str:
        """A client can also give its id in the body."""
        return str(self.id or fields.get("request_id") or "")[:LONGEST_LABEL]

    def as_suspect(self) -> Suspect:
        fields = self.fields()
        shape = [
            f"{self.method} {self.route}",
            f"{self.size} bytes",
            *(f"{name}: {len(fields[name])}" for name in _COUNTED if isinstance(fields.get(name), list)),
            *(
                f"{name}: {fields[name]!s:.20}"
                for name in _QUOTED
                if isinstance(fields.get(name), int | float)
            ),
            *(f"with {name}" for name in _NAMED if fields.get(name)),
        ]
        labels = (self._id_given(fields), fields.get("user"), self.client)
        return Suspect(self.hash, ", ".join(shape), *(str(each or "")[:LONGEST_LABEL] for each in labels))
