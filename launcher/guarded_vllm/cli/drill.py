import asyncio
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from pydantic import TypeAdapter, ValidationError

from guarded_vllm.cli.output import show, show_json, table
from guarded_vllm.cli.parameters import AsJson, Words, taking
from guarded_vllm.errors import Exit, GuardError
from guarded_vllm.launch.endpoint import CHAT, COMPLETIONS
from guarded_vllm.launch.options import Options
from guarded_vllm.launch.resolution import Setup, resolve
from guarded_vllm.recovery.measured import FULL_SPEED, Measurement
from guarded_vllm.recovery.validation import checked_book
from guarded_vllm.state.folder import find_instances
from guarded_vllm.state.schemas import KeptRequest
from guarded_vllm.supervisor.drill import RequestDrill, SpeedDrill
from guarded_vllm.supervisor.drill_runner import DrillRunner

ROUTES = {"messages": CHAT, "prompt": COMPLETIONS, "input": "/v1/embeddings"}
LARGEST_REQUEST = 256 << 20
HEADING = ("configuration", "starts", "ready after", "tokens/s", "of full speed", "")


@taking()
def command(
    given: Options,
    words: Words = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="REMEDY", help="Try only this remedy. May be repeated.")
    ] = None,
    load_seconds: Annotated[
        float, typer.Option(metavar="S", min=0.1, max=3600, help="Seconds of load for each measurement.")
    ] = 10,
    request: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Find the cheapest remedy under which this request passes."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Start a launch as it is and then with each remedy, and measure its speed."""
    setup = resolve(given, words or [], os.environ)
    if not setup.options.may.change_the_launch:
        raise GuardError("A drill applies each remedy, so it cannot run under --observe. Add --no-observe.")
    checked_book(setup).require(only or [], "--only")
    killer = _read_request(request) if request else None
    if any(folder.has_live_guard() for folder in find_instances(setup.options.state_dir, setup.name)[0]):
        raise GuardError(f"The instance {setup.name!r} is running. Stop it before a drill.", Exit.TRY_LATER)

    drill = RequestDrill(only or (), killer) if killer else SpeedDrill(only or (), load_seconds)
    exit_code = asyncio.run(_run(setup, drill))
    results = drill.results
    cure = drill.cure if isinstance(drill, RequestDrill) else None
    if as_json:
        listed = [{"name": name, **asdict(each)} for name, each in results.items()]
        show_json({"results": listed, **({"cure": cure} if killer else {})})
    elif killer:
        show(*table([(name, each.failure or "The request passes.") for name, each in results.items()]))
        if isinstance(drill, RequestDrill) and cure not in (None, FULL_SPEED):
            show(f"The cheapest cure is {cure}: {' '.join(drill.changes)}")
    elif results:
        show(*table([HEADING, *(_row(name, each) for name, each in results.items())]))
    raise typer.Exit(exit_code)


async def _run(setup: Setup, drill: SpeedDrill | RequestDrill) -> Exit:
    return await DrillRunner(setup).carry_out(drill)


def _read_request(file: Path) -> KeptRequest:
    """Read a file that --gateway-keep-killers stored, or a plain JSON body."""
    try:
        with file.open("rb") as stream:
            if len(content := stream.read(LARGEST_REQUEST + 1)) > LARGEST_REQUEST:
                raise ValueError(f"it is larger than {LARGEST_REQUEST >> 20} MiB")
        if not isinstance(fields := json.loads(content), dict):
            raise ValueError("it holds no JSON object")
        if "route" in fields and "body" in fields:
            body = fields["body"] if isinstance(fields["body"], str) else json.dumps(fields["body"])
            kept = TypeAdapter(KeptRequest).validate_python(fields | {"body": body})
            if not kept.content:
                raise ValueError("its body is empty, or is not the base64 that it claims")
            if kept.route.startswith("/") and f"{kept.request_id}{kept.content_type}".isprintable():
                return kept
        elif route := next((route for key, route in ROUTES.items() if key in fields), None):
            return KeptRequest(route, json.dumps(fields))
        problem = "it names no route that can be used"
    except ValidationError as error:
        problem = f"its `{error.errors()[0]['loc'][0]}` has the wrong type"
    except OSError as error:
        raise GuardError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        problem = str(error).splitlines()[0]
    form = """'{"route": "/v1/...", "body": {...}}'"""
    raise GuardError(
        f"Cannot use {file}: {problem}. Give a JSON body with `messages` or `prompt`, or {form}."
    )


def _row(name: str, result: Measurement) -> tuple[str, ...]:
    figures = (
        ("{:.0f} s", result.seconds_to_ready),
        ("{:.1f}", result.tokens_per_second),
        ("{:.0%}", result.share_of_full_speed),
    )
    shown = ("-" if figure is None else form.format(figure) for form, figure in figures)
    return name, "yes" if result.starts else "no", *shown, result.failure or ""
