"""The messages between the guard and its gateway, and the channel that carries them."""

import asyncio
import pickle
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Self

from guarded_vllm.diagnosis.run import FatalStep
from guarded_vllm.gateway.cors import Cors
from guarded_vllm.gateway.resume.eligibility import ServerDefaults
from guarded_vllm.gateway.tls import Tls
from guarded_vllm.launch.endpoint import api_keys
from guarded_vllm.launch.launch import Launch
from guarded_vllm.launch.options import Options
from guarded_vllm.recovery.evidence import Suspect
from guarded_vllm.state.folder import Folder
from guarded_vllm.state.schemas import Fate, KeptRequest, PeerCondition, RequestCounts

LENGTH_BYTES = 4


class Settings(NamedTuple):
    """The guard's first message. No reload changes these."""

    options: Options
    tls: Tls | None
    folder: Folder
    node_key: bytes


class Access(NamedTuple):
    """The settings of vLLM's that the gateway applies too."""

    keys: tuple[str, ...]
    root_path: str
    cors: Cors

    @classmethod
    def of(cls, launch: Launch) -> "Access":
        return cls(api_keys(launch), (launch.text("root-path") or "").rstrip("/"), Cors.of(launch))


class Crash(NamedTuple):
    """A death that a request may have caused. Any other death has no suspects."""

    manner: str
    fatal_step: FatalStep | None = None
    is_explained: bool = False
    """Its killer is found, which clears the others."""
    silent_for: float = 0
    """By its counters, the engine had made no progress for this long when it was given up."""


class Abilities(NamedTuple):
    """What an engine can do with a stream. Peers tell each other this."""

    defaults: ServerDefaults = ServerDefaults()
    hooked_routes: tuple[str, ...] = ()
    context: int | None = None
    model_key: tuple[str | None, ...] = ()
    past_fingerprint: tuple[str | None, ...] = ()
    """It stands for the weights, the tokenizer and vLLM's version."""
    identity: str = ""
    """It stands for the whole launch. Suspicion against a request holds only while it stays the same."""


class Target(NamedTuple):
    """An engine that has passed its shakedown."""

    engine: int
    launch: Launch
    """It holds only as much as says how to speak to the engine."""
    socket_paths: tuple[str, ...]
    abilities: Abilities
    last_crash: Crash | None = None


class ServedModels(NamedTuple):
    """What the launch says of its model, which is known before an engine is up."""

    names: frozenset[str] = frozenset()
    """In a reload, these are the names of both launches."""
    removed: frozenset[str] = frozenset()
    """The reload that is under way takes these names away."""
    model_key: tuple[str | None, ...] = ()
    """That of the engine which serves, or else of the next."""
    stores_responses: bool = False
    identity: str = ""


class Instructions(NamedTuple):
    """They are always whole, so that a gateway that was replaced needs no history."""

    access: Access
    target: Target | None = None
    closed_because: str | None = None
    is_drained: bool = False
    holds_new_requests: bool = False
    is_resting: bool = False
    """The operator has put vLLM to sleep or paused it, so it would answer no trial."""
    quarantined: frozenset[str] = frozenset()
    """The hashes of the bodies to refuse."""
    outage: int = 0
    """The last engine to leave service. Its number names the outage that followed."""
    blameless_end: int = 0
    """The last engine whose end no request can have caused."""
    models: ServedModels = ServedModels()


class Ping(NamedTuple):
    """The gateway answers it with a Report, after it has followed the instructions before it."""

    number: int


class Report(NamedTuple):
    """How the gateway stands. A request counts here only if it gives the engine work."""

    engine: int = 0
    """The last target that the gateway was given."""
    is_open: bool = False
    """A new request would go to that engine at once."""
    unfinished: int = 0
    at_peers: int = 0
    """Of the unfinished requests, peers are serving this many."""
    waiting: int = 0
    running: int = 0
    at_risk: int = 0
    """Of the running requests, this many might not go on with another engine."""
    longest_present_wait: float = 0
    suspects: int = 0
    """This many requests could have caused that engine's death, or could if it died now."""
    alone: Suspect | None = None
    """This suspect has the engine to itself."""
    alone_after: str = ""
    """The manner of the earlier death that it was at."""
    peers: Mapping[str, PeerCondition] = {}


class Ended(NamedTuple):
    """A request that waited, or that a failure touched."""

    request_id: str
    waited: float | None
    fate: Fate | None


class Update(NamedTuple):
    ping: int
    report: Report
    counts: Mapping[int | None, RequestCounts]
    """What was added to the account since the last update, by outage. None stands for no outage."""
    ended: tuple[Ended, ...] = ()


class Passed(NamedTuple):
    """Every suspect of the last death, which had this manner, has been answered."""

    manner: str


class AdapterChanged(NamedTuple):
    call: KeptRequest


class Fault(NamedTuple):
    """An error in the gateway, without its text, which could quote a request."""

    error: str
    frames: tuple[str, ...]


class Trouble(NamedTuple):
    warning: str


ToGateway = Settings | Instructions | Ping
ToGuard = Update | Passed | AdapterChanged | Fault | Trouble


class Channel:
    """Sending never waits and never drops a message. What the other side has not read yet is queued."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    @property
    def has_a_backlog(self) -> bool:
        return self._writer.transport.get_write_buffer_size() > 0

    def send(self, message: ToGateway | ToGuard) -> None:
        if not self._writer.is_closing():
            packet = pickle.dumps(message)
            self._writer.write(len(packet).to_bytes(LENGTH_BYTES) + packet)

    async def receive(self) -> object:
        """Return the next message, or None once the other side has finished."""
        with suppress(EOFError, OSError):
            length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
            return pickle.loads(await self._reader.readexactly(length))
        return None

    def finish(self) -> None:
        """Send nothing more. The other side's last messages can still be received."""
        with suppress(OSError):
            self._writer.write_eof()

    def close(self) -> None:
        self._writer.close()
