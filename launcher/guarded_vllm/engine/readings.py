"""Take readings of an engine that answers, and have health.py judge them."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from guarded_vllm.diagnosis.run import Observation
from guarded_vllm.engine.activity import Activity, Sample, engine_writes, of_rank
from guarded_vllm.engine.answers import LEAST_DRAFTS_IN_SERVICE, Answer, useless_speculation
from guarded_vllm.engine.client import EngineClient
from guarded_vllm.engine.counters import Counters, Speculation
from guarded_vllm.engine.health import Reading, StallDetector, longest_silent_prefill
from guarded_vllm.engine.log import EngineLog
from guarded_vllm.engine.resources import SCAN_TIMEOUT, EngineResources
from guarded_vllm.engine.shakedown import confirmed_garbage
from guarded_vllm.launch.evaluation import has_trait
from guarded_vllm.launch.facts import has_feature
from guarded_vllm.launch.launch import Launch
from guarded_vllm.launch.options import Options
from guarded_vllm.state.schemas import Rest
from guarded_vllm.waiting import first_of, in_thread, within

CHECK_SECONDS = 4.0
CHECK_ROUNDS = 3
LONGEST_TICK = 5.0
SCAN_EVERY = 30.0
T = TypeVar("T")
DEAD = Observation("died", "vLLM's /health says that the engine is dead, or it no longer listens.")


@dataclass
class _Rank:
    number: int | None
    """It is None where the engine is judged as a whole."""
    detector: StallDetector
    probe: asyncio.Task[bool] | None = None


class Readings:
    def __init__(
        self,
        launch: Launch,
        resources: EngineResources,
        log: EngineLog,
        client: EngineClient,
        options: Options,
        on_rest_changed: Callable[[Rest], None],
    ) -> None:
        self.seconds_per_prompt_token: float | None = None
        self._on_rest_changed = on_rest_changed
        self._rest: Rest = None
        self._launch = launch
        self._resources = resources
        self._log = log
        self._client = client
        self._options = options
        self._tick = min(LONGEST_TICK, self._options.stall_timeout / 10)
        self._tolerates_faults = launch.flags.get("enable-fault-tolerance") is True
        self._drain_ends: float | None = None
        self._last_sample: Sample | None = None
        self._busy_readings = 0
        self._scanned_at = time.monotonic()
        self._checking = asyncio.Lock()

    async def check(self) -> Observation | None:
        """Confirm or forget something that looked fatal. Only the engine's own words shorten a timeout."""
        async with self._checking:
            for _ in range(CHECK_ROUNDS):
                lines_before = self._log.lines_read
                is_credible = self._log.run.engine_raised_alarm
                if await self._client.is_dead(1):
                    return DEAD
                before = await self._total(1)
                sample = await self._sample()
                if await self._resting(before) or not (await self._client.work(timeout=CHECK_SECONDS)).failed:
                    break
                after = await self._total(1)
                if await self._client.is_dead(1):
                    return DEAD
                is_excused = (
                    self._tolerates_faults
                    or self._log.run.busy_with
                    or (await self._sample()).since(sample).is_compiling
                )
                # A server too loaded to show its counters is left to the stall timeout.
                if is_credible and not is_excused and before and after and not after.moved_since(before):
                    return Observation("died", "A one-token request failed while the counters stood still.")
            self._log.forget(lines_before)
            return None

    async def until_stalled(self, on_counters: Callable[[Counters], None] = lambda _: None) -> Observation:
        launch = self._launch
        size = self._launch.number("data-parallel-size") or 1
        separately = size > 1 and not has_trait("ranks-not-addressable", launch)
        numbers: list[int | None] = [*range(size)] if separately else [None]
        ranks = [
            _Rank(each, StallDetector(launch, self._options, self._tick, time.monotonic()))
            for each in numbers
        ]
        try:
            while True:
                if hang := await self._take_readings(ranks, on_counters):
                    return hang
                await asyncio.sleep(self._tick)
                if not self._draining() and await self._client.is_dead(self._tick):
                    return DEAD
        finally:
            for rank in ranks:
                if rank.probe:
                    rank.probe.cancel()

    async def until_failure(
        self, on_useless_speculation: Callable[[str], None], on_corrupted: Callable[[int], None]
    ) -> Observation:
        client = self._client
        last: Counters | None = None
        drafts = Speculation()
        is_judging = self._launch.drafts_with_a_model and client.judges_output

        def judge(counters: Counters) -> None:
            nonlocal last, drafts, is_judging
            if (corrupted := counters.corrupted_requests - (last.corrupted_requests if last else 0)) > 0:
                on_corrupted(int(corrupted))
            if last and not client.has_asked_for_nonsense:
                drafts = drafts.plus_the_rise(last.speculation, counters.speculation)
            client.has_asked_for_nonsense = False
            last = counters
            if is_judging and (figures := useless_speculation(drafts, LEAST_DRAFTS_IN_SERVICE)):
                is_judging = False
                on_useless_speculation(figures)

        return await first_of(self.until_stalled(judge), self._until_garbage())

    async def _take_readings(
        self, ranks: list[_Rank], on_counters: Callable[[Counters], None]
    ) -> Observation | None:
        lines_before = self._log.lines_read
        by_rank = await self._client.counters(self._tick)
        if by_rank and by_rank[None].progress:
            on_counters(by_rank[None])
        probe_is_overdue = any(rank.probe and not rank.probe.done() for rank in ranks)
        resting = await self._resting(by_rank[None] if by_rank else None, ask_anyway=probe_is_overdue)
        activity = await self._activity(ranks)
        busy_with = await self._vllms_word()
        prefill = longest_silent_prefill(
            self._launch, self._client.context or 0, self.seconds_per_prompt_token
        )
        judgements = []
        for rank in ranks:
            probe_worked = False
            if rank.probe and rank.probe.done():
                probe_worked = rank.probe.result()
                rank.probe = None
            counters = (
                await self._with_writes(by_rank.get(rank.number, by_rank[None]), rank.number)
                if by_rank
                else None
            )
            # An API server that does not answer may be the one that works, as on a huge upload.
            of_this_rank = partial(
                of_rank, self._resources.tree.last_seen, rank.number, with_servers=not by_rank
            )
            own = (await _from_proc(of_this_rank) if activity.by_pid else None) or []
            # The ranks of an MoE model step together, so all wait for one that compiles.
            excuse = busy_with or ("compiling" if activity.is_compiling and rank.number is not None else "")
            reading = Reading(
                counters, resting, probe_worked, excuse, activity.of(each.pid for each in own), prefill
            )
            judgements.append(judgement := rank.detector.judge(reading, time.monotonic()))
            if isinstance(judgement, Observation):
                where = "" if rank.number is None else f"Data-parallel rank {rank.number}: "
                return judgement._replace(evidence=where + judgement.evidence, activity=activity.described())
            if judgement == "probe" and rank.probe is None:
                rank.probe = asyncio.create_task(self._probe(rank.number, counters))
        # A profile that failed to be written never says that it has ended.
        self._busy_readings = (
            self._busy_readings + ("working" in judgements) if self._log.run.busy_with else 0
        )
        if self._busy_readings > 2:
            self._log.run.busy_with = ""
        if "working" in judgements and not self._log.run.is_alarming:
            self._log.forget(lines_before)
        return None

    async def _activity(self, ranks: list[_Rank]) -> Activity:
        """The processes are sampled only while progress is owed, so an idle engine costs little."""
        earlier = self._last_sample
        self._last_sample = None
        if any(rank.detector.is_owed_progress for rank in ranks):
            self._last_sample = await self._sample()
        if time.monotonic() - self._scanned_at >= SCAN_EVERY:
            self._scanned_at = time.monotonic()
            await self._resources.scan()
        return self._last_sample.since(earlier) if earlier and self._last_sample else Activity({})

    async def _sample(self) -> Sample:
        tree = self._resources.tree
        sample = await _from_proc(lambda: Sample.take(tree.members(), time.monotonic(), main_threads=True))
        return sample or Sample(time.monotonic(), {})

    async def _vllms_word(self) -> str:
        if self._tolerates_faults and await self._client.awaits_recovery(self._tick):
            return "waiting for its operator to recover it"
        return self._log.run.busy_with

    async def _until_garbage(self) -> Observation:
        """Garbage moves the counters too, so even a busy engine is asked now and then."""
        while True:
            await asyncio.sleep(2 * self._options.stall_timeout)
            if not self._client.judges_output or await self.is_resting():
                continue
            if garbage := await confirmed_garbage(self._client, await self._client.work()):
                return garbage

    async def _probe(self, rank: int | None, counters: Counters | None) -> bool:
        """Ask whether the engine works. A hang on the first step after idling shows in no counter."""
        has_requests = bool(counters and counters.has_requests)
        is_idle = bool(counters and counters.progress) and not has_requests
        if (verdict := await self._vllms_own_probe(rank, is_idle=is_idle)) is not None:
            return verdict
        if rank is None or (self._client.generates and has_feature("rank-header", self._launch.release)):
            answers = [await self._client.work(rank=rank)]
        else:
            # vLLM spreads these over the ranks. If this one has requests, only its counters can vouch for it.
            size = self._launch.number("data-parallel-size") or 1
            answers = await asyncio.gather(*(self._client.work() for _ in range(size)))
            if has_requests:
                return False
        return all(each.worked or (self._is_a_refusal(each) and not has_requests) for each in answers)

    async def _vllms_own_probe(self, rank: int | None, *, is_idle: bool) -> bool | None:
        """Return None where it proves nothing. With any request queued, a loop that only turns passes it."""
        launch = self._launch
        if not has_feature("health-generate", launch.release) or has_trait(
            "gets-its-weights-from-a-trainer", launch
        ):
            return None
        answer = await self._client.get(
            f"/health_generate?timeout_s={self._options.stall_timeout / 2:g}", None
        )
        if answer.field("reason") == "sleeping" or (answer.worked and is_idle):
            return True
        is_about_this_rank = rank is None or rank in (answer.field("engine_ranks") or ())
        lacks_the_probe = "does not implement" in str(answer.field("error"))
        return False if answer.failed and is_about_this_rank and not lacks_the_probe else None

    def _is_a_refusal(self, answer: Answer) -> bool:
        """A refusal never reached the engine. With no request waiting, it is all that can be known."""
        return answer.status is not None and not (answer.failed and self._client.has_worked)

    async def is_resting(self) -> bool:
        return await self._resting(await self._total(self._tick))

    async def _total(self, timeout: float) -> Counters | None:
        by_rank = await self._client.counters(timeout)
        return await self._with_writes(by_rank[None], None) if by_rank else None

    async def _with_writes(self, counters: Counters, rank: int | None) -> Counters:
        if counters.progress:
            return counters
        processes = self._resources.tree.last_seen
        writes = await _from_proc(lambda: engine_writes(of_rank(processes, rank, with_servers=False)))
        return counters._replace(writes=writes or 0)

    async def _resting(self, counters: Counters | None, *, ask_anyway: bool = False) -> bool:
        if self._draining() or self._client.is_rescaling:
            return True
        rest: Rest = (
            "asleep"
            if counters and counters.asleep
            else await self._client.rest(self._tick, ask_anyway=ask_anyway)
        )
        if rest != self._rest:
            self._rest = rest
            self._on_rest_changed(rest)
        return bool(rest)

    def _draining(self) -> bool:
        """Tell whether someone else asked vLLM to stop, and it is still within its time."""
        if not self._log.run.stopping:
            self._drain_ends = None
            return False
        self._drain_ends = self._drain_ends or time.monotonic() + self._launch.shutdown_timeout + 10
        return time.monotonic() < self._drain_ends


async def _from_proc(read: Callable[[], T]) -> T | None:
    """Return None where /proc does not answer, so that a process stuck in a driver cannot hide its hang."""
    return await within(SCAN_TIMEOUT, in_thread(read))
