import pytest
from support.guard import ILLEGAL_ACCESS, SAMPLER_FAULT, STANDIN, eventually

SAMPLER_OFF = "VLLM_USE_FLASHINFER_SAMPLER=0"
MTP = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}']


def remedies_when_ready(guard, count=1):
    return guard.wait_for("ready", count)["remedies"]


@pytest.mark.quick
def test_fallback_safe_goes_straight_to_safe_mode(site):
    guard = site.serving("--fallback", "safe", *MTP)
    site.fault(unless="--enforce-eager")
    guard.provoke()
    assert remedies_when_ready(guard, 2) == ["safe-mode"]
    assert guard.chat().is_success
    assert "--speculative-config" not in site.starts[1]["argv"]
    assert site.starts[1]["env"]["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
    details = guard.events("failure")[0]["details"]
    assert {f"Evidence: {ILLEGAL_ACCESS}", "Change: --enforce-eager"} <= set(details)


def test_a100_an_illegal_access_turns_the_sampler_off_and_keeps_graphs(site):
    guard = site.serving("--vllm-version", "0.9.1", "-tp", 4)
    site.fault(unless=SAMPLER_OFF)
    guard.provoke()
    assert remedies_when_ready(guard, 2) == ["no-flashinfer-sampler"]
    assert site.starts[1]["argv"] == site.starts[0]["argv"]


@pytest.mark.quick
def test_a100_a_fault_followed_by_a_hang_does_not_wait_for_the_stall_timeout(site):
    guard = site.serving("--vllm-version", "0.9.1", "--stall-timeout", 3000)
    site.fault("raise-then-hang", SAMPLER_FAULT, unless=SAMPLER_OFF)
    guard.provoke()
    assert remedies_when_ready(guard, 2) == ["no-flashinfer-sampler"]


def test_h20_a_draft_that_reads_past_its_table_loses_speculation_and_not_graphs(site):
    eagle = '{"method": "eagle3", "model": "draft", "num_speculative_tokens": 2}'
    assertion = "k.py:37: thread: [4,0,0] Assertion `index out of bounds: 0 <= tmp7 < 2048` failed."
    site.fault(say=f"{assertion}\nRuntimeError: CUDA error: device-side assert triggered", only="eagle3")
    guard = site.up("--vllm-version", "0.10.0", "--speculative-config", eagle)
    assert remedies_when_ready(guard) == ["no-speculation"]


def test_l20_a_failed_capture_climbs_from_piecewise_graphs_to_safe_mode(site):
    capture = "RuntimeError: Triton Error [CUDA]: operation not permitted when stream is capturing"
    site.fault(say=capture, at="start", unless="--enforce-eager")
    guard = site.up("--vllm-version", "0.17.1", "-tp", 2, *MTP)
    assert remedies_when_ready(guard) == ["piecewise-graphs", "no-speculation", "safe-mode"]
    assert "--speculative-config" in site.starts[1]["argv"]


def test_arc_a_lost_device_is_met_by_the_shakedown_and_speculation_goes(site):
    lost = "RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)"
    site.fault(say=lost, only="mtp", running=4)
    guard = site.up(
        "--profile",
        "xpu-b60",
        "--vllm-version",
        "0.14.1",
        "--enforce-eager",
        "-tp=4",
        *MTP,
        env={"STANDIN_SECONDS_PER_TOKEN": "0.03"},
    )
    assert remedies_when_ready(guard) == ["no-speculation"]
    assert "while starting" in guard.events("failure")[0]["message"]
    assert site.starts[1]["at"] - site.starts[0]["at"] >= 5


def test_a_clients_text_restarts_nothing_and_is_not_blamed_later(site):
    guard = site.serving()
    assert guard.chat(model=f"x\n{ILLEGAL_ACCESS}").status_code == 404
    site.fault("print", ILLEGAL_ACCESS, once=True)
    trials = len(site.notes("requests"))
    guard.chat()
    eventually(lambda: any(each["id"] != "client" for each in site.notes("requests")[trials:]))
    assert guard.chat(max_tokens=200).is_success
    site.kill_engine()
    assert guard.wait_for("failure")["category"] == "unexplained"
    assert len(guard.events("failure")) == 1


def test_a_wrong_flag_is_started_once(site):
    site.fault("exit", "vllm: error: unrecognized arguments: --wrong", at="start", status=2)
    guard = site.up("--wrong")
    assert (guard.exit_code(), len(site.starts)) == (78, 1)
    assert any(line.startswith("Fix: ") for line in guard.events("gave_up")[0]["details"])


def test_giving_up_names_the_first_cause_and_a_relaunch_does_not_climb_again(site):
    site.fault(at="start", once=True)
    site.fault("exit", "", at="start")
    guard = site.up("--max-restarts", 2)
    assert (guard.exit_code(), len(site.starts)) == (75, 3)
    assert guard.events("gave_up")[0]["category"] == "kernel_fault"
    assert "no-flashinfer-sampler" in site.up().wait_for("starting")["remedies"]


def learn(site):
    site.fault(say=SAMPLER_FAULT, unless=SAMPLER_OFF, once=True)
    assert site.serving().stop() == 0


def test_a_remedy_is_remembered_for_its_launch_until_reset(site):
    learn(site)
    guard = site.serving("--api-key", "another", "--served-model-name", "x")
    assert (
        guard.wait_for("degraded")["details"][-1].count(f"--name {site.port}") == 2
    )  # For reset and reload.
    guard.stop()
    upgraded = site.serving("--vllm-version", "0.33.0")
    assert remedies_when_ready(upgraded) == []
    upgraded.stop()
    assert site.json("plan", *site.launch)["learned"] == ["no-flashinfer-sampler"]
    assert site.json("reset") == {"forgotten": {str(site.port): ["no-flashinfer-sampler"]}}
    assert remedies_when_ready(site.serving()) == []


@pytest.mark.quick
def test_a_reset_reaches_a_running_guard_at_its_next_start(site):
    learn(site)
    guard = site.serving()
    assert "guarded-vllm restart" in site.run("reset", "no-flashinfer-sampler").stdout
    site.kill_engine()
    assert remedies_when_ready(guard, 2) == []


@pytest.mark.parametrize(("content", "is_kept"), [("{broken", False), ('{"format": 99}', True)])
def test_a_damaged_or_newer_file_does_not_keep_the_server_down(site, content, is_kept):
    file = site.write(site.state / "remedies.json", content)
    learn(site)
    assert "remedies.json" in site.guards[0].said
    assert (file if is_kept else file.with_suffix(".damaged")).read_text() == content


def test_a_profile_adds_a_signature_and_its_remedy(site):
    profile = site.write(
        "mine.yaml",
        """
        extends: cuda
        signatures: [{name: odd, category: engine_bug, pattern: 'Gremlin \\d+', names: [no-gremlins]}]
        remedies: [{name: no-gremlins, env: {VLLM_GREMLINS: off}, args: {block-size: 32}}]
        """,
    )
    site.fault(say="OSError: Gremlin 7 woke up", at="start", unless="VLLM_GREMLINS=0")
    assert remedies_when_ready(site.up("--profile", profile)) == ["no-gremlins"]
    assert "--block-size" in site.starts[-1]["argv"]


def test_remedies_that_cured_nothing_are_not_learned_once_a_person_has_fixed_the_cause(site):
    cause = site.fault("exit", "", at="start")
    assert site.up().exit_code() == 75
    cause.unlink()
    site.serving().stop()
    assert remedies_when_ready(site.serving()) == []


def test_a_reset_during_a_start_holds(site):
    learn(site)
    guard = site.up()
    guard.wait_for("starting")
    (server := guard.descendant("standin")).suspend()
    site.run("reset")
    server.resume()
    guard.wait_for("ready")
    guard.stop()
    assert remedies_when_ready(site.serving()) == []


def test_a_run_that_denies_a_learned_remedy_does_not_erase_it(site):
    learn(site)
    assert site.serving("--deny", "no-flashinfer-sampler").stop() == 0
    assert remedies_when_ready(site.serving()) == ["no-flashinfer-sampler"]


def test_a_remedy_says_that_it_overrides_the_user(site):
    site.fault(say=SAMPLER_FAULT, unless=SAMPLER_OFF)
    guard = site.serving(env={"VLLM_USE_FLASHINFER_SAMPLER": "1"})
    assert "This overrides your VLLM_USE_FLASHINFER_SAMPLER." in guard.said


def test_a_launch_that_has_served_outlasts_an_upgrade_of_its_command(site):
    command = site.write("vllm", f'#!/bin/sh\nexec {STANDIN} "$@"\n')
    command.chmod(0o755)
    guard = site.serving("--vllm", command, "--max-backoff", 60)
    command.chmod(0o644)
    site.kill_engine()
    assert guard.wait_for("failure", 2)["signature"] == "cannot-spawn"
    command.chmod(0o755)
    guard.wait_for("recovered")
