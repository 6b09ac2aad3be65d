"""Two replicas on the stand-in, behind real nginx and real HAProxy."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from support.balancers import balancer
from support.guard import eventually
from support.replicas import await_condition, got, keep_down, replicas
from support.streams import TEXT, greedy_text, text_of

TOKENS = 3 * len(TEXT.encode())


def chat(url, text, **more):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": TOKENS, **more}
    return httpx.post(f"{url}/v1/chat/completions", json=body, headers={"X-Request-Id": text}, timeout=120)


@contextmanager
def under_load(url):
    """Yields a function that waits for some more answers. No request may fail."""
    is_over = threading.Event()
    answered = []

    def client(number):
        for serial in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            answer = chat(url, f"client-{number}-{serial}", stream=bool(number % 2)).raise_for_status()
            text = text_of(answer) if number % 2 else answer.json()["choices"][0]["message"]["content"]
            assert text == greedy_text(TOKENS)
            answered.append(number)

    def await_answers():
        enough = len(answered) + 16
        eventually(lambda: len(answered) >= enough or any(each.done() for each in clients))

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, number) for number in range(8)]
        try:
            await_answers()
            yield await_answers
        finally:
            is_over.set()
    for each in clients:
        each.result()


@pytest.mark.parametrize("program", ["nginx", "haproxy"])
def test_a_kill_a_rolling_reload_and_a_killer_fail_no_other_request(site, other_site, needs, program):
    needs(program)
    sites = [site, other_site]
    guard, _ = replicas(sites)
    with balancer(program, sites) as url, under_load(url) as await_answers:
        bring_back = keep_down(site)
        await_answers()
        eventually(lambda: site.status["requests"]["handed_over"])
        bring_back()
        guard.wait_for("recovered")

        for each, peer in itertools.permutations(sites):
            await_condition(each, peer, "ready")
            assert each.run("reload", "--seed", 1).returncode == 0
        await_answers()

        for each in sites:
            each.fault(request="killer")
        starts = [len(each.starts) for each in sites]
        assert chat(url, "killer").status_code == 422
        await_answers()
    deaths = [len(each.starts) - before for each, before in zip(sites, starts, strict=True)]
    assert min(deaths) == min(got(each, "killer") for each in sites) == 0
