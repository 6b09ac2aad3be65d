import itertools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import pytest
from support.guard import SAMPLER_FAULT, eventually
from support.streams import KEEP_ALIVE, TEXT, events, joined

USAGE = {"stream_options": {"include_usage": True}}
NO_HOOK = {"STANDIN_IGNORES_THE_HOOK": "1"}
SAMPLED_JSON = {"stream": True, "temperature": 1, "response_format": {"type": "json_object"}}


@pytest.mark.parametrize("death", ["raise", "exit", "hang"])
@pytest.mark.quick
def test_a_request_is_replayed_and_a_stream_resumed(site, death):
    guard = site.serving("--gateway", "--stall-timeout", 2)
    uncut = guard.chat(max_tokens=40, stream=True, **USAGE)
    site.fault(death, request="client", token=32, once=True)
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(guard.chat, max_tokens=500, request_id="whole")
        eventually(lambda: site.notes("requests")[-1]["id"] == "whole")
        cut = guard.chat(max_tokens=40, stream=True, **USAGE)
    assert whole.result().json()["usage"]["completion_tokens"] == 500
    assert events(cut) == events(uncut)
    assert KEEP_ALIVE.search(cut.text)
    assert not KEEP_ALIVE.search(uncut.text)
    assert "\n:" not in cut.text
    assert len(site.starts) == 2


@pytest.mark.parametrize("env", [{}, NO_HOOK])
def test_a_sampled_stream_goes_on_from_its_past_since_it_would_not_come_out_the_same_again(site, env):
    guard = site.serving("--gateway", env=env)
    site.fault(request="client", token=20, once=True)
    cut = guard.chat(max_tokens=30, stream=True, temperature=1, **USAGE)
    assert '"error"' not in cut.text
    assert len(joined(cut, "content")) == 30
    assert len(site.starts) == 2


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize(
    ("more", "env"), [({"stop": "x"}, {}), ({}, NO_HOOK), ({"return_token_ids": True}, NO_HOOK)]
)
def test_a_cut_inside_a_character_loses_and_repeats_nothing(site, route, more, env):
    guard = site.serving("--gateway", env=env)
    chat = "chat" in route
    fields = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16} if chat else {"prompt": ">"}
    uncut = guard.post(route, stream=True, **fields, **USAGE, **more)
    site.fault(request="client", token=10, once=True)
    cut = guard.post(route, stream=True, **fields, **USAGE, **more)
    assert "".join(joined(cut, "content" if chat else "text")) == "The cat 猫が"
    assert joined(cut, "token_ids") == joined(uncut, "token_ids")
    assert events(cut)[-3:] == events(uncut)[-3:]
    assert len(site.starts) == 2


def test_without_the_hook_an_unsound_stream_gets_the_error_unless_none_of_it_was_sent(site):
    guard = site.serving("--gateway", env=NO_HOOK)
    site.fault(request="client", once=True)
    assert "error" not in guard.chat(stream=True, stop=["x"]).text
    site.fault(request="client", token=2, once=True)
    *_, error, done = events(guard.chat("Another", stream=True, stop=["x"]))
    assert "EngineCore encountered an issue" in error
    assert done == "data: [DONE]"
    guard.wait_for("ready", 3)
    site.fault("exit", request="client", token=2, once=True)
    with pytest.raises(httpx.RemoteProtocolError):
        guard.chat("A third", stream=True, stop=["x"])
    guard.wait_for("ready", 4)
    assert guard.said.count("the hook failed its trial: it sent no notes") == 1
    assert ["--middleware" in each["argv"] for each in site.starts] == [True, False, False, False]


def test_a_sampled_grammar_ends_in_an_error_without_waiting_and_a_greedy_one_goes_on(site):
    guard = site.serving("--gateway")
    site.fault(request="client", token=2, once=True)
    assert '"error"' not in guard.chat(**SAMPLED_JSON | {"temperature": 0}).text
    site.fault(request="client", token=2, once=True)
    site.fault("hang", at="start")
    *_, error, done = events(guard.chat(**SAMPLED_JSON))
    assert (json.loads(error[6:])["error"]["code"], done) == (503, "data: [DONE]")


@pytest.mark.parametrize("env", [{}, NO_HOOK])
def test_a_buffered_stream_is_safe(site, env):
    guard = site.serving("--gateway", "--gateway-buffer-streams", env=env)
    site.fault(request="client", token=2, once=True)
    answer = guard.chat(**SAMPLED_JSON, **USAGE)
    assert len(joined(answer, "content")) == 4
    assert events(answer)[-1] == "data: [DONE]"
    assert len(site.starts) == 2


def test_a_client_can_neither_give_the_hook_a_past_nor_see_its_notes(site):
    guard = site.serving("--gateway")
    forged = guard.chat(stream=True, headers={"X-Guarded-Vllm-Past": "5"})
    assert events(forged) == events(guard.chat(stream=True))
    assert "guarded-vllm" not in forged.text


def test_an_engine_that_dies_of_the_hooks_trial_comes_back_without_the_hook(site):
    site.fault(say="TypeError: unexpected argument", only="--middleware", token=5)
    guard = site.serving("--gateway", "--max-restarts", 0, "--no-answer-check")
    assert [each["signature"] for each in guard.events("failure")] == ["resume-hook-failed"]
    assert (guard.events("ready")[0]["remedies"], guard.chat(max_tokens=9).status_code) == ([], 200)


def test_a_route_that_changes_state_is_never_replayed(site):
    guard = site.serving("--gateway")
    site.fault("exit", request="lora", once=True)
    assert guard.post("/v1/load_lora_adapter").status_code == 502
    assert guard.chat().is_success
    assert [each["id"] for each in site.notes("requests")].count("lora") == 1


@pytest.mark.parametrize("death", ["raise", "hang"])
def test_a_killer_among_innocents_costs_two_restarts_and_no_remedy(site, death):
    guard = site.serving(
        "--gateway", "--max-restarts", 1, "--stall-timeout", 2, "--gateway-isolation-seconds", 1
    )
    site.fault(death, request="killer")
    with ThreadPoolExecutor() as pool:
        innocents = [pool.submit(guard.chat, f"Innocent {number}", max_tokens=900) for number in range(3)]
        eventually(lambda: "num_requests_running 3" in guard.get("/metrics").text)
        killer = guard.chat("private words", request_id="killer")
    assert killer.status_code == 422
    assert "died twice" in killer.text
    assert all(each.result().is_success for each in innocents)
    assert guard.chat("private words").status_code == 422
    eventually(lambda: "see `guarded-vllm quarantine`" in site.run("status").stdout)
    assert (guard.wait_for("ready", 3)["remedies"], len(site.starts)) == ([], 3)
    incident = site.json("incidents", "last")
    assert incident["request"]["hash"] in killer.text
    assert "messages: 1" in incident["request"]["shape"]
    assert "private words" not in json.dumps(incident) + guard.said


@pytest.mark.parametrize(("death", "others"), [("hang", 0), ("hang", 1), ("raise-then-hang", 12)])
def test_a_killer_that_hangs_the_engine_is_convicted_though_its_client_never_waits_for_that(
    site, death, others
):
    guard = site.serving("--gateway", "--stall-timeout", 3)
    site.fault(death, request="killer")
    body = {"messages": [{"role": "user", "content": "Killer"}], "max_tokens": 4}
    is_over = threading.Event()

    def innocent(number):
        texts = (
            f"{number} {serial}"
            for serial in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count())
        )
        return [guard.chat(text, max_tokens=200, stream=True).text for text in texts]

    def is_refused():
        """The client gives up long before the guard does, and tries again once the server is back."""
        failures = len(guard.events("failure"))
        try:
            url = f"{guard.url}/v1/chat/completions"
            return (
                httpx.post(url, json=body, headers={"X-Request-Id": "killer"}, timeout=1).status_code == 422
            )
        except httpx.TimeoutException:
            if sum(each["id"] == "killer" for each in site.notes("requests")) > failures:
                guard.wait_for("recovered", failures + 1)

    with ThreadPoolExecutor(12) as pool:
        innocents = [pool.submit(innocent, number) for number in range(others)]
        try:
            eventually(lambda: f"num_requests_running {others}" in guard.get("/metrics").text)
            eventually(is_refused, 90, lambda: guard.said[-3000:])
        finally:
            is_over.set()
    assert not [text for each in innocents for text in each.result() if '"error"' in text]
    # An innocent request may happen to come even nearer to the first silence than the killer.
    assert len(guard.events("failure")) in ((2, 3) if others else (2,))
    assert guard.wait_for("ready", len(guard.events("failure")) + 1)["remedies"] == []
    assert site.json("plan", *site.launch, "--gateway")["learned"] == []


def test_a_remedy_that_the_signature_names_stays_and_a_later_killer_finds_the_cure_for_all(site):
    guard = site.serving("--gateway")
    site.fault(say=SAMPLER_FAULT, request="killer", unless="PIECEWISE")
    assert guard.chat("First", request_id="killer").status_code == 422
    assert guard.wait_for("ready", 3)["remedies"] == ["no-flashinfer-sampler"]
    assert guard.chat("Second", request_id="killer").status_code == 422
    assert guard.chat("Third", request_id="killer").is_success
    guard.wait_for("ready", 6)
    assert [each["remedies"][1:] for each in guard.events("ready")[3:]] == [
        ["no-async-scheduling"],
        [],
        ["piecewise-graphs"],
    ]
    eventually(lambda: "refused for this crash (2) are served again" in guard.said)
    assert guard.chat("First", request_id="killer").is_success


def test_a_killer_that_its_client_sends_again_only_later_is_found_too(site):
    guard = site.serving("--gateway", env=NO_HOOK)
    site.fault(request="killer", token=2)
    for ready in (2, 3):
        assert "error" in guard.chat(request_id="killer", stream=True, stop=["x"]).text
        guard.wait_for("ready", ready)
        assert guard.chat("Innocent").is_success
    assert guard.chat(request_id="killer", stream=True, stop=["x"]).status_code == 422


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_innocent_request_does_not_hide_the_killer(site, stream):
    guard = site.serving(
        "--gateway", "--gateway-isolation-seconds", 4, env={"STANDIN_SECONDS_PER_TOKEN": "0.01"}
    )
    site.fault(request="killer", token=50)
    with ThreadPoolExecutor() as pool:
        killer = pool.submit(guard.chat, "Killer", request_id="killer", max_tokens=60)
        eventually(lambda: site.notes("requests")[-1]["id"] == "killer")
        innocent = guard.chat(max_tokens=420, stream=stream, **USAGE)
    assert re.search(r'"completion_tokens": ?420', innocent.text)
    assert not stream or "".join(joined(innocent, "content")).startswith(TEXT * 6)
    assert "died twice" in killer.result().text
    assert len(site.starts) == 3


def test_a_slow_killer_on_a_busy_server_is_caught_at_the_third_death(site):
    guard = site.serving("--gateway", env={"STANDIN_SECONDS_PER_TOKEN": "0.03"})
    site.fault(say="IndexError: list index out of range", request="killer", token=120)
    with ThreadPoolExecutor() as pool:
        killer, statuses = pool.submit(guard.chat, "Killer", request_id="killer", max_tokens=200), set()
        while not killer.done():
            statuses.add(guard.chat(f"Innocent {len(site.notes('requests'))}").status_code)
    assert (killer.result().status_code, statuses) == (422, {200})
    assert (guard.wait_for("ready", 4)["remedies"], len(site.starts)) == ([], 4)


def connections_to_the_engine(site):
    """The kernel lists a connection under the socket's path even before it is accepted."""
    argv = site.starts[-1]["argv"]
    return Path("/proc/net/unix").read_text().count(argv[argv.index("--uds") + 1]) - 1


@pytest.mark.quick
def test_a_stream_whose_head_arrives_as_its_engine_is_given_up_goes_on(site):
    """A paused gateway finds the heads, the engine's death and the guard's word all at once."""
    guard = site.serving("--gateway")
    gateway, engine = guard.descendant("guarded_vllm.gateway"), guard.descendant("standin")
    assert guard.chat().is_success
    hang = site.fault("hang", request="cut", once=True)
    engine.suspend()
    with ThreadPoolExecutor(10) as pool:
        try:
            answers = [pool.submit(guard.chat, stream=True, request_id=f"cut{each}") for each in range(10)]
            eventually(lambda: connections_to_the_engine(site) >= 10)
            gateway.suspend()
            engine.resume()
            # The gateway may have been paused before it wrote to its last connections, so not all arrive.
            eventually(lambda: not hang.exists())
            engine.kill()
            guard.wait_for("starting", 2)
            gateway.resume()
            assert not wait(answers, site.patience).not_done
        finally:
            guard.stop()
    assert ["".join(joined(each.result(), "content")) for each in answers] == ["The "] * 10
