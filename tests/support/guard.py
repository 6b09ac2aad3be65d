"""Run the real command, and watch it from outside."""

import itertools
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).parents[2]
ENGINES = Path(__file__).parent / "engines"
COMMAND = str(Path(sys.executable).with_name("guarded-vllm"))
STANDIN = shlex.join([sys.executable, str(ENGINES / "standin.py")])
ILLEGAL_ACCESS = "RuntimeError: CUDA error: an illegal memory access was encountered"
SAMPLER_FAULT = (
    "RuntimeError: TopPSamplingFromProbs failed with error code an illegal memory access was encountered"
)

# Below the ports that the kernel hands out, and apart from other test processes'.
_ports = itertools.cycle(range(start := 10000 + os.getpid() % 50 * 400, start + 400))
_numbers = itertools.count()


def free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", next(_ports))) as probe:
            return probe.getsockname()[1]


def eventually(condition, patience=30, explain=lambda: ""):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited {patience} s in vain.\n{explain()}"
        time.sleep(0.02)
    return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Site:
    """One machine's worth of folders. Every process that is started here works in `folder`."""

    patience = 30

    def __init__(self, folder):
        self.folder = folder
        self.faults = folder / "faults"
        self.faults.mkdir(parents=True)
        self.port = free_port()
        self.state = folder / "state/guarded-vllm" / str(self.port)
        self.guards = []
        inherited = ("PATH", "HOME", "LANG", "COVERAGE_PROCESS_START")
        self.env = {name: os.environ[name] for name in inherited if name in os.environ} | {
            "FAULTS": str(self.faults),
            "XDG_STATE_HOME": str(folder / "state"),
            "XDG_CONFIG_HOME": str(folder / "config"),
            "HF_HUB_OFFLINE": "1",
        }
        self.engine = [
            "--vllm",
            STANDIN,
            "--vllm-version",
            "0.32.0",
            "--profile",
            "cuda",
            "--no-checks",
            "--max-backoff",
            "0",
        ]

    @property
    def launch(self):
        return [*self.engine, "--host", "127.0.0.1", "--port", str(self.port)]

    def run(self, *words, env=None, prefix=(), **how):
        return subprocess.run(
            [*prefix, COMMAND, *map(str, words)],
            env=self.env | (env or {}),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=3 * self.patience,
            **how,
        )

    def json(self, command, *words, **how):
        result = self.run(command, "--json", *words, **how)
        assert result.stdout, result.stderr
        return json.loads(result.stdout)

    def up(self, *words, env=None, **how):
        self.guards.append(Guard(self, [*self.launch, *map(str, words)], self.env | (env or {}), **how))
        return self.guards[-1]

    def serving(self, *words, **how):
        guard = self.up(*words, **how)
        guard.wait_for("ready")
        return guard

    def fault(self, do="raise", say=ILLEGAL_ACCESS, **conditions):
        file = self.faults / f"{next(_numbers):05}.draft"
        file.write_text(json.dumps({"do": do, "say": say, **conditions}))
        return file.rename(file.with_suffix(".fault"))

    def notes(self, name):
        file = self.faults / f"{name}.jsonl"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    @property
    def starts(self):
        return self.notes("starts")

    def kill_engine(self):
        pid = self.notes("devices")[-1]["pid"]
        os.kill(next(each["engine_core"] for each in self.starts if each["pid"] == pid), signal.SIGKILL)

    @property
    def status(self):
        return json.loads((self.state / "status.json").read_text())

    def write(self, name, content):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    def processes(self):
        everything = psutil.process_iter(["cwd", "status"])
        return [
            each for each in everything if each.info["cwd"] == str(self.folder) and each.pid != os.getpid()
        ]

    def close(self):
        """Returns the processes that the guards left behind."""
        for guard in self.guards:
            if guard.process.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    guard.stop(hurry=True)
        left = self.processes()
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return left


class Guard:
    def __init__(self, site, words, env, prefix=(), entrypoint=(COMMAND, "up"), log_format="json", **streams):
        self.site = site
        self.url = f"http://127.0.0.1:{site.port}"
        name = next(_numbers)
        self.stdout, self.stderr = site.folder / f"{name}.out", site.folder / f"{name}.err"
        with self.stdout.open("wb") as stdout, self.stderr.open("wb") as stderr:
            self.process = subprocess.Popen(
                [*prefix, *entrypoint, "--log-format", log_format, *words],
                **{
                    "env": env,
                    "cwd": site.folder,
                    "stdin": subprocess.DEVNULL,
                    "stdout": stdout,
                    "stderr": stderr,
                }
                | streams,
            )

    @property
    def said(self):
        """The log and the stored status each have a thread, so either may lag behind a client's answer."""
        return self.stderr.read_text(errors="replace")

    def events(self, kind=None):
        own = (json.loads(line) for line in self.said.split("\n")[:-1] if line.startswith('{"guard"'))
        return [event for event in own if kind in (None, event["event"])]

    def wait_for(self, kind, count=1, patience=None):
        def arrived():
            ended = self.process.poll() is not None
            found = self.events(kind)[count - 1 :]
            assert found or not ended, f"The guard ended with {self.process.returncode}.\n{self._tail()}"
            return found

        return eventually(arrived, patience or self.site.patience, self._tail)[0]

    def wait_for_readings(self, count):
        """Wait until the guard has looked at the stand-in this often, or has found a failure."""
        first, failures = self.get("/health_checks").json(), len(self.events("failure"))

        def have_been_taken():
            with suppress(httpx.TransportError):
                return self.get("/health_checks").json() >= first + count

        eventually(
            lambda: len(self.events("failure")) > failures or have_been_taken(), 2 * self.site.patience
        )

    def exit_code(self):
        eventually(lambda: self.process.poll() is not None, self.site.patience, self._tail)
        return self.process.returncode

    def stop(self, number=signal.SIGTERM, hurry=False):
        self.process.send_signal(number)
        if hurry:
            with suppress(subprocess.TimeoutExpired):
                return self.process.wait(0.5)
            self.process.send_signal(number)
        return self.process.wait(self.site.patience)

    def descendant(self, title):
        children = psutil.Process(self.process.pid).children(recursive=True)
        return next(each for each in children if title in " ".join(each.cmdline()))

    def get(self, path, **how):
        return httpx.get(self.url + path, timeout=self.site.patience, verify=False, **how)

    def post(self, path, request_id="client", headers=None, **fields):
        headers = {"X-Request-Id": request_id, **(headers or {})}
        return httpx.post(
            self.url + path, json=fields, headers=headers, timeout=4 * self.site.patience, verify=False
        )

    def chat(self, text="Hello", **fields):
        return self.post(
            "/v1/chat/completions",
            **{"messages": [{"role": "user", "content": text}], "max_tokens": 4, "temperature": 0} | fields,
        )

    def provoke(self, **fields):
        """Send a request that may never be answered."""
        with suppress(httpx.TransportError):
            self.chat(**fields)

    def _tail(self):
        return f"{self.stdout.read_text(errors='replace')[-3000:]}\n{self.said[-5000:]}"
