"""Give the status as Prometheus metrics."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily

from guarded_vllm import __version__
from guarded_vllm.diagnosis.diagnosis import Category
from guarded_vllm.state.schemas import (
    FATES,
    PeerCondition,
    ReloadOutcome,
    RequestCounts,
    StandbyCondition,
    State,
    Status,
    Verdict,
)

PREFIX = "guarded_vllm_"


class _Snapshot:
    def __init__(self, status: Status, now: float) -> None:
        self._status = status
        self._now = now

    def collect(self) -> Iterator[Metric]:
        yield from _of_the_launch(self._status)
        yield from _of_the_service(self._status, self._now)
        yield from _of_the_gateway(self._status)


def exposition(status: Status) -> bytes:
    return generate_latest(_Snapshot(status, time.time()))


def _of_the_launch(status: Status) -> Iterator[Metric]:
    info = {
        "model": status.model or "",
        "vllm_version": status.vllm_version or "",
        "guard_version": __version__,
        "profile": status.profile,
        "cards": status.cards,
    }
    yield _ones("info", "What is served, and by what.", list(info), [info.values()])
    yield _gauge("start_time_seconds", "When the guard started.", status.started_at)
    remedies = [(each.name, str(each.costly).lower()) for each in status.latest_remedies]
    yield _ones("remedy", "1 for each remedy in force.", ["remedy", "costly"], remedies)
    faults = status.known_faults.items()
    yield _ones("known_fault", "1 for each known fault that the launch meets.", ["fault", "response"], faults)
    yield _gauge("useless_speculation", "1 while almost no drafts are accepted.", status.useless_speculation)


def _of_the_service(status: Status, now: float) -> Iterator[Metric]:
    yield _gauges(
        "state", "1 for the state that the instance is in.", "state", get_args(State), {status.state: 1}
    )
    yield _gauge("ready", "1 while a new request would be served at once.", status.is_ready)
    unready = status.unready_seconds + max(now - (status.unready_since or now), 0)
    yield _counter("unready_seconds", "The time without a ready engine. A drain does not count.", unready)
    categories = [each for each in get_args(Category) if each != "none"]
    yield _counters(
        "restarts", "Restarts after a failure.", "category", categories, status.restarts_by_category
    )
    last, total, count = status.recovery_seconds
    yield SummaryMetricFamily(f"{PREFIX}recovery_seconds", "From a failure to ready.", int(count), total)
    yield _gauge("last_recovery_seconds", "The duration of the last recovery.", last)
    yield _gauge("drained", "1 while the instance is out of rotation.", status.drained)
    yield _counter("drains", "Times that it was taken out of rotation.", status.drains)
    yield _gauge("reloading", "1 while a reload is under way.", status.reloading)
    yield _counters("reloads", "Reloads that have ended.", "outcome", get_args(ReloadOutcome), status.reloads)
    yield _gauges(
        "standby",
        "1 for the standby's condition.",
        "condition",
        get_args(StandbyCondition),
        {status.standby: 1},
    )
    verdict = {status.answers.verdict: 1} if status.answers else {}
    yield _gauges(
        "answer_check", "1 for the verdict of the last answer check.", "verdict", get_args(Verdict), verdict
    )
    yield _counter(
        "corrupted_requests", "Requests in whose logits vLLM found NaN.", status.corrupted_requests
    )


def _of_the_gateway(status: Status) -> Iterator[Metric]:
    counts = status.requests or RequestCounts()
    yield _counters("requests", "What became of requests at the gateway.", "fate", FATES, vars(counts))
    yield _gauge("waiting_requests", "Requests that wait for an engine now.", status.waiting)
    yield _gauge(
        "present_wait_seconds", "The longest wait of the requests that wait now.", status.longest_present_wait
    )
    yield _counter("wait_seconds", "The waits of all held requests that have ended.", counts.total_wait)
    yield _gauge("longest_wait_seconds", "The longest that a request was held.", counts.longest_wait)
    yield _gauge("quarantined_requests", "Bodies that are refused as killers.", status.quarantined)
    yield _gauges(
        "peers",
        "Peers in each condition.",
        "condition",
        get_args(PeerCondition),
        Counter(status.peers.values()),
    )


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(PREFIX + name, meaning, value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(PREFIX + name, meaning, value)


def _ones(name: str, meaning: str, labels: list[str], rows: Iterable[Iterable[str]]) -> Metric:
    metric = GaugeMetricFamily(PREFIX + name, meaning, labels=labels)
    for row in rows:
        metric.add_metric(list(row), 1)
    return metric


def _by_label(
    family: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    label: str,
    keys: Iterable[str],
    values: Mapping[Any, float],
) -> Metric:
    """Every key is there from the start, or increase() would miss its first count."""
    metric = family(PREFIX + name, meaning, labels=[label])
    for each in keys:
        metric.add_metric([each], values.get(each, 0))
    return metric


_gauges = partial(_by_label, GaugeMetricFamily)
_counters = partial(_by_label, CounterMetricFamily)
