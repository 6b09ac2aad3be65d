"""Wire the loop to the reporting that the options ask for, and run it."""

import os
from contextlib import AsyncExitStack

from guarded_vllm.cluster.key import require_a_key_for_peers
from guarded_vllm.cluster.reports import REPORT_PATH
from guarded_vllm.errors import Exit
from guarded_vllm.launch.endpoint import Endpoint
from guarded_vllm.launch.resolution import Setup
from guarded_vllm.recovery.validation import checked_book
from guarded_vllm.reporting.systemd import Systemd
from guarded_vllm.reporting.termination import report_termination
from guarded_vllm.supervisor.loop import Loop


async def guard(setup: Setup) -> Exit:
    checked_book(setup)
    require_a_key_for_peers(setup.options)
    loop = Loop(setup)
    sinks = loop.publisher.sinks
    at_exit = AsyncExitStack()
    sinks["Leaving the termination message"] = report_termination
    if setup.options.status_port:
        await _serve_the_status(loop, setup, setup.options.status_port)
    if loop.leader:
        sinks["Telling the leader"] = loop.leader
        at_exit.push_async_callback(loop.leader.send_the_last_report)
    if os.environ.get("NOTIFY_SOCKET"):
        sinks["Notifying systemd"] = Systemd(loop.tasks)
    if setup.options.webhook:
        from guarded_vllm.reporting.webhook import Webhook  # Only a guard that has one pays for its memory.

        sinks["Queueing for the webhook"] = webhook = Webhook(
            setup.options.webhook, loop.tasks, loop.publisher.warn
        )
        at_exit.push_async_callback(webhook.delivered)
    return await loop.run(at_exit)


async def _serve_the_status(loop: Loop, setup: Setup, port: int) -> None:
    # An HTTP server and the metrics library cost 6 MiB, so only a guard that needs them loads them.
    from guarded_vllm.cluster.endpoint import ReportEndpoint
    from guarded_vllm.reporting.status_port import StatusPort

    publisher = loop.publisher
    has_followers = setup.launch.has_unseen_workers and not (setup.launch.uses_ray or setup.options.leader)
    posts = {REPORT_PATH: ReportEndpoint(loop.hear, publisher.warn)} if has_followers else {}
    await StatusPort(lambda: publisher.status, posts, publisher.report_fault).serve(
        Endpoint.of(setup.launch), port
    )
