"""The answer check on the stand-in, through the real commands."""

import httpx
import pytest
from support.configs import DENSE, MOE, saved
from support.guard import eventually, free_port


def test_verify_shows_each_case_and_is_no_clients_request(site):
    guard = site.serving("--gateway", "--api-key", "secret-key")
    shown = site.run("verify")
    assert shown.returncode == 0
    assert [line.partition(",")[0] for line in shown.stdout.splitlines() if ": right" in line] == [
        "cold: right",
        "cached: right",
        "batch: right",
    ]
    copy = site.json("verify")["copies"][0]
    assert copy["answered"].strip() == copy["asked"]
    assert copy["asked"] not in guard.said + site.run("status", "--json").stdout
    assert not any(site.status["requests"].values())
    assert shown.stdout.startswith("Checking the answers.")  # The command waits only 10 s for a first line.


def test_damage_in_service_shows_everywhere_and_is_cured_by_a_replacement(site, server):
    port = free_port()
    reporting = ["--status-port", port, "--webhook", server.url]
    guard = site.serving("--gateway", "--stall-timeout", 3, "--scheduling-policy", "priority", *reporting)
    fault = site.fault("damage-weights")
    assert guard.wait_for("wrong_answers", patience=90)["signature"] == "wrong-answers-cold"
    assert 'answer_check{verdict="wrong"} 1.0' in httpx.get(f"http://127.0.0.1:{port}/metrics").text
    fault.unlink()
    guard.wait_for("recovered")
    eventually(lambda: [each["event"] for each in server.posted] == [*["wrong_answers"] * 2, "recovered"])
    assert any("priority" in each["fields"] for each in site.notes("requests"))
    assert site.run("verify").returncode == 0
    incident = site.json("incidents", "last")
    assert (incident["cause"]["category"], incident["remedies"]) == ("wrong_answers", [])


def test_a_pass_is_stored_so_that_a_fault_after_an_upgrade_is_seen(site):
    site.serving().stop()
    site.fault("damage-weights")
    guard = site.serving("--vllm-version", "0.33.0", "--observe", "--shakedown")
    assert len(guard.events("wrong_answers")) == len(site.starts) - 1 == 1
    assert "serving wrong answers" in eventually(
        lambda: site.status["ready_at"] and site.run("status").stdout
    )
    assert site.run("verify").returncode == 1
    guard.stop()

    assert "never been seen to copy" in site.serving("--quantization", "gptq").said


def test_another_model_in_the_same_folder_has_no_record(site):
    site.serving(saved(site.folder / "model", DENSE)).stop()
    guard = site.serving(saved(site.folder / "model", MOE), env={"STANDIN_NEVER_COPIES": "1"})
    assert (guard.events("wrong_answers"), "never been seen to copy" in guard.said) == ([], True)


def test_a_sleeping_engine_gets_no_request(site):
    guard = site.serving("--enable-sleep-mode")
    guard.post("/sleep")
    before = site.notes("requests")
    shown = site.run("verify")
    assert (shown.returncode, "asleep" in shown.stdout, site.notes("requests")) == (1, True, before)


@pytest.mark.parametrize(
    ("words", "env", "reason"),
    [
        ((), {"STANDIN_NEVER_COPIES": "1"}, "never been seen to copy"),
        ((), {"STANDIN_EMBEDS": "1"}, "writes no text"),
        ((), {"STANDIN_HEARS_ONLY": "1"}, "writes no text"),
        ((), {"STANDIN_REFUSES_GREEDY": "1"}, "the status 400"),
        (("--max-model-len", 64), {}, "context is too short"),
        (("--override-generation-config", '{"max_new_tokens": 3}'), {}, "limits its answers"),
        (("--kv-transfer-config", '{"kv_role": "kv_producer"}'), {}, "not meant to give"),
        (("--load-format", "dummy"), {}, "not meant to give"),
    ],
)
def test_where_it_cannot_judge_it_says_so_once_and_does_nothing(site, words, env, reason):
    guard = site.serving(*words, env=env)
    shown = site.run("verify")
    assert (shown.returncode, reason in shown.stdout) == (1, True)
    assert (guard.said.count(reason), len(site.starts), guard.events("wrong_answers")) == (1, 1, [])


def test_a_fault_of_batches_is_told_from_the_others(site):
    site.fault("damage-batch", unless="--no-async-scheduling")
    guard = site.serving()
    assert [each["signature"] for each in guard.events("wrong_answers")] == ["wrong-answers-batch"]
    assert guard.events("ready")[0]["remedies"] == ["no-async-scheduling"]


def test_a_drill_finds_the_remedy_that_garbles(site):
    site.fault("damage-weights", only="--no-async-scheduling")
    drilled = site.json("drill", *site.launch, "--only", "no-async-scheduling", "--load-seconds", 0.1)
    assert [each["failure"] for each in drilled["results"]] == [None, "wrong_answers (wrong-answers-cold)"]


def test_vllms_own_count_of_corrupted_requests_is_reported(site):
    guard = site.serving("--stall-timeout", 5, env={"VLLM_COMPUTE_NANS_IN_LOGITS": "1"})
    site.fault("garbage", request="client")
    guard.chat()
    guard.chat()
    eventually(lambda: site.status["corrupted_requests"] == 2)
    guard.wait_for("wrong_answers")
    assert len(guard.events("wrong_answers")) == 1
