"""The remedies that --remedy names. They hold for as long as the option is given."""

import math
from contextlib import suppress
from dataclasses import replace

from guarded_vllm.diagnosis.diagnosis import Diagnosis
from guarded_vllm.errors import GuardError
from guarded_vllm.launch.options import Options
from guarded_vllm.recovery.candidates import RecoveryContext
from guarded_vllm.recovery.history import AppliedRemedy, History
from guarded_vllm.recovery.remedies import RemedyBook, Step

GIVEN = Diagnosis("none", "given", "The operator gave it with --remedy.")


def given_steps(options: Options, book: RemedyBook) -> list[Step]:
    if options.remedy and not options.may.change_the_launch:
        raise GuardError("--remedy changes the launch, which --observe forbids. Leave one of them out.")
    steps = (_step(each, options, book) for each in options.remedy)
    return list({each.name: each for each in steps}.values())  # The command line's number comes last.


def with_the_given(history: History, context: RecoveryContext) -> History:
    """One that this instance has learned too is confirmed by that, and stays learned under its own cause."""
    steps = [context.step(each.name, each.number) for each in given_steps(context.options, context.book)]
    names = [each.name for each in steps]
    learned = [replace(each, confirmed=True) if each.step in steps else each for each in history.taken]
    added = [
        AppliedRemedy(each, GIVEN, 0, confirmed=True)
        for each in steps
        if each not in history.steps and not obstacle_to(each, context)
    ]
    return replace(history.forgetting_left_out(*names), taken=(*learned, *added))


def obstacle_to(step: Step, context: RecoveryContext) -> str | None:
    if context.is_refused_by_vllm(step.name):
        return "vLLM would refuse it with these arguments"
    return None if context.book.would_matter(step, context.launch) else "it would change nothing here"


def _step(text: str, options: Options, book: RemedyBook) -> Step:
    name, has_a_number, number = text.partition("=")
    book.require([name], "--remedy")
    if name in options.deny:
        raise GuardError(f"Both --remedy and --deny name {name}. Leave one of them out.")
    if not book[name].computed:
        if has_a_number:
            raise GuardError(f"--remedy: {name} takes no number. Give its name alone.")
        return Step(name)
    with suppress(ValueError):
        if 0 < float(number) < math.inf:
            return Step(name, float(number))
    raise GuardError(f"--remedy: {name} needs the value for --{book[name].sets}. Give it as {name}=NUMBER.")
