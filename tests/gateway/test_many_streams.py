"""Streams from 40 clients through kills, reloads, drains and a paused gateway, with an exact account."""

import asyncio
import itertools
import json
import os
import random
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import pytest
from support.guard import eventually, free_port
from support.streams import KEEP_ALIVE

TEXT = "The cat 猫が窓のそばで眠っている。 sleeps 😺 on. ".encode()
CLIENTS = 40
LONGEST_STREAM = 120
# The stand-in samples these anew after a cut, so they are lost, and the account has something to get wrong.
FRAGILE = {"temperature": 1, "response_format": {"type": "json_object"}}


class Clients:
    def __init__(self, url, streams):
        self.url = url
        self.streams = streams
        self.numbers = itertools.count()
        self.seen = Counter()

    def run(self):
        async def all_clients():
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(LONGEST_STREAM)) as session:
                await asyncio.gather(*(self._client(session) for _ in range(CLIENTS)))

        asyncio.run(all_clients())

    async def _client(self, session):
        while (number := next(self.numbers)) < self.streams:
            while not await self._is_taken(session, number):
                await asyncio.sleep(0.2)

    async def _is_taken(self, session, number):
        tokens = (8, 14, 29, 47)[number % 4]  # Each of these ends a character.
        is_fragile = number % 7 == 0
        body = {"prompt": f"{number}>", "max_tokens": tokens, "stream": True} | (
            FRAGILE if is_fragile else {}
        )
        async with session.post(f"{self.url}/v1/completions", json=body) as answer:
            stream = await answer.text()
        if answer.status != 200:
            assert "out of rotation" in stream
            self.seen["refused"] += 1
            return False
        assert stream.endswith("data: [DONE]\n\n")
        events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]
        text = "".join(choice["text"] for each in events for choice in each.get("choices", ()))
        if "error" in events[-1]:
            assert is_fragile, stream
            self.seen["lost"] += 1
        elif is_fragile:
            assert len(text) == tokens
        else:
            assert text == TEXT[:tokens].decode()
        self.seen["ended"] += 1
        first_token_came_before_a_pause = KEEP_ALIVE.search(stream) and not KEEP_ALIVE.search(
            stream.partition("\n")[0]
        )
        self.seen["resumed"] += bool(first_token_came_before_a_pause) and "error" not in events[-1]
        return True


class Operator:
    def __init__(self, site, guard):
        self.site = site
        self.guard = guard
        self.gateway = guard.descendant("guarded_vllm.gateway")
        self.kills = 0

    def kill_the_engine(self):
        self.site.kill_engine()
        self._await_the_recovery()

    def kill_the_server(self):
        os.kill(self.site.status["vllm_pid"], signal.SIGKILL)
        self._await_the_recovery()

    def kill_the_server_under_a_paused_gateway(self):
        self.gateway.suspend()
        try:
            os.kill(self.site.status["vllm_pid"], signal.SIGKILL)
            self.guard.wait_for("failure", self.kills + 1)
        finally:
            self.gateway.resume()
        self._await_the_recovery()

    def reload(self):
        result = self.site.run("reload", "--seed", self.kills)
        assert result.returncode == 0, result.stdout

    def drain(self):
        assert self.site.run("drain").returncode == 0
        assert "num_requests_running 0" in self.guard.get("/metrics").text
        assert self.site.run("undrain").returncode == 0

    def _await_the_recovery(self):
        self.kills += 1
        self.guard.wait_for("recovered", self.kills)


ACTS = [
    Operator.kill_the_engine,
    Operator.kill_the_server,
    Operator.kill_the_server_under_a_paused_gateway,
    Operator.reload,
    Operator.drain,
]


@pytest.mark.parametrize(("streams", "rounds"), [(1500, 1), pytest.param(20_000, 10, marks=pytest.mark.slow)])
def test_every_stream_ends_right_and_every_count_is_what_the_clients_saw(site, streams, rounds):
    port = free_port()
    words = ["--gateway", "--gateway-release-rate", 1000, "--status-port", port]
    guard = site.serving(*words, env={"STANDIN_FAST": "1"})
    clients = Clients(guard.url, streams)
    operator = Operator(site, guard)
    acts = random.Random(0).sample(ACTS * rounds, len(ACTS) * rounds)
    with ThreadPoolExecutor() as pool:
        load = pool.submit(clients.run)
        for number, act in enumerate(acts, 1):
            share = number * streams / (len(acts) + 2)
            eventually(lambda share=share: clients.seen["ended"] >= share or load.done(), 2 * LONGEST_STREAM)
            act(operator)
    load.result()
    seen = clients.seen
    print(dict(seen), site.status["requests"])
    assert seen["ended"] == streams
    assert seen["resumed"] > 0 < seen["lost"]

    fates = ("resumed", "refused", "lost")
    expected = {fate: seen[fate] for fate in fates}
    eventually(
        lambda: expected.items() <= site.status["requests"].items(), 5, lambda: str(site.status["requests"])
    )
    metrics = httpx.get(f"http://127.0.0.1:{port}/metrics").text
    for fate in fates:
        assert f'guarded_vllm_requests_total{{fate="{fate}"}} {seen[fate]:.1f}' in metrics
    guard.stop()
    incidents = [json.loads(each.read_text())["requests"] for each in site.state.glob("incidents/*.json")]
    assert len(incidents) == operator.kills
    assert sum(each["lost"] for each in incidents) == seen["lost"]
    assert sum(each["refused"] for each in incidents) == 0  # Only the drains refused any.
    # A reload resumes streams too, and is no incident.
    assert 0 < sum(each["resumed"] for each in incidents) <= seen["resumed"]
