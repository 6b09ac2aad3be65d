"""What the guard itself costs, each figure beside a baseline from the same run."""

import socket
import subprocess
import sys
import time
from statistics import median

import psutil
from common import at, cpu_seconds, fresh, heading, row
from support.configs import HYBRID, saved
from support.guard import COMMAND, Site, eventually
from support.models import CHAT_MODEL
from support.real import USUAL, RealSite, real_vllm

ORDINARY_LOG = (
    '(APIServer pid=1) INFO:     10.0.0.1:4000 - "POST /v1/chat/completions HTTP/1.1" 200 OK\n'
    * 8
    + "(APIServer pid=1) INFO 01-02 03:04:05 [loggers.py:9] Engine 000: Avg prompt throughput: 9.1 tokens/s, "
    "Avg generation throughput: 70.2 tokens/s, Running: 3 reqs, Waiting: 0 reqs, GPU KV cache usage: 1.0%\n"
) * 1000
PLANNING = """
import sys, time
from guarded_vllm.launch import facts, options, resolution
from guarded_vllm.recovery import prevention, remedies
setup = resolution.resolve(options.Options(profile="h20"), sys.argv[1:], {}, command="plan")
facts.facts(), facts.defaults(), remedies._shipped()
began = time.perf_counter()
found = prevention.prevented(setup)
between = time.perf_counter()
found.fit
print(between - began, time.perf_counter() - between)
"""


def timed(*command, **how):
    began = time.perf_counter()
    subprocess.run([*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **how)
    return time.perf_counter() - began


def script(site, body):
    file = site.write("vllm", f"#!/bin/sh\n{body}\n")
    file.chmod(0o755)
    return file


def seconds_to_the_spawn():
    with fresh(Site) as site:
        vllm, spawns = script(site, "date +%s.%N >spawned; exec sleep 60"), []
        for _ in range(9):
            spawned, began = site.write("spawned", ""), time.time()
            guard = site.up("--vllm", vllm, "--profile", "cpu")
            time.sleep(2)  # Polling would compete for a core.
            spawns.append(float(spawned.read_text()) - began)
            guard.stop()
    return median(spawns)


def reading_logs():
    with fresh(Site) as site:
        log = site.folder / "log"
        with log.open("w") as file:
            file.writelines([ORDINARY_LOG] * (10**9 // len(ORDINARY_LOG)))
        megabytes = log.stat().st_size / 1e6
        baseline = megabytes / timed(
            sys.executable, "-c", "import sys\nfor line in open(sys.argv[1]): pass", log
        )
        beside = f"an empty Python loop over its lines: {baseline:.0f} MB/s"

        def report(name, process, is_done):
            began, readings = time.perf_counter(), []
            eventually(
                lambda: is_done() or readings.append(psutil.Process(process.pid).memory_info().rss), 300
            )
            speed = megabytes / (time.perf_counter() - began)
            row(
                name,
                f"{speed:.0f} MB/s, at most {max(readings) >> 20} MiB",
                beside,
                f"{speed / baseline:.2f}x",
            )

        child = subprocess.Popen([COMMAND, "diagnose", log], stdout=subprocess.DEVNULL)
        report("`diagnose` on 1 GB", child, lambda: child.poll() is not None)
        guard = site.up(
            "--vllm", script(site, "cat log; touch done; exec sleep 60"), stdout=subprocess.DEVNULL
        )
        report("Relaying 1 GB, signatures on", guard.process, (site.folder / "done").exists)


def diagnosing_hard_logs():
    """Ten times the log should take ten times as long."""
    info, error = (
        f"(EngineCore pid={{0}}) {level} 01-02 03:04:05 [core.py:9] " for level in ("INFO", "ERROR")
    )
    lines = [f"{info}vLLM API server version 0.32.0", *(f"{info}Part {n} took {{0}} ms." for n in range(40))]
    lines += [f"{error}EngineCore encountered a fatal error.", f"{error}Traceback (most recent call last):"]
    for n in range(25):
        lines += [
            f'{error}  File "/app/vllm/v1/worker/part.py", line {n}, in step',
            f"{error}    self.part_{n}()",
        ]
    crash = "\n".join([*lines, f"{error}torch.OutOfMemoryError: CUDA out of memory. Tried {{0}} MiB.\n"])
    warning = "(APIServer pid=1) WARNING 01-02 03:04:05 [protocol.py:9] Request {0} has unknown fields.\n"
    with fresh(Site) as site:
        empty = timed(COMMAND, "diagnose", site.write("log", ""))
        for name, text in (("a crash loop", crash), ("nothing but warnings", warning)):
            logs = ("".join(map(text.format, range(size // len(text)))) for size in (10**7, 10**8))
            small, large = (timed(COMMAND, "diagnose", site.write("log", each)) - empty for each in logs)
            row(
                f"`diagnose` on 100 MB of {name}",
                f"{100 / large:.1f} MB/s",
                f"10 MB of it: {10 / small:.1f} MB/s",
                f"{large / small:.1f}x the time",
            )


def on_real_vllm():
    to_the_spawn = seconds_to_the_spawn()
    with fresh(RealSite) as site:
        guard = site.serving(CHAT_MODEL, *USUAL)
        trials = next(each for each in guard.events("progress") if "trial requests" in each["message"])
        start_up, shakedown = (
            at(trials) - at(guard.events("starting")[0]),
            at(guard.events("ready")[0]) - at(trials),
        )
        for name, seconds in (("`up --no-checks` to the spawn", to_the_spawn), ("The shakedown", shakedown)):
            row(name, f"{seconds:.2f} s", f"vLLM's start: {start_up:.1f} s", f"{seconds / start_up:.1%}")

        process = psutil.Process(guard.process.pid)
        before = cpu_seconds(process)
        time.sleep(60)
        idle = cpu_seconds(process) - before
        row("Idle CPU, over a minute", f"{idle:.2f} s", "one core", f"{idle / 60:.2%}")
        engine = sum(each.memory_info().rss for each in process.children(recursive=True))
        own = process.memory_info().rss
        row("Memory", f"{own / 2**20:.1f} MiB", f"vLLM: {engine >> 20} MiB", f"{own / engine:.1%}")

        killed = time.time()
        guard.descendant("vllm serve").kill()
        gap = at(guard.wait_for("starting", 2)) - killed
        row(
            "A killed API server to the next spawn",
            f"{gap:.2f} s",
            f"vLLM's start: {start_up:.1f} s",
            f"{gap / start_up:.1%}",
        )


def planning():
    """Each runs once in a fresh process, as it does in a launch."""
    with fresh(Site) as site:
        model = saved(site.folder / "model", HYBRID)
        with (site.folder / "model/model.safetensors").open("wb") as weights:
            weights.truncate(160 << 30)
        runs = [
            subprocess.check_output([sys.executable, "-c", PLANNING, model], text=True).split()
            for _ in range(9)
        ]
        whole = median(timed(COMMAND, "plan", "--profile", "h20", model, env=site.env) for _ in range(9))
    for name, times in zip(
        ("The known faults", "The fit, with suggestions"), zip(*runs, strict=True), strict=True
    ):
        seconds = median(map(float, times))
        row(
            name,
            f"{seconds * 1000:.0f} ms",
            f"all of `plan`: {whole * 1000:.0f} ms",
            f"{seconds / whole:.1%}",
        )


def refusals():
    with fresh(RealSite) as site:
        mistakes = {
            "an unknown flag": [CHAT_MODEL, "--no-such-flag"],
            "a bad model path": ["./none"],
            "too long a context": [CHAT_MODEL, "--max-model-len", 10**6],
            "a port in use": [CHAT_MODEL],
        }
        for name, words in mistakes.items():
            words = [*words, "--host", "127.0.0.1", "--port", site.port]
            with socket.create_server(("127.0.0.1", site.port if "port" in name else 0)):
                guard = timed(COMMAND, "up", "--vllm", real_vllm(), *words, env=site.env, cwd=site.folder)
                vllm = timed(real_vllm(), "serve", *words, env=site.env, cwd=site.folder)
            row(f"Refusing {name}", f"{guard:.2f} s", f"vLLM: {vllm:.1f} s", f"{vllm / guard:.0f}x faster")


if __name__ == "__main__":
    heading("Figure", "The guard", "Baseline", "Ratio")
    reading_logs()
    diagnosing_hard_logs()
    on_real_vllm()
    planning()
    refusals()
