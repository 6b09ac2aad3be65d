"""`reload`, `drain`, `undrain`, `stop` and `verify` reach one running guard, and show what it says."""

import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

import typer

from guarded_vllm.cli.instances import readable_instances
from guarded_vllm.cli.output import show, show_json
from guarded_vllm.errors import GuardError
from guarded_vllm.launch.options import Options
from guarded_vllm.state.control_socket import (
    CommandResult,
    ControlRequest,
    Said,
    as_line,
    connection_to,
    from_line,
)
from guarded_vllm.state.folder import Folder


def running_instance(given: Options) -> Folder:
    running = [each.folder for each in readable_instances(given, given.name) if each.folder.has_live_guard()]
    if not running:
        raise GuardError(
            "No running instance was found. Check --name and --state-dir against `guarded-vllm status`."
        )
    if len(running) > 1:
        names = ", ".join(each.name for each in running)
        raise GuardError(f"Several instances are running ({names}). Choose one with --name or --state-dir.")
    return running[0]


class Conversation:
    """Show what the guard says as it comes, or keep that for the JSON."""

    def __init__(self, folder: Folder, *, as_json: bool) -> None:
        self._folder = folder
        self._as_json = as_json
        self._said: list[object] = []

    def ask(self, request: ControlRequest) -> CommandResult:
        """Wait for the result. Ctrl-C cancels a reload, and a second one leaves it to the guard."""
        with connection_to(self._folder, request) as connection, connection.makefile("rb") as lines:
            if request.command == "reload":
                signal.signal(signal.SIGINT, partial(_cancel, connection))
            for line in lines:
                connection.settimeout(None)
                answer: Said | CommandResult = from_line(line, Said | CommandResult)
                if isinstance(answer, CommandResult):
                    return answer
                self.say(answer.message, answer.details, answer.event)
        self.say("The guard has ended.", event="warning")
        return CommandResult(succeeded=False)

    def ask_and_end(self, request: ControlRequest) -> NoReturn:
        result = self.ask(request)
        if result.refusal:
            self.say(result.refusal, event="warning")
        self.end(result.succeeded)

    def say(self, message: str, details: Sequence[str] = (), event: str = "note") -> None:
        self._said.append({"event": event, "message": message, "details": details})
        if not self._as_json:
            show(message, *(f"  {each}" for each in details))
            sys.stdout.flush()

    def end(self, has_succeeded: bool, **more: object) -> NoReturn:
        if self._as_json:
            name = self._folder.name
            show_json({"instance": name, "succeeded": has_succeeded, "events": self._said, **more})
        raise typer.Exit(0 if has_succeeded else 1)


def _cancel(connection: socket.socket, *_: object) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(OSError):
        connection.sendall(as_line(ControlRequest("cancel")))
