"""The events that reach the state machine from outside an engine. engine/events.py has the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from guarded_vllm.cluster.reports import LeaderStatus
from guarded_vllm.engine.events import AnyEngineEvent, EngineEvent
from guarded_vllm.errors import Exit
from guarded_vllm.gateway.wire import Report
from guarded_vllm.launch.checks.verdict import Check
from guarded_vllm.launch.resolution import Setup
from guarded_vllm.recovery.candidates import RecoveryContext
from guarded_vllm.recovery.identity import identity
from guarded_vllm.recovery.learned import Learned
from guarded_vllm.recovery.prevention import Prevention
from guarded_vllm.state.schemas import CopyingRecords, RequestCounts, Status


@dataclass(frozen=True)
class CheckedSetup:
    """A setup, with what the checks before launch have found out."""

    setup: Setup
    prevention: Prevention
    warnings: tuple[Check, ...] = ()

    @property
    def context(self) -> RecoveryContext:
        return self.prevention.context

    @property
    def identity(self) -> str:
        return identity(self.setup, self.context.launch)


@dataclass(frozen=True)
class Prepared:
    checked: CheckedSetup
    learned: Learned
    boot: str
    copying: CopyingRecords = field(default_factory=CopyingRecords)
    last_status: Status | None = None
    """The last guard of this name left it."""


@dataclass(frozen=True)
class PreparationFailed:
    exit_code: Exit
    reason: str
    details: tuple[str, ...] = ()
    last_status: Status | None = None


@dataclass(frozen=True)
class WaitEnded:
    pass


@dataclass(frozen=True)
class TimerFired(EngineEvent):
    pass


@dataclass(frozen=True)
class AnswerCheckDue(EngineEvent):
    after_checks: int
    """It is late if the engine has had another check since."""


@dataclass(frozen=True)
class StopRequested:
    pass


@dataclass(frozen=True)
class DriverReported:
    defect: str | None
    """It is None for an application's fault, which may be a neighbour's."""


@dataclass(frozen=True)
class RemediesReset:
    before: Learned
    after: Learned


@dataclass(frozen=True)
class SuspectsPassed:
    """Every request that was suspected of a death of this manner has been answered."""

    manner: str


@dataclass(frozen=True)
class QuarantineEnded:
    hash: str
    until: float | None = None
    """A timer names the quarantine that it was set for. An operator's release ends any."""


@dataclass(frozen=True)
class StandbysTurnCame:
    pass


@dataclass(frozen=True)
class Command:
    """Exactly one EndCommand with this number follows."""

    command: int


@dataclass(frozen=True)
class DrainAsked(Command):
    before_a_stop: bool = False


@dataclass(frozen=True)
class UndrainAsked(Command):
    pass


@dataclass(frozen=True)
class VerifyAsked(Command):
    pass


@dataclass(frozen=True)
class ReloadAsked(Command):
    words: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReloadCancelled:
    command: int


@dataclass(frozen=True)
class ReloadChecked:
    command: int
    checked: CheckedSetup


@dataclass(frozen=True)
class ReloadRefused:
    command: int
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class RequestsAwaited:
    command: int
    left: int | None
    """This many were unfinished when the wait ended. None means that the count is unknown."""


@dataclass(frozen=True)
class GatewayReported:
    report: Report
    counts: Mapping[int | None, RequestCounts] = field(default_factory=dict)


@dataclass(frozen=True)
class GatewayLost:
    how: Literal["silent", "frozen", "ended"]
    exit_status: int | None = None


@dataclass(frozen=True)
class JobFailed:
    job: str


Event = (
    Prepared
    | PreparationFailed
    | WaitEnded
    | TimerFired
    | StopRequested
    | DriverReported
    | RemediesReset
    | SuspectsPassed
    | QuarantineEnded
    | LeaderStatus
    | StandbysTurnCame
    | DrainAsked
    | UndrainAsked
    | VerifyAsked
    | AnswerCheckDue
    | ReloadAsked
    | ReloadCancelled
    | ReloadChecked
    | ReloadRefused
    | RequestsAwaited
    | GatewayReported
    | GatewayLost
    | JobFailed
    | AnyEngineEvent
)
