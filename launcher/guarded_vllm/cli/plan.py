import os
import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from guarded_vllm.cli.instances import measurements, readable_instances
from guarded_vllm.cli.output import indented, show, show_json, show_known_faults
from guarded_vllm.cli.parameters import AsJson, Words, taking
from guarded_vllm.cli.upgrade import upgrade_to
from guarded_vllm.launch import arguments
from guarded_vllm.launch.additions import with_additions
from guarded_vllm.launch.checks.installed import unknown_flags
from guarded_vllm.launch.checks.model import of_the_fit
from guarded_vllm.launch.hooks import wants_the_hook, which_streams_resume
from guarded_vllm.launch.launch import Launch
from guarded_vllm.launch.options import Options
from guarded_vllm.launch.resolution import resolve
from guarded_vllm.lifecycle.leader import remedies_in_force
from guarded_vllm.recovery.fallbacks import Fallback, fallbacks
from guarded_vllm.recovery.identity import identity
from guarded_vllm.recovery.learned import Learned
from guarded_vllm.recovery.measured import Measurement
from guarded_vllm.recovery.prevention import prevented
from guarded_vllm.recovery.state import RecoveryState
from guarded_vllm.reporting.wording import standing, what_a_stop_cuts

SOME_PRIVATE_FOLDER = Path("/tmp/gv-XXXXXXXX")


@dataclass(frozen=True)
class Setting:
    setting: str
    origin: str
    reason: str
    source: str


@taking()
def command(given: Options, words: Words = None, as_json: AsJson = False) -> None:
    """Show what `up` would run, whether it fits, and its known faults. Start nothing."""
    setup = resolve(given, words or [], os.environ, command="plan")
    prevention = prevented(setup)
    context = prevention.context
    key = identity(setup, context.launch)
    instances = readable_instances(setup.options, setup.name)
    notes = [*setup.notes, *(each.message for each in unknown_flags(setup)), *prevention.not_judged]
    fit = prevention.fit
    upgrade = upgrade_to(setup, prevention, instances)
    stored = next(filter(None, (files.learned().load() for files in instances)), Learned())
    if any(files.folder.has_live_guard() for files in instances):
        context = replace(context, shared_card=False)  # The memory in use is its own.
    recovery = RecoveryState.resumed(
        context, key, stored if setup.options.may.change_the_launch else Learned()
    )
    context = recovery.context
    learned = recovery.history.steps
    in_force = remedies_in_force(recovery)
    left_out = [each.step.name for each in recovery.history.left_out]
    has_hook = wants_the_hook(setup.launch, setup.options)
    streams = which_streams_resume(setup.launch, setup.options)
    launch = with_additions(context.under(learned), setup, SOME_PRIVATE_FOLDER, resume_hook=has_hook).masked()
    env = {name: value for name, value in launch.env.items() if value is not None}
    options = fallbacks(context)
    measured = measurements(instances, key)
    if as_json:
        show_json(
            {
                "profile": setup.profile.name,
                "why_this_profile": setup.why_this_profile,
                "vllm_version": str(setup.installation.version or launch.release),
                "argv": launch.argv,
                "env": env,
                "settings": list(_settings(launch)),
                "learned": [step.name for step in learned],
                "remedies": in_force,
                "left_out": left_out,
                "fallbacks": [{**asdict(each), "measured": measured.get(each.name)} for each in options],
                "known_faults": prevention.met,
                "fit": fit,
                "upgrade": upgrade,
                "notes": notes,
                "streams": streams,
                "stop": what_a_stop_cuts(launch),
            }
        )
        return
    show(f"Profile {setup.profile.name}: {setup.why_this_profile}.", *notes)
    show("", f"Command, for vLLM {setup.installation.version or launch.release}:", f"  {launch.as_typed}")
    show("", fit.summary, *indented(of_the_fit(fit).fix_lines))
    show_known_faults(prevention.met)
    if upgrade:
        show("", f"Compared with vLLM {upgrade.from_version}:", *indented(upgrade.lines))
    elif setup.given.vllm_version:
        show("", "No other version is compared. To preview an upgrade, give the running --port or --name.")
    show("", "Settings:")
    for each in _settings(launch):
        show(f"  {each.setting}  [{each.origin}]", *indented(indented([each.reason, each.source])))
    show("", streams, what_a_stop_cuts(launch))
    if in_force or left_out:
        show(
            "",
            f"Learned remedies, under --probation {setup.options.probation:g}:",
            *(f"  {each}: {standing(each)}" for each in in_force),
        )
        show(
            *(f"  {name}: left out after its probation; it comes back if its fault does" for name in left_out)
        )
    if not setup.options.may.change_the_launch:
        show("", "Under --observe the remedies are only named in incidents, and none is taken.")
    show(
        "", "After a failure, its cause picks from these remedies:" if options else "No remedy is permitted."
    )
    for fallback in options:
        show(*indented(_described(fallback, measured.get(fallback.name))))


def _settings(launch: Launch) -> Iterator[Setting]:
    written = {name: arguments.typed(name, value) for name, value in launch.flags.items()} | {
        name: f"unset {name}" if value is None else f"{name}={shlex.quote(value)}"
        for name, value in launch.env.items()
    }
    for name, text in written.items():
        for origin in launch.origins[name]:
            yield Setting(text, *origin)


def _described(fallback: Fallback, measured: Measurement | None) -> list[str]:
    cost = f"cost: {fallback.cost}" + (
        "; the model is compiled afresh" if fallback.loses_compile_cache else ""
    )
    cost += f"; {measured}" if measured else ""
    return [
        f"{fallback.name}: {' '.join(fallback.changes)}",
        *indented([f"for {', '.join(fallback.categories)}", cost]),
    ]
