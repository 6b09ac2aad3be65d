import os

import typer

from guarded_vllm.cli.instances import readable_instances
from guarded_vllm.cli.output import show, show_json, show_known_faults, table
from guarded_vllm.cli.parameters import AsJson, Words, taking
from guarded_vllm.cluster.key import require_a_key_for_peers
from guarded_vllm.launch.checks import run_checks
from guarded_vllm.launch.checks.host import status_port
from guarded_vllm.launch.checks.model import of_the_fit
from guarded_vllm.launch.hooks import which_streams_resume
from guarded_vllm.launch.options import Options
from guarded_vllm.launch.resolution import Setup, resolve
from guarded_vllm.recovery.prevention import prevented
from guarded_vllm.reporting.wording import what_a_stop_cuts


@taking()
def command(given: Options, words: Words = None, as_json: AsJson = False) -> None:
    """Check this machine for a launch. If it cannot work, exit as `up` would."""
    setup = resolve(given, words or [], os.environ, command="doctor")
    require_a_key_for_peers(setup.options)
    prevention = prevented(setup)
    processes, address = _running_instance(setup)
    report = run_checks(setup, processes, address, is_thorough=True)
    if setup.options.status_port and not processes:
        report.checks.append(status_port(setup, setup.options.status_port))
    fit = prevention.fit
    report.checks.append(of_the_fit(fit))
    others = list(report.checks)
    report.checks.extend(prevention.checks)
    notes = [*setup.notes, *prevention.not_judged]
    exit_code = int(report.exit_code or 0)
    streams = which_streams_resume(setup.launch, setup.options)
    if as_json:
        show_json(
            {
                "profile": setup.profile.name,
                "notes": notes,
                "fit": fit,
                "known_faults": prevention.met,
                "streams": streams,
                "stop": what_a_stop_cuts(setup.launch),
                "checks": report.checks,
                "exit_code": exit_code,
            }
        )
    else:
        rows = []
        for check in others:
            rows += [(check.verdict, check.name, check.message), *(("", "", fix) for fix in check.fix_lines)]
        verdict = (
            f"This launch cannot work (exit {exit_code})."
            if exit_code
            else "The checks found nothing that stops this launch."
        )
        show(
            f"Profile {setup.profile.name}: {setup.why_this_profile}.",
            *notes,
            streams,
            what_a_stop_cuts(setup.launch),
            "",
            *table(rows),
        )
        show_known_faults(prevention.met)
        show("", verdict)
    raise typer.Exit(exit_code)


def _running_instance(setup: Setup) -> tuple[list[int], str | None]:
    """Return its processes and its address."""
    for files in readable_instances(setup.options, setup.name):
        if files.folder.has_live_guard() and (status := files.status().load()):
            trees = (left.tree() for record in files.all_processes() if (left := record.load()))
            return [
                status.pid,
                *(process.pid for tree in trees for process in tree.members()),
            ], status.address
    return [], None
