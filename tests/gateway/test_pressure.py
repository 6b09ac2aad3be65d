"""The gateway serves whatever the engine alone would."""

import asyncio
import hashlib
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from shutil import rmtree

import aiohttp
import httpx
import pytest
from support.guard import eventually

from guarded_vllm.gateway import odd_headers
from guarded_vllm.gateway.request import ClientRequest

SMALL_BUDGET = ["--gateway-hold-bytes", "3M", "--gateway-max-body", "2M"]


def statuses_of(guard, count, tokens, meanwhile=lambda: None):
    async def ask(session):
        async with session.post(
            f"{guard.url}/v1/completions", json={"prompt": ">", "max_tokens": tokens}
        ) as answer:
            return answer.status

    async def burst():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            *statuses, _ = await asyncio.gather(
                *(ask(session) for _ in range(count)), asyncio.to_thread(meanwhile)
            )
            return Counter(statuses)

    return asyncio.run(burst())


def test_a_burst_waits_for_room_in_a_busy_api_servers_backlog(site):
    guard = site.serving("--gateway", env={"STANDIN_BACKLOG": "8"})
    gateway = guard.descendant("guarded_vllm.gateway")
    server = guard.descendant("standin")
    server.suspend()

    def wake_once_all_have_come():
        try:
            eventually(lambda: len(gateway.net_connections()) > 200)
        finally:
            server.resume()

    assert statuses_of(guard, 200, 2, wake_once_all_have_come) == {200: 200}


@pytest.mark.parametrize("clients", [90, 300])
def test_requests_wait_for_a_descriptor_under_a_low_hard_limit(site, clients):
    guard = site.serving("--gateway", prefix=["prlimit", "--nofile=128:128"], env={"STANDIN_FAST": "1"})
    assert statuses_of(guard, clients, 100) == {200: clients}
    assert "met an error" not in guard.said


def test_a_health_check_gets_a_descriptor_that_long_requests_are_waiting_for(site):
    guard = site.serving("--gateway", prefix=["prlimit", "--nofile=128:128"])
    gateway = guard.descendant("guarded_vllm.gateway")
    site.fault("hang", once=True)

    def ask_for_health():
        try:
            eventually(lambda: len(gateway.net_connections()) > 70)
            assert guard.get("/health").status_code == 200
        finally:
            site.kill_engine()

    assert statuses_of(guard, 70, 2, ask_for_health) == {200: 70}


def test_slow_uploads_that_fill_the_budget_delay_nobody(site):
    guard = site.serving("--gateway", *SMALL_BUDGET)
    body = bytes(range(256)) * 7000
    head = b"PUT /echo HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    uploads = [socket.create_connection(("127.0.0.1", site.port), site.patience) for _ in range(10)]
    for each in uploads:
        each.sendall(head % len(body))
        assert b"100 Continue" in each.recv(100)
        each.sendall(body[:1000])
    digest = hashlib.sha256(body).hexdigest()
    assert httpx.put(f"{guard.url}/echo", content=iter([body[:10], body[10:]])).json()["body"] == digest
    assert httpx.put(f"{guard.url}/echo", content=iter([body, body])).status_code == 413
    for each in reversed(uploads):
        with each, each.makefile("rb") as answer:
            each.sendall(body[1000:])
            assert digest.encode() in answer.read()


def test_a_body_with_no_room_is_served_but_not_replayed_and_a_killer_is_refused_all_the_same(site):
    guard = site.serving("--gateway", *SMALL_BUDGET)
    large = {"padding": "x" * 1_800_000}
    site.fault(request="killer")
    assert guard.chat(request_id="killer", **large).status_code == 422
    guard.wait_for("ready", 3)
    with socket.create_connection(("127.0.0.1", site.port), site.patience) as filling:
        filling.sendall(
            b"PUT /echo HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 2000000\r\n\r\n"
        )
        assert b"100 Continue" in filling.recv(100)
        assert guard.chat(request_id="killer", **large).status_code == 422
        assert guard.chat("Innocent", **large).status_code == 200
        assert len(site.starts) == 3
        site.fault("exit", request="client", once=True)
        assert guard.chat("Unlucky", **large).status_code == 502


@pytest.mark.parametrize("form", ["as-a-status", "as-an-event"])
def test_resumed_streams_wait_out_a_full_queue_and_a_new_request_gets_vllms_own_answer(site, form):
    guard = site.serving("--gateway", env={"STANDIN_SECONDS_PER_TOKEN": "0.01"})
    with ThreadPoolExecutor() as pool:
        streams = [
            pool.submit(guard.chat, f"{each}", stream=True, max_tokens=600, request_id=form)
            for each in range(4)
        ]
        eventually(lambda: "num_requests_running 4" in guard.get("/metrics").text)
        assert site.run("reload", "--max-num-queued-tokens", 2).returncode == 0
    assert [each.result().text.count('"finish_reason":"length"') for each in streams] == [1] * 4
    eventually(lambda: site.status["requests"]["resumed"] == 4)
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda _: guard.chat(max_tokens=100).status_code, range(3))
        assert sorted(answers) == [200, 200, 503]


def test_an_emptied_temporary_folder_ends_no_engine_and_keeps_no_gateway_from_it(site):
    guard = site.serving("--gateway", "--stall-timeout", 3)
    rmtree(Path(site.starts[0]["env"]["VLLM_RPC_BASE_PATH"]))
    guard.wait_for_readings(5)
    guard.descendant("guarded_vllm.gateway").kill()
    eventually(lambda: "The gateway answers again" in guard.said)
    assert guard.chat().is_success
    assert guard.events("failure") == []


def test_a_header_keeps_a_byte_that_is_not_utf_8(site):
    guard = site.serving("--gateway")
    seen = guard.get("/echo", headers={b"X-Name": b"caf\xe9"}).json()["headers"]
    assert dict(seen)["X-Name"].encode(errors="surrogateescape") == b"caf\xe9"


def test_an_aiohttp_whose_private_names_have_changed_is_left_as_it_is(monkeypatch):
    parser = odd_headers.web_protocol.HttpRequestParser
    monkeypatch.delattr(odd_headers.http_writer, "_serialize_headers")
    assert not asyncio.run(odd_headers.accept_what_uvicorn_does())
    assert odd_headers.web_protocol.HttpRequestParser is parser


@pytest.mark.parametrize(
    ("prompt", "is_parsed"),
    [(b'"%b"' % (b"word " * 10**6), True), (b"[%b1]" % (b"1," * 10**6), False)],
    ids=["text", "numbers"],
)
def test_a_body_is_parsed_only_where_that_is_quick(prompt, is_parsed):
    assert (
        bool(ClientRequest("POST", "/v1/completions", body=b'{"prompt":%b}' % prompt).fields()) == is_parsed
    )
