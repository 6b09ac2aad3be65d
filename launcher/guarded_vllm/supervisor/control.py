"""Answer the commands that reach a running guard through its control socket."""

import asyncio
import math
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from pathlib import Path

from guarded_vllm.lifecycle import events, views
from guarded_vllm.lifecycle.actions import EndCommand
from guarded_vllm.lifecycle.state import ENDING, State
from guarded_vllm.reporting.publisher import Publisher
from guarded_vllm.state import schemas
from guarded_vllm.state.control_socket import (
    ANSWER_TIMEOUT,
    SOCKET_NAME,
    CommandResult,
    ControlRequest,
    QuarantinedRequest,
    Said,
    as_line,
    from_line,
    socket_path,
)
from guarded_vllm.state.folder import Claim, Folder
from guarded_vllm.tasks import Tasks
from guarded_vllm.waiting import in_thread, until

LONGEST_COMMAND = 16 << 20  # The kernel allows a command line less than this.
TRY_AGAIN_EVERY = 10.0
SIGN_OF_LIFE_EVERY = 30


class Control:
    def __init__(
        self,
        claim: Claim,
        state: Callable[[], State],
        post: Callable[[events.Event], None],
        publisher: Publisher,
        tasks: Tasks,
    ) -> None:
        self._claim = claim
        self._state = state
        self._post = post
        self._publisher = publisher
        self._tasks = tasks
        self._server: asyncio.Server | None = None
        self._numbers = count(1)
        self._callers: dict[int, asyncio.StreamWriter] = {}
        self._last_stage = ""
        publisher.sinks["Showing a command's progress"] = self._show_progress

    async def start(self) -> None:
        if not await self._listens():
            job = "Opening the control socket"
            self._tasks.start(job, lambda: until(self._listens, math.inf, at_most_every=TRY_AGAIN_EVERY))

    async def close(self) -> None:
        if self._server:
            self._server.close()
            await in_thread(_remove, self._claim.folder)

    def end(self, action: EndCommand) -> None:
        if caller := self._callers.pop(action.command, None):
            result = CommandResult(action.has_succeeded, action.refusal)
            if action.checked:
                result = replace(result, answers=action.checked.result, copies=action.checked.copies)
            with closing(caller):
                _send(caller, result)

    async def _listens(self) -> bool:
        if self._claim.obstacle:
            return False
        try:
            listener = await in_thread(_listen, self._claim.folder)
        except OSError as error:
            self._publisher.warn(
                f"Commands cannot reach this guard, since its socket cannot be made: {error.strerror}."
            )
            return False
        self._server = await asyncio.start_unix_server(self._accept, sock=listener, limit=LONGEST_COMMAND)
        return True

    def _accept(self, reader: asyncio.StreamReader, caller: asyncio.StreamWriter) -> None:
        self._tasks.start_once("Answering a command", self._converse(reader, caller))

    async def _converse(self, reader: asyncio.StreamReader, caller: asyncio.StreamWriter) -> None:
        """A command goes on if its caller leaves."""
        number = next(self._numbers)
        with closing(caller), suppress(OSError, ValueError):
            line = await asyncio.wait_for(reader.readline(), ANSWER_TIMEOUT)
            request: ControlRequest = from_line(line, ControlRequest)
            if not (event := _lasting_command(number, request)):
                _send(caller, self._at_once(request))
                return
            self._callers[number] = caller
            self._post(event)
            self._tasks.start("Showing a command's progress", partial(self._show_that_it_goes_on, number))
            if from_line(await reader.readline(), ControlRequest) == ControlRequest("cancel"):
                self._post(events.ReloadCancelled(number))
                await reader.read()

    def _at_once(self, request: ControlRequest) -> object:
        state = self._state()
        match request.command:
            case "status":
                return views.status(state)
            case "list":
                return [
                    QuarantinedRequest(**asdict(each.request), manner=each.manner, until=each.until)
                    for each in state.role.quarantined
                ]
            case "release":
                self._post(events.QuarantineEnded(request.hash))
            case "stop" if state.phase not in ENDING:  # A second request would hurry the stop.
                self._post(events.StopRequested())
        return CommandResult(succeeded=True)

    def _show_progress(self, event: schemas.Event) -> None:
        """A caller that waits for its result hears what the guard says meanwhile."""
        is_news = event.kind != "progress" or event.status.phase != self._last_stage
        if event.message and is_news and event.kind != "requests":
            self._last_stage = event.status.phase
            # The log has vLLM's whole command, which is too long to show here.
            message = "vLLM is starting." if event.kind == "starting" else event.message
            for caller in self._callers.values():
                _send(caller, Said(event.kind, message, event.details))

    async def _show_that_it_goes_on(self, number: int) -> None:
        for round_number in count(1):
            await asyncio.sleep(SIGN_OF_LIFE_EVERY)
            if not (caller := self._callers.get(number)) or caller.is_closing():
                return
            _send(caller, Said("progress", f"Still waiting, after {round_number * SIGN_OF_LIFE_EVERY} s."))


def _lasting_command(number: int, request: ControlRequest) -> events.Event | None:
    match request.command:
        case "reload":
            return events.ReloadAsked(number, request.words)
        case "drain":
            return events.DrainAsked(number, request.before_a_stop)
        case "undrain":
            return events.UndrainAsked(number)
        case "verify":
            return events.VerifyAsked(number)
    return None


def _send(caller: asyncio.StreamWriter, message: object) -> None:
    if not caller.is_closing():
        caller.write(as_line(message))


def _listen(folder: Folder) -> socket.socket:
    _remove(folder)
    with socket_path(folder) as path:
        listener = socket.create_server(path, family=socket.AF_UNIX)
        Path(path).chmod(0o600)
    return listener


def _remove(folder: Folder) -> None:
    with suppress(OSError):
        (folder / SOCKET_NAME).unlink()
