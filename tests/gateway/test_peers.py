"""Replicas on the stand-in. A replica whose next start hangs shows that its peer did the serving."""

import json
import os
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx
import pytest
import trustme
from support.guard import eventually, free_port
from support.replicas import (
    KEY,
    await_condition,
    await_counts,
    got,
    in_the_background,
    keep_down,
    peer_words,
    replicas,
)
from support.streams import TEXT, events, greedy_text, text_of

NO_HOOK = {"STANDIN_IGNORES_THE_HOOK": "1"}
LONG = 18 * len(TEXT.encode())
SLOWLY = {"STANDIN_SECONDS_PER_TOKEN": "0.004"}


def streaming(guard, on, request_id="long", tokens=LONG, **fields):
    """Begin a long stream, and return its future once the site `on` has made some of its tokens."""
    mark = on.fault("note", request=request_id, token=10, once=True)
    answer = in_the_background(
        guard.chat, request_id, request_id=request_id, max_tokens=tokens, stream=True, **fields
    )
    eventually(lambda: not mark.exists())
    return answer


def held(guard, request_id, **fields):
    before = guard.site.status["requests"]["held"]
    answer = in_the_background(guard.chat, request_id=request_id, **fields)
    eventually(lambda: guard.site.status["requests"]["held"] > before)
    return answer


@contextmanager
def frozen(guard):
    gateway = guard.descendant("guarded_vllm.gateway")
    gateway.suspend()
    try:
        yield
    finally:
        gateway.resume()


@pytest.mark.parametrize("env", [{}, NO_HOOK])
@pytest.mark.quick
def test_after_a_kill_from_outside_cut_and_new_requests_are_served_by_the_peer(site, other_site, env):
    port = free_port()
    site.env["GUARDED_VLLM_STATUS_PORT"] = str(port)
    guard, _ = replicas([site, other_site], "--api-key", "secret", env=env)
    key = {"Authorization": "Bearer secret"}
    assert guard.chat(request_id="healthy", headers=key).is_success
    whole = in_the_background(guard.chat, request_id="whole", max_tokens=LONG, headers=key)
    eventually(lambda: got(site, "whole"))
    stream = streaming(guard, site, headers=key, temperature=1, stream_options={"include_usage": True})
    keep_down(site)
    assert len(text_of(stream.result())) == LONG
    assert f'"completion_tokens":{LONG}' in events(stream.result())[-2]
    assert "guarded-vllm" not in stream.result().text
    assert whole.result().json()["choices"][0]["message"]["content"] == greedy_text(LONG)
    assert guard.chat(request_id="new", headers=key).is_success
    assert guard.chat(request_id="stranger").status_code == 401
    assert [got(other_site, each) for each in ("healthy", "long", "new", "stranger")] == [0, 1, 1, 0]
    assert guard.get("/health").status_code == 503

    await_counts(site, handed_over=3)
    await_counts(other_site)
    assert 'fate="handed_over"} 3.0' in (metrics := httpx.get(f"http://127.0.0.1:{port}/metrics").text)
    assert 'guarded_vllm_peers{condition="ready"} 1.0' in metrics
    eventually(lambda: site.json("incidents", "last")["requests"]["handed_over"] == 3)
    shown = site.run("status").stdout
    assert f"{other_site.port}: ready" in shown
    assert f"{site.port}: this instance" in shown


def test_a_first_start_a_reload_and_a_drain_keep_nobody_waiting(site, other_site):
    other_site.serving("--gateway", env=KEY | SLOWLY)
    hang = site.fault("hang", at="start")
    guard = site.up("--gateway", "--gateway-peer", f"http://localhost:{other_site.port}/", env=KEY | SLOWLY)
    eventually(lambda: site.starts)
    assert guard.chat(request_id="first").is_success
    assert guard.get("/v1/models").json()["data"][0]["id"] == "model"
    hang.unlink()
    guard.descendant("standin").kill()
    guard.wait_for("ready")

    stream = streaming(guard, site)
    assert site.run("reload", "--seed", 1).returncode == 0
    assert text_of(stream.result()) == greedy_text(LONG)

    assert site.run("drain").returncode == 0
    stream = streaming(guard, other_site, "drained")
    assert site.run("stop").returncode == 0
    assert text_of(stream.result()) == greedy_text(LONG)
    assert [got(other_site, each) for each in ("first", "long", "drained")] == [1, 1, 1]


@pytest.mark.parametrize("death", ["raise", "hang"])
def test_a_killer_its_retries_and_its_fellow_suspects_stay_while_others_go_to_the_peer(
    site, other_site, death
):
    guard, _ = replicas([site, other_site], "--stall-timeout", 3, env=SLOWLY)
    for each in (site, other_site):
        each.fault(death, request="killer")
    innocent = streaming(guard, site)
    hang = site.fault("hang", at="start")
    killer = in_the_background(guard.chat, "Killer", request_id="killer")
    guard.wait_for("starting", 2)
    retry = held(guard, "killer", text="Killer")
    assert guard.chat(request_id="new").is_success
    hang.unlink()
    guard.descendant("standin").kill()
    assert (killer.result().status_code, retry.result().status_code) == (422, 422)
    assert text_of(innocent.result()) == greedy_text(LONG)
    assert site.run("drain").returncode == 0
    assert guard.chat("Killer", request_id="killer").status_code == 422
    assert [got(other_site, each) for each in ("killer", "long", "new")] == [0, 0, 1]
    assert len(other_site.starts) == 1


def test_a_new_killer_takes_down_one_peer_and_no_other(site, other_site, third_site):
    sites = [site, other_site, third_site]
    guard, *_ = replicas(sites)
    bring_back = keep_down(site)
    for each in sites:
        each.fault(request="killer")
    killer = held(guard, "killer", text="Killer")
    eventually(lambda: len(other_site.starts) + len(third_site.starts) == 3)
    for each in sites[1:]:
        await_condition(site, each, "ready")
    retry = held(guard, "killer", text="Killer")
    assert guard.chat().is_success
    bring_back()
    assert (killer.result().status_code, retry.result().status_code) == (422, 422)
    assert got(other_site, "killer") + got(third_site, "killer") == 1


def test_a_body_that_the_peer_has_quarantined_is_refused_and_goes_nowhere_else(site, other_site):
    guard, other = replicas([site, other_site])
    other_site.fault(request="killer")
    assert other.chat("Killer", request_id="killer").status_code == 422
    await_condition(site, other_site, "ready")
    keep_down(site)
    assert guard.chat("Killer", request_id="killer").status_code == 422
    assert got(other_site, "killer") == 2


def test_a_stream_outlives_its_peer_and_when_all_are_down_requests_are_held(site, other_site, third_site):
    guard, other, third = replicas([site, other_site, third_site], env=SLOWLY)
    bring_back = keep_down(site)
    assert third_site.run("drain").returncode == 0
    stream = streaming(guard, other_site)
    assert third_site.run("undrain").returncode == 0
    keep_down(other_site)
    assert text_of(stream.result()) == greedy_text(LONG)
    assert got(third_site, "long") == 1

    stream = streaming(guard, third_site, "second")
    third.descendant("guarded_vllm.gateway").kill()
    keep_down(third_site)
    waiting = [held(guard, "here"), held(other, "there")]
    bring_back()
    assert text_of(stream.result()) == greedy_text(LONG)
    assert [each.result().status_code for each in waiting] == [200, 200]
    assert [got(site, each) for each in ("second", "here", "there")] == [1, 1, 1]


def test_a_stream_of_a_drained_replica_outlives_its_peer(site, other_site, third_site):
    guard, *_ = replicas([site, other_site, third_site], env=SLOWLY)
    assert [each.run("drain").returncode for each in (site, third_site)] == [0, 0]
    stream = streaming(guard, other_site, tokens=2 * LONG)
    assert third_site.run("undrain").returncode == 0
    await_condition(site, third_site, "ready")
    keep_down(other_site)
    assert text_of(stream.result()) == greedy_text(2 * LONG)
    assert (got(site, "long"), got(third_site, "long")) == (0, 1)


def test_a_stream_that_a_stop_cuts_is_finished_by_the_peer(site, other_site):
    guard, _ = replicas([site, other_site], env=SLOWLY)
    stream = streaming(guard, site)
    assert guard.stop() == 0
    assert text_of(stream.result()) == greedy_text(LONG)
    await_counts(site, handed_over=1)


def test_a_frozen_peer_and_a_full_one_are_passed_over(site, other_site, third_site):
    other_site.engine += ["--max-num-queued-tokens", "20"]
    guard, other, _ = replicas([site, other_site, third_site], env=SLOWLY)
    keep_down(site)
    with frozen(other):
        answers = [in_the_background(guard.chat, request_id="frozen") for _ in range(4)]
        assert all(each.result().is_success for each in answers)
    assert (got(other_site, "frozen"), got(third_site, "frozen")) == (0, 4)

    await_condition(site, other_site, "ready")
    for _ in range(20):
        in_the_background(other.provoke, max_tokens=4000)
    eventually(lambda: "num_requests_running 20" in other.get("/metrics").text)
    assert all(guard.chat(request_id="full").is_success for _ in range(4))
    assert got(third_site, "full") == 4


def test_a_stream_at_a_peer_that_freezes_goes_on_at_home(site, other_site):
    guard, other = replicas([site, other_site], env=SLOWLY)
    bring_back = keep_down(site)
    stream = streaming(guard, other_site)
    with frozen(other):
        bring_back()
        assert text_of(stream.result()) == greedy_text(LONG)
    await_counts(site, resumed=1)


@pytest.mark.parametrize(
    ("words", "env", "condition", "warning"),
    [
        (["--gateway"], {"GUARDED_VLLM_NODE_KEY": "other"}, "another key", "the same GUARDED_VLLM_NODE_KEY"),
        (["--gateway"], {}, "another key", "has no node key"),
        ([], KEY, "not a peer", "Give it --gateway"),
        (
            ["large", "--served-model-name", "large", "--gateway"],
            KEY,
            "another model",
            "serves another model",
        ),
    ],
)
def test_an_unfit_peer_is_warned_of_and_gets_nothing(site, other_site, words, env, condition, warning):
    other_site.serving(*words, env=env)
    guard = site.serving(*peer_words([other_site]), "--gateway-hold-seconds", 1, env=KEY)
    await_condition(site, other_site, condition)
    eventually(lambda: warning in guard.said)
    keep_down(site)
    assert guard.chat().status_code == 503
    assert got(other_site, "client") == 0


def test_what_needs_our_own_engine_waits_for_it(site, other_site):
    """That is an adapter, KV blocks, and whatever the peer's other key and shorter context would fail."""
    other_site.engine += ["--max-model-len", "1000"]
    guard, other = replicas([site, other_site])
    for each, names in ((guard, ("shared", "mine", "differs")), (other, ("shared", "differs"))):
        for name in names:
            path = f"/{name}-{each.site.port}" if name == "differs" else f"/{name}"
            assert each.post("/v1/load_lora_adapter", lora_name=name, lora_path=path).is_success
    bring_back = keep_down(site)
    assert guard.chat(request_id="shared", model="shared").is_success
    staying = [
        held(guard, "stays", model="mine"),
        held(guard, "stays", model="differs"),
        held(guard, "stays", kv_transfer_params={"remote_block_ids": [1]}),
        held(guard, "stays", text="x" * 6000),
    ]
    assert other_site.run("reload", "--api-key", "another").returncode == 0
    await_condition(site, other_site, "ready")
    staying.append(held(guard, "stays"))
    bring_back()
    assert [each.result().status_code for each in staying] == [200] * 5
    assert (got(other_site, "stays"), got(other_site, "shared")) == (0, 1)


@pytest.mark.parametrize("difference", ["weights", "tokenizer", "version"])
def test_a_past_goes_only_to_the_same_weights_tokenizer_and_version(site, other_site, difference):
    for each in (site, other_site):
        differs = each is other_site and difference
        each.write("folder/config.json", "{}")
        each.write("folder/model.safetensors", (b"b" if differs == "weights" else b"a") * 100_000)
        each.write("folder/tokenizer.json", "[1]" if differs == "tokenizer" else "[]")
        each.engine += ["--vllm-version", "0.33.0"] if differs == "version" else []
    guard, _ = replicas([site, other_site], "folder", "--served-model-name", "model", env=SLOWLY)
    stream = streaming(guard, site)
    bring_back = keep_down(site)
    assert guard.chat(request_id="new").is_success
    bring_back()
    assert text_of(stream.result()) == greedy_text(LONG)
    assert (got(other_site, "long"), got(other_site, "new")) == (0, 1)


def test_a_guard_that_can_be_no_peer_does_not_read_the_models_files_before_it_is_ready(site):
    site.write("folder/config.json", "{}")
    os.truncate(site.write("folder/vocab.bin", ""), 1 << 40)
    assert site.serving("folder", "--served-model-name", "model", "--gateway").chat().is_success


def test_a_client_cannot_pose_as_a_peer(site, other_site):
    guard, _ = replicas([site, other_site])
    for proof in ("", "a b", "0" * 64 + " " + "0" * 64, "offer"):
        headers = {"X-Guarded-Vllm-Peer": proof, "X-Guarded-Vllm-Past": "0"}
        assert guard.chat(stream=True, headers=headers).status_code == 403
        assert guard.get("/health", headers=headers).status_code == 403
    assert got(site, "client") == 0


def test_over_tls_a_peer_must_have_our_certificate_or_our_authority(site, other_site, third_site):
    ours, strangers = (trustme.CA().issue_cert("llm.example") for _ in range(2))
    for each, certificate in ((site, ours), (other_site, ours), (third_site, strangers)):
        file = each.write("tls.pem", certificate.private_key_and_cert_chain_pem.bytes())
        each.engine += ["--ssl-certfile", str(file), "--ssl-keyfile", str(file)]
    third_site.serving("--gateway", env=KEY)
    guard, _ = replicas([site, other_site], *peer_words([third_site], "https"), scheme="https")
    eventually(lambda: f"{third_site.port} is not trusted" in guard.said)
    keep_down(site)
    assert all(guard.chat().is_success for _ in range(2))
    assert got(other_site, "client") == 2


@pytest.mark.parametrize(
    ("words", "env", "fix"),
    [
        (["--gateway-peer", "http://b:8000"], KEY, "Add --gateway"),
        (["--gateway", "--gateway-peer", "http://b:8000"], {}, "GUARDED_VLLM_NODE_KEY"),
        *(
            (["--gateway", "--gateway-peer", url], KEY, "as in http://10.0.0.2:8000")
            for url in (
                "b:8000",
                "http://b:port",
                "http://b:8000/v1",
                "http://me:pw@b",
                "http://[b",
                "http://a..b",
            )
        ),
    ],
)
def test_bad_input_is_refused_with_the_fix(site, words, env, fix):
    for command in ("up", "doctor"):
        result = site.run(command, *site.launch, *words, env=env)
        assert (result.returncode, fix in result.stderr, "Traceback" in result.stderr) == (2, True, False)


def test_a_name_that_does_not_resolve_is_only_a_warning(site):
    # The resolver rejects this name by itself, so no query leaves the machine.
    guard = site.serving(
        "--gateway", env=KEY | {"GUARDED_VLLM_GATEWAY_PEER": "http://[fe80::1%25nowhere]:8000"}
    )
    eventually(lambda: "does not resolve" in guard.said)
    assert guard.chat().is_success


def test_a_client_that_gives_up_while_it_is_held_is_counted(site):
    guard = site.serving("--gateway")
    keep_down(site)
    with closing(HTTPConnection("127.0.0.1", site.port)) as client:
        client.request("POST", "/v1/completions", json.dumps({"prompt": ">"}))
        eventually(lambda: site.status["requests"]["held"] == 1)
    await_counts(site, abandoned=1)
    eventually(lambda: site.json("incidents", "last")["requests"]["abandoned"] == 1)
    assert "1 abandoned" in site.run("status").stdout
    guard.stop(hurry=True)


def test_a_model_that_a_reload_removes_gets_its_404_while_the_new_one_starts(site):
    guard = site.serving("small", "--served-model-name", "small", "--gateway")
    site.fault("hang", at="start", only="large")
    in_the_background(site.run, "reload", "large", "--served-model-name", "large")
    guard.wait_for("starting", 2)
    assert guard.chat(model="small").status_code == 404
    waiting = held(guard, "client", model="large")
    guard.stop(hurry=True)
    assert waiting.result().status_code == 503
