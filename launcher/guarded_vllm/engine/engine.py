"""An Engine is one vLLM from its spawn to its clean-up. It knows nothing of remedies or of other engines."""

import asyncio
import signal
import time
from collections.abc import Mapping
from pathlib import Path

from guarded_vllm.cluster.reports import NodeReport
from guarded_vllm.diagnosis.catalogue import Catalogue, user_signatures
from guarded_vllm.diagnosis.run import Observation
from guarded_vllm.engine.client import EngineClient
from guarded_vllm.engine.events import (
    Ending,
    Exited,
    Gone,
    ProgressSeen,
    Rechecked,
    Spawned,
    SpawnFailed,
    StandbyLost,
    Trials,
    Unkillable,
)
from guarded_vllm.engine.examination import Examination
from guarded_vllm.engine.log import EngineLog
from guarded_vllm.engine.parking import Parking
from guarded_vllm.engine.progress import Progress
from guarded_vllm.engine.readings import CHECK_SECONDS
from guarded_vllm.engine.resources import EngineResources
from guarded_vllm.engine.services import Services
from guarded_vllm.engine.watch import Watch
from guarded_vllm.errors import GuardError
from guarded_vllm.hardware import cgroup
from guarded_vllm.hardware.vendors import vendor_of
from guarded_vllm.launch.additions import with_additions
from guarded_vllm.launch.endpoint import Endpoint, is_headless
from guarded_vllm.launch.launch import Launch
from guarded_vllm.process.spawner import Child
from guarded_vllm.recovery.evidence import FailureReport
from guarded_vllm.state.schemas import Copying, Leftovers
from guarded_vllm.state.stored_file import StoredFile
from guarded_vllm.waiting import first_of, in_thread, until

PORT_TIMEOUT = 5.0
COUNT_TIMEOUT = 5.0
STOP_GRACE = 5.0
STOP_GRACE_WHILE_STARTING = 2.0
ORPHAN_GRACE = 1.0


class Engine:
    def __init__(
        self,
        number: int,
        launch: Launch,
        services: Services,
        record: StoredFile[Leftovers],
        *,
        has_hook: bool,
    ) -> None:
        self.number = number
        self.launch = launch
        """From the spawn on, it has the guard's own additions."""
        self.hurry = asyncio.Event()
        """Setting this cuts every grace period short."""
        self._services = services
        self._has_hook = has_hook
        self._resources = EngineResources(services.writer, record)
        own_signatures = user_signatures(services.setup.profile.entries("signatures")).values()
        self._log = EngineLog(Catalogue(own_signatures), launch, services.warn)
        self._progress = Progress(self._resources, self._log)
        self._spawning: asyncio.Task[Child] | None = None
        self._watch: Watch | None = None
        self._parking: Parking | None = None
        self._folder = Path()
        self._port_was_taken = False
        self._oom_kills_before = 0

    @property
    def client(self) -> EngineClient | None:
        return self._watch.client if self._watch else None

    @property
    def pids(self) -> list[int]:
        return [each.pid for each in self._resources.tree.last_seen]

    async def stand_by(self) -> None:
        """Start vLLM as far as its devices and watch it, until it is lost or this is cancelled."""
        self._parking = parking = Parking(
            self.number, self.launch, self._resources, self._log, self._services
        )
        self._log.is_a_standbys = True
        try:
            loss = await parking.obstacle() or await parking.until_lost(await self._spawned())
        except GuardError as error:
            loss = StandbyLost(self.number, str(error))
        except Exception as error:
            self._services.tasks.on_fault("Keeping the standby", error)
            loss = StandbyLost(self.number, "The guard met an error.")
        self._services.emit(loss)

    async def check_standby(self) -> None:
        """What has ended the serving engine may have hit this one too."""
        if self._parking and not self._watch and (loss := await self._parking.loss()):
            self._services.emit(loss)

    async def run(self, trials: Trials) -> None:
        """Spawn vLLM, or release the standby, and emit its events until it exits or this is cancelled.

        After an error of the guard's own, such as a lack of descriptors, a second call goes on from there.
        """
        try:
            if not self._watch:
                self._port_was_taken = not await until(
                    self._port_is_free, PORT_TIMEOUT if self.number > 1 else 0
                )
            child = await self._spawned()
        except GuardError as error:
            self._services.emit(SpawnFailed(self.number, str(error), error.exit_code))
            return
        watch = self._watch or await self._begin_watching(child)
        seen = await watch.until_exit(child, trials, port_was_taken=self._port_was_taken)
        self._services.emit(Exited(self.number, seen))

    async def _begin_watching(self, child: Child) -> Watch:
        if self._parking:
            self._log.is_a_standbys = False
            await in_thread(self._parking.release)
            await in_thread(self.forget_oom_kills)
        self._watch = Watch(self.number, self.launch, self._resources, self._log, self._services)
        attempt = self._resources.attempt
        self._services.emit(
            Spawned(self.number, attempt, child.process.pid, self.launch, bool(self._parking))
        )
        return self._watch

    async def recheck(self) -> None:
        """Find out whether an engine that seemed to have failed works after all."""
        works = not (self.client and (await self.client.work(timeout=CHECK_SECONDS)).failed)
        self._services.emit(Rechecked(self.number, works))

    async def check_answers(self, records: Mapping[str, Copying], yields: bool) -> None:
        assert self._watch
        await self._watch.check_answers(records, yields=yields)

    def check(self) -> None:
        """Find out within seconds whether a fault that the driver reported was this engine's."""
        if self._watch:
            self._watch.driver_reported.set()

    def hear(self, report: NodeReport) -> None:
        if self._watch and report.attempt == self._resources.attempt:
            self._watch.followers.receive(report, is_starting=self._watch.ready_since is None)

    async def report_next_progress(self) -> None:
        began = time.monotonic()
        await asyncio.sleep(1)
        while await self._progress.last_made_at() < began:
            await asyncio.sleep(1)
        self._services.emit(ProgressSeen(self.number, self._log.run.stage))

    def forget_oom_kills(self) -> None:
        """The kills so far were not this engine's. This call can block."""
        self._oom_kills_before = cgroup.oom_kills()

    async def unfinished_requests(self) -> int | None:
        """Return None where that cannot be known."""
        counters = await self.client.counters(COUNT_TIMEOUT) if self.client else None
        if counters and counters[None].progress:
            return int(counters[None].running + counters[None].waiting)
        # With no counters, a connection may or may not carry a request. Without one there is none.
        return None if await in_thread(Endpoint.of(self.launch).has_clients) else 0

    async def examine(self, seen: Observation) -> FailureReport:
        """Name the cause of a failure and gather its evidence. The processes are left as they are."""
        assert self._watch
        assert self._spawning
        return await Examination(
            self.launch,
            self._spawning.result(),
            self._folder,
            self._oom_kills_before,
            self._resources,
            self._log,
            self._watch,
            self._services,
        ).report(seen)

    async def end(self, ending: Ending) -> None:
        """End every process and remove the files. Cancel `run` first."""
        vendor = vendor_of(self.launch.platform)
        if self._spawning:
            await asyncio.wait([self._spawning])
        if self._spawning and not self._spawning.exception() and ending != "kill":
            child = self._spawning.result()
            drains = ending == "drain"
            grace = max(vendor.stop_grace, STOP_GRACE if drains else STOP_GRACE_WHILE_STARTING)
            await self._resources.scan()
            child.send(signal.SIGTERM)  # A signal to the whole group would cut vLLM's drain short.
            timeout = asyncio.sleep(grace + (self.launch.shutdown_timeout if drains else 0), 0)
            await first_of(child.exit_status(), self.hurry.wait(), timeout)
        grace = max(vendor.kill_grace, 0 if ending == "kill" else ORPHAN_GRACE)
        while survivors := await self._resources.clear(grace, self.hurry):
            self._services.emit(Unkillable(self.number, tuple(each.pid for each in survivors)))
        if self._parking:
            self._parking.close_pipe()
        if self._watch:
            await self._watch.close()
        await self._log.drained()
        self._services.emit(Gone(self.number))

    async def _port_is_free(self) -> bool:
        if is_headless(self.launch) or self._services.setup.options.gateway:
            return True
        return not await in_thread(Endpoint.of(self.launch).is_taken)

    async def _spawned(self) -> Child:
        """A spawn cannot be cancelled, so it is shielded, and `end` waits for it."""
        if not self._spawning or (self._spawning.done() and self._spawning.exception()):
            self._spawning = asyncio.create_task(in_thread(self._spawn))
        return await asyncio.shield(self._spawning)

    def _spawn(self) -> Child:
        setup = self._services.setup
        self.forget_oom_kills()
        if self._folder == Path():
            self._folder = self._resources.make_folder()
            self.launch = with_additions(
                self.launch,
                setup,
                self._folder,
                resume_hook=self._has_hook,
                parked=bool(self._parking),
            )
        if self._parking:
            self._parking.open_pipe(self._folder)
        child = self._resources.spawn(
            self.launch, self._folder, with_own_tools=setup.options.may.change_the_launch
        )
        self._log.follow(child, self._services.outputs)
        return child
