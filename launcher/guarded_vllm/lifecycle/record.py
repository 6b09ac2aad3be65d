"""What has happened in this run of the guard: its failures, its recoveries, and the account of requests."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, field, replace
from datetime import UTC, datetime
from typing import NamedTuple, Self

from guarded_vllm import __version__
from guarded_vllm.diagnosis.diagnosis import Diagnosis
from guarded_vllm.launch.detection import described
from guarded_vllm.launch.resolution import Setup
from guarded_vllm.lifecycle.role import Handling
from guarded_vllm.recovery.evidence import FailureReport, Suspect
from guarded_vllm.redaction import cleaned
from guarded_vllm.state.schemas import Incident, Outcome, ReloadOutcome, RequestCounts

MOST_LINES = 400
LONGEST_LINE = 300
MOST_FOLLOWED = 20
_UNRESOLVED: tuple[Outcome, ...] = ("pending", "failed again")


class Followed(NamedTuple):
    """An incident that can still change."""

    incident: Incident
    outage: int | None = None
    """The first incident of an outage has that outage's requests."""


@dataclass(frozen=True)
class Record:
    followed: tuple[Followed, ...] = ()
    restarts: Mapping[str, int] = field(default_factory=dict)
    last_cause: Diagnosis | None = None
    down_since: float | None = None
    recovery_seconds: tuple[float, ...] = (0, 0, 0)
    outage: int = 0
    """The last engine to leave service. Its number names the outage that followed."""
    requests: Mapping[int | None, RequestCounts] = field(default_factory=dict)
    """The one account of requests, by outage. None has those that belong to no incident."""
    corrupted_requests: int = 0
    errors: Mapping[str, int] = field(default_factory=dict)
    drains: int = 0
    reloads: Mapping[ReloadOutcome, int] = field(default_factory=dict)
    unready_seconds: float = 0
    unready_since: float | None = None

    def after_a_reload(self, outcome: ReloadOutcome) -> Self:
        return replace(self, reloads={**self.reloads, outcome: self.reloads.get(outcome, 0) + 1})

    def timing(self, now: float, *, is_ready: bool) -> Self:
        """Keep the time without a ready engine."""
        if self.unready_since is None:
            return self if is_ready else replace(self, unready_since=now)
        seconds = self.unready_seconds + max(now - self.unready_since, 0)
        return replace(self, unready_seconds=seconds, unready_since=None) if is_ready else self

    def counting(self, added: Mapping[int | None, RequestCounts], serving_engine: int) -> Self:
        """A count can come before its incident is opened, and long after it is closed."""
        open_outages = {self.outage, serving_engine, *(each.outage for each in self.followed)}
        requests: dict[int | None, RequestCounts] = {}
        for outage, counts in (*self.requests.items(), *added.items()):
            key = outage if outage in open_outages else None
            requests[key] = requests.get(key, RequestCounts()) + counts
        return replace(self, requests=requests)

    def observing(self, incident: Incident) -> Self:
        """The engine is left running, so there is no outage to follow up."""
        observed = Followed(replace(self._numbered(incident), outcome="observed"))
        return replace(self._settling("failed again"), last_cause=incident.cause)._following(observed)

    def opening(self, incident: Incident, *, is_restarting: bool) -> Self:
        category = incident.cause.category
        restarts = (
            {**self.restarts, category: self.restarts.get(category, 0) + 1}
            if is_restarting
            else self.restarts
        )
        is_the_first = all(each.outage != self.outage for each in self.followed)
        record = replace(
            self._settling("failed again")._noting_a_return(incident),
            restarts=restarts,
            last_cause=incident.cause,
            down_since=incident.at if self.down_since is None else self.down_since,
        )
        return record._following(Followed(self._numbered(incident), self.outage if is_the_first else None))

    def with_times(self, seconds: Mapping[str, float]) -> Self:
        """Note where the time of the present recovery has gone."""
        rounded = {part: round(each, 1) for part, each in seconds.items()}
        return self._with(replace(each, time_spent=each.time_spent | rounded) for each in self._pending)

    def after_a_spawn(self, now: float) -> Self:
        return self.with_times({"clearing": now - self._pending[-1].at}) if self._pending else self

    def recovered(self, now: float) -> Self:
        assert self.down_since is not None
        downtime = now - self.down_since
        _, total, count = self.recovery_seconds
        unresolved = (
            each for each, _ in self.followed if each.outcome in _UNRESOLVED and each.downtime is None
        )
        record = self._with(replace(each, downtime=round(now - each.at, 1)) for each in unresolved)
        return replace(record.closed("worked"), recovery_seconds=(downtime, total + downtime, count + 1))

    def closed(self, outcome: Outcome) -> Self:
        """The present outage is over, one way or another."""
        return replace(self._settling(outcome), down_since=None)

    @property
    def _pending(self) -> list[Incident]:
        return [each for each, _ in self.followed if each.outcome == "pending"]

    def _settling(self, outcome: Outcome) -> Self:
        return self._with(replace(each, outcome=outcome) for each in self._pending)

    def _noting_a_return(self, new: Incident) -> Self:
        cured = next((each for each, _ in reversed(self.followed) if each.downtime is not None), None)
        if (
            not cured
            or cured.fault_returned_after is not None
            or cured.cause.signature != new.cause.signature
        ):
            return self
        served = round(max(0, new.at - cured.at - (cured.downtime or 0)), 1)
        outcome = "came back" if cured.remedies else cured.outcome
        return self._with([replace(cured, outcome=outcome, fault_returned_after=served)])

    def _numbered(self, incident: Incident) -> Incident:
        return replace(
            incident, id=id_after(self.followed[-1].incident.id if self.followed else "", incident.id)
        )

    def _with(self, incidents: Iterable[Incident]) -> Self:
        changed = {each.id: each for each in incidents}
        followed = (
            each._replace(incident=changed.get(each.incident.id, each.incident)) for each in self.followed
        )
        return replace(self, followed=tuple(followed))

    def _following(self, new: Followed) -> Self:
        followed = (*self.followed, new)
        has_the_present_account = [each for each in followed[:-MOST_FOLLOWED] if each.outage == self.outage]
        return replace(self, followed=(*has_the_present_account, *followed[-MOST_FOLLOWED:]))


def incident_of(report: FailureReport, handling: Handling, setup: Setup, secrets: Iterable[str]) -> Incident:
    def lines(texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(cleaned(line, secrets)[:LONGEST_LINE] for line in list(texts)[:MOST_LINES])

    launch = report.launch.masked()
    versions = {
        "vllm": setup.installation.version,
        "torch": setup.installation.version_of("torch"),
        "driver": setup.machine.driver,
        "guarded-vllm": __version__,
    }
    return Incident(
        incident_id(report.at),
        setup.name,
        report.at,
        report.cause,
        cleaned(handling.decision, secrets),
        handling.remedies,
        lines(handling.changes),
        served_for=report.served_for,
        argv=tuple(launch.argv),
        env=launch.engine_environment,
        versions={name: str(version) for name, version in versions.items() if version},
        hardware=described(setup.machine.devices) or launch.platform,
        log=lines(report.log),
        stacks=lines(report.stacks),
        driver_messages=lines(report.driver_messages),
        request=handling.killer and Suspect(*lines(astuple(handling.killer))),
        would_take=handling.would_take,
        activity=lines(report.activity),
        time_spent={"noticing": round(report.seconds_to_notice, 1)},
        with_standby=setup.options.standby,
    )


def incident_id(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y%m%d-%H%M%S")


def id_after(last_id: str, new_id: str) -> str:
    second, _, number = last_id.partition(".")
    return f"{second}.{int(number or 1) + 1}" if second == new_id else new_id
