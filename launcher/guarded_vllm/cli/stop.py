import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from guarded_vllm.cli.commanding import Conversation, running_instance
from guarded_vllm.cli.instances import readable_instances
from guarded_vllm.cli.parameters import AsJson, taking
from guarded_vllm.errors import GuardError
from guarded_vllm.launch.options import Options
from guarded_vllm.lifecycle.last_guard import incident_of_a_dead_guard
from guarded_vllm.state.control_socket import ControlRequest, ask_guard
from guarded_vllm.state.instance_files import InstanceFiles
from guarded_vllm.state.schemas import Status
from guarded_vllm.supervisor.preparation import clear_leftovers


@taking("name", "state_dir")
def command(given: Options, as_json: AsJson = False) -> None:
    """Drain an instance and then stop it. Returns when its guard has gone.

    It stops even if requests are left when the drain's time is up, and then exits 1. If the guard was
    killed, it ends the vLLM that was left behind.
    """
    found = readable_instances(given, given.name)
    killed = [(each, last) for each in found if (last := each.status().load()) and last.lacks_an_end]
    if killed and not any(each.folder.has_live_guard() for each in found):
        if len(killed) > 1:
            names = ", ".join(files.folder.name for files, _ in killed)
            raise GuardError(f"Several guards have died ({names}). Choose one with --name or --state-dir.")
        _stop_without_its_guard(*killed[0], as_json=as_json)
    folder = running_instance(given)
    guard = Conversation(folder, as_json=as_json)
    try:
        drain = guard.ask(ControlRequest("drain", before_a_stop=True))
    except KeyboardInterrupt:
        guard.say("The instance is not stopped, and stays out of rotation until `guarded-vllm undrain`.")
        guard.end(has_succeeded=False)
    with suppress(GuardError):  # It has just answered, so its socket is gone only if it is ending anyway.
        ask_guard(folder, ControlRequest("stop"), object)
    while folder.has_live_guard():
        time.sleep(0.05)
    guard.say(f"The instance {folder.name} has stopped.", event="stopped")
    # Only a follower and a guard whose engine has gone refuse a drain, and neither has a request.
    guard.end(drain.succeeded or drain.refusal is not None)


def _stop_without_its_guard(files: InstanceFiles, last: Status, *, as_json: bool) -> NoReturn:
    output = Conversation(files.folder, as_json=as_json)
    files = replace(files, read_only=False, mark=files.folder.claim(as_guard=False))
    # Its platform is not stored, so it gets the gentle end that an Arc card needs.
    asyncio.run(clear_leftovers(files, "xpu", lambda said: output.say(said.text)))
    incident = incident_of_a_dead_guard(last, time.time(), "`guarded-vllm stop` has ended what it left.")
    number = max((each.number for each in files.incidents()), default=0) + 1
    files.incident(incident.id).save(replace(incident, outcome="stopped", number=number))
    files.status().save(
        replace(last, state="stopped", exit_code=0, last_cause=incident.cause, last_incident=incident.id)
    )
    output.say(f"The instance {last.name} has stopped. Its guard had died.", event="stopped")
    output.end(has_succeeded=True)
