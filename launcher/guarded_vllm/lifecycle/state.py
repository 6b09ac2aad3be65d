"""The one state of an instance. Whatever the guard shows or tells its gateway is a view of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from guarded_vllm.diagnosis.run import Observation, Run
from guarded_vllm.engine.events import BecameReady, Spawned
from guarded_vllm.errors import Exit
from guarded_vllm.gateway.wire import Crash, Report
from guarded_vllm.launch.launch import Launch
from guarded_vllm.launch.resolution import Setup
from guarded_vllm.lifecycle.actions import Action
from guarded_vllm.lifecycle.events import CheckedSetup
from guarded_vllm.lifecycle.record import Record
from guarded_vllm.lifecycle.role import Role
from guarded_vllm.reporting.wording import Message
from guarded_vllm.state.schemas import AnswerResult, CopyingRecords, Incident, Rest


class Phase(Enum):
    PREPARING = auto()  # The checks run, and what a killed guard left is cleared.
    WAITING = auto()  # No engine exists. The pause runs, and the devices' memory comes back.
    IDLE = auto()  # No engine exists, and the role has nothing to start yet.
    SPAWNING = auto()
    STARTING = auto()
    SERVING = auto()
    EXAMINING = auto()  # The engine has failed, and its evidence is being gathered.
    CLEARING = auto()  # The engine is being ended, and another will follow.
    STOPPING = auto()  # The engine is being ended, and the guard will exit.
    ENDED = auto()


OWN_COMMAND = 0
RUNNING = (Phase.STARTING, Phase.SERVING)
ENDING = (Phase.STOPPING, Phase.ENDED)
WITHOUT_ENGINE = (Phase.PREPARING, Phase.WAITING, Phase.IDLE)


@dataclass(frozen=True)
class Attempt:
    """The latest engine to be given the devices."""

    engine: int = 0
    fingerprint: str = ""
    remedies: tuple[str, ...] = ()
    head_start: float = 0
    """As a standby, it had spent this many seconds on its start."""
    spawned: Spawned | None = None
    """It is None before the spawn, and again once the engine has failed or is being replaced."""
    stage: str = Run.stage
    ready: BecameReady | None = None
    ready_at: float = 0
    resting: Rest = None
    has_useless_speculation: bool = False
    suspicion: Observation | None = None
    """It seemed to have failed during a drain, and was left alone."""
    left_alone_at: Mapping[str, float] = field(default_factory=dict)
    """When each sign of failure that was not acted on was last reported."""
    answer_checks: int = 0
    replace_after: float | None = None
    """It is set while its answers are wrong. If they still are at this time, it is replaced."""
    has_corrupted_requests: bool = False


@dataclass(frozen=True)
class Standby:
    """An engine that is started beside the serving one, for --standby or for a reload."""

    engine: int
    launch: Launch
    setup: Setup
    parked_after: float | None = None


@dataclass(frozen=True)
class Reload:
    command: int
    """It is OWN_COMMAND where the guard itself replaces the engine, with no new launch."""
    step: Literal["checking", "checked", "preparing", "finishing", "starting", "returning"] = "checking"
    new: CheckedSetup | None = None
    standby: Standby | None = None
    """The new launch's engine, until it is given the devices."""
    previous: Role | None = None
    """The role to return to, while the new launch starts."""
    have_served_before: frozenset[str] = frozenset()
    has_time_for_a_rollback: bool = False
    """During a recovery, requests may have waited too long already when the engines change over."""
    answers_before: AnswerResult | None = None
    incident: Incident | None = None
    """The guard's own replacement opens this at the change-over."""


@dataclass(frozen=True)
class State:
    role: Role
    pid: int = 0
    started_at: float = 0
    phase: Phase = Phase.PREPARING
    attempt: Attempt = field(default_factory=Attempt)
    engines_numbered: int = 0
    pause: float = 0
    is_recovering: bool = False
    """The last engine was not ended on purpose."""
    have_served: frozenset[str] = frozenset()
    """The fingerprints of the launches that became ready, which need no full shakedown again."""
    seconds_per_prompt_token: float | None = None
    standby: Standby | None = None
    next_standby: Literal["not asked for", "due", "given up"] = "not asked for"
    standbys_lost: int = 0
    reload: Reload | None = None
    is_drained: bool = False
    waiting_drains: tuple[int, ...] = ()
    """These commands wait for the requests to finish."""
    verifications: tuple[int, ...] = ()
    """These commands wait for an answer check."""
    answers: AnswerResult | None = None
    copying: CopyingRecords = field(default_factory=CopyingRecords)
    gateway: Report = field(default_factory=Report)
    is_gateway_down: bool = False
    last_crash: Crash | None = None
    blameless_end: int = 0
    """The last engine that served, and whose end no request can have caused."""
    record: Record = field(default_factory=Record)
    earlier_secrets: frozenset[str] = frozenset()
    exit_code: Exit = Exit.STOPPED
    last_words: Message | None = None
    """The message with which the guard gave up."""

    @property
    def setup(self) -> Setup:
        return self.role.setup

    @property
    def secrets(self) -> frozenset[str]:
        """The keys of every launch of this run, since a client or a log may still hold an old one."""
        return self.earlier_secrets.union(self.setup.secrets)

    @property
    def reload_step(self) -> str | None:
        return self.reload.step if self.reload else None

    def is_under_way(self, command: int) -> bool:
        return command in self.waiting_drains or bool(self.reload and self.reload.command == command)

    def doing(self, *actions: Action, **changes: Any) -> "Transition":
        return Transition(replace(self, **changes) if changes else self, list(actions))

    def with_attempt(self, **changes: Any) -> "State":
        return replace(self, attempt=replace(self.attempt, **changes))

    def with_reload(self, **changes: Any) -> "State":
        assert self.reload
        return replace(self, reload=replace(self.reload, **changes))


class Transition(NamedTuple):
    state: State
    actions: list[Action]

    def after(self, *earlier: Action) -> "Transition":
        return Transition(self.state, [*earlier, *self.actions])

    def then(self, following: Callable[..., "Transition"], *arguments: object) -> "Transition":
        return following(self.state, *arguments).after(*self.actions)
