"""Several guards that are each other's peers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from support.guard import eventually

KEY = {"GUARDED_VLLM_NODE_KEY": "the same on every replica"}


def peer_words(sites, scheme="http"):
    return ["--gateway", *(f"--gateway-peer={scheme}://127.0.0.1:{each.port}" for each in sites)]


def replicas(sites, *words, env=None, scheme="http"):
    """Every replica gets the same list. Returns their guards, once each sees all the others."""
    guards = [each.up(*words, *peer_words(sites, scheme), env=KEY | (env or {})) for each in sites]
    for guard in guards:
        guard.url = guard.url.replace("http:", f"{scheme}:")
        guard.wait_for("ready")
    for site in sites:
        for other in set(sites) - {site}:
            await_condition(site, other, "ready")
    return guards


def await_condition(site, peer, condition):
    def shown():
        return [each for url, each in site.status["peers"].items() if url.endswith(f":{peer.port}")]

    eventually(lambda: condition in shown(), site.patience, lambda: str(site.status["peers"]))


def await_counts(site, **expected):
    """The fates that are not named must be 0. `held` is no fate of that kind."""
    counts = (
        dict.fromkeys(("replayed", "resumed", "handed_over", "abandoned", "refused", "lost"), 0) | expected
    )
    eventually(
        lambda: counts.items() <= site.status["requests"].items(), 10, lambda: str(site.status["requests"])
    )


def got(site, request_id):
    return sum(each["id"] == request_id for each in site.notes("requests"))


def in_the_background(call, *arguments, **fields):
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(call, *arguments, **fields)
    finally:
        pool.shutdown(wait=False)


def keep_down(site):
    """Kill its engine from outside. No other comes up until the function that this returns is called."""
    hang = site.fault("hang", at="start")
    starts = len(site.starts)
    site.kill_engine()
    eventually(lambda: len(site.starts) > starts)

    def bring_back():
        hang.unlink()
        eventually(lambda: site.status["vllm_pid"])
        os.kill(site.status["vllm_pid"], signal.SIGKILL)

    return bring_back
