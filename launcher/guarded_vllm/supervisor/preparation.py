"""Check a launch: the first one, after clearing what a killed guard left, and that of each reload."""

import asyncio
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from guarded_vllm.diagnosis.catalogue import markers, shipped_signatures
from guarded_vllm.errors import GuardError
from guarded_vllm.gateway.tls import Tls
from guarded_vllm.hardware.devices import Platform
from guarded_vllm.hardware.survey import survey
from guarded_vllm.hardware.vendors import vendor_of, visible
from guarded_vllm.launch.checks import CheckResults, run_checks
from guarded_vllm.launch.checks.model import of_the_fit
from guarded_vllm.launch.checks.verdict import Check
from guarded_vllm.launch.endpoint import Endpoint, speaks_http
from guarded_vllm.launch.facts import defaults, facts
from guarded_vllm.launch.options import Options, is_fixed
from guarded_vllm.launch.resolution import Setup, empty_flags, resolve
from guarded_vllm.lifecycle.events import CheckedSetup
from guarded_vllm.process import files
from guarded_vllm.recovery.candidates import RecoveryContext
from guarded_vllm.recovery.given import given_steps, obstacle_to
from guarded_vllm.recovery.prevention import prevented
from guarded_vllm.recovery.validation import checked_book
from guarded_vllm.reporting.wording import Message, check_warning, note, warning
from guarded_vllm.state.instance_files import InstanceFiles
from guarded_vllm.state.schemas import Leftovers
from guarded_vllm.waiting import in_thread

PREDECESSOR_GRACE = 2.0
# vllm/preload/protocol.py, hash_checkpoint
_WEIGHTS_FROM_THE_DAEMON = Check(
    "weights",
    "warning",
    "Under --load-format ipc_cache the weights come from `vllm preload`, which cannot tell a fine-tune "
    "from another checkpoint of the same shape. This reload keeps the weights that the daemon has.",
    "To serve other weights, start the daemon again with them first, or reload with --load-format auto.",
)


async def first_launch(setup: Setup, stored: InstanceFiles, say: Callable[[Message], None]) -> CheckedSetup:
    say(note(f"Profile {setup.profile.name}: {setup.why_this_profile}."))
    for each in setup.notes:
        say(warning(each))
    if await clear_leftovers(stored, setup.launch.platform, say) and setup.machine.devices:
        machine = await in_thread(survey, setup.launch.platform)
        setup = replace(setup, machine=visible(machine, setup.launch.environment))
    results = await in_thread(run_checks, setup) if setup.options.checks else CheckResults([])
    # Later, pure code needs these and may not open a file.
    await in_thread(lambda: (facts(), defaults(), markers(), shipped_signatures()))
    checked, results = await in_thread(_judged, setup, results)
    for check in checked.warnings:
        say(check_warning(check))
    return _unless_refused(checked, results)


def reloaded_launch(old: Setup, words: Sequence[str], running: Collection[int]) -> CheckedSetup:
    """Read the launch again, and check it beside the `running` processes. This call can block."""
    new = resolve(old.given, old.words, os.environ, old.reload_lines_after(words))
    new.require_vllm()
    if changed := ", ".join(_fixed_settings_that_differ(old, new)):
        raise GuardError(f"A reload cannot change {changed}. Restart the guard for that.")
    checked_book(new)  # A mistake in the profile need not wait for vLLM's imports.
    results = CheckResults([])
    if new.options.checks:
        results = run_checks(new, running, str(Endpoint.of(old.launch)), is_thorough=True)
    if new.launch.text("load-format") == "ipc_cache":
        results.checks.append(_WEIGHTS_FROM_THE_DAEMON)
    results.checks.extend(_emptied_flags(old, words))
    # The first survey saw the cards without our own engine on them.
    return _unless_refused(*_judged(replace(new, machine=old.machine), results))


def _emptied_flags(old: Setup, words: Sequence[str]) -> Iterator[Check]:
    """A `--flag=` that takes nothing back gives vLLM an empty value, which is seldom what was meant."""
    taken_back = old.taken_back_by(words)
    for word, name in empty_flags(words, old.launch.vocabulary).items():
        if word in taken_back:
            continue
        if name == "api-key":
            raise GuardError(
                f"No earlier reload gave --api-key, so `{word}` would open the server to anyone. "
                "If that is meant, write `--api-key ''`."
            )
        yield Check(
            "arguments",
            "warning",
            f"`{word}` sets an empty value. It takes back only a whole flag that an earlier reload gave.",
            "To remove an argument of `up`, restart the guard without it.",
        )


def _judged(setup: Setup, results: CheckResults) -> tuple[CheckedSetup, CheckResults]:
    """Add the known faults and the fit to the results."""
    prevention = prevented(setup)
    fit = [of_the_fit(prevention.fit)] if setup.options.checks else []
    results = CheckResults(
        [*results.checks, *prevention.checks, *fit, *_of_given_remedies(prevention.context)]
    )
    shown = ("warning",) if setup.options.may.refuse_a_launch else ("warning", "failure")
    warnings = tuple(each for each in results.checks if each.verdict in shown or each.remedy)
    return CheckedSetup(setup, prevention, warnings), results


def _of_given_remedies(context: RecoveryContext) -> Iterator[Check]:
    for step in given_steps(context.options, context.book):
        if obstacle := obstacle_to(step, context):
            yield Check("remedy", "warning", f"--remedy {step.name} is skipped, because {obstacle}.")


def _unless_refused(checked: CheckedSetup, results: CheckResults) -> CheckedSetup:
    if results.exit_code and checked.setup.options.may.refuse_a_launch:
        raise GuardError(
            "A check before launch failed; --no-checks skips them.", results.exit_code, results.failures
        )
    return checked


def _fixed_settings_that_differ(old: Setup, new: Setup) -> Iterator[str]:
    for name in Options.model_fields:
        if is_fixed(name) and getattr(old.options, name) != getattr(new.options, name):
            yield f"--{name.replace('_', '-')}"
    if len({(Endpoint.of(each.launch), speaks_http(each.launch)) for each in (old, new)}) > 1:
        yield "the address or its protocol"
    elif old.options.gateway and Tls.of(old.launch) != Tls.of(new.launch):
        yield "the gateway's --ssl-* files"
    if [each.id for each in old.machine.devices] != [each.id for each in new.machine.devices]:
        yield "which cards are visible"
    if new.launch.has_unseen_workers and not new.launch.uses_ray:
        yield "the number of nodes"


async def clear_leftovers(stored: InstanceFiles, platform: Platform, say: Callable[[Message], None]) -> bool:
    """End what a killed guard left. Return True if any of its processes were still running."""
    records = [stored.gateway(), *await in_thread(stored.all_processes)]
    recorded = [left for record in records if (left := await in_thread(record.load))]
    grace = max(PREDECESSOR_GRACE, vendor_of(platform).kill_grace)
    found = False
    for left in (*recorded, Leftovers(stored.mark)):  # On a full disk, an engine has no record.
        tree = left.tree()
        members = await in_thread(tree.members)
        unrecorded = await in_thread(left.shared_memory_of, members)
        if members:
            say(note(f"Ending {len(members)} processes that the last guard of this name left behind."))
            await tree.end(grace, asyncio.Event())
        await in_thread(files.remove, {*left.files, *unrecorded})
        found |= bool(members)
    for record in records:
        await in_thread(record.remove)
    return found
