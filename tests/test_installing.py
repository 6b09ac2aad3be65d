import json
import shutil
import subprocess
import sys

import pytest
from support.guard import ROOT, STANDIN, eventually

from guarded_vllm import __version__

OFFLINE = ["--quiet", "--disable-pip-version-check", "--no-index", "--find-links", ROOT / ".venv/wheels"]


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_installed_outside_the_checkout_it_finds_its_data_and_runs(site, form):
    def run(*words):
        subprocess.run(words, check=True, cwd=site.folder, env=site.env)

    source, pip = site.folder / "source", [sys.executable, "-m", "pip"]
    for folder in ("launcher", "profiles"):
        shutil.copytree(
            ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    if form == "git":
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "x"],
        ):
            run("git", "-C", source, *words)
        package = f"git+file://{source}"
    else:
        run(*pip, "wheel", *OFFLINE, "--no-deps", source)
        (package,) = site.folder.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(*pip, "--python", "venv/bin/python", "install", *OFFLINE, "--no-compile", package)
    shutil.rmtree(source)

    command = site.folder / "venv/bin/guarded-vllm"
    assert subprocess.check_output([command, "--version"], text=True) == f"guarded-vllm {__version__}\n"
    plan = subprocess.check_output(
        [command, "plan", "--json", *site.launch, "--profile", "a100"], env=site.env
    )
    assert "prevented" in [each["response"] for each in json.loads(plan)["known_faults"]]
    site.serving("--profile", "a100", "--gateway", entrypoint=[command, "up"])
    assert site.starts[0]["env"]["VLLM_USE_FLASHINFER_SAMPLER"] == "0"


def test_scripts_up_uses_the_vllm_that_is_there_and_a_small_model_on_loopback(site):
    site.write("bin/vllm", f'#!/bin/sh\nexec {STANDIN} "$@"\n').chmod(0o755)
    env = site.env | {"PATH": f"{site.folder}/bin:{site.env['PATH']}", "GUARDED_VLLM_CHECKS": "0"}
    site.fault("hang", at="start")
    with subprocess.Popen(
        [ROOT / "scripts/up"], env=env, cwd=site.folder, stderr=subprocess.PIPE, text=True
    ) as script:
        try:
            (start,) = eventually(lambda: site.starts)
        finally:
            script.terminate()
        assert f"using the vLLM at {site.folder}/bin/vllm" in script.stderr.read()
    assert start["argv"][:3] == ["HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "127.0.0.1"]
