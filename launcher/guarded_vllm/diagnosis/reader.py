"""Read a log in chunks of any size, in flat memory, and keep what explains its runs."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, count
from operator import not_

from guarded_vllm.diagnosis.catalogue import MATCHED_LENGTH, Catalogue, Marker, Signature, markers
from guarded_vllm.diagnosis.lines import LONGEST, Line, unwrapped
from guarded_vllm.diagnosis.run import FatalStep, Finding, Run
from guarded_vllm.hardware.devices import Card
from guarded_vllm.launch.launch import Launch
from guarded_vllm.launch.profiles import Profile

LONGEST_PENDING = 256 << 10
STANDBYS_LABEL = b"[guarded-vllm standby] "
_ROUTINE = re.compile(rb'INFO(?: \d|: |",)|DEBUG \d').search
_FRAME = re.compile(r"""File "?([^",]{1,300})"?, line \d+(?:, in (\S+))?""")
_RAISED = re.compile(r"(?<= )[\w.]{1,100}(?:Error|Exception): ")
_OWN_LINE = re.compile(r'guarded-vllm: |\{"guard": "guarded-vllm"')
_OWN_VERDICT = re.compile(r"vLLM (?:seems to have )?failed (?:after|while) [^:]{1,60}: \w+ \(([\w-]+)\)")
_HARMLESS_LEVELS = ("DEBUG", "INFO", "WARNING")
_WRAPPED_LINES = 3
_QUOTED_LINES = 30
_LAST_LINES = 60
_MOST_CACHE_FOLDERS = 16


@dataclass
class _Traceback:
    heading: str = ""
    frames: deque[str] = field(default_factory=lambda: deque(maxlen=150))
    last_line: int = -1000


class LogReader:
    """With a `launch`, the log is one attempt of the guard's, whose streams arrive in no fixed order."""

    def __init__(
        self, catalogue: Catalogue, launch: Launch | None = None, profile: Profile | None = None
    ) -> None:
        """For any other log, a `profile` says which platform and card it comes from."""
        self._new_run = partial(
            Run,
            launch,
            platform=profile.platform if profile else None,
            card=profile.card if profile else Card(),
        )
        self.run = self._new_run()
        self.lines_read = 0
        self._catalogue = catalogue
        self._live = launch is not None
        self._known = markers()
        self._asking = [each for each in catalogue.signatures if each.word]
        self._words = {each.word.encode() for each in self._known.markers} | {
            each.word.encode() for each in self._asking
        }
        if not self._live:  # A collector may put a level of its own before every line.
            self._words |= {b"ERROR ", b"Error", b'File "'}
        self._last_answer = 0
        self._pending: dict[int, bytes] = {}
        self._tracebacks: dict[tuple[int, str, str], _Traceback] = defaultdict(_Traceback)
        self._ended: list[Run] = []
        self._signs_of_life = 0
        self._last_warning = (0, "")

    def runs(self, chunks: Iterable[bytes]) -> Iterator[Run]:
        for chunk in chunks:
            self.feed(chunk)
            yield from self._ended
            self._ended.clear()
        self.feed(b"\n")
        self.run.ends_after = max(self._last_answer, self.lines_read - _LAST_LINES)
        yield from (*self._ended, self.run)

    def feed(self, chunk: bytes, stream: int = 0) -> bytes:
        """Returns the lines that this chunk completed."""
        data = self._pending.get(stream, b"") + chunk
        *lines, rest = data.split(b"\n")
        completed = data[: len(data) - len(rest)]
        if len(rest) > LONGEST_PENDING:
            redrawn, _, rest = rest.rpartition(b"\r")
            self._read(redrawn, self.lines_read + len(lines) + 1, stream)
            rest = rest[:LONGEST]
        self._pending[stream] = rest
        for index in self._notable(completed, lines):
            self._read(lines[index], self.lines_read + index + 1, stream)
        if not self._live and (answered := completed.rfind(b'" 200')) >= 0:
            self._last_answer = self.lines_read + completed.count(b"\n", 0, answered) + 1
        self.lines_read += len(lines)
        return completed

    def forget(self, up_to_line: int) -> None:
        """The engine was seen to work after these lines, so none of them was fatal."""
        self.run.findings = [finding for finding in self.run.findings if finding.line > up_to_line]
        self.run.stopping = False
        self.run.last_words_at *= self.run.last_words_at > up_to_line
        self.run.fatal_step = self.run.fatal_step if self.run.findings else None

    def _notable(self, data: bytes, lines: list[bytes]) -> list[int]:
        """Most lines are routine. This skips them without running any Python for each."""
        notable = set(compress(count(), map(not_, map(_ROUTINE, lines))))
        for word in self._words:
            # Throughput lines are common, and matter only as proof that an alarm was false.
            if (notable or self.run.findings or b"throughput" not in word) and word in data:
                notable.update([index for index, line in enumerate(lines) if word in line])
        return sorted(notable)

    def _read(self, raw: bytes, number: int, stream: int) -> None:
        if not self._live and STANDBYS_LABEL in raw[:300]:
            return
        for line in unwrapped(raw, pasted=not self._live):
            if not line.text:
                continue
            if _OWN_LINE.match(line.text):
                self._note_own_verdict(line.text, number)
                continue
            if (
                self._live
                and line.source == "dump_input.py"
                and line.text.startswith("Dumping scheduler output")
            ):
                self._note_fatal_step(raw.decode(errors="replace"))
            if marker := self._marker_in(line):
                self._mark(marker, line, number)
            elif not self.run.stopping:
                self._examine(line, number, stream)

    def _marker_in(self, line: Line) -> Marker | None:
        # An error can quote a client, raw newlines and all.
        if line.level != "ERROR" or line.source.startswith(("dump_input", "json")):
            for each in self._known.markers:
                if each.word in line.text and each.pattern.match(line.text):
                    return each
        return None

    def _note_own_verdict(self, text: str, number: int) -> None:
        """vLLM logs nothing of a hang, but the guard's own line in that log names it."""
        if not self._live and (found := _OWN_VERDICT.search(text)):
            seen = (each for each in self._catalogue.signatures if each.name == found[1] and not each.pattern)
            if signature := next(seen, None):
                self.run.note(Finding(signature, number, found[0], confirms=True))

    def _note_fatal_step(self, dump: str) -> None:
        if scheduled := self._known.scheduled_requests.findall(dump):
            running = tuple(each.rpartition(":")[0].strip(" '\"") for each in scheduled[-1].split(","))
            self.run.fatal_step = self.run.fatal_step or FatalStep(
                tuple(self._known.new_requests.findall(dump)), running
            )

    def _mark(self, marker: Marker, line: Line, number: int) -> None:
        run = self.run
        if marker.means == "begins" and not self._live and (run.served or run.stopping or run.diagnosis()):
            self._ended.append(run)
            self.run = run = self._new_run()
        if "torch_compile_cache" in line.text and len(run.cache_folders) < _MOST_CACHE_FOLDERS:
            run.cache_folders.update(self._known.cache_folder.findall(line.text))
        match marker.means:
            case "begins" | "describes":
                run.learn_from(line.text)
            case "busy" | "done":
                run.busy_with = marker.phase
            case "phase" if not (self._live and marker.only_pasted):
                run.stage = marker.phase
                run.has_captured_graphs |= marker.phase == "capturing graphs"
            case "ready" if not run.served:
                run.served = True
                if not self._live:
                    self.forget(number)
            case "progress" if run.findings and not self._live:
                # The first figure after a fault still counts the tokens from before it.
                self._signs_of_life += 1
                if self._signs_of_life >= 2:
                    self.forget(number)
            case "signalled" | "closing" if marker.means == "signalled" or not self._live:
                if run.diagnosis() is None:
                    run.stopping = True
                    run.findings = []

    def _examine(self, line: Line, number: int, stream: int) -> None:
        text = line.text[:MATCHED_LENGTH]
        if line.level in _HARMLESS_LEVELS:
            self._last_warning = (number, text[:200])
            # Only a signature that asks for them by its `word` sees these lines.
            if asking := [each for each in self._asking if each.word in text]:
                self._note(
                    [each for each in asking if each.pattern and each.pattern.search(text)],
                    line,
                    number,
                    "",
                    "",
                )
            return
        if not line.source and self._known.last_words.match(text):
            self.run.last_words_at = number
        if len(self._tracebacks) > 256:
            self._tracebacks.clear()
        traceback = self._tracebacks[stream, line.process, line.source]
        if number - traceback.last_line > 200:
            traceback.frames.clear()
        if text.startswith("Traceback (most"):
            traceback.frames.clear()
            return
        if frame := _FRAME.match(text):
            traceback.frames.append(f"{frame[1]}:{frame[2]}")
            traceback.last_line = number
            # A paste that lost its line breaks has the whole traceback here.
            if self._live or not (raised := _RAISED.search(line.text, frame.end())):
                return
            traceback.frames.extend(
                f"{each[1]}:{each[2]}" for each in _FRAME.finditer(line.text, frame.end())
            )
            line = line._replace(text=(text := line.text[raised.start() :][:MATCHED_LENGTH]))
        for finding in self.run.findings[-2:]:
            if 0 < number - finding.line <= _WRAPPED_LINES:
                finding.following = f"{finding.following} {text}"[:MATCHED_LENGTH]
        if matches := self._catalogue.matching(text):
            frames = " ".join(traceback.frames or self._frames_without_a_prefix(number))
            if self._belongs_to_a_request(line, frames, number - traceback.last_line):
                matches = [
                    each for each in matches if each.confirms and each.pattern and each.pattern.match(text)
                ]
            self._note(matches, line, number, frames, traceback.heading or self._quoted_by(line, number))
            if any(each.confirms for each in matches):
                traceback.heading = text[:200]
        elif line.source and number - traceback.last_line > 4:
            traceback.heading = text[:200]

    def _frames_without_a_prefix(self, number: int) -> Iterable[str]:
        """A paste can lose the prefixes of the frames, and keep that of the exception."""
        bare = self._tracebacks[0, "", ""]
        return bare.frames if not self._live and number - bare.last_line <= 2 * _WRAPPED_LINES else ()

    def _quoted_by(self, line: Line, number: int) -> str:
        """A paste can lose the prefixes of the traceback that a warning quotes."""
        warned_at, warning = self._last_warning
        return "" if self._live or line.source or number - warned_at > _QUOTED_LINES else warning

    def _belongs_to_a_request(self, line: Line, frames: str, lines_since_frame: int) -> bool:
        logged_by_the_server = (
            line.source and self.run.served and line.process.lower().startswith("apiserver")
        )
        in_a_handler = lines_since_frame < 20 and self._known.request_frames.search(frames)
        return bool(logged_by_the_server or in_a_handler or self._known.request_sources.search(line.source))

    def _note(self, matches: list[Signature], line: Line, number: int, frames: str, heading: str) -> None:
        context = f"{heading} <{line.source or line.process}> {frames}"
        in_context = (each for each in matches if not each.context or each.context.search(context))
        signature = next(
            (each for each in in_context if self.run.meets_the_condition_of(each, line.text)), None
        )
        if signature and signature.category != "none":
            confirms = any(each.confirms for each in matches)
            is_a_server = line.process.lower().startswith("apiserver")
            by_engine = not is_a_server and bool(
                line.process or self._known.engine_sources.search(line.source)
            )
            self.run.note(
                Finding(
                    signature, number, line.text, line.process, frames, confirms, by_engine, bool(line.source)
                )
            )
            self._signs_of_life = 0
