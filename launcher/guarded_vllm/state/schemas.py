"""Schemas that are stored or published, so a new field needs a default."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

from guarded_vllm.diagnosis.diagnosis import Diagnosis
from guarded_vllm.launch.launch import Launch
from guarded_vllm.process.files import mapped_by, shared_memory_files
from guarded_vllm.process.ownership import ProcessTree
from guarded_vllm.process.procfs import Process, boot_id, pid_namespace
from guarded_vllm.recovery.evidence import Suspect
from guarded_vllm.recovery.remedies import RemedyBook, Step

State = Literal["starting", "serving", "recovering", "stopping", "stopped", "failed"]
Outcome = Literal["pending", "worked", "failed again", "came back", "gave up", "stopped", "observed"]
Rest = Literal["asleep", "paused"] | None
StandbyCondition = Literal["none", "preparing", "ready"]
Fate = Literal["held", "replayed", "resumed", "refused", "lost", "abandoned", "handed_over"]
"""A request that waits is held, whatever becomes of it. At its end it gets at most one of the others."""
FATES: tuple[Fate, ...] = get_args(Fate)
PeerCondition = Literal[
    "ready", "not ready", "unreachable", "not a peer", "another key", "another model", "this instance"
]
ReloadOutcome = Literal["done", "refused", "given_up", "rolled_back"]
Case = Literal["cold", "cached", "batch"]
Verdict = Literal["passed", "wrong", "unjudged"]
NEVER_COPIED = "This model has never been seen to copy a list of words, which even the smallest models can."
Kind = Literal[
    "status",  # Only the status changed, and there is nothing to say.
    "note",
    "warning",
    "starting",
    "progress",
    "requests",
    "ready",
    "failure",
    "recovered",
    "degraded",
    "useless_speculation",
    "wrong_answers",
    "gave_up",
    "stopping",
    "stopped",
]


@dataclass(frozen=True)
class RemedyInForce:
    name: str
    number: float | None = None
    omitting: tuple[str, ...] = ()
    cost: str = ""
    costly: bool = False
    signature: str = ""
    since: float = 0
    confirmed: bool = False
    """Otherwise it is a guess."""
    probation_left: float | None = None
    """A costly guess is tried without at the first planned start after this many more seconds of service."""

    def __str__(self) -> str:
        return self.name if self.number is None else f"{self.name} ({self.number:.15g})"

    @property
    def as_option(self) -> str:
        return f"--remedy {self.name}" + ("" if self.number is None else f"={self.number:.15g}")

    @classmethod
    def of(
        cls, step: Step, book: RemedyBook, launch: Launch, signature: str, since: float
    ) -> "RemedyInForce":
        """`launch` is the one without remedies."""
        cost = book.cost_of(step, launch)
        is_costly = book[step.name].costly
        return cls(step.name, step.number, step.omitting, cost, is_costly, signature, since)


@dataclass(frozen=True)
class RequestCounts:
    """The gateway counts what became of its clients' requests."""

    held: int = 0
    replayed: int = 0
    resumed: int = 0
    refused: int = 0
    lost: int = 0
    longest_wait: float = 0
    handed_over: int = 0
    abandoned: int = 0
    total_wait: float = 0

    def __add__(self, other: "RequestCounts") -> "RequestCounts":
        sums = {name: getattr(self, name) + getattr(other, name) for name in FATES}
        longest_wait = max(self.longest_wait, other.longest_wait)
        total_wait = round(self.total_wait + other.total_wait, 1)
        return RequestCounts(**sums, longest_wait=longest_wait, total_wait=total_wait)


@dataclass(frozen=True)
class AnswerResult:
    verdict: Verdict
    summary: str
    case: Case | None = None
    """The first case that failed."""
    at: float = 0


@dataclass(frozen=True)
class Copy:
    """One try of the answer check. Only `verify` shows it, since a damaged cache may leak a client's text."""

    case: Case
    asked: str
    answered: str
    share: float
    is_right: bool


@dataclass(frozen=True)
class Copying:
    """How many lists a model has copied and missed, in the answer checks that it passed."""

    copied: int = 0
    missed: int = 0
    short_copied: int = 0
    short_missed: int = 0


@dataclass(frozen=True)
class CopyingRecords:
    by_model: dict[str, Copying] = field(default_factory=dict)
    """The most recently used is last."""


@dataclass(frozen=True)
class Status:
    name: str
    state: State = "starting"
    """It is `starting`, `serving`, `recovering`, `stopping`, `stopped` or `failed`."""
    pid: int = 0
    started_at: float = 0
    model: str | None = None
    profile: str = ""
    vllm_version: str | None = None
    address: str = ""
    attempt: str | None = None
    """The name of the engine that runs now. There is none between engines."""
    vllm_pid: int | None = None
    phase: str = ""
    ready_at: float | None = None
    restarts: int = 0
    restarts_by_category: dict[str, int] = field(default_factory=dict)
    last_cause: Diagnosis | None = None
    last_incident: str | None = None
    remedies: tuple[RemedyInForce, ...] = ()
    """Those in force, each with `confirmed` and the seconds of its `probation_left`."""
    precautions: tuple[str, ...] = ()
    """The remedies that the checks before launch called for."""
    identity: str = ""
    """What learned remedies and measurements are filed under."""
    recovery_seconds: tuple[float, ...] = (0, 0, 0)
    """The last recovery's duration, the sum of all, and their number."""
    useless_speculation: bool = False
    exit_code: int | None = None
    left_out: tuple[str, ...] = ()
    """These guesses have ended their probation, and come back if their fault does."""
    observing: bool = False
    resting: Rest = None
    """An operator has left vLLM `asleep` or `paused`."""
    requests: RequestCounts | None = None
    """What became of the gateway's requests. Without the gateway there is no count."""
    gateway_down: bool = False
    """The gateway has died or stopped answering, and its replacement does not answer yet."""
    standby: StandbyCondition = "none"
    drained: bool = False
    reloading: bool = False
    reload_arguments: tuple[str, ...] = ()
    """`reload` has laid these over the launch. They last until the guard exits."""
    exit_message: tuple[str, ...] = ()
    """The lines with which the guard gave up."""
    holding: bool = False
    """vLLM runs, but a new request would have to wait."""
    errors: dict[str, int] = field(default_factory=dict)
    """How often each of the guard's own jobs has met an error."""
    answers: AnswerResult | None = None
    """The result of the last answer check."""
    corrupted_requests: int = 0
    """vLLM itself has counted NaN in the logits of this many."""
    peers: dict[str, PeerCondition] = field(default_factory=dict)
    """The keys are the addresses that --gateway-peer stands for."""
    cards: str = ""
    known_faults: dict[str, str] = field(default_factory=dict)
    """Each that the launch meets has the guard's response."""
    drains: int = 0
    reloads: dict[ReloadOutcome, int] = field(default_factory=dict)
    unready_seconds: float = 0
    """It had no ready engine for this long, before `unready_since`. A drain does not count."""
    unready_since: float | None = None
    waiting: int = 0
    longest_present_wait: float = 0
    quarantined: int = 0

    @property
    def lacks_an_end(self) -> bool:
        """If its guard is gone, that guard was killed."""
        return bool(self.pid) and self.exit_code is None

    @property
    def is_ready(self) -> bool:
        return self.state == "serving" and not (self.gateway_down or self.drained or self.holding)

    @property
    def latest_remedies(self) -> list[RemedyInForce]:
        return latest(self.remedies)


def latest(remedies: Iterable[RemedyInForce]) -> list[RemedyInForce]:
    """A remedy that was taken several times counts once, with its last number."""
    return list({remedy.name: remedy for remedy in remedies}.values())


@dataclass(frozen=True)
class KeptRequest:
    """The body of a quarantined request, as --gateway-keep-killers stores it."""

    route: str
    body: str
    is_base64: bool = False
    content_type: str = "application/json"
    request_id: str = ""

    @property
    def content(self) -> bytes:
        return base64.b64decode(self.body) if self.is_base64 else self.body.encode()


@dataclass(frozen=True)
class Incident:
    id: str
    instance: str
    at: float
    cause: Diagnosis
    """On several nodes, its `node` says where it was found."""
    decision: str = ""
    remedies: tuple[str, ...] = ()
    """The remedies that were taken for it."""
    changes: tuple[str, ...] = ()
    outcome: Outcome = "pending"
    downtime: float | None = None
    served_for: float | None = None
    argv: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    hardware: str = ""
    log: tuple[str, ...] = ()
    """Up to 140 lines around the error, of 300 characters each."""
    stacks: tuple[str, ...] = ()
    driver_messages: tuple[str, ...] = ()
    request: Suspect | None = None
    """The request that was blamed, by its `hash`, `shape`, `request_id`, `user` and `client`."""
    activity: tuple[str, ...] = ()
    """For a hang, these lines say what the guard saw and what each process was doing."""
    would_take: tuple[str, ...] = ()
    """Without --observe, these remedies would have been taken."""
    requests: RequestCounts | None = None
    time_spent: dict[str, float] = field(default_factory=dict)
    """The seconds of each part of the recovery."""
    fault_returned_after: float | None = None
    """The server recovered, and failed in the same way after this many seconds of service."""
    number: int = 0
    """Its place among the instance's incidents, so that their order does not depend on the clock."""
    with_standby: bool = False
    """The guard ran with --standby."""


@dataclass(frozen=True)
class Leftovers:
    """What an engine has made. It is stored so that it can be cleared even after the guard was killed."""

    attempt: str = ""
    boot: str = ""
    pid_namespace: str = ""
    processes: tuple[tuple[int, int], ...] = ()
    files: tuple[tuple[str, int], ...] = ()
    """Each has its inode, so that another's file of the same name is left alone."""
    shared_memory_before: tuple[int, ...] | None = None
    """The inodes in /dev/shm before the spawn. Any other that the processes map is theirs."""

    def tree(self) -> ProcessTree:
        """Return the processes, or none where the stored pids mean nothing here."""
        here = (self.boot, self.pid_namespace) == (boot_id(), pid_namespace())
        return ProcessTree(self.attempt, self.processes if here else ())

    def shared_memory_of(self, members: Iterable[Process]) -> set[tuple[str, int]]:
        """Return the files that its processes have made in /dev/shm, even after the last record."""
        if self.shared_memory_before is None:
            return set()
        before = set(self.shared_memory_before)
        return mapped_by(members, {each for each in shared_memory_files() if each[1] not in before})


@dataclass(frozen=True)
class Event:
    kind: Kind
    message: str
    details: tuple[str, ...]
    status: Status
    incidents: tuple[Incident, ...] = ()
    """The incidents that the event opens or changes."""

    @property
    def facts(self) -> dict[str, object]:
        """Return the facts for programs that read the log or the webhook."""
        status = self.status
        cause = self.status.last_cause
        return {
            "instance": status.name,
            "state": status.state,
            "category": cause and cause.category,
            "signature": cause and cause.signature,
            "incident": status.last_incident,
            "remedies": [remedy.name for remedy in status.remedies],
            "exit_code": status.exit_code,
        }
