"""`reload`, `drain`, `undrain` and `stop`, on the stand-in."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from support.guard import COMMAND, eventually, free_port, is_alive

from guarded_vllm.state.control_socket import SOCKET_NAME

SLOWLY = {"STANDIN_SECONDS_PER_TOKEN": "0.01"}
TOO_SMALL = "ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`."
NEW_KEY = {"Authorization": "Bearer new-secret"}
SAMPLED_JSON = {"temperature": 1, "response_format": {"type": "json_object"}}


def is_whole(answer):
    return '"finish_reason":"length"' in answer.text and '"error"' not in answer.text


def assert_ended(result, code, words=""):
    assert result.returncode == code, result.stdout + result.stderr
    assert words in result.stdout + result.stderr


def running(site, guard, pool, **fields):
    before = len(site.notes("requests"))
    answer = pool.submit(guard.chat, stream=True, request_id=f"long{before}", **fields)
    eventually(lambda: len(site.notes("requests")) > before)
    return answer


@pytest.mark.quick
def test_a_reload_resumes_what_it_can_waits_for_the_rest_and_is_no_failure(site, server):
    guard = site.serving("--gateway", "--webhook", server.url, env=SLOWLY)
    with ThreadPoolExecutor() as pool:
        long = running(site, guard, pool, max_tokens=700, headers=NEW_KEY)
        sampled = running(site, guard, pool, max_tokens=400, **SAMPLED_JSON)
        result = site.run("reload", "--seed", 7, "--api-key", "new-secret")
    assert result.returncode == 0, result.stdout
    assert "Change: --seed 7" in result.stdout, result.stdout
    assert is_whole(sampled.result())
    assert is_whole(long.result())
    assert [guard.chat(headers=each).status_code for each in ({}, NEW_KEY)] == [401, 200]
    assert "new-secret" not in result.stdout + guard.said + json.dumps(site.status)
    assert [each["shared_with"] for each in site.notes("devices")] == [0, 0]
    assert (site.status["restarts"], site.json("incidents")["incidents"], server.posted) == (0, [], [])
    assert "--seed 7" in site.run("status").stdout
    site.kill_engine()
    guard.wait_for("recovered")
    assert "--seed" in site.starts[-1]["argv"]


def test_a_new_launch_that_fails_is_rolled_back_and_a_typo_pauses_nobody(site):
    guard = site.serving("--gateway", "--max-restarts", 0, env=SLOWLY)
    site.fault(
        "exit", "vllm serve: error: argument --dtype: invalid choice: 'flat'", at="imports", only="flat"
    )
    refused = site.run("reload", "--dtype", "flat")
    assert refused.returncode == 1
    assert "invalid choice: 'flat'" in refused.stdout
    assert (len(guard.events("starting")), site.status["requests"]["held"]) == (1, 0)

    site.fault(say=TOO_SMALL, at="start", only="--seed")
    with ThreadPoolExecutor() as pool:
        long = running(site, guard, pool, max_tokens=600)
        rolled_back = site.json("reload", "--seed", 7)
    assert not rolled_back["succeeded"]
    assert "Cause: kv_cache" in str(rolled_back["events"])
    assert is_whole(long.result())
    assert guard.events("failure") == []
    assert "--seed" not in site.notes("devices")[-1]["argv"]
    eventually(lambda: (site.status["reload_arguments"], site.status["reloading"]) == ([], False))


def test_a_stream_is_not_resumed_on_another_model(site):
    guard = site.serving("one", "--gateway", "--shutdown-timeout", 1, env=SLOWLY)
    site.fault("hang", request="long", token=5, once=True)
    with ThreadPoolExecutor() as pool:
        stuck = running(site, guard, pool, max_tokens=100)
        assert "some requests (1) are still running" in site.run("reload", "two").stdout
    assert "changed to another model" in stuck.result().text
    assert site.status["model"] == "two"


def test_without_the_gateway_a_reload_reads_the_files_again_and_says_that_the_port_closes(site):
    config = site.write("config.yaml", "seed: 1")
    guard = site.serving("--config", config)
    for content, words, said in (
        ("seed: [", [], "config.yaml"),
        ("seed: 2", ["--port", free_port()], "cannot change the address"),
        ("seed: 2", ["--stall-timeout=5"], "an option of the guard's"),
    ):
        config.write_text(content)
        result = site.run("reload", *words)
        assert result.returncode > 0
        assert said in result.stdout + result.stderr
        assert len(site.starts) == 1
    result = site.run("reload")
    assert result.returncode == 0
    assert "The port closes" in result.stdout
    assert "Change: --seed 2" in result.stdout
    assert guard.chat().is_success


def test_a_reload_says_that_the_preload_daemon_keeps_its_weights(site):
    site.serving("--load-format", "ipc_cache")
    assert "keeps the weights that the daemon has" in site.run("reload").stdout


def test_a_second_command_is_refused_and_a_crash_ends_the_reload(site):
    guard = site.serving("--gateway")
    site.fault("hang", at="imports", only="--seed")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(site.run, "reload", "--seed", 7)
        eventually(lambda: len(site.starts) == 2)
        assert_ended(site.run("reload"), 1, "A reload is under way")
        site.kill_engine()
    assert first.result().returncode == 1
    assert "is being recovered" in first.result().stdout
    assert guard.chat().is_success
    assert not is_alive(site.starts[1]["pid"])


@pytest.mark.parametrize("step", ["preparing", "finishing", "starting"])
@pytest.mark.parametrize("victim", ["guard", "old", "new"])
def test_a_kill_during_a_reload_leaves_no_orphan_and_never_two_engines(site, step, victim):
    guard = site.serving("--standby", env=SLOWLY)
    with ThreadPoolExecutor() as pool:
        if step == "finishing":
            running(site, guard, pool, max_tokens=1000, **SAMPLED_JSON)
        else:
            fault = site.fault("hang", at="imports" if step == "preparing" else "step", only="--seed")
        pool.submit(site.run, "reload", "--seed", 7)
        new = eventually(lambda: [each for each in site.starts if "--seed" in each["argv"]])[0]
        if step == "finishing":
            eventually(lambda: "are held" in guard.said)
        if step == "starting":
            eventually(lambda: "trial requests" in guard.said.partition("The new launch is prepared")[2])
        pid = {"guard": guard.process, "old": site.starts[0], "new": new}[victim]
        with suppress(ProcessLookupError):
            os.kill(pid.pid if victim == "guard" else pid["pid"], signal.SIGKILL)
        if step != "finishing":
            fault.unlink()
    if victim == "guard":
        guard.process.wait()
        guard = site.serving("--standby")
    assert guard.chat().is_success
    assert not any(each["shared_with"] for each in site.notes("devices"))


def test_a_drained_engine_finishes_its_requests_takes_no_new_ones_and_is_never_ended(site):
    port = free_port()
    guard = site.serving("--gateway", "--status-port", port, "--stall-timeout", 2, env=SLOWLY)
    with ThreadPoolExecutor() as pool:
        long = running(site, guard, pool, max_tokens=200)
        assert site.run("drain").returncode == 0
        assert is_whole(long.result(timeout=1))
    answers = (
        guard.chat(),
        guard.get("/health"),
        guard.get("/metrics"),
        httpx.get(f"http://127.0.0.1:{port}/readyz"),
    )
    assert [each.status_code for each in answers] == [503, 503, 200, 503]
    assert "drained" in site.run("status").stdout
    site.fault("hang", once=True)
    eventually(lambda: "is left alone" in guard.said)
    assert guard.events("failure") == []
    assert is_alive(site.starts[0]["pid"])
    assert site.run("undrain").returncode == 0
    assert guard.wait_for("recovered")["category"] == "hang"
    assert guard.chat().is_success


@pytest.mark.parametrize("words", [[], ["--standby"]])
def test_stop_lets_requests_finish_and_returns_when_the_guard_has_gone(site, words):
    guard = site.serving(*words, env=SLOWLY)
    with ThreadPoolExecutor() as pool:
        long = running(site, guard, pool, max_tokens=300)
        assert site.run("stop").returncode == 0
    assert is_whole(long.result())
    assert site.status["state"] == "stopped"
    assert guard.exit_code() == 0
    assert "No running instance" in site.run("stop").stderr


def test_a_start_can_be_stopped_and_a_guard_without_a_socket_is_named(site):
    site.fault("hang", at="start")
    guard = site.up()
    guard.wait_for("starting")
    socket = site.state / SOCKET_NAME
    hidden = socket.rename(site.state / "hidden")
    result = site.run("reload")
    assert result.returncode == 75
    assert "earlier release" in result.stderr
    hidden.rename(socket)
    assert (site.run("stop").returncode, guard.exit_code()) == (0, 0)


def test_a_stop_that_leaves_a_request_running_stops_and_fails(site):
    guard = site.serving("--gateway", env=SLOWLY)
    site.fault("hang", request="long", token=5, once=True)
    with ThreadPoolExecutor() as pool:
        running(site, guard, pool, max_tokens=100)
        drain = pool.submit(site.run, "drain")
        eventually(lambda: site.status["drained"])
        assert_ended(site.run("stop"), 1, "some requests (1) are still running")
    assert_ended(drain.result(), 1, "some requests (1) are still running")
    assert guard.exit_code() == 0


@pytest.mark.parametrize("trouble", ["no counters", "a slow gateway", "a death"])
def test_a_drain_ends_only_after_the_requests(site, trouble):
    guard = site.serving("--disable-log-stats" if trouble == "no counters" else "--gateway", env=SLOWLY)
    with ThreadPoolExecutor() as pool:
        long = running(site, guard, pool, max_tokens=500)
        if trouble == "a slow gateway":
            (gateway := guard.descendant("guarded_vllm.gateway")).suspend()
        drain = pool.submit(site.run, "drain")
        eventually(lambda: site.status["drained"])
        if trouble == "a slow gateway":
            eventually(lambda: site.status["gateway_down"])
            was_done = drain.done()
            gateway.resume()
            assert not was_done
        if trouble == "a death":
            site.kill_engine()
        assert_ended(drain.result(), 0)
        site.kill_engine()  # This would cut whatever still ran.
        assert site.run("stop").returncode == 0
    assert is_whole(long.result())


def hold_a_reload(site, guard, pool):
    """Return the running request that the reload waits for, and the reload."""
    at_risk = running(site, guard, pool, max_tokens=600, **SAMPLED_JSON)
    reload = pool.submit(site.run, "reload", "--seed", 7)
    eventually(lambda: "are held" in guard.said)
    return at_risk, reload


def test_a_reload_that_holds_requests_is_not_ready_and_a_stop_then_loses_none(site):
    guard = site.serving("--gateway", "--status-port", port := free_port(), env=SLOWLY)
    with ThreadPoolExecutor() as pool:
        at_risk = running(site, guard, pool, max_tokens=600, **SAMPLED_JSON)
        engine = guard.descendant("standin")
        engine.suspend()  # The request must outlast the commands, however slowly they start.
        try:
            reload = pool.submit(site.run, "reload", "--seed", 7)
            eventually(lambda: "are held" in guard.said)
            held = pool.submit(guard.chat, stream=True)
            eventually(lambda: site.status["requests"]["held"] == 1)
            assert httpx.get(f"http://127.0.0.1:{port}/readyz").status_code == 503
            assert guard.get("/health").status_code == 503
            stop = pool.submit(site.run, "stop")
            eventually(lambda: "is cancelled" in guard.said)
        finally:
            engine.resume()
        assert_ended(stop.result(), 0)
    assert_ended(reload.result(), 1, "The reload is cancelled")
    assert is_whole(at_risk.result())
    assert is_whole(held.result())


def test_a_reload_waits_for_a_stream_that_has_yet_to_show_whether_it_can_be_resumed(site):
    guard = site.serving("--gateway", "--max-num-seqs", 1, env=SLOWLY)
    with ThreadPoolExecutor() as pool:
        running(site, guard, pool, max_tokens=500)
        queued = running(site, guard, pool, max_tokens=100, **SAMPLED_JSON)
        assert_ended(site.run("reload"), 0)
    assert is_whole(queued.result())
    assert site.status["requests"]["replayed"] == 0


def test_a_drain_and_an_undrain_work_during_a_reload(site):
    guard = site.serving("--gateway", env=SLOWLY)
    with ThreadPoolExecutor() as pool:
        at_risk, reload = hold_a_reload(site, guard, pool)
        assert_ended(site.run("undrain"), 0)
        assert_ended(site.run("drain"), 0)
    assert is_whole(at_risk.result())
    assert_ended(reload.result(), 0)
    assert guard.chat().status_code == 503


def test_a_reload_cures_a_recovery_that_is_stuck(site):
    guard = site.serving("--gateway")
    site.fault("hang", at="start", unless="--seed")
    site.kill_engine()
    guard.wait_for("starting", 2)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(guard.chat)
        assert_ended(site.run("reload", "--seed", 7), 0, "No engine serves")
    assert held.result().is_success


@pytest.mark.parametrize("at", ["imports", "start"])
def test_ctrl_c_cancels_a_reload_and_the_end_of_its_terminal_does_not(site, at):
    guard = site.serving("--gateway")
    for number, starts in ((signal.SIGINT, 1), (signal.SIGHUP, 2)):
        fault = site.fault("hang", at=at, only="--seed")
        with subprocess.Popen(
            [COMMAND, "reload", "--seed", "7"], env=site.env, stdout=subprocess.PIPE, text=True
        ) as reload:
            eventually(
                lambda starts=starts: (
                    sum("--seed" in each["argv"] for each in new_engines(site, at)) == starts
                )
            )
            reload.send_signal(number)
            said = reload.stdout.read()
        if number == signal.SIGINT:
            assert reload.returncode == 1
            assert "The reload is cancelled" in said
            assert guard.chat().is_success
            fault.unlink()
    assert site.status["reloading"]


def new_engines(site, at):
    return site.starts if at == "imports" else site.notes("devices")


def test_a_reload_that_hangs_is_rolled_back_to_the_old_standby_before_a_held_request_fails(site):
    guard = site.serving("--standby", "--gateway-hold-seconds", 20)
    eventually(lambda: site.status["standby"] == "ready")
    old_standby = site.starts[-1]["pid"]
    site.fault("hang", at="start", only="--seed")
    with ThreadPoolExecutor() as pool:
        reload = pool.submit(site.run, "reload", "--seed", 7)
        guard.wait_for("starting", 2)
        assert guard.chat().is_success
    assert_ended(reload.result(), 1, "Held requests would soon run out of time")
    assert site.status["vllm_pid"] == old_standby


def test_a_reload_to_another_key_finishes_the_requests_that_came_with_the_old_one(site):
    guard = site.serving("--gateway", "--api-key", "old-secret", env=SLOWLY)
    old_key = {"Authorization": "Bearer old-secret"}
    with ThreadPoolExecutor() as pool:
        long = running(site, guard, pool, max_tokens=600, headers=old_key)
        assert_ended(site.run("reload", "--api-key", "new-secret"), 0, "Change: the API key")
        assert guard.chat(headers=old_key).status_code == 401
    assert is_whole(long.result())
    eventually(lambda: site.status["requests"]["resumed"] == 1)


def test_a_stop_fails_where_a_signal_has_come_first_and_cuts_a_request(site):
    guard = site.serving("--gateway", "--shutdown-timeout", 1, env=SLOWLY)
    with ThreadPoolExecutor() as pool:
        running(site, guard, pool, max_tokens=3000)
        guard.process.terminate()
        assert_ended(site.run("stop"), 1)
