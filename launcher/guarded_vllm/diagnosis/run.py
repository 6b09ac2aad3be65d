"""One run of vLLM as its log shows it, and the diagnosis that follows."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, get_args

from packaging.version import InvalidVersion, Version

from guarded_vllm.diagnosis.catalogue import RANKS, Catalogue, Signature, markers
from guarded_vllm.diagnosis.diagnosis import Diagnosis
from guarded_vllm.hardware.devices import Card, Platform
from guarded_vllm.launch.arguments import from_mapping
from guarded_vllm.launch.conditions import ALWAYS
from guarded_vllm.launch.evaluation import holds
from guarded_vllm.launch.installation import Installation
from guarded_vllm.launch.launch import Launch, Origin
from guarded_vllm.launch.model import Model

MOST_FINDINGS = 200
LONGEST_EVIDENCE = 600
PROBABLY_KILLED = "A process of vLLM ended without a word, as it does after a signal from outside."
ADVICE_FOR_A_FIXED_CACHE = (
    "Raise --kv-cache-memory-bytes, which fixes the size of the cache, or leave it out. "
    "A lower --max-model-len needs less."
)
_SAME_TRACEBACK = 300  # lines


@dataclass
class Finding:
    signature: Signature
    line: int
    text: str
    process: str = ""
    frames: str = ""
    confirms: bool = False
    by_engine: bool = False
    """A worker or the engine core wrote it, so it is no client's text."""
    is_logged: bool = False
    """A logger wrote it, so vLLM caught it, and may have gone on."""
    following: str = ""
    """The next few lines, since a pasted message is often wrapped."""


class Observation(NamedTuple):
    """What the guard saw for itself: the name of a signature, and the evidence in words."""

    signature: str
    evidence: str
    exit_signal: int | None = None
    activity: tuple[str, ...] = ()
    """What each process was doing."""
    silence: Literal["", "still", "unseen"] = ""
    """A start made no progress and did not spin, or has workers that the guard cannot see."""
    silent_for: float = 0


class FatalStep(NamedTuple):
    """vLLM's crash dump names these requests, by its own ids."""

    new: tuple[str, ...]
    running: tuple[str, ...]


@dataclass
class Run:
    known_launch: Launch | None = None
    """The guard knows the launch of its own engines. Of any other run, the log shows a part."""
    version: str | None = None
    platform: str | None = None
    card: Card = field(default_factory=Card)
    architecture: str = ""
    has_captured_graphs: bool = False
    flags: dict[str, str] = field(default_factory=dict)
    in_use: set[str] = field(default_factory=set)
    cache_folders: set[str] = field(default_factory=set)
    stage: str = "importing"
    served: bool = False
    stopping: bool = False
    busy_with: str = ""
    last_words_at: int = 0
    fatal_step: FatalStep | None = None
    findings: list[Finding] = field(default_factory=list)
    shows_arguments: bool = False
    ends_after: int | None = None
    """In the last run of a log, no sign of life follows this line."""

    def launch(self, error: str = "") -> Launch:
        """Where the log lacks the start-up lines, the words of an error may show the platform."""
        if self.known_launch:
            return self.known_launch
        worded = (name for name, words in markers().platform_words.items() if words.search(error))
        named = next(worded, self.platform)
        platform: Platform = next((each for each in get_args(Platform) if each == named), "cuda")
        model = Model({"architectures": [self.architecture]} if self.architecture else {}, is_partial=True)
        launch = Launch(_release(self.version), platform, card=self.card, model=model)
        switches = {"True": True, "False": False}
        flags = from_mapping(
            {name: switches.get(each, each) for name, each in self.flags.items()}, launch.vocabulary
        )
        return launch.with_flags(flags, Origin("the log"))

    def meets_the_condition_of(self, signature: Signature, error: str = "") -> bool:
        return signature.when is ALWAYS or bool(holds(signature.when, self.launch(error)))

    @property
    def declared_dead(self) -> bool:
        """vLLM has said in its own words that an engine or a worker failed."""
        return any(finding.confirms for finding in self.findings)

    @property
    def is_alarming(self) -> bool:
        """Tell whether a finding is worth a check now. What ranks lower is common on a healthy server."""
        return any(map(_is_alarming, self.findings))

    @property
    def engine_raised_alarm(self) -> bool:
        return any(each.by_engine and _is_alarming(each) for each in self.findings)

    def note(self, finding: Finding) -> None:
        repeated = sum(earlier.signature is finding.signature for earlier in self.findings)
        if repeated < 8 and len(self.findings) < MOST_FINDINGS:
            self.findings.append(finding)

    def learn_from(self, text: str) -> None:
        known = markers()
        self.shows_arguments |= text.startswith(("non-default args", "args: Namespace"))
        if found := known.version.search(text):
            self.version = found[1].rstrip(".")
        if found := known.platform.search(text):
            self.platform = found[1]
        if found := known.architecture.search(text):
            self.architecture = found[1]
        self.flags |= {
            flag: found[1] for flag, pattern in known.flags.items() if (found := pattern.search(text))
        }
        self.in_use |= {remedy for remedy, pattern in known.in_use.items() if pattern.search(text)}

    def diagnosis(self) -> Diagnosis | None:
        """Judge by the log alone. Return None where it shows nothing fatal."""
        cause = self._cause(dead=self.declared_dead) or self._last_exception()
        if cause is None:
            return None
        if cause.signature.rank == "echo" and (lost_peer := self._lost_peer()):
            return replace(self._described(lost_peer), category="collective", only_these=True)
        return self._described(cause)

    def _last_exception(self) -> Finding | None:
        """A log that ends in an exception is not healthy, even if no signature knows that one."""
        last = [
            each
            for each in self.findings
            if self.ends_after is not None
            and each.line > self.ends_after
            and not (each.is_logged and each.following)
        ]
        return min(
            (each for each in last if each.signature.rank in ("stray", "echo")), key=_rank, default=None
        )

    def _lost_peer(self) -> Finding | None:
        """Where no process here has died, the failed connection is all that this log can tell."""
        if any(markers().local_death.search(each.text) for each in self.findings):
            return None
        return next((each for each in self.findings if each.signature.name == "peer-disconnected"), None)

    def explained(self, seen: Observation, catalogue: Catalogue) -> Diagnosis:
        """Explain a run that is known to have failed. The log wins where it says more than the guard saw."""
        by_signal = (
            each
            for each in catalogue.signatures
            if seen.exit_signal in each.signals and self.meets_the_condition_of(each)
        )
        own = Finding(next(by_signal, None) or catalogue.named(seen.signature), 0, seen.evidence)
        is_a_kill = own.signature.from_outside or (seen.signature == "died" and self._was_killed())
        relevant = [each for each in self.findings if not (is_a_kill and self._was_survivable(each))]
        cause = replace(self, findings=relevant)._cause(dead=True)
        if cause and own.signature.rank != "cause" and _rank(cause) <= _rank(own):
            found = self._described((cause.signature.rank == "echo" and self._lost_peer()) or cause)
        else:
            found = replace(self._described(own), line=None)
        if seen.silence and found.category == "hang":  # The signature's own remedies are for a spin.
            return replace(
                found, remedies=(), only_these=seen.silence == "unseen", passing=seen.silence == "unseen"
            )
        if found.category == "unexplained" and not found.from_outside and self._was_killed():
            return replace(found, from_outside=True, explanation=PROBABLY_KILLED)
        return found

    def _was_survivable(self, finding: Finding) -> bool:
        """Beside a kill, an exception of a background thread, or a stray one in service, explains nothing."""
        is_unspecific = finding.signature.category in ("engine_bug", "config") and not finding.confirms
        is_a_threads = bool(markers().thread_frames.search(finding.frames))
        return is_unspecific and (is_a_threads or (self.served and finding.signature.rank == "stray"))

    def _was_killed(self) -> bool:
        """vLLM seldom says which signal ended one of its processes, so this goes by their silence."""
        texts = [finding.text for finding in self.findings]
        known = markers()
        death = next((index for index, text in enumerate(texts) if known.local_death.search(text)), None)
        own_errors = (
            text
            for text in texts[:death]
            if known.no_kill.search(text) and (death is None or text.startswith("Worker"))
        )
        return self.stopping or (self.declared_dead and not self.last_words_at and not any(own_errors))

    def _cause(self, *, dead: bool) -> Finding | None:
        cause = None
        for finding in self.findings:
            if (dead or self._fatal_by_itself(finding.signature)) and (
                cause is None or _deeper(finding, cause)
            ):
                cause = finding
        return cause

    def _fatal_by_itself(self, signature: Signature) -> bool:
        seen = sum(finding.signature is signature for finding in self.findings)
        return signature.rank not in ("stray", "echo") and seen >= signature.repeats

    def _described(self, cause: Finding) -> Diagnosis:
        signature = cause.signature
        if (
            signature.name == "device-out-of-memory"
            and self.stage == "loading the weights"
            and not self.served
        ):
            signature = Catalogue().named("out-of-memory-while-loading")
        suspects = [remedy for remedy, frame in markers().suspects.items() if frame.search(cause.frames)]
        matches = filter(
            None, (pattern.search(cause.text + cause.following) for pattern in signature.numbers)
        )
        return Diagnosis(
            signature.category,
            signature.name,
            signature.explanation,
            self._advice_for(signature),
            evidence=(cause.text + cause.following if signature.continues else cause.text)[:LONGEST_EVIDENCE],
            line=cause.line,
            names=tuple(dict.fromkeys([*signature.names, *suspects])),
            remedies=signature.remedies,
            only_these=signature.only_these,
            passing=signature.passing,
            numbers={name: _number(text) for found in matches for name, text in found.groupdict().items()},
            in_use=tuple(sorted(self.in_use)),
            from_outside=signature.from_outside,
            cache_folders=self._cache_folders_of(cause) if signature.category == "compile" else (),
        )

    def _advice_for(self, signature: Signature) -> str:
        """With a cache of fixed size, vLLM ignores the share of memory."""
        is_about_its_size = signature.name in ("context-does-not-fit", "no-room-for-cache")
        is_fixed = is_about_its_size and "kv-cache-memory-bytes" in self.launch().flags
        return ADVICE_FOR_A_FIXED_CACHE if is_fixed else signature.advice

    def _cache_folders_of(self, cause: Finding) -> tuple[str, ...]:
        named = markers().cache_folder.findall(f"{cause.frames} {cause.text}")
        return tuple(sorted({*named, *self.cache_folders}))


def _release(version: str | None) -> Version:
    try:
        return Installation(version=Version(version or "")).release
    except InvalidVersion:
        return Installation().release


def _deeper(later: Finding, earlier: Finding) -> bool:
    """The earliest of the most specific errors is the cause."""
    if (later.signature.rank, earlier.signature.rank) == ("broad", "exception"):
        # Only as the wrapper of that exception. Elsewhere it is a peer's reaction, or teardown.
        return later.process == earlier.process and later.line - earlier.line < _SAME_TRACEBACK
    return _rank(later) < _rank(earlier)


def _is_alarming(finding: Finding) -> bool:
    return finding.confirms or _rank(finding) <= RANKS.index("exception")


def _rank(finding: Finding) -> int:
    return RANKS.index(finding.signature.rank)


def _number(text: str | None) -> float:
    try:
        return min(float(text or 0), 1e15)
    except ValueError:
        return 0
