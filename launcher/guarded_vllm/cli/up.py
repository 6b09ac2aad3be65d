import asyncio
import os

import typer

from guarded_vllm.cli.parameters import Words, taking
from guarded_vllm.launch.options import Options
from guarded_vllm.launch.resolution import resolve
from guarded_vllm.process.memory import keep_the_imports
from guarded_vllm.supervisor.guard import guard


@taking()
def command(given: Options, words: Words = None) -> None:
    """Run vLLM under guard, in the foreground.

    What the guard does not recognise goes to `vllm serve`, and so does everything after `--`.
    """
    keep_the_imports()
    raise typer.Exit(asyncio.run(guard(resolve(given, words or [], os.environ))))
