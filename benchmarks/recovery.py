"""Seven faults in real vLLM: bare, under supervisord, and under the guard with and without its gateway."""

import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from chart import Result, draw
from clients import Clients, send_killer
from common import fresh, heading, is_healthy, row, spawn
from support.guard import COMMAND, ROOT, SAMPLER_FAULT, eventually, is_alive
from support.models import CHAT_MODEL
from support.real import USUAL, RealSite, real_vllm

WINDOW = 180
WINDOW_FOR_A_WRONG_FLAG = 45
SUPERVISORD = """
[supervisord]
nodaemon=true
[program:vllm]
command={command}
autorestart=true
stopasgroup=true
killasgroup=true
redirect_stderr=true
stdout_logfile=vllm.log
"""


def bare(site, words):
    return spawn(site, real_vllm(), "serve", *words)


def supervisord(site, words):
    configuration = site.write(
        "supervisord.conf", SUPERVISORD.format(command=shlex.join([real_vllm(), "serve", *words]))
    )
    return spawn(site, Path(sys.executable).with_name("supervisord"), "--configuration", configuration)


def guard(site, words):
    # The CPU has no FlashInfer sampler, so its remedy needs the CUDA profile.
    return spawn(site, COMMAND, "up", "--vllm", real_vllm(), "--profile", "cuda", *words)


def gateway(site, words):
    return guard(site, [*words, "--gateway"])


def titled(processes, title):
    return [each for each in processes if title in " ".join(each.cmdline())]


def server_of(site, choose=min):
    """The older API server is the serving one, and the younger is a standby's."""
    return choose(titled(site.processes(), "vllm serve"), key=lambda each: each.create_time())


def killer(site):
    site.fault(say="IndexError: list index out of range", request="killer")
    send_killer(f"http://127.0.0.1:{site.port}", WINDOW / 2)


CONTENDERS = {"bare": bare, "supervisord": supervisord, "guard": guard, "guard --gateway": gateway}
FAULTS = {
    "killed worker": lambda site: titled(server_of(site).children(recursive=True), "VLLM::Worker")[0].kill(),
    "killed API server": lambda site: server_of(site).kill(),
    "hang": lambda site: site.fault("hang", once=True),
    "worker fault, then a hang": lambda site: site.fault("raise-then-hang", SAMPLER_FAULT, once=True),
    "crash that recurs": lambda site: site.fault(say=SAMPLER_FAULT, unless="VLLM_USE_FLASHINFER_SAMPLER=0"),
    "killer request": killer,
}


def launch(site):
    return [CHAT_MODEL, *USUAL, "--host", "127.0.0.1", "--port", str(site.port)]


def meet(start, strike):
    with fresh(RealSite) as site:
        process, url = start(site, launch(site)), f"http://127.0.0.1:{site.port}"
        while not is_healthy(url) and process.poll() is None:
            time.sleep(0.5)
        with Clients(url) as clients:
            eventually(lambda: clients.answered >= 8, site.patience)
            server = server_of(site)
            family, struck = server.children(recursive=True), time.monotonic()
            strike(site)
            # Tokens that were already on their way prove nothing.
            after = time.monotonic() + 2
            while (
                time.monotonic() < struck + WINDOW
                and process.poll() is None
                and not clients.good_token(after)
            ):
                time.sleep(0.2)
            time.sleep(3)
            token = clients.good_token(after)
            orphans = 0 if is_alive(server.pid) else sum(is_alive(each.pid) for each in family)
            result = Result(token and token - struck, clients.failed if token else None, orphans)
        end(process)
        return result


def wrong_flag(start):
    with fresh(RealSite) as site:
        began, process = time.monotonic(), start(site, [*launch(site), "--no-such-flag"])
        with suppress(subprocess.TimeoutExpired):
            process.wait(WINDOW_FOR_A_WRONG_FLAG)
        refused = process.poll() and "--no-such-flag" in (site.folder / "plain.log").read_text()
        result = Result(time.monotonic() - began if refused else None, None, 0, is_refusal=True)
        end(process)
        return result


def end(process):
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(8)


if __name__ == "__main__":
    heading("Fault", *CONTENDERS)
    results = {}
    for fault, strike in FAULTS.items():
        results[fault] = {name: meet(start, strike) for name, start in CONTENDERS.items()}
        row(fault, *results[fault].values())
    results["wrong flag"] = {name: wrong_flag(start) for name, start in CONTENDERS.items()}
    row("wrong flag", *results["wrong flag"].values())
    draw(results, WINDOW, ROOT / "docs/recovery.svg")
