"""Cut streams on a real vLLM, and compare each final message with the uncut one."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import openai
import psutil
import pytest

from support.guard import eventually

EARLY, MIDDLE, LATE = 2, 11, 20
# These differ between any two answers, cut or not.
BY_CHANCE = {"id", "call_id", "created", "created_at", "completed_at", "signature", "system_fingerprint"}
OF_THE_CACHE = {"input_tokens_details", "cached_tokens_per_turn"}


def leaves(value, path=""):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        kept = ((key, each) for key, each in items if key not in BY_CHANCE | OF_THE_CACHE)
        return {name: leaf for key, each in kept for name, leaf in leaves(each, f"{path}/{key}").items()}
    return {path: value}


def assert_same(cut, uncut):
    cut, uncut = leaves(cut), leaves(uncut)
    pairs = {path: (cut.get(path, "missing"), uncut.get(path, "missing")) for path in cut | uncut}
    differences = [
        f"{path}: {a!r}, {b!r}" for path, (a, b) in pairs.items() if a != pytest.approx(b, abs=0.01)
    ]
    assert not differences, "\n".join(differences[:60])


@contextmanager
def clients_of(guard, **more):
    how = {"api_key": "none", "max_retries": 0, **more}
    with (
        openai.OpenAI(base_url=f"{guard.url}/v1", **how) as one,
        anthropic.Anthropic(base_url=guard.url, **how) as other,
    ):
        yield SimpleNamespace(openai=one, anthropic=other)


def serving_worker(guard):
    """On one card the model runs in the engine core. A standby has processes with the same titles."""
    processes = psutil.Process(guard.site.status["vllm_pid"]).children(recursive=True)
    titled = {
        title: each
        for each in processes
        for title in ("Worker", "EngineCore")
        if f"VLLM::{title}" in " ".join(each.cmdline())
    }
    return titled.get("Worker") or titled["EngineCore"]


def all_at_once(guard, wanted, deaths=()):
    """Each death strikes once every stream has that many tokens since the last start."""
    heads, starts, worker = (
        threading.Semaphore(0),
        len(guard.events("starting")),
        serving_worker(guard),
    )
    with clients_of(guard) as clients, ThreadPoolExecutor(len(wanted)) as pool:
        worker.suspend()  # So that they all begin together.
        answers = {name: pool.submit(ask, clients, heads.release) for name, ask in wanted.items()}
        assert all(heads.acquire(timeout=60) for _ in wanted)
        for number, (death, token) in enumerate(deaths, 1):
            guard.site.fault(death, token=token, everyone=len(wanted), once=True)
            if number == 1:
                worker.resume()
            guard.wait_for("starting", starts + number)
        if not deaths:
            worker.resume()
        return {name: each.result() for name, each in answers.items()}


def assert_resumed(guard, wanted, rounds):
    uncut = all_at_once(guard, wanted)
    for deaths in rounds:
        assert_same(all_at_once(guard, wanted, deaths), uncut)
    counts = lambda: guard.site.json("status")["instances"][0]["requests"]  # noqa: E731
    eventually(lambda: counts()["resumed"] == len(wanted) * len(rounds), 20, counts)
    assert counts()["lost"] == 0
    return uncut
