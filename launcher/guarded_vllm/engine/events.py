"""What an engine is told, and the events that it reports. Each names its engine, since several can live."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from guarded_vllm.diagnosis.diagnosis import Diagnosis
from guarded_vllm.diagnosis.run import Observation
from guarded_vllm.errors import Exit
from guarded_vllm.launch.launch import Launch
from guarded_vllm.recovery.evidence import FailureReport
from guarded_vllm.state.schemas import AnswerResult, Copy, Copying, Rest

Ending = Literal["drain", "stop", "kill"]
"""`drain` lets requests finish, `stop` asks and waits briefly, and `kill` is for an engine that failed."""


class Trials(NamedTuple):
    """How an engine is to prove itself before it is ready."""

    are_brief: bool = False
    try_the_hook: bool = False
    lost_its_weights: bool = False
    """An earlier engine may have had newer weights, from a trainer."""
    seconds_per_prompt_token: float | None = None
    """The last full shakedown measured this. A brief one does not."""
    copying: Mapping[str, Copying] = {}


@dataclass(frozen=True)
class ServedModel:
    name: str | None = None
    context: int | None = None
    chats: bool = False
    model_type: str = ""
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    socket_paths: tuple[str, ...] = ()
    """The gateway reaches the engine by the first of these that exists."""
    fingerprint: str | None = None
    """It stands for the model's files, where the guard could read them."""


@dataclass(frozen=True)
class EngineEvent:
    engine: int


@dataclass(frozen=True)
class Spawned(EngineEvent):
    attempt: str
    pid: int
    launch: Launch
    """The launch with the guard's own additions."""
    was_a_standby: bool = False


@dataclass(frozen=True)
class StandbyParked:
    engine: int
    seconds: float


@dataclass(frozen=True)
class StandbyLost:
    engine: int
    reason: str
    cause: Diagnosis | None = None
    """It is given where the standby's own start has failed."""
    is_final: bool = False
    """Any other standby of this launch would do the same harm."""
    lacks_ram: bool = False


@dataclass(frozen=True)
class SpawnFailed(EngineEvent):
    message: str
    exit_code: Exit


@dataclass(frozen=True)
class Progressed(EngineEvent):
    stage: str
    seconds: float


@dataclass(frozen=True)
class ProgressSeen(EngineEvent):
    """A follower's engine has done some work."""

    stage: str


@dataclass(frozen=True)
class BecameReady(EngineEvent):
    seconds: float
    model: ServedModel | None
    """It is None where the guard cannot speak HTTP to the engine."""
    time_spent: Mapping[str, float] = field(default_factory=dict)
    seconds_per_prompt_token: float | None = None


@dataclass(frozen=True)
class HookTried(EngineEvent):
    problem: str
    """It is empty where the hook has resumed a stream."""


@dataclass(frozen=True)
class SpeculationUseless(EngineEvent):
    figures: str


@dataclass(frozen=True)
class AnswersChecked(EngineEvent):
    result: AnswerResult
    cause: Diagnosis | None = None
    """It is given where the answers are wrong."""
    copies: tuple[Copy, ...] = ()
    records: Mapping[str, Copying] = field(default_factory=dict)
    seconds: float = 0


@dataclass(frozen=True)
class RequestsCorrupted(EngineEvent):
    """vLLM's own counter has risen by this much."""

    count: int


@dataclass(frozen=True)
class RestChanged(EngineEvent):
    resting: Rest


@dataclass(frozen=True)
class Exited(EngineEvent):
    seen: Observation


@dataclass(frozen=True)
class Suspected(EngineEvent):
    """The engine seems to have failed, and has not exited. It is watched on until it is ended."""

    seen: Observation


@dataclass(frozen=True)
class Rechecked(EngineEvent):
    works: bool


@dataclass(frozen=True)
class Examined(EngineEvent):
    report: FailureReport
    keeps_running: bool = False


@dataclass(frozen=True)
class Unkillable(EngineEvent):
    pids: tuple[int, ...]


@dataclass(frozen=True)
class Gone(EngineEvent):
    """Every process of the engine has ended, and its files are removed."""


AnyEngineEvent = (
    Spawned
    | SpawnFailed
    | StandbyParked
    | StandbyLost
    | Progressed
    | ProgressSeen
    | BecameReady
    | SpeculationUseless
    | AnswersChecked
    | RequestsCorrupted
    | RestChanged
    | HookTried
    | Rechecked
    | Exited
    | Suspected
    | Examined
    | Unkillable
    | Gone
)
