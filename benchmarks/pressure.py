"""The gateway under pressure on the stand-in: many streams at a kill, and large bodies."""

import asyncio
import resource
import time
from collections import Counter
from pathlib import Path

import aiohttp
from common import at, fresh, heading, row, stream
from support.guard import Site

MIB = 1 << 20
BUDGET = 256 * MIB  # This is the default of --gateway-hold-bytes.
CAP_ABOVE_THE_BUDGET = 64 * MIB


def session():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())


async def across_a_kill(streams, tokens=20):
    """Return the counts of whole and of resumed streams, and the seconds from ready to a new first token."""
    with fresh(Site) as site:
        guard = site.serving(
            "--gateway", "--no-answer-check", env={"STANDIN_FAST": "1", "STANDIN_SECONDS_PER_TOKEN": "0.5"}
        )
        begun, answered_at = asyncio.Semaphore(0), []
        async with session() as clients:
            running = asyncio.gather(
                *(stream(clients, guard.url, tokens, begun.release) for _ in range(streams))
            )
            for _ in range(streams):
                await begun.acquire()
            site.kill_engine()
            ready = await asyncio.to_thread(guard.wait_for, "ready", 2)
            await stream(clients, guard.url, 1, lambda: answered_at.append(time.time()))
            whole = sum(events == tokens for _, events in await running)
        resumed = site.json("status")["instances"][0]["requests"]["resumed"]
    return whole, resumed, answered_at[0] - at(ready)


async def uploads(clients, each, megabytes, is_capped=False):
    """Return the statuses, and the gateway's memory when idle and at its peak."""

    async def body():
        for _ in range(megabytes):
            yield bytes(10**6)

    async def client(through):
        for _ in range(each):
            length = {"Content-Length": str(megabytes * 10**6)}
            async with through.post(f"{guard.url}/echo", data=body(), headers=length) as answer:
                statuses[answer.status] += 1

    with fresh(Site) as site:
        guard, statuses = site.serving("--gateway", env={"STANDIN_FAST": "1"}), Counter()
        gateway = guard.descendant("guarded_vllm.gateway")
        idle = gateway.memory_info()
        if is_capped:
            gateway.rlimit(resource.RLIMIT_AS, (idle.vms + BUDGET + CAP_ABOVE_THE_BUDGET,) * 2)
        async with session() as through:
            await asyncio.gather(*(client(through) for _ in range(clients)))
        peak = Path(f"/proc/{gateway.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return f"{statuses[418]} of {clients * each} answered", idle.rss // MIB, int(peak) >> 10


async def main():
    heading("On the stand-in", "Result", "Beside")
    for streams in (500, 2000):
        whole, resumed, wait = await across_a_kill(streams)
        result = f"{resumed:,} resumed, {whole:,} whole; a new request's first token {wait:.2f} s after ready"
        row(f"A kill with {streams:,} streams in flight", result, "0.5 s a token")
    for name, how in {
        "40 bodies of 20 MB, one at a time": (1, 40, 20),
        "100 MB bodies from 15 clients, under a memory cap": (15, 2, 100, True),
    }.items():
        answered, idle, peak = await uploads(*how)
        row(name, f"{answered}; at most {peak} MiB", f"idle: {idle} MiB")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(main())
