"""The two drills: measure a launch and each of its remedies, or find the cheapest cure for one request."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from guarded_vllm.diagnosis.diagnosis import Diagnosis
from guarded_vllm.engine.client import EngineClient
from guarded_vllm.errors import Exit, GuardError
from guarded_vllm.recovery.candidates import RecoveryContext, candidates
from guarded_vllm.recovery.fallbacks import fallbacks
from guarded_vllm.recovery.measured import FULL_SPEED, Measured, Measurement
from guarded_vllm.recovery.remedies import SAFE_MODE, Step
from guarded_vllm.reporting.wording import note
from guarded_vllm.state.schemas import KeptRequest
from guarded_vllm.supervisor.drill_runner import DrillRunner
from guarded_vllm.waiting import in_thread

CLIENTS = 8
# The load uses top-p and top-k, so that the remedies that change the sampler show their cost.
_LOAD: dict[str, Any] = {
    "max_tokens": 32,
    "ignore_eos": True,
    "logprobs": None,
    "temperature": 0.8,
    "top_p": 0.9,
    "top_k": 20,
}


@dataclass
class SpeedDrill:
    only: Collection[str]
    load_seconds: float
    results: dict[str, Measurement] = field(default_factory=dict)

    async def __call__(self, runner: DrillRunner) -> None:
        context = runner.checked.context
        steps = {step.name: step for step in _fallback_steps(context)}
        for name in set(self.only) - set(steps):
            raise GuardError(f"--only: {name} is no remedy for this launch. `guarded-vllm plan` lists them.")
        launches = {FULL_SPEED: context.launch}
        launches |= {
            name: context.under([step]) for name, step in steps.items() if name in (self.only or steps)
        }
        file = runner.writer.files.measured()
        measured = await in_thread(file.load) or Measured()
        for number, (name, launch) in enumerate(launches.items(), 1):
            runner.publisher.say(note(f"Drill {number} of {len(launches)}: {name}."))
            seconds, speed, failure = await runner.run(launch, self._speed)
            self.results[name] = result = (
                _failed(seconds, failure) if failure else self._measured(seconds, speed)
            )
            runner.publisher.say(note(f"{name}: {result}."))
            measured = measured.storing(runner.checked.identity, name, result)
            runner.writer.save(file, measured)
        if problem := self.results[FULL_SPEED].failure:
            raise GuardError(f"The launch itself fails: {problem}.", Exit.TRY_LATER)

    async def _speed(self, client: EngineClient | None) -> float:
        return await _tokens_per_second(client, self.load_seconds) if client else 0

    def _measured(self, seconds_to_ready: float | None, speed: float | None) -> Measurement:
        full_speed = self.results[FULL_SPEED].tokens_per_second if self.results else speed
        share = round(speed / full_speed, 3) if speed and full_speed else None
        return Measurement(True, seconds_to_ready, speed or None, share)


@dataclass
class RequestDrill:
    only: Collection[str]
    request: KeptRequest
    results: dict[str, Measurement] = field(default_factory=dict)
    cure: str | None = None
    changes: list[str] = field(default_factory=list)

    async def __call__(self, runner: DrillRunner) -> None:
        """The plain launch goes first, and its crash decides the order of the remedies."""
        context = runner.checked.context
        runner.publisher.say(note(f"Drill 1: {FULL_SPEED}."))
        crash = await self._try(runner, FULL_SPEED, [])
        if self.cure:
            return
        if not crash:
            raise GuardError(
                f"The request cannot be drilled: {self.results[FULL_SPEED].failure}.", Exit.TRY_LATER
            )
        steps = self._cheapest_first(crash, context)
        for number, step in enumerate(steps, 2):
            runner.publisher.say(note(f"Drill {number} of {len(steps) + 1}: {step.name}."))
            await self._try(runner, step.name, [step])
            if self.cure:
                return
        raise GuardError("The request crashes the engine under every remedy that was tried.", Exit.TRY_LATER)

    async def _try(self, runner: DrillRunner, name: str, steps: list[Step]) -> Diagnosis | None:
        """Return the cause where the request crashed an engine that had started."""
        context = runner.checked.context
        seconds, status, failure = await runner.run(context.under(steps), self._send)
        if failure:
            self.results[name] = _failed(seconds, failure)
        elif status != 200:
            self.results[name] = Measurement(True, failure=f"vLLM lived, but answered with status {status}")
        else:
            self.results[name] = Measurement(True)
            self.cure = name
            self.changes = context.under(steps).differences_from(context.launch)
        return failure if seconds is not None else None

    async def _send(self, client: EngineClient | None) -> int | None:
        """Return the answer's status, after leaving the watchers time to find a death that follows it."""
        status = (await client.send(self.request)).status if client else None
        while client and (await client.work()).failed:
            await asyncio.sleep(1)
        return status

    def _cheapest_first(self, crash: Diagnosis, context: RecoveryContext) -> list[Step]:
        by_name: dict[str, Step] = {}
        for step in (
            *filter(context.permits, candidates(crash, context.launch, context)),
            *_fallback_steps(context),
        ):
            by_name.setdefault(step.name, step)
        wanted = (step for name, step in by_name.items() if name in (self.only or by_name))
        return sorted(wanted, key=lambda step: (context.book[step.name].costly, step.name == SAFE_MODE))


def _fallback_steps(context: RecoveryContext) -> list[Step]:
    return [context.step(each.name, each.number) for each in fallbacks(context)]


def _failed(seconds_to_ready: float | None, cause: Diagnosis) -> Measurement:
    return Measurement(seconds_to_ready is not None, failure=f"{cause.category} ({cause.signature})")


async def _tokens_per_second(client: EngineClient, seconds: float) -> float:
    began = time.monotonic()

    async def one_client(number: int) -> float:
        tokens = 0
        while time.monotonic() - began < seconds:
            answer = await client.work(f"Story {number}.{tokens}: Once upon a time", **_LOAD)
            if answer.failed:
                await asyncio.sleep(seconds + 5)  # The watchers need time to name the failure.
            tokens += answer.field("usage", "completion_tokens" if client.generates else "total_tokens") or 0
        return tokens / (time.monotonic() - began)

    return round(sum(await asyncio.gather(*map(one_client, range(CLIENTS)))), 1)
