"""Find the command that is asked for, and run it."""

import os
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated

import typer

from guarded_vllm import __version__
from guarded_vllm.cli.output import complain
from guarded_vllm.errors import GuardError

LAUNCHING = ("up", "plan", "doctor", "drill", "unit", "reload")
COMMANDS = (
    *LAUNCHING,
    "restart",
    "drain",
    "undrain",
    "stop",
    "verify",
    "diagnose",
    "status",
    "incidents",
    "quarantine",
    "reset",
    "remove",
    "profiles",
)


def main() -> None:
    _occupy_closed_streams()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be ASCII.
    named = [name for name in COMMANDS if sys.argv[1:2] == [name]]
    app = typer.Typer(
        add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    app.callback()(_guard)
    for name in named or COMMANDS:  # A command loads only the libraries that it needs.
        settings = {"ignore_unknown_options": name in LAUNCHING, "max_content_width": 110}
        app.command(name, context_settings=settings)(import_module(f"guarded_vllm.cli.{name}").command)
    try:
        app(prog_name="guarded-vllm")
    except GuardError as error:
        complain(error, is_the_server=named == ["up"])
        sys.exit(error.exit_code)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"guarded-vllm {__version__}")
        raise typer.Exit


def _guard(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Run vLLM under a guard that names the cause of a failure and restarts with the smallest cure."""


def _occupy_closed_streams() -> None:
    """Otherwise the next file that is opened would receive vLLM's output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
