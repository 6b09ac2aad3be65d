"""What an operator meets after the first day, on the stand-in."""

import os
import pty
import re
import shlex
import signal
import subprocess
from contextlib import suppress

import pytest
from support.guard import COMMAND, SAMPLER_FAULT, eventually, is_alive
from support.replicas import await_counts, in_the_background, keep_down

from guarded_vllm.lifecycle.last_guard import incident_of_a_dead_guard
from guarded_vllm.state.schemas import Status

SAMPLER_OFF = "VLLM_USE_FLASHINFER_SAMPLER=0"


def test_what_one_replica_has_learned_is_given_to_another_and_lasts_as_long_as_the_option(site, other_site):
    for each in (site, other_site):
        each.fault(say=SAMPLER_FAULT, unless=SAMPLER_OFF)
    site.serving()
    line = re.search(r"for replicas +(.*)", site.run("status").stdout)[1]
    assert line == "--remedy no-flashinfer-sampler"

    other = other_site.serving(
        *shlex.split(line), "--remedy", "fewer-sequences=8", "--remedy", "no-speculation"
    )
    assert (other.events("failure"), len(other_site.starts)) == ([], 1)
    assert "--remedy no-speculation is skipped, because it would change nothing" in other.said
    assert other_site.run("restart").returncode == 0
    assert " ".join(other_site.starts[-1]["argv"]).count("--max-num-seqs 8") == 1
    remedies = [(each["name"], each["confirmed"]) for each in other_site.status["remedies"]]
    assert remedies == [("no-flashinfer-sampler", True), ("fewer-sequences", True)]
    assert "--remedy no-flashinfer-sampler --remedy fewer-sequences=8" in other_site.run("status").stdout
    other.stop()
    assert other_site.json("plan", *other_site.launch)["learned"] == []


def test_the_remedies_of_a_profile_add_to_those_of_the_command_line(site):
    profile = site.write("own.yaml", "extends: cuda\nguard: {remedy: [eager, fewer-sequences=4]}")
    argv = site.json("plan", *site.launch, "--profile", profile, "--remedy", "fewer-sequences=8")["argv"]
    assert ("--enforce-eager" in argv, "--max-num-seqs 8" in " ".join(argv)) == (True, True)


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("--remedy eagre", "Did you mean"),
        ("--remedy fewer-sequences", "fewer-sequences=NUMBER"),
        ("--remedy fewer-sequences=nan", "fewer-sequences=NUMBER"),
        ("--remedy eager=1", "takes no number"),
        ("--remedy eager --deny eager", "Leave one of them out"),
        ("--remedy eager --observe", "Leave one of them out"),
    ],
)
def test_a_wrong_remedy_is_refused_with_the_fix(site, words, fix):
    result = site.run("up", *site.launch, *words.split())
    assert (result.returncode, fix in result.stderr) == (2, True)


def test_an_override_is_named_when_it_beats_a_file_and_when_it_is_lost_and_can_be_undone(site):
    site.write("vllm.yaml", "max-num-seqs: 4")
    guard = site.serving("--config", "vllm.yaml", "--gateway")
    first = site.run("reload", "--max-num-seqs", 8, "--seed", 1, "--enforce-eager").stdout
    assert not re.search("still beat|standby|standin.py", first)
    site.write("vllm.yaml", "max-num-seqs: 16")
    assert "still beat the launch's own: --max-num-seqs 8 --seed 1" in site.run("reload").stdout
    assert site.run("reload", "--max_num_seqs=", "--enforce-eager=").returncode == 0
    argv = " ".join(site.starts[-1]["argv"])
    assert ("--max-num-seqs 16" in argv, "--seed 1" in argv, "--enforce-eager" in argv) == (True, True, False)
    assert site.run("reload", "--max-num-seqs", 16).returncode == 0
    assert site.status["reloads"] == {"done": 4}
    guard.stop()
    assert 'arguments that this launch lacks: --seed 1"' in site.serving("--config", "vllm.yaml").said


def test_a_key_is_neither_removed_by_an_undo_nor_taken_back_by_a_restart_in_silence(site):
    guard = site.serving("--api-key", "old")
    for spelling in ("--api-key=", "--api_key=", "--api-k="):
        refused = site.run("reload", spelling)
        assert (refused.returncode, "open the server" in refused.stdout, len(site.starts)) == (1, True, 1)
    assert "sets an empty value" in site.run("reload", "--api-key", "new", "--root-path=").stdout
    guard.stop()
    assert "lacks: --api-key" in site.serving("--api-key", "old").said


def test_a_reload_that_leaves_no_key_says_that_the_server_is_open(site):
    guard = site.serving()
    for words, is_open in [(["--api-key", "a"], False), (["--api-key="], True), (["--api-key", "b"], False)]:
        assert ("will answer anyone" in site.run("reload", *words).stdout) == is_open
        assert guard.get("/v1/models").is_success == is_open
    assert "will answer anyone" not in site.run("reload", "--api-key", "c").stdout
    assert "will answer anyone" in site.run("reload", "--api-key", "").stdout


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("--webhook http://a", "Restart the guard with it"),
        ("--standby", "in the profile"),
        ("X=1", "under `env`"),
    ],
)
def test_reload_says_where_a_setting_that_it_cannot_take_belongs(site, words, fix):
    result = site.run("reload", *words.split())
    assert (result.returncode, fix in result.stderr) == (2, True)


@pytest.mark.parametrize("then", ["stop", "up"])
def test_a_guards_death_leaves_one_incident_and_its_engine_is_ended(site, then):
    site.serving().stop(signal.SIGKILL)
    engine = site.starts[0]
    if then == "stop":
        assert site.run("stop").returncode == 0
        assert not any(is_alive(engine[each]) for each in ("pid", "engine_core"))
        assert site.json("status")["instances"][0]["state"] == "stopped"
    site.serving().stop()
    site.serving().stop()
    (incident,) = site.json("incidents")["incidents"]
    assert incident["cause"]["signature"] == "guard-died"
    assert incident["outcome"] == {"stop": "stopped", "up": "worked"}[then]
    assert "without a stop" in site.run("incidents", "last").stdout


def test_a_guards_death_is_recorded_even_if_the_next_launch_is_refused(site):
    site.serving().stop(signal.SIGKILL)
    assert site.run("up", *site.launch, "--checks").returncode == 75  # It finds no card.
    (incident,) = site.json("incidents")["incidents"]
    assert (incident["cause"]["signature"], incident["outcome"]) == ("guard-died", "gave up")


def test_a_guard_that_was_killed_while_stopping_gets_advice_on_the_stop_timeout():
    incident = incident_of_a_dead_guard(Status("chat", "stopping", pid=1), 0, "")
    assert "stop timeout" in incident.cause.advice


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can make files for another user.")
def test_a_stop_under_sudo_leaves_the_incidents_to_the_services_user(site):
    site.serving().stop(signal.SIGKILL)
    with suppress(FileNotFoundError):
        (site.state / "incidents").rmdir()
    os.chown(site.state, 1234, -1)
    assert site.run("stop").returncode == 0
    assert [each.stat().st_uid for each in site.state.glob("incidents/**/*")] == [1234]
    assert (site.state / "incidents").stat().st_uid == 1234


def test_several_instances_get_a_line_each_are_found_by_port_and_are_not_reset_unasked(site, other_site, gpu):
    gpu()
    other_site.env |= {name: site.env[name] for name in ("XDG_STATE_HOME", "LD_LIBRARY_PATH", "NVML")}
    site.serving("--name", "chat")
    other = other_site.serving()
    eventually(lambda: site.run("status").returncode == 0)
    lines = site.run("status").stdout.splitlines()
    assert [bool(re.match(r"\w+: serving .*A100", each)) for each in lines] == [True, True]
    assert re.match(r"chat: serving.*\n.*\n +cards .*A100", site.run("status", "--name", site.port).stdout)

    other_site.fault(say=SAMPLER_FAULT, unless=SAMPLER_OFF)
    other.provoke()
    other.wait_for("degraded")
    eventually(lambda: "for replicas" in site.run("status").stdout)
    for answer, status in ((b"n\n", 1), (b"y\n", 0)):
        assert other_site.json("plan", *other_site.launch)["learned"]
        ours, theirs = pty.openpty()
        os.write(ours, answer)
        assert (
            subprocess.call([COMMAND, "reset"], env=site.env, stdin=theirs, stdout=theirs, stderr=theirs)
            == status
        )
        os.close(ours)
        os.close(theirs)
    assert not other_site.json("plan", *other_site.launch)["learned"]
    assert site.run("reset", stdin=subprocess.DEVNULL).returncode == 0


def test_the_log_names_each_held_or_lost_request_by_its_id_and_without_its_text(site):
    guard = site.serving("--gateway")
    site.fault("exit", request="unlucky", token=2, once=True)
    guard.chat(
        "private", request_id="unlucky", stream=True, temperature=1, response_format={"type": "json_object"}
    )
    guard.wait_for("recovered")
    bring_back = keep_down(site)
    waiting = in_the_background(guard.chat, "private", request_id="patient")
    eventually(lambda: site.status["waiting"] == 1)
    bring_back()
    assert waiting.result().is_success
    assert guard.chat(request_id="ordinary").is_success
    await_counts(site, lost=1)
    eventually(lambda: len(guard.events("requests")) == 2)
    lost, held = (each["details"] for each in guard.events("requests"))
    assert lost == ["unlucky: lost"]
    assert re.fullmatch(r"patient: held for [\d.]+ s", *held)
    assert "private" not in guard.said


def test_a_failure_is_explained_without_contradiction_or_useless_advice(site):
    guard = site.serving("--standby")
    site.kill_engine()
    assert "gives no cause" not in guard.wait_for("failure")["message"]
    guard.wait_for("recovered")
    eventually(lambda: "Downtime" in site.run("incidents", "last").stdout)
    assert "--standby does" not in site.run("incidents", "last").stdout

    error = "ValueError: No available memory for the cache blocks."
    for arguments, advice in (
        ("{}", "--gpu-memory-utilization"),
        ("{'kv_cache_memory_bytes': 1000}", "Raise --kv-cache"),
    ):
        log = f"INFO 01-02 03:04:05 [utils.py:1] non-default args: {arguments}\n{error}"
        assert advice in site.run("diagnose", "-", input=log).stdout
