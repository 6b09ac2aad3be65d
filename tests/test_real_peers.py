"""Two replicas of real vLLM, and real clients across a long outage."""

import asyncio
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from langchain_openai import ChatOpenAI
from support import shapes
from support.balancers import balancer
from support.cutting import MIDDLE, all_at_once, assert_same, clients_of, serving_worker
from support.guard import eventually
from support.models import CHAT_MODEL
from support.real import USUAL, real_vllm
from support.replicas import await_condition, await_counts, replicas

pytestmark = pytest.mark.engine
OUTAGE = 150
WANTED = {name: shapes.WITH_TOOLS[name] for name in ("chat", "completion", "response", "message")}


def test_streams_of_each_api_go_on_at_the_peer(real, other_real):
    guard, _ = replicas([real, other_real], CHAT_MODEL, *USUAL)
    uncut = all_at_once(guard, WANTED)
    real.fault("slow", at="start", seconds=600)
    assert_same(all_at_once(guard, WANTED, [("kill", MIDDLE)]), uncut)
    with clients_of(guard) as clients:
        assert_same({name: ask(clients, lambda: None) for name, ask in WANTED.items()}, uncut)
    await_counts(real, handed_over=2 * len(WANTED))
    assert len(guard.events("ready")) == 1


@pytest.mark.slow
def test_behind_real_balancers_a_kill_fails_nothing_and_a_killer_costs_one_replica(real, other_real, needs):
    def ask(url, request_id, stream=False):
        body = {
            "prompt": "Once upon a time",
            "max_tokens": 40,
            "temperature": 0,
            "stream": stream,
            "user": request_id,
        }
        return httpx.post(
            f"{url}/v1/completions", json=body, headers={"X-Request-Id": request_id}, timeout=600
        )

    needs("nginx", "haproxy")
    sites = [real, other_real]
    guard, other = replicas(sites, CHAT_MODEL, *USUAL)
    for kills, program in enumerate(("nginx", "haproxy"), 1):
        with balancer(program, sites) as url, ThreadPoolExecutor(8) as pool:
            real.fault("kill", request="client", token=MIDDLE, once=True)
            answers = list(pool.map(lambda n, url=url: ask(url, f"client-{n}", bool(n % 2)), range(24)))
        assert [each.status_code for each in answers] == [200] * 24
        assert all('"finish_reason":"length"' in each.text for each in answers)
        guard.wait_for("recovered", kills)
        await_condition(other_real, real, "ready")
    assert real.status["requests"]["handed_over"] > 0 == real.status["requests"]["lost"]

    for each in sites:
        each.fault(say="IndexError: list index out of range", request="killer")
    assert ask(guard.url, "killer").status_code == 422
    assert len(other.events("starting")) == 1


def langchain(guard):
    async def text():
        model = ChatOpenAI(
            model=CHAT_MODEL,
            base_url=f"{guard.url}/v1",
            api_key="none",
            temperature=0,
            max_tokens=30,
            max_retries=0,
        )
        return "".join([chunk.content async for chunk in model.astream("Tell me a story.")])

    return asyncio.run(text())


def bench_serve(guard, name):
    words = (
        f"bench serve --base-url {guard.url} --model {CHAT_MODEL} --dataset-name random --random-input-len 16"
    )
    words += (
        " --random-output-len 300 --num-prompts 1 --ignore-eos --temperature 0 --ready-check-timeout-sec 0"
    )
    words += f" --request-id-prefix {name} --save-result --save-detailed --result-filename {name}.json"
    site = guard.site
    subprocess.run(
        [real_vllm(), *words.split()], cwd=site.folder, env=site.env, check=True, capture_output=True
    )
    result = json.loads(Path(site.folder / f"{name}.json").read_text())
    return {key: result[key] for key in ("completed", "output_lens", "generated_texts")}


@pytest.mark.slow
def test_real_clients_get_their_whole_text_across_a_long_outage(real):
    """The SDKs would give up after 30 s of silence, and LangChain after 120 s without an event."""

    def begin(on_head=lambda: None):
        return {"langchain": pool.submit(langchain, guard)} | {
            name: pool.submit(ask, clients, on_head) for name, ask in WANTED.items()
        }

    def results(answers):
        return {name: each.result() for name, each in answers.items()}

    guard = real.serving(CHAT_MODEL, *USUAL, "--gateway")
    with clients_of(guard, timeout=30) as clients, ThreadPoolExecutor(12) as pool:
        uncut = results(begin())
        uncut_bench = bench_serve(guard, "uncut")
        assert uncut_bench["output_lens"] == [300]

        mark = real.fault("note", request="cut", token=2, once=True)
        bench = pool.submit(bench_serve, guard, "cut")
        eventually(lambda: not mark.exists(), real.patience)
        (worker := serving_worker(guard)).suspend()
        heads = threading.Semaphore(0)
        cut = begin(heads.release)
        assert all(heads.acquire(timeout=60) for _ in WANTED)
        real.fault("kill", token=MIDDLE, everyone=len(cut) + 1, once=True)
        real.fault("slow", at="start", seconds=OUTAGE, once=True)
        worker.resume()
        guard.wait_for("failure")
        held = begin()
        held_bench = pool.submit(bench_serve, guard, "held")

        assert_same(results(cut), uncut)
        # The SDK takes these from a stream's first chunk alone, which was a keep-alive.
        uncut["chat"] = {key: each for key, each in uncut["chat"].items() if not key.startswith("prompt_")}
        assert_same(results(held), uncut)
        assert bench.result() == held_bench.result() == uncut_bench
    assert real.status["recovery_seconds"][0] > OUTAGE
    await_counts(real, resumed=len(cut) + 1)
