"""`doctor` must refuse what real vLLM refuses. Every other test on real vLLM shows that it refuses no more."""

import subprocess

import pytest
from support.models import CHAT_MODEL
from support.real import USUAL, real_vllm

pytestmark = pytest.mark.engine
TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser"]
WRONG = {
    "none.pem": ["--ssl-certfile", "none.pem", "--ssl-keyfile", "none.pem"],
    "hermez": [*TOOLS, "hermez"],
    "quux": ["--reasoning-parser", "quux"],
    "requires --tool-call-parser": TOOLS[:1],
    "none.jinja": ["--chat-template", "./none.jinja"],
    "/none/adapter": ["--enable-lora", "--lora-modules", "a=/none/adapter"],
    "fp9": ["--kv-cache-dtype", "fp9"],
    "/none/socket": ["--uds", "/none/socket"],
    "VLLM_USE_FLASHINFER_SAMPLER": [],
}


def test_doctor_has_vllm_judge_the_arguments_and_variables(real):
    result = real.run(
        "doctor", *real.launch, CHAT_MODEL, *WRONG["hermez"], env={"VLLM_USE_FLASHINFER_SAMPLER": ""}
    )
    assert result.returncode == 78
    assert "'hermez'. It has:" in result.stdout
    assert "VLLM_USE_FLASHINFER_SAMPLER=''" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("named", WRONG)
def test_what_doctor_refuses_fails_on_real_vllm(real, named):
    words, variables = [CHAT_MODEL, *USUAL, *WRONG[named]], {} if WRONG[named] else {named: ""}
    result = real.run("doctor", *real.launch, *words, env=variables)
    assert result.returncode == 78
    assert named in result.stdout
    bare = [real_vllm(), "serve", *words, "--host", "127.0.0.1", "--port", str(real.port)]
    ended = subprocess.run(
        bare, env=real.env | variables, cwd=real.folder, capture_output=True, timeout=real.patience
    )
    assert ended.returncode != 0


@pytest.mark.slow
def test_a_parser_plugin_turns_the_refusal_into_a_warning(real):
    plugin = real.write("plugin.py", "")
    report = real.json("doctor", *real.launch, CHAT_MODEL, *TOOLS, "mine", "--tool-parser-plugin", plugin)
    verdicts = [each["verdict"] for each in report["checks"] if "'mine'" in each["message"]]
    assert (report["exit_code"], verdicts) == (0, ["warning"])


@pytest.mark.slow
def test_a_pasted_line_serves_and_its_incident_can_be_filed(real):
    python = real_vllm().removesuffix("vllm") + "python"
    real.engine = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", CHAT_MODEL]
    guard = real.serving(*USUAL)
    real.fault(once=True)
    guard.provoke()
    guard.wait_for("failure")
    guard.stop()
    report = real.run("incidents", "--markdown").stdout
    assert report.startswith(f"# [Bug]: {CHAT_MODEL} fails while serving: RuntimeError: CUDA error")
    assert "PyTorch version" in report
    assert "Route: " not in report
