import json
import os
import shutil
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import settings
from support.cards import WHEELS
from support.guard import Site
from support.real import RealSite

SUITES = ("system", "cards", "versions")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
# Under nohup the guards would inherit an ignored SIGHUP. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="of the tests that run a command, only those marked quick"
    )
    parser.addoption(
        "--slow", action="store_true", help="also run the soaks and the other tests on real vLLM"
    )
    parser.addoption(
        "--system", action="store_true", help="run the tests in an emulated guest, and no others"
    )
    parser.addoption("--cards", action="store_true", help="run the tests on posed cards, and no others")
    parser.addoption("--versions", action="store_true", help="run the tests on older builds, and no others")


def pytest_generate_tests(metafunc):
    if "wheel" in metafunc.fixturenames:
        metafunc.parametrize("wheel", WHEELS[1:] if metafunc.config.getoption("--versions") else WHEELS[:1])


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        marks = {each.name for each in item.iter_markers()} & set(SUITES)
        asked = {name for name in SUITES if config.getoption(f"--{name}")}
        if marks or asked:
            return marks & asked
        if item.get_closest_marker("slow"):
            return config.getoption("--slow")
        runs_a_command = {"site", "real", "needs"} & set(item.fixturenames) or item.get_closest_marker(
            "engine"
        )
        return not (config.getoption("--quick") and runs_a_command) or item.get_closest_marker("quick")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True)
def _own_configuration(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


def _closing(site):
    yield site
    assert site.close() == []


@pytest.fixture
def site(tmp_path):
    yield from _closing(Site(tmp_path))


@pytest.fixture
def other_site(tmp_path):
    yield from _closing(Site(tmp_path / "other"))


@pytest.fixture
def third_site(tmp_path):
    yield from _closing(Site(tmp_path / "third"))


@pytest.fixture
def real(tmp_path):
    yield from _closing(RealSite(tmp_path))


@pytest.fixture
def other_real(tmp_path):
    yield from _closing(RealSite(tmp_path / "other"))


@pytest.fixture(scope="session")
def needs():
    """Skips where the machine lacks something, unless REQUIRE_SYSTEM_CHECKS is set."""

    def needs(*programs, root=False):
        missing = [each for each in programs if not shutil.which(each)] + (
            ["root"] if root and os.geteuid() else []
        )
        if missing:
            (pytest.fail if os.environ.get("REQUIRE_SYSTEM_CHECKS") else pytest.skip)(
                f"needs {', '.join(missing)}"
            )

    return needs


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory, needs):
    needs("gcc")
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).parent / "support/nvml.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def gpu(site, nvml_library, monkeypatch):
    """Describe or change a card that the site, and this process's helpers, see through NVML."""
    variables = {"LD_LIBRARY_PATH": str(nvml_library), "NVML": str(site.folder / "nvml")}
    site.env |= variables
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    def gpu(number=0, **facts):
        usual = {
            "name": "NVIDIA A100-SXM4-80GB",
            "uuid": f"GPU-{number}abc",
            "capability": 80,
            "total": 80 << 30,
            "driver": "580.65",
        }
        is_new = not (site.folder / f"nvml/{number}.name").exists()
        for key, value in ((usual if is_new else {}) | facts).items():
            site.write("nvml/draft", str(value)).rename(site.folder / f"nvml/{number}.{key}")

    return gpu


@pytest.fixture
def server():
    """Answers every request with `answer`, after failing `failures` of them, and keeps what was `posted`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.dumps(server.answer).encode()
            server.paths.append(self.path)
            server.keys.append(self.headers["Authorization"])
            self.send_response(server.failure_status if server.failures > 0 else 200)
            server.failures -= 1
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.posted += [body] if server.failures <= 0 else []
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.answer, server.failures, server.posted = (
            f"http://127.0.0.1:{server.server_port}",
            {},
            0,
            [],
        )
        server.keys = []
        server.paths = []
        server.failure_status = 503
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()
