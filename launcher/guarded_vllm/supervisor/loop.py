"""Feed events to the state machine, one at a time. After each, send the views and carry the actions out.

A bug of the guard's never ends an engine that serves. Anywhere else it could leave the machine waiting for
ever, so there the guard exits 75, and whatever started it starts it again.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import assert_never

from guarded_vllm.cluster.leader_client import LeaderClient
from guarded_vllm.cluster.reports import NodeReport
from guarded_vllm.engine import compile_cache
from guarded_vllm.engine.engine import Engine
from guarded_vllm.engine.events import BecameReady, EngineEvent, Examined, Exited, Gone, Suspected
from guarded_vllm.engine.shakedown import LONGEST_DYING
from guarded_vllm.errors import Exit, GuardError
from guarded_vllm.launch.resolution import Setup
from guarded_vllm.lifecycle import actions as do
from guarded_vllm.lifecycle import events, machine, views
from guarded_vllm.lifecycle.role import Role
from guarded_vllm.lifecycle.state import Phase, State
from guarded_vllm.process import memory
from guarded_vllm.process.ownership import UNKILLABLE_AFTER
from guarded_vllm.process.procfs import boot_id
from guarded_vllm.process.signals import on_stop_signals
from guarded_vllm.process.spawner import become_reaper
from guarded_vllm.recovery.learned import Learned
from guarded_vllm.reporting import wording
from guarded_vllm.reporting.console import Console
from guarded_vllm.reporting.publisher import Publisher
from guarded_vllm.state.folder import Claim, Folder
from guarded_vllm.state.schemas import CopyingRecords, KeptRequest
from guarded_vllm.state.writer import StateWriter
from guarded_vllm.supervisor import preparation
from guarded_vllm.supervisor.control import Control
from guarded_vllm.supervisor.engines import Engines
from guarded_vllm.supervisor.gateway import Gateway
from guarded_vllm.tasks import Tasks
from guarded_vllm.waiting import in_thread, until, within

DISK_TIMEOUT = 1.0
DISK_TIMEOUT_AT_EXIT = 5.0
LAST_COUNT_TIMEOUT = 10.0
MOST_TRIES = 4
LIFE_CYCLE = "The life cycle"
# Besides these, each engine's number names the group of tasks that ends with it.
PREPARING = "preparing"
MOVING = "moving"
DISCARDING = "discarding"
WITHOUT_STATE = (
    "The guard goes on without its state. Until the disk takes it, no command can reach this guard."
)


class Loop:
    def __init__(self, setup: Setup) -> None:
        """Claim the instance's folder. Sinks can be added to `publisher` before the run."""
        setup.require_vllm()
        claim = Claim(Folder(setup.state_folder), as_guard=True)
        self.state = State(Role(setup=setup), os.getpid(), time.time())
        self.publisher = publisher = Publisher(
            views.status(self.state), setup.secrets, lambda job: self.post(events.JobFailed(job))
        )
        self.tasks = tasks = Tasks(publisher.report_fault)
        self.leader = LeaderClient(setup, publisher.warn) if setup.options.leader else None
        self._event_loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[events.Event | Exception] = asyncio.Queue()
        self._console = Console(setup.options.log_format, publisher.warn)
        self._writer = writer = StateWriter(claim, publisher.warn, publisher.report_fault, self._post_reset)
        publisher.sinks |= {"Writing the log": self._console, "Storing the status": writer}
        self._engines = Engines(self._console.outputs, self.post, writer, tasks, publisher.warn)
        self._gateway = Gateway(lambda: self.state, self.post, self._note_adapter, writer, publisher, tasks)
        self._control = Control(claim, lambda: self.state, self.post, publisher, tasks)
        self._stored_learned: Learned | None = None
        self._stored_copying = CopyingRecords()
        self._pause_is_over = asyncio.Event()

    def post(self, event: events.Event) -> None:
        self._events.put_nowait(event)

    def hear(self, report: NodeReport) -> None:
        for engine in self._engines.values():
            engine.hear(report)

    async def run(self, at_exit: AsyncExitStack) -> Exit:
        """`at_exit` is closed after the last event, while the console still writes."""
        become_reaper()
        with on_stop_signals(self._event_loop, partial(self.post, events.StopRequested())):
            try:
                self.tasks.start("Preparing the launch", self._prepare, PREPARING)
                while self.state.phase is not Phase.ENDED:
                    self._handle(await self._events.get())
                await self._let_peers_finish()
            except Exception as error:
                await self._end_on_a_bug(error)
            finally:
                await self._close(at_exit)
        return self.state.exit_code

    def _handle(self, event: events.Event | Exception) -> None:
        if isinstance(event, Exception):
            raise event
        try:
            self.state, actions = machine.step(self.state, event, time.time())
        except Exception as error:
            self._drop(event, error)
            return
        self._send_the_views()
        for action in actions:
            self._side_job(LIFE_CYCLE, partial(self._perform, action))
        if isinstance(event, Gone):
            self._engines.forget(event.engine)
        if isinstance(event, BecameReady):
            memory.give_back()

    def _drop(self, event: events.Event, error: Exception) -> None:
        ends_the_engine = isinstance(event, Exited | Suspected | events.StopRequested)
        is_healthy = self.state.phase is Phase.SERVING and not ends_the_engine
        if not (is_healthy or isinstance(error, machine.ImpossibleEvent)):
            raise error
        self.publisher.report_fault(LIFE_CYCLE, error)
        if isinstance(event, events.Command | events.ReloadChecked | events.RequestsAwaited):
            self._control.end(do.EndCommand(event.command, False))
            self.post(events.ReloadCancelled(event.command))

    def _side_job(self, name: str, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            if name == LIFE_CYCLE and self.state.phase is not Phase.SERVING:
                raise
            self.publisher.report_fault(name, error)

    def _send_the_views(self) -> None:
        self._side_job("Instructing the gateway", self._gateway.instruct)
        self._side_job("Storing the remedies", self._store_learned)
        self._side_job("Showing the status", self._show_the_status)

    def _store_learned(self) -> None:
        learned = self.state.role.learned
        if learned and learned is not self._stored_learned:  # Equality would miss the growth of a probation.
            self._stored_learned = learned
            self._writer.save_learned(learned)
        copying = self.state.copying
        if copying.by_model and copying != self._stored_copying:
            self._stored_copying = copying
            self._writer.save(self._writer.files.copying(), copying)

    def _show_the_status(self) -> None:
        self.publisher.secrets = self.state.secrets
        self.publisher.show(views.status(self.state), views.incidents(self.state))

    def _perform(self, action: do.Action) -> None:
        start = self.tasks.start
        start_vital = self._start_vital
        engines = self._engines
        match action:
            case wording.Message():
                self.publisher.say(action)
            case do.Wait(seconds):
                self._pause_is_over.clear()
                start_vital("Waiting for the devices", partial(self._wait, time.monotonic() + seconds))
            case do.SkipPause():
                self._pause_is_over.set()
            case do.MoveAside(folders):
                start("Moving a cache aside", partial(self._move_aside, folders), MOVING)
            case do.SetTimer(seconds, event):
                group = event.engine if isinstance(event, EngineEvent) else None
                start("A timer", partial(self._post_later, event, seconds), group)
            case do.StartEngine(number, trials=trials):
                self.tasks.cancel(number)
                start_vital(
                    "Running vLLM", partial((engines.get(number) or engines.add(action)).run, trials), number
                )
            case do.StartStandby(number):
                start("Keeping the standby", partial(self._stand_by, engines.add(action)), number)
            case do.DiscardStandby(number):
                self.tasks.cancel(number)
                start("Ending a standby", partial(self._discard, engines[number]), DISCARDING)
            case do.CheckEngine(number):
                engines[number].check()
            case do.RecheckEngine(number):
                start("Checking the engine", engines[number].recheck, number)
            case do.CheckAnswers(number, yields):
                records = self.state.copying.by_model
                start("Checking the answers", partial(engines[number].check_answers, records, yields), number)
            case do.ExamineEngine(number, keeps_running=keeps_running):
                if not keeps_running:
                    self.tasks.cancel(number)
                start_vital("Examining the failure", partial(self._examine, action), number)
            case do.EndEngine(number, ending):
                self.tasks.cancel(number)
                start_vital("Ending vLLM", partial(engines[number].end, ending))
            case do.Hurry():
                for engine in engines.values():
                    engine.hurry.set()
            case do.SurveyDevices():
                start("Surveying the cards", engines.devices.refresh)
            case do.CheckReload():
                start("Checking a reload", partial(self._check_reload, action))
            case do.AwaitRequests():
                start("Waiting for requests", partial(self._await_requests, action))
            case do.EndCommand():
                self._control.end(action)
            case do.TellLeader(report, at_exit):
                assert self.leader
                self.leader.tell(report, at_exit=at_exit)
            case do.AwaitProgress(number):
                start("Watching the start", engines[number].report_next_progress, number)
            case _:
                assert_never(action)

    def _start_vital(self, name: str, job: Callable[[], Awaitable[None]], group: int | None = None) -> None:
        """The machine cannot go on without this job. So a bug in it that does not pass ends the guard."""
        bugs = []

        async def counting_bugs() -> None:
            try:
                await job()
            except (OSError, RuntimeError):  # Descriptors, memory and threads may come back.
                raise
            except Exception as error:
                bugs.append(error)
                if len(bugs) < MOST_TRIES:
                    raise
                self._events.put_nowait(error)

        self.tasks.start(name, counting_bugs, group)

    async def _prepare(self) -> None:
        writer = self._writer
        last_status = None
        try:
            if writer.claim.obstacle:
                self.publisher.say(wording.warning(writer.claim.obstacle, WITHOUT_STATE))
            else:  # The first thing that is said replaces this file.
                last_status = await in_thread(writer.files.status().load)
            await self._control.start()
            checked = await preparation.first_launch(self.state.setup, writer.files, self.publisher.say)
            await self._engines.devices.follow(checked.setup.cards_in_use)
            if checked.setup.options.gateway:
                await self._gateway.start()
            learns = checked.setup.options.may.change_the_launch and not self.leader
            learned = await in_thread(writer.load_learned) if learns else Learned()
            copying = await in_thread(writer.files.copying().load)
            self._stored_copying = copying or CopyingRecords()
            boot = await in_thread(boot_id)
            self.post(events.Prepared(checked, learned, boot, self._stored_copying, last_status))
        except GuardError as error:
            self.post(events.PreparationFailed(error.exit_code, str(error), error.details, last_status))
        except Exception as error:
            reason = f"Preparing the launch failed: {error!r}"
            self.post(events.PreparationFailed(Exit.TRY_LATER, reason, wording.frames_of(error), last_status))
        if self.leader:
            self.tasks.start("Following the leader", partial(self.leader.poll, self.post))

    async def _wait(self, until_time: float) -> None:
        if (seconds := until_time - time.monotonic()) > 0:
            await within(seconds, self._pause_is_over.wait())
        await self.tasks.finished(MOVING, DISK_TIMEOUT)
        if self.state.attempt.engine:
            await self._engines.wait_for_the_devices(self.state.setup)
        for standby in list(self._engines.values()):
            await standby.check_standby()
        await self._post_after_any_reset(events.WaitEnded())

    async def _move_aside(self, folders: tuple[str, ...]) -> None:
        for trouble in await in_thread(compile_cache.move_aside, folders):
            self.publisher.warn(trouble)

    async def _post_later(self, event: events.Event, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self.post(event)

    async def _stand_by(self, standby: Engine) -> None:
        await self.tasks.finished(DISCARDING, UNKILLABLE_AFTER)  # This one may need their RAM.
        await standby.stand_by()

    async def _discard(self, standby: Engine) -> None:
        await standby.end("kill")
        if serving := self._engines.get(self.state.attempt.engine):  # The kernel may have killed the standby.
            await in_thread(serving.forget_oom_kills)

    async def _check_reload(self, action: do.CheckReload) -> None:
        running = [pid for engine in self._engines.values() for pid in engine.pids]
        event: events.Event
        try:
            checked = await in_thread(preparation.reloaded_launch, self.state.setup, action.words, running)
            event = events.ReloadChecked(action.command, checked)
        except GuardError as error:
            event = events.ReloadRefused(action.command, error.details or (str(error),))
        except Exception as error:
            self.publisher.report_fault("Checking a reload", error)
            event = events.ReloadRefused(action.command, ("The new launch could not be checked.",))
        await self._post_after_any_reset(event)

    async def _await_requests(self, action: do.AwaitRequests) -> None:
        left: int | None = None
        count = partial(self.tasks.retrying, "Counting requests", partial(self._count_requests, action))

        async def is_over() -> bool:
            nonlocal left
            left = await within(LAST_COUNT_TIMEOUT, count())
            return left == 0 or not self.state.is_under_way(action.command)

        await until(is_over, action.seconds)
        self.post(events.RequestsAwaited(action.command, left))

    async def _count_requests(self, action: do.AwaitRequests) -> int | None:
        if not self._gateway.is_started:
            engine = self._engines.get(self.state.attempt.engine)
            return await engine.unfinished_requests() if engine else 0
        if not (report := await self._gateway.fresh_report()):
            return None
        unfinished = report.unfinished - report.at_peers  # Under a drain, new ones keep going there.
        return {"unfinished": unfinished, "running": report.running, "at risk": report.at_risk}[action.which]

    async def _let_peers_finish(self) -> None:
        """Their answers pass through our gateway. Another stop signal ends the wait."""
        report = await self._gateway.fresh_report() if self.state.setup.options.gateway_peer else None
        if not (report and report.unfinished):
            return
        seconds = self.state.setup.launch.time_to_finish
        self.publisher.say(wording.note(f"Requests that peers serve have {seconds} s to finish."))
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not isinstance(event := await self._events.get(), events.StopRequested):
                    self._handle(event)
                    if isinstance(event, events.GatewayReported) and not event.report.unfinished:
                        return

    async def _examine(self, action: do.ExamineEngine) -> None:
        if action.keeps_running and action.seen.signature == "died":
            await asyncio.sleep(LONGEST_DYING)  # If it exits meanwhile, that is the one incident.
        report = await self._engines[action.engine].examine(action.seen)
        if self.state.setup.options.gateway and report.served_for is not None:
            await self._gateway.fresh_report()  # The decision needs the requests that were on the engine.
        await self._post_after_any_reset(Examined(action.engine, report, action.keeps_running))

    async def _post_after_any_reset(self, event: events.Event) -> None:
        await self.tasks.retrying("Storing the state", partial(in_thread, self._writer.flush, DISK_TIMEOUT))
        self.post(event)

    def _post_reset(self, before: Learned, after: Learned) -> None:
        with suppress(RuntimeError):  # The guard is exiting.
            self._event_loop.call_soon_threadsafe(self.post, events.RemediesReset(before, after))

    def _note_adapter(self, call: KeptRequest) -> None:
        self._engines.adapters_for(self.state.setup).note(call)

    async def _end_on_a_bug(self, error: Exception) -> None:
        """A bug must neither orphan an engine nor leave the guard stuck."""
        reason = "The guard met an error of its own. Please report this."
        said = wording.gave_up(Exit.TRY_LATER, reason, *wording.frames_of(error))
        record = self.state.record.closed("gave up")
        self.state = replace(
            self.state, phase=Phase.ENDED, exit_code=Exit.TRY_LATER, last_words=said, record=record
        )
        self._send_the_views()
        self.publisher.say(said)
        for number in self._engines:
            self.tasks.cancel(number)
        await self._engines.kill_all()

    async def _close(self, at_exit: AsyncExitStack) -> None:
        self.tasks.cancel(PREPARING)
        await self.tasks.finished(DISCARDING, UNKILLABLE_AFTER)
        await self._gateway.close()
        while not self._events.empty():  # The gateway's last counts are among these.
            with suppress(Exception):
                self._handle(self._events.get_nowait())
        await self._control.close()
        await self._engines.devices.close()
        self.tasks.cancel(None)
        await at_exit.aclose()
        self.tasks.cancel_all()
        await in_thread(self._writer.flush, DISK_TIMEOUT_AT_EXIT)
        for output in self._console.outputs:
            await in_thread(output.flush)
