"""What became of requests, as far as the guard has not been told yet. This is pure."""

from collections import defaultdict, deque

from guarded_vllm.gateway.request import ClientRequest
from guarded_vllm.gateway.wire import Ended
from guarded_vllm.state.schemas import RequestCounts

MOST_UNSENT = 10_000
# In a drain, every request that did not wait ends in one of these.
_NOT_WORTH_NAMING = ("refused", "handed_over")


class Account:
    def __init__(self) -> None:
        self._counts: defaultdict[int | None, RequestCounts] = defaultdict(RequestCounts)
        self._ended = deque[Ended](maxlen=MOST_UNSENT)

    @property
    def is_empty(self) -> bool:
        return not self._counts

    def add(self, outage: int | None, counts: RequestCounts) -> None:
        self._counts[outage] += counts

    def note_the_end_of(self, request: ClientRequest) -> None:
        """Have the guard's log name the request, if a wait or a failure touched it."""
        if request.was_held or request.fate not in _NOT_WORTH_NAMING:
            waited = request.seconds_held if request.was_held else None
            self._ended.append(Ended(request.known_id(), waited, request.fate))

    def taken(self) -> tuple[dict[int | None, RequestCounts], tuple[Ended, ...]]:
        """Return the counts by outage and the requests to name, and begin afresh."""
        news = dict(self._counts), tuple(self._ended)
        self._counts.clear()
        self._ended.clear()
        return news
