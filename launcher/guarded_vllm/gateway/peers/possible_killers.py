"""Remember which requests an engine had at its end, so that a possible killer never travels. This is pure.

Bodies are known by their hashes, so that a request which its client sends again is known too.
"""

from collections import defaultdict
from collections.abc import Iterable

from guarded_vllm.gateway.request import ClientRequest, EngineName
from guarded_vllm.gateway.suspects import MOST_SUSPECTS


class PossibleKillers:
    def __init__(self) -> None:
        self.blameless: set[EngineName] = set()
        """Their guards have said that no request caused their end. Any other end may be a request's doing."""
        self._ended: set[EngineName] = set()
        self._ends_by_body: dict[str, frozenset[EngineName]] = {}
        self._left_since_output: defaultdict[EngineName, set[str]] = defaultdict(set)
        """A hang is found only after the client of its cause may have timed out, and tried again."""

    def engine_gave_output(self, engine: EngineName) -> None:
        self._left_since_output.pop(engine, None)

    def engine_ended(self, engine: EngineName, present: Iterable[ClientRequest]) -> None:
        self._ended.add(engine)
        in_flight = {each.hash for each in present if engine in each.engines}
        for body in in_flight | self._left_since_output.pop(engine, set()):
            self._ends_by_body[body] = self._ends_by_body.pop(body, frozenset()) | {engine}
        for body in list(self._ends_by_body)[:-MOST_SUSPECTS]:
            del self._ends_by_body[body]

    def engine_lives(self, engine: EngineName) -> None:
        self._ended.discard(engine)

    def left(self, request: ClientRequest) -> None:
        if request.succeeded:
            self._ends_by_body.pop(request.hash, None)
        elif request.engines and request.engines[-1] not in self._ended and not request.was_rejected:
            bodies = self._left_since_output[request.engines[-1]]
            if len(bodies) < MOST_SUSPECTS:
                bodies.add(request.hash)

    def may_go_to(self, peer: EngineName, request: ClientRequest) -> bool:
        ends = self._ended.intersection([*request.engines, *self._ends_by_body.get(request.hash, ())])
        may_have_killed = bool(ends - self.blameless)
        may_kill_silently = len(ends) > 1  # Such a death looks like a kill from outside.
        may_hang_another = any(
            request.hash in bodies for engine, bodies in self._left_since_output.items() if engine != peer
        )
        return not (request.is_inference and (may_have_killed or may_kill_silently or may_hang_another))
