import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from guarded_vllm.cli.output import indented, show
from guarded_vllm.cli.parameters import AsJson, taking
from guarded_vllm.diagnosis.catalogue import Catalogue, user_signatures
from guarded_vllm.diagnosis.diagnosis import Diagnosis
from guarded_vllm.diagnosis.reader import LogReader
from guarded_vllm.errors import GuardError
from guarded_vllm.launch.options import Options
from guarded_vllm.launch.profiles import Profile, load_profile
from guarded_vllm.recovery.fallbacks import Advice, Fallback
from guarded_vllm.recovery.remedies import RemedyBook
from guarded_vllm.redaction import masked

CHUNK = 256 << 10
DiagnosedRun = tuple[Diagnosis, str | None, list[Fallback]]
"""The cause, vLLM's version, and what to try."""


@taking("profile", "vllm_version")
def command(
    given: Options,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A log of vLLM, or - for stdin.")],
    as_json: AsJson = False,
) -> None:
    """Name the cause and the remedy of each failure in a vLLM log."""
    chunks = _chunks(file)
    first = next(chunks, b"")
    profile = load_profile(given.profile) if given.profile else Profile({})
    failures = _failures(chain([first], chunks), profile, given.vllm_version)
    (_show_json if as_json else _show_text)(failures, _why_none(first))


def _chunks(file: str) -> Iterator[bytes]:
    try:
        with sys.stdin.buffer if file == "-" else Path(file).open("rb") as log:
            yield from iter(partial(log.read, CHUNK), b"")
    except OSError as error:
        raise GuardError(f"Cannot read {file}: {error.strerror}. Give a log file, or - for stdin.") from None


def _failures(chunks: Iterator[bytes], profile: Profile, version: str | None) -> Iterator[DiagnosedRun]:
    book = RemedyBook(profile)
    reader = LogReader(Catalogue(user_signatures(profile.entries("signatures")).values()), profile=profile)

    def each() -> Iterator[DiagnosedRun]:
        advice = Advice(book)
        for run in reader.runs(chunks):
            if cause := run.diagnosis():
                run.version = version or run.version
                yield (
                    replace(cause, evidence=masked(cause.evidence or "")),
                    run.version,
                    advice.to(cause, run),
                )

    return each()  # A wrong profile is refused before anything is printed.


def _why_none(beginning: bytes) -> str:
    if not beginning.strip():
        return "The log is empty. vLLM logs its errors to stdout, so capture both streams."
    if b"\0" in beginning.strip(b"\0"):
        return "This is not a text log. If it is compressed or UTF-16, pipe it in through zcat or iconv."
    return "The log shows nothing fatal."


def _show_text(failures: Iterator[DiagnosedRun], why_none: str) -> None:
    number = 0
    for number, (cause, version, remedies) in enumerate(failures, 1):
        show(*([""] if number > 1 else []), f"Failure {number}: {cause.category} ({cause.signature})")
        show(*indented([cause.explanation, f"Line {cause.line}: {cause.evidence}", cause.advice]))
        if remedies:
            which = f"vLLM {version}" if version else "the newest vLLM, since the log names no version"
            show(f"  The guard would try these in this order, for {which}:")
        for each in remedies:
            seen = "; clients can see it" if each.needs_allow else ""
            show(f"    {each.name}: {' '.join(each.changes)}  (cost: {each.cost}{seen})")
    if not number:
        show(why_none)


def _show_json(failures: Iterator[DiagnosedRun], why_none: str) -> None:
    """Written as it is found, since a crash loop's log holds any number of failures."""
    last = _fields(Diagnosis("none", "", why_none), None, []) | {"signature": None}
    print('{"failures": [', end="")
    for number, failure in enumerate(failures):
        last = _fields(*failure)
        print(",\n" if number else "\n", json.dumps(last), end="")
    print("],\n", json.dumps(last).removeprefix("{"))


def _fields(cause: Diagnosis, version: str | None, remedies: list[Fallback]) -> dict[str, object]:
    shown = ("category", "signature", "explanation", "advice", "evidence", "line")
    return {name: getattr(cause, name) for name in shown} | {
        "vllm_version": version,
        "remedies": [asdict(each) for each in remedies],
    }
