"""The makers' newest wheel serves on a posed card, with a worker that has no model."""

import os
import signal

import pytest
from support import shapes
from support.cards import H20, WHEELS, installed, posed
from support.cutting import EARLY, LATE, all_at_once, assert_same, serving_worker
from support.guard import eventually
from support.models import CHAT_MODEL
from support.real import RealSite

pytestmark = pytest.mark.cards
STREAMS = {
    "chat": shapes.chat(shapes.STORY),
    "completion": shapes.completion("Once upon a time"),
    "response": shapes.response(shapes.STORY),
    **{f"message {number}": shapes.message(shapes.said(f"Tell me story {number}.")) for number in range(6)},
}


@pytest.fixture
def card(tmp_path):
    site = RealSite(tmp_path, installed(WHEELS[0]))
    site.env |= posed(H20, tmp_path / "card") | {"CUDA_STARTS": str(tmp_path / "cuda-starts")}
    site.engine += [CHAT_MODEL, "--enforce-eager", "--worker-cls", "modelless_worker.Worker"]
    yield site
    assert site.close() == []


def test_a_standby_a_kill_a_fault_a_hang_and_a_reload_cut_no_stream(card):
    guard = card.serving("--standby", "--stall-timeout", 6, "--gateway-isolation-seconds", 1)
    assert card.status["profile"] == "h20"
    uncut = all_at_once(guard, STREAMS)
    eventually(lambda: card.status["standby"] == "ready", card.patience)
    standby = {str(each.pid) for each in card.processes() if "EngineCore" in " ".join(each.cmdline())}
    standby -= {str(serving_worker(guard).pid)}
    starts = card.folder / "cuda-starts"
    assert standby
    assert not standby & set(starts.read_text().split() if starts.exists() else ())

    for deaths in ([("kill", EARLY)], [("raise", LATE)], [("hang", LATE)]):
        assert_same(all_at_once(guard, STREAMS, deaths), uncut)
    failures = guard.events("failure")
    assert [each["category"] for each in failures] == ["unexplained", "kernel_fault", "hang"]
    assert "releasing the standby" in guard.events("starting")[1]["message"].lower()
    assert "VLLM_USE_FLASHINFER_SAMPLER=0" in guard.events("starting")[2]["message"]
    stacks = card.json("incidents", "last")["stacks"]
    dump = next(index for index, line in enumerate(stacks) if line.startswith("VLLM_STACK_DUMP"))
    assert any("_strike" in line for line in stacks[dump : dump + 81])
    assert "/health" not in guard.stdout.read_text().replace("/health,", "").partition("startup complete")[2]

    assert card.run("reload", "--max-num-seqs", 32).returncode == 0
    assert_same(all_at_once(guard, STREAMS), uncut)
    assert card.status["requests"]["lost"] == 0


def test_after_a_restart_nobody_is_answered_from_the_weights_that_a_trainer_had_replaced(card):
    guard = card.serving("--gateway", "--weight-transfer-config", "{}", env={"VLLM_SERVER_DEV_MODE": "1"})
    assert "vllm:generation_tokens_total" in (metrics := guard.get("/metrics").text)
    assert all(
        line.endswith(" 0.0")
        for line in metrics.splitlines()
        if line.startswith("vllm:generation_tokens_total")
    )
    assert guard.chat().is_success
    os.kill(serving_worker(guard).pid, signal.SIGKILL)
    guard.wait_for("recovered")
    eventually(lambda: card.status["resting"] and "Send the weights again" in guard.said)
    assert guard.chat().status_code == 503
    assert guard.post("/resume").is_success
    assert guard.chat().is_success


def test_under_the_rust_frontend_a_worker_needs_no_probe_and_a_kill_is_nobodys_fault(card):
    words = ["--worker-cls", "modelless_worker.WorkerWithoutAProbe", "--stall-timeout", 3]
    guard = card.serving(*words, env={"VLLM_USE_RUST_FRONTEND": "1"})

    def tokens():
        return [
            each for each in guard.get("/metrics").text.splitlines() if "generation_tokens_total{" in each
        ]

    for _ in range(3):
        before = tokens()
        eventually(lambda before=before: tokens() != before or guard.events("failure"))
    assert guard.events("failure") == []
    os.kill(serving_worker(guard).pid, signal.SIGKILL)
    failure = guard.wait_for("failure")
    assert (failure["category"], failure["remedies"]) == ("unexplained", [])
    assert "nobody's fault" in " ".join(failure["details"])
