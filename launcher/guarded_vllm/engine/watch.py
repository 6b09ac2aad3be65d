"""Watch one engine for every sign of failure at once. What a sign leads to is the life cycle's decision."""

import asyncio
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import NoReturn

from guarded_vllm.cluster.followers import Followers
from guarded_vllm.cluster.key import node_key
from guarded_vllm.diagnosis.run import Observation
from guarded_vllm.engine.activity import engine_cores
from guarded_vllm.engine.answer_check import AnswerCheck, Outcome
from guarded_vllm.engine.client import EngineClient
from guarded_vllm.engine.events import (
    AnswersChecked,
    BecameReady,
    HookTried,
    Progressed,
    RequestsCorrupted,
    RestChanged,
    ServedModel,
    SpeculationUseless,
    Suspected,
    Trials,
)
from guarded_vllm.engine.log import EngineLog
from guarded_vllm.engine.readings import Readings
from guarded_vllm.engine.resources import EngineResources
from guarded_vllm.engine.services import Services
from guarded_vllm.engine.startup import Startup
from guarded_vllm.launch.endpoint import is_headless, speaks_http
from guarded_vllm.launch.facts import has_feature
from guarded_vllm.launch.launch import Launch
from guarded_vllm.launch.model import Model
from guarded_vllm.launch.model_files import sampling_defaults, served_model
from guarded_vllm.launch.weight_files import fingerprint
from guarded_vllm.process.files import PinnedSocket
from guarded_vllm.process.procfs import exit_statuses
from guarded_vllm.process.spawner import Child
from guarded_vllm.state.schemas import AnswerResult, Copying
from guarded_vllm.waiting import first_of, in_thread, within

PAUSE_BETWEEN_CHECKS = 0.2
PAUSE_AFTER_A_SIGN = 1.0
REST_CHECK_EVERY = 2.0
OLD_WEIGHTS = "The new engine has the checkpoint's weights, and none that a trainer sent to the last one."
PAUSED_FOR_THE_TRAINER = "It is paused. Send the weights again, and then POST /resume."
NOT_PAUSED = "It is not paused, so clients are answered from those until the weights are sent again."
SPEAKS_NO_HTTP = "This launch has no HTTP server that the guard can ask."
DECLARED_DEAD = Observation("died", "vLLM said that its engine or a worker failed.")


class Watch:
    def __init__(
        self, number: int, launch: Launch, resources: EngineResources, log: EngineLog, services: Services
    ) -> None:
        self.began = time.monotonic()
        self.ready_since: float | None = None
        self.client = EngineClient(launch) if speaks_http(launch) else None
        self.driver_reported = asyncio.Event()
        self.followers = Followers()
        self.is_trying_the_hook = False
        self._number = number
        self._launch = launch
        self._resources = resources
        self._log = log
        self._services = services
        self._readings: Readings | None = None
        self._socket: PinnedSocket | None = None

    async def until_exit(self, child: Child, trials: Trials, *, port_was_taken: bool) -> Observation:
        watchers: dict[str, Callable[[], Awaitable[Observation]]] = {
            "Watching the log": self._alarms,
            "Watching the driver": self._driver_reports,
            "Watching the followers": self.followers.until_failure,
            "Watching the engine": partial(self._life, trials, port_was_taken),
        }
        retrying = self._services.tasks.retrying
        watching = (retrying(name, partial(self._reporting, each)) for name, each in watchers.items())
        return await first_of(exit_of(child), *watching)

    async def check_answers(self, records: Mapping[str, Copying], *, yields: bool = False) -> None:
        def made_progress() -> None:
            self._log.last_progress = time.monotonic()

        if not self.client:
            self._services.emit(AnswersChecked(self._number, AnswerResult("unjudged", SPEAKS_NO_HTTP)))
            return
        setup = self._services.setup
        timeout = setup.options.startup_timeout
        check = AnswerCheck(self._launch, setup.launch, self.client, timeout, yields, made_progress)
        if yields:
            await check.wait_for_a_free_moment()
        began = time.monotonic()
        result, copies, changed = await self._unless_resting(partial(check.run, records))
        seen = Observation(f"wrong-answers-{result.case}", result.summary)
        cause = self._log.cause(seen) if result.case else None
        seconds = time.monotonic() - began
        self._services.emit(AnswersChecked(self._number, result, cause, copies, changed, seconds))

    async def _unless_resting(self, check: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """A sleeping engine keeps a request waiting, and old versions die of it."""
        readings = self._readings
        assert readings

        async def until_it_rests() -> None:
            await asyncio.sleep(REST_CHECK_EVERY)
            while not await readings.is_resting():
                await asyncio.sleep(REST_CHECK_EVERY)

        try:
            outcome = None if await readings.is_resting() else await first_of(check(), until_it_rests())
        except Exception as error:  # Readiness must not wait for a check that cannot run.
            self._services.tasks.on_fault("Checking the answers", error)
            return Outcome(AnswerResult("unjudged", "The guard met an error."))
        return outcome or Outcome(AnswerResult("unjudged", "vLLM is asleep, paused or stopping."))

    async def close(self) -> None:
        if self.client:
            await self.client.close()
        if self._socket:
            self._socket.close()

    async def _reporting(self, watcher: Callable[[], Awaitable[Observation]]) -> NoReturn:
        while True:
            await self._report(await watcher())

    async def _report(self, seen: Observation) -> None:
        """The watch is cancelled during the pause, unless the engine is left running."""
        self._services.emit(Suspected(self._number, seen))
        await asyncio.sleep(PAUSE_AFTER_A_SIGN)

    async def _life(self, trials: Trials, port_was_taken: bool) -> Observation:
        if self.ready_since is None and (failed := await self._start(trials, port_was_taken)):
            return failed
        if not self._readings:
            return await asyncio.Future[Observation]()
        failure = self._readings.until_failure(self._report_useless_speculation, self._report_corrupted)
        if has_feature("watches-its-engine", self._launch.release):
            return await failure
        return await first_of(failure, self._until_the_core_ends())

    async def _start(self, trials: Trials, port_was_taken: bool) -> Observation | None:
        log = self._log
        has_a_gateway = self._services.setup.options.gateway
        # Only the gateway needs the model's files. They are looked up now, so that ready does not wait.
        model = await in_thread(served_model, self._launch) if has_a_gateway else Model()
        startup = Startup(
            self._launch, self._resources, log, self._services, self._report_progress, self.followers
        )
        if stuck := await startup.until_listening(self.client, port_was_taken):
            return stuck
        time_spent = log.seconds_by_part(self.began)
        listening_since = time.monotonic()
        if has_a_gateway and not self._socket:
            await self._pin_the_socket()
        if self.client and (failed := await self._prove(self.client, startup, trials)):
            return failed
        served = await in_thread(self._served_model, self.client, model) if self.client else None
        await self._resources.scan()
        self.ready_since = time.monotonic()
        # A headless node has no sign of readiness, so its log goes on counting as a start's.
        log.starting = is_headless(self._launch)
        time_spent["shakedown"] = self.ready_since - listening_since
        seconds = self.ready_since - self.began
        self._services.emit(
            BecameReady(self._number, seconds, served, time_spent, startup.seconds_per_prompt_token)
        )
        return None

    async def _pin_the_socket(self) -> None:
        await self.close()
        self._socket = PinnedSocket(str(self._launch.text("uds")))
        self.client = EngineClient(self._launch, self._socket.path)

    async def _prove(self, client: EngineClient, startup: Startup, trials: Trials) -> Observation | None:
        await client.learn_model()
        self._readings = readings = Readings(
            self._launch,
            self._resources,
            self._log,
            client,
            self._services.setup.options,
            lambda rest: self._services.emit(RestChanged(self._number, rest)),
        )
        readings.seconds_per_prompt_token = trials.seconds_per_prompt_token
        if not self._log.run.declared_dead:
            self._log.forget(self._log.lines_read)
        if trials.lost_its_weights:
            await self._keep_the_old_weights_from_clients(client)
        if await readings.is_resting():
            return None  # It would answer no trial, and its operator must get through to wake it.
        shakedown = startup.shake_down(
            client,
            time.monotonic() - self.began,
            self._report_useless_speculation,
            partial(self.check_answers, trials.copying),
            trials,
        )
        failed = await first_of(shakedown, readings.until_stalled()) or await self._check_if_alarming()
        if failed and failed.signature != "garbage-output":
            return failed
        if failed:  # It answers, so it can go on to serve if it is left running.
            await self._report(failed)
        readings.seconds_per_prompt_token = (
            startup.seconds_per_prompt_token or trials.seconds_per_prompt_token
        )
        return await first_of(self._prepare_for_clients(client, trials), readings.until_stalled())

    async def _keep_the_old_weights_from_clients(self, client: EngineClient) -> None:
        options = self._services.setup.options
        is_paused = options.may.change_the_launch and await client.pause(options.stall_timeout)
        self._services.warn(f"{OLD_WEIGHTS} {PAUSED_FOR_THE_TRAINER if is_paused else NOT_PAUSED}")

    async def _until_the_core_ends(self) -> Observation:
        """Old versions never notice that their engine core has gone, so it stays a zombie."""
        cores = await in_thread(engine_cores, self._resources.tree.last_seen)
        while not (statuses := await in_thread(exit_statuses, cores)):
            await asyncio.sleep(PAUSE_AFTER_A_SIGN)
        number = os.WTERMSIG(statuses[0]) if os.WIFSIGNALED(statuses[0]) else None
        return Observation("died", "The process of vLLM's engine core has ended.", number)

    async def _prepare_for_clients(self, client: EngineClient, trials: Trials) -> None:
        if trials.try_the_hook and client.has_worked and client.generates:
            self.is_trying_the_hook = True
            self._services.emit(HookTried(self._number, await self._problem_with_the_hook(client)))
            self.is_trying_the_hook = False
        await self._services.adapters.restore(client, self._services.warn)

    async def _problem_with_the_hook(self, client: EngineClient) -> str:
        services = self._services
        try:
            problem = await within(services.setup.options.stall_timeout, services.try_the_hook(client))
        except Exception as error:
            problem = f"it met {error!r}"
        while problem != "" and (await client.work()).failed:
            await asyncio.sleep(1)  # The engine may be dying of the trial, which the watchers then find.
        return "it took too long" if problem is None else problem

    def _served_model(self, client: EngineClient, model: Model) -> ServedModel:
        has_a_gateway = self._services.setup.options.gateway
        if has_a_gateway and not model.folder:
            model = served_model(self._launch)  # This start has downloaded it.
        can_be_a_peer = has_a_gateway and node_key()
        return ServedModel(
            client.model,
            client.context,
            client.chats,
            str(model.config.get("model_type", "")),
            sampling_defaults(self._launch, model),
            (str(self._launch.text("uds")), self._socket.path_for_others) if self._socket else (),
            fingerprint(model.folder) if model.folder and can_be_a_peer else None,
        )

    def _report_progress(self, stage: str) -> None:
        self._services.emit(Progressed(self._number, stage, time.monotonic() - self.began))

    def _report_useless_speculation(self, figures: str) -> None:
        self._services.emit(SpeculationUseless(self._number, figures))

    def _report_corrupted(self, count: int) -> None:
        self._services.emit(RequestsCorrupted(self._number, count))

    async def _alarms(self) -> Observation:
        while True:
            await self._log.alarm.wait()
            self._log.alarm.clear()
            if failed := await self._check_if_alarming():
                return failed
            await asyncio.sleep(PAUSE_BETWEEN_CHECKS)

    async def _check_if_alarming(self) -> Observation | None:
        run = self._log.run
        if self._readings is None:  # There is nothing to probe.
            return DECLARED_DEAD if run.declared_dead else None
        return await self._readings.check() if run.is_alarming else None

    async def _driver_reports(self) -> Observation:
        while True:
            await self.driver_reported.wait()
            self.driver_reported.clear()
            if self._readings and (failed := await self._readings.check()):
                return failed


async def exit_of(child: Child) -> Observation:
    code = await child.exit_status()
    if code < 0:
        return Observation("died", f"vLLM was ended by signal {-code} ({signal.strsignal(-code)}).", -code)
    # A wrapper script passes a signal on as 128 plus its number.
    return Observation("died", f"vLLM exited with status {code}.", code - 128 if code > 128 else None)
