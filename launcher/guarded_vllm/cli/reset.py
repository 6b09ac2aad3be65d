import sys
from typing import Annotated

import typer

from guarded_vllm.cli.instances import readable_instances
from guarded_vllm.cli.output import show, show_json
from guarded_vllm.cli.parameters import AsJson, taking
from guarded_vllm.errors import Exit, GuardError
from guarded_vllm.launch.options import Options
from guarded_vllm.recovery.learned import Learned
from guarded_vllm.recovery.remedies import RemedyBook
from guarded_vllm.state.instance_files import InstanceFiles


@taking("name", "state_dir")
def command(
    given: Options,
    remedy: Annotated[
        str | None, typer.Argument(metavar="[REMEDY]", help="The remedy to forget. Default: all.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Forget learned remedies. A running engine keeps them until its next start."""
    instances = readable_instances(given, given.name, read_only=False)
    if (given.name or given.state_dir) and not instances:
        raise GuardError(
            "No such instance was found. Check --name and --state-dir against `guarded-vllm status`."
        )
    if (
        len(instances) > 1
        and not (given.name or remedy or as_json)
        and sys.stdin.isatty()
        and sys.stdout.isatty()
    ):
        listed = ", ".join(each.folder.name for each in instances)
        typer.confirm(f"Forget the remedies of all these instances: {listed}?", abort=True)
    forgotten = [(files.folder, names) for files in instances if (names := _forget(files, remedy))]
    if remedy and not forgotten:
        RemedyBook().require([remedy], "reset")
    if as_json:
        show_json({"forgotten": {folder.name: names for folder, names in forgotten}})
        return
    for folder, names in forgotten:
        restart = f" Run `guarded-vllm restart --name {folder.name}` to start without them."
        later = restart if folder.has_live_guard() else ""
        show(f"{folder.name}: forgot {', '.join(names)}.{later}")
    if not forgotten:
        show("No such remedy was learned." if remedy else "No remedy was learned.")


def _forget(files: InstanceFiles, remedy: str | None) -> list[str]:
    file = files.learned()
    before = file.load() or Learned()
    after = before.forgetting(remedy)
    if after != before and not file.save(after):
        raise GuardError(
            f"Nothing was forgotten for {files.folder.name}. Try it with sudo.", Exit.NEEDS_A_PERSON
        )
    return sorted(before.remedies - after.remedies)
