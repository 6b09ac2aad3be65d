"""The guard's side of the gateway: keep one process running, on a listening socket that outlives it."""

import asyncio
import signal
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from guarded_vllm.cluster.key import node_key
from guarded_vllm.errors import Exit, GuardError
from guarded_vllm.gateway.tls import Tls
from guarded_vllm.gateway.wire import (
    AdapterChanged,
    Channel,
    Fault,
    Instructions,
    Passed,
    Ping,
    Report,
    Settings,
    Trouble,
    Update,
)
from guarded_vllm.launch.endpoint import Endpoint
from guarded_vllm.launch.launch import Launch
from guarded_vllm.lifecycle import views
from guarded_vllm.lifecycle.events import Event, GatewayLost, GatewayReported, SuspectsPassed
from guarded_vllm.lifecycle.state import State
from guarded_vllm.process import files
from guarded_vllm.process.spawner import Child, own_module, spawn
from guarded_vllm.reporting.publisher import Publisher
from guarded_vllm.reporting.wording import requests_ended
from guarded_vllm.state.schemas import KeptRequest, Leftovers
from guarded_vllm.state.writer import StateWriter
from guarded_vllm.tasks import Tasks
from guarded_vllm.waiting import first_of, in_thread, until, within

REPORT_TIMEOUT = 2.0
EXIT_TIMEOUT = 5.0
START_TIMEOUT = 300.0  # On a starved machine its imports take minutes, and a kill would begin them again.
USUAL_START = 10.0
PAUSE_BEFORE_REPLACING = 0.5
LONGEST_PING_INTERVAL = 1.0
PINGS_TO_UNREADY = 4
SHARE_OF_STALL_TIMEOUT = 0.7  # The rest is left for the replacement to start.


class Gateway:
    def __init__(
        self,
        state: Callable[[], State],
        post: Callable[[Event], None],
        on_adapter_call: Callable[[KeptRequest], None],
        writer: StateWriter,
        publisher: Publisher,
        tasks: Tasks,
    ) -> None:
        self._state = state
        self._post = post
        self._on_adapter_call = on_adapter_call
        self._writer = writer
        self._publisher = publisher
        self._tasks = tasks
        self._listener: socket.socket | None = None
        self._socket_file: set[tuple[str, int]] = set()
        self._child: Child | None = None
        self._channel: Channel | None = None
        self._sent: Instructions | None = None
        self._last_report: Report | None = None
        """It is None while the gateway is not known to answer."""
        self._pings = 0
        self._answered_ping = 0
        self._silent_intervals = 0
        self._has_answered = False

    @property
    def is_started(self) -> bool:
        return self._listener is not None

    async def start(self) -> None:
        setup = self._state().setup
        tls = await in_thread(_checked_tls, setup.launch)
        settings = Settings(setup.options, tls, self._writer.files.folder, await in_thread(node_key))
        self._listener = await in_thread(self._listen, Endpoint.of(setup.launch))
        self._tasks.start("Keeping the gateway", partial(self._keep_running, settings, self._listener), self)

    async def close(self) -> None:
        if not self._listener:
            return
        self._tasks.cancel(self)
        self._listener.close()
        if self._child and self._channel:
            self._channel.finish()
            if await within(EXIT_TIMEOUT, self._child.exit_status()) is None:
                self._child.send(signal.SIGKILL)
                await within(1, self._child.exit_status())
            await self._hang_up()
        await in_thread(files.remove, self._socket_file)
        self._writer.save(self._writer.files.gateway(), None)

    def instruct(self) -> None:
        """Send the view of the present state, if it differs from what this process has."""
        if self._channel and (instructions := views.instructions(self._state())) != self._sent:
            self._sent = instructions
            self._channel.send(instructions)

    async def fresh_report(self) -> Report | None:
        """Return a report that follows the present instructions, or None where none comes in time."""

        async def has_answered() -> bool:
            return self._answered_ping >= ping

        ping = self._ping()
        return self._last_report if await until(has_answered, REPORT_TIMEOUT) else None

    def _ping(self) -> int:
        self._pings += 1
        if self._channel:
            self._channel.send(Ping(self._pings))
        return self._pings

    async def _keep_running(self, settings: Settings, listener: socket.socket) -> NoReturn:
        """After an error here, this goes on with the process that runs."""
        while True:
            child = self._child or await self._spawn(settings, listener)
            status = await first_of(child.exit_status(), self._kill_once_frozen(child))
            await self._hang_up()
            self._note_loss(GatewayLost("ended", status))
            await asyncio.sleep(PAUSE_BEFORE_REPLACING)

    async def _spawn(self, settings: Settings, listener: socket.socket) -> Child:
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                channel = await Channel.over(ours)
                descriptors = [theirs.fileno(), listener.fileno()]
                command = own_module("gateway.server", *map(str, descriptors))
                child = await in_thread(partial(spawn, command, stderr=None, pass_fds=descriptors))
        except Exception:
            if not self._state().is_gateway_down:
                self._note_loss(GatewayLost("silent"))
            raise
        self._child = child
        self._channel = channel
        self._sent = None
        self._silent_intervals = 0
        self._has_answered = False
        self._tasks.start("Reading from the gateway", partial(self._read, channel), channel)
        channel.send(settings)
        self.instruct()
        self._ping()
        return child

    async def _hang_up(self) -> None:
        """Read the last messages of a process that has ended."""
        if self._channel:
            await self._tasks.finished(self._channel, REPORT_TIMEOUT)
            self._tasks.cancel(self._channel)
            self._channel.close()
        self._channel = self._child = None

    async def _kill_once_frozen(self, child: Child) -> int:
        """Intervals are counted, not seconds, so that a pause of the whole machine kills nothing."""
        limit = self._state().setup.options.stall_timeout * SHARE_OF_STALL_TIMEOUT
        interval = min(LONGEST_PING_INTERVAL, limit / 2 / PINGS_TO_UNREADY)
        while self._silent_intervals * interval < (
            limit if self._has_answered else max(limit, START_TIMEOUT)
        ):
            await asyncio.sleep(interval)
            if self._has_answered and not self._silent_intervals:
                self._ping()
            self._silent_intervals += 1
            is_silent = self._last_report and self._silent_intervals > PINGS_TO_UNREADY
            is_slow_to_start = not self._has_answered and self._silent_intervals * interval > USUAL_START
            if is_silent or (is_slow_to_start and not self._state().is_gateway_down):
                self._note_loss(GatewayLost("silent"))
        self._note_loss(GatewayLost("frozen"))
        await in_thread(child.send, signal.SIGKILL)
        return await child.exit_status()

    def _note_loss(self, loss: GatewayLost) -> None:
        self._last_report = None
        self._post(loss)

    async def _read(self, channel: Channel) -> None:
        while (message := await channel.receive()) is not None:
            self._silent_intervals = 0
            self._has_answered = True
            match message:
                case Update(ping, report, counts, ended):
                    if ended:
                        self._publisher.say(requests_ended(ended))
                    if counts or report != self._last_report:
                        self._post(GatewayReported(report, counts))
                    self._last_report = report
                    self._answered_ping = ping
                case Passed(manner):
                    self._post(SuspectsPassed(manner))
                case AdapterChanged(call):
                    self._on_adapter_call(call)
                case Fault(error, frames):
                    self._publisher.report_fault_in_words("The gateway", error, frames)
                case Trouble(warning):
                    self._publisher.warn(warning)

    def _listen(self, endpoint: Endpoint) -> socket.socket:
        try:
            listener = endpoint.bound()
        except (OSError, OverflowError) as error:
            raise GuardError(
                f"Cannot listen at {endpoint}: {error}. Free it, or choose another.", Exit.TRY_LATER
            ) from None
        if endpoint.uds:
            self._socket_file = files.with_inodes([Path(endpoint.uds).absolute()])
            self._writer.save(self._writer.files.gateway(), Leftovers(files=tuple(self._socket_file)))
        return listener


def _checked_tls(launch: Launch) -> Tls | None:
    try:
        if tls := Tls.of(launch):
            tls.context()
    except (OSError, ValueError) as error:
        message = (
            f"Cannot use the --ssl-* files: {error}. Give a readable PEM certificate and its unencrypted key."
        )
        raise GuardError(message, Exit.NEEDS_A_PERSON) from None
    return tls
