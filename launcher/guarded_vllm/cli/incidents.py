import heapq
import os
import shlex
from contextlib import suppress
from typing import Annotated

import typer

from guarded_vllm.cli.instances import readable_instances
from guarded_vllm.cli.output import show, show_json, table
from guarded_vllm.cli.parameters import AsJson, taking
from guarded_vllm.errors import GuardError
from guarded_vllm.launch.installation import find_installation
from guarded_vllm.launch.options import Options
from guarded_vllm.process.spawner import output_of
from guarded_vllm.redaction import MASK, is_masked, masked
from guarded_vllm.reporting.incident_page import as_markdown, as_text, outcome_in_words
from guarded_vllm.reporting.times import duration, moment
from guarded_vllm.state.instance_files import InstanceFiles
from guarded_vllm.state.schemas import Incident

HEADING = ("id", "instance", "when", "category", "signature", "remedy", "outcome", "down")
_LISTED = ("id", "instance", "at", "cause", "remedies", "outcome", "downtime", "fault_returned_after")
COLLECT_ENV_TIMEOUT = 120


@taking("name", "state_dir")
def command(
    given: Options,
    wanted: Annotated[str | None, typer.Argument(metavar="[ID]", help="An incident's id, or `last`.")] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print a report for vLLM's bug tracker.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the failures, or show one."""
    wanted = wanted or ("last" if markdown else None)
    instances = readable_instances(given, given.name)
    if wanted:
        files, incident = _the_one(wanted, instances)
        if as_json:
            show_json(incident)
        else:
            show(*(as_markdown(incident, _environment(files, incident)) if markdown else as_text(incident)))
        return
    incidents = list(heapq.merge(*(files.incidents() for files in instances), key=lambda each: each.at))
    if as_json:
        show_json({"incidents": [{name: getattr(each, name) for name in _LISTED} for each in incidents]})
    else:
        show(*(table([HEADING, *map(_row, incidents)]) if incidents else ["No incident is on record."]))


def _the_one(wanted: str, instances: list[InstanceFiles]) -> tuple[InstanceFiles, Incident]:
    found = [
        (files, each)
        for files in instances
        for each in [each for each in files.incidents() if wanted in ("last", each.id)][-1:]
    ]
    if not found and wanted == "last":
        raise GuardError("No incident has been recorded. If `up` was given --state-dir, give it here too.")
    if not found:
        raise GuardError(f"There is no incident {wanted!r}. `guarded-vllm incidents` lists them.")
    if wanted != "last" and len(found) > 1:
        raise GuardError(f"Several instances have an incident {wanted}. Choose one with --name.")
    return max(found, key=lambda each: each[1].at)


def _environment(files: InstanceFiles, incident: Incident) -> list[str]:
    """Return what `vllm collect-env` prints. Under sudo, a command from another user's file is not run."""
    if "serve" in incident.argv[1:] and files.folder.path.stat().st_uid == os.geteuid():
        installation = find_installation(shlex.join(incident.argv[: incident.argv.index("serve", 1)]), None)
        with suppress(OSError):
            if installation.source:
                output = output_of([*installation.command, "collect-env"], COLLECT_ENV_TIMEOUT)
                return [_shareable(line) for line in output.decode(errors="replace").splitlines()]
    return []


def _shareable(line: str) -> str:
    name, is_assigned, _ = line.partition("=")
    return f"{name}={MASK}" if is_assigned and is_masked(name) else masked(line)


def _row(incident: Incident) -> tuple[str, ...]:
    return (
        incident.id,
        incident.instance,
        moment(incident.at),
        incident.cause.category,
        incident.cause.signature,
        ", ".join([*incident.remedies, *(f"would take {each}" for each in incident.would_take)]) or "-",
        outcome_in_words(incident),
        "-" if incident.downtime is None else duration(incident.downtime),
    )
