"""Streams of every shape are cut on real vLLM, and each final message must equal the uncut one."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support import shapes
from support.cutting import EARLY, LATE, MIDDLE, all_at_once, assert_resumed
from support.models import CHAT_MODEL, IMAGE_MODEL, INSTRUCT_MODEL, or_skip
from support.real import USUAL

from guarded_vllm.gateway.resume.recording import Recording
from guarded_vllm.hooks.guarded_vllm_resume import HEADER, NOTE

pytestmark = pytest.mark.engine
slow = pytest.mark.slow
GATEWAY = [*USUAL, "--max-num-seqs", 32, "--gateway", "--gateway-release-rate", 1000]
GATEWAY += ["--gateway-isolation-seconds", 2]


def with_tools(real, *words, **how):
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    return real.serving(CHAT_MODEL, *GATEWAY, *tools, *words, **how)


def events_behind_the_gateway(guard, fields, past=b""):
    command = guard.descendant("--uds").cmdline()
    with httpx.Client(
        transport=httpx.HTTPTransport(uds=command[command.index("--uds") + 1]), timeout=300
    ) as client:
        body = json.dumps({"stream": True, "temperature": 0, **fields}).encode()
        headers = {HEADER: str(len(past)), "Content-Type": "application/json"}
        return client.post("http://vllm/v1/completions", content=past + body, headers=headers).content.split(
            b"\n\n"
        )[:-1]


def choices_in(stream):
    return [
        json.loads(each[6:])["choices"][0] for each in stream.split(b"\n\n") if each.startswith(b"data: {")
    ]


def assert_resumed_at_every_event(guard, **fields):
    def cut_at(count):
        recording = Recording(lambda _: True, has_hook=True)
        sent = b"".join(map(recording.passed, whole[:count]))
        again = events_behind_the_gateway(guard, fields, b"".join(recording.rewind()))
        choices = choices_in(sent + b"".join(map(recording.passed, again)))
        return (
            "".join(each["text"] for each in choices),
            choices[-1]["finish_reason"],
            choices[-1]["stop_reason"],
        )

    whole = events_behind_the_gateway(guard, fields)
    with ThreadPoolExecutor(16) as pool:
        (answer,) = set(pool.map(cut_at, range(len(whole))))
    return answer


def test_every_shape_goes_on_across_a_kill_and_then_a_remedy(real):
    guard = with_tools(real)
    uncut = assert_resumed(guard, shapes.WITH_TOOLS, [[("kill", EARLY), ("raise", MIDDLE)]])
    assert guard.wait_for("ready", len(guard.events("failure")) + 1)["remedies"] == ["no-prefix-caching"]
    calls = (
        uncut["chat, tool"]["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"],
        uncut["response, tool"]["output"][-1]["arguments"],
        json.dumps(uncut["message, tool"]["content"][-1]["input"]),
    )
    assert calls == ('{"city": "Rome"}',) * 3

    stopped = assert_resumed_at_every_event(guard, prompt=shapes.COUNTING, stop=["12, 13"], max_tokens=20)
    assert stopped == (" 11, ", "stop", "12, 13")
    text, *_ = assert_resumed_at_every_event(guard, prompt="猫が窓。猫が窓。猫が窓。", max_tokens=10)
    assert text.startswith("猫が窓")
    text, *_ = assert_resumed_at_every_event(
        guard, prompt="A", max_tokens=8, structured_outputs={"regex": "[0-9]{3}-[0-9]{3}"}
    )
    assert text[3] == "-"

    wrong = events_behind_the_gateway(
        guard, {"prompt": "A", "structured_outputs": {"regex": "[0-9]{3}"}}, b"[0,[[0,[504]]]]\n"
    )
    assert b": guarded-vllm differs" in wrong
    past = b"[0,[[0,[504]]]]\n" * 5
    forged = httpx.post(
        f"{guard.url}/v1/completions",
        content=past + b'{"prompt":"A","stream":true}',
        headers={HEADER: str(len(past)), "Content-Type": "application/json"},
    )
    assert forged.status_code == 400
    assert NOTE not in guard.chat(stream=True, headers={HEADER: "0"}).content


@slow
def test_every_shape_goes_on_from_an_early_a_middle_and_a_late_token(real):
    """It also has a middleware of the user's, a stored response, and a past of 100,000 tokens."""
    real.write(
        "plugin/own.py",
        "async def stamp(request, call_next):\n    answer = await call_next(request)\n    answer.headers['X-Own'] = '1'\n    return answer\n",
    )
    guard = with_tools(real, "--middleware", "own.stamp", env={"VLLM_ENABLE_RESPONSES_API_STORE": "1"})
    assert_resumed(guard, shapes.WITH_TOOLS, [[("kill", token)] for token in (EARLY, MIDDLE, LATE)])
    assert guard.chat(stream=True).headers["X-Own"] == "1"

    going_on = {
        "stored": shapes.response(shapes.STORY, store=True),
        "seed": shapes.chat(shapes.STORY, temperature=1, seed=1, extra_body={"ignore_eos": True}),
        "penalty": shapes.chat(shapes.STORY, frequency_penalty=1, extra_body={"ignore_eos": True}),
    }
    answers = all_at_once(guard, going_on, [("kill", MIDDLE)])
    assert guard.get(f"/v1/responses/{answers['stored']['id']}").is_success
    assert [answers[each]["usage"]["completion_tokens"] for each in ("seed", "penalty")] == [
        shapes.LENGTH
    ] * 2

    past = b"[0,[[0,[504]]]]\n" * 99_999 + b'[0,[[0,[504],{"finish_reason":"length"}]]]\n'
    *_, usage, _ = events_behind_the_gateway(
        guard, {"prompt": "A", "stream_options": {"include_usage": True}}, past
    )
    assert json.loads(usage[6:])["usage"]["completion_tokens"] == 100_000


@slow
def test_reasoning_and_an_adapter_go_on(real):
    # On the CPU, vLLM with --enable-lora is slow, and dies of a request for a prompt's log-probabilities.
    adapter = ["--enable-lora", "--lora-modules", f"mine={real.make_an_adapter()}"]
    guard = real.serving(
        or_skip(INSTRUCT_MODEL),
        "--served-model-name",
        CHAT_MODEL,
        *GATEWAY,
        *adapter,
        "--reasoning-parser",
        "olmo3",
    )
    uncut = assert_resumed(
        guard, shapes.WITH_REASONING_AND_LORA, [[("kill", token)] for token in (EARLY, MIDDLE, LATE + 6)]
    )
    assert [each["type"] for each in uncut["message, reasoning"]["content"]] == ["thinking", "text"]
    assert [each["type"] for each in uncut["response, reasoning"]["output"]] == ["reasoning", "message"]
    # On the CPU, vLLM applies an adapter to the whole batch, so the base model is asked alone.
    base = all_at_once(guard, {"alone": shapes.chat(shapes.STORY, max_tokens=40)})["alone"]
    assert uncut["chat, LoRA"]["choices"] != base["choices"]


@slow
def test_an_answer_about_an_image_goes_on(real):
    small = [
        "--mm-processor-kwargs",
        '{"do_image_splitting": false}',
        "--limit-mm-per-prompt",
        '{"image": 1}',
    ]
    guard = real.serving(or_skip(IMAGE_MODEL), *GATEWAY, *small)
    assert_resumed(
        guard, shapes.with_an_image(IMAGE_MODEL), [[("kill", token)] for token in (EARLY, MIDDLE, LATE)]
    )


@slow
def test_a_script_that_hides_the_hook_from_vllm_costs_one_start(real):
    script = real.write("vllm", f'#!/bin/sh\nunset PYTHONPATH\nexec {real.engine[1]} "$@"\n')
    script.chmod(0o755)
    guard = real.serving(
        CHAT_MODEL, *GATEWAY, "--vllm", script, "--vllm-version", "0.32.0", "--max-restarts", 0
    )
    assert [each["signature"] for each in guard.events("failure")] == ["resume-hook-failed"]
    assert guard.chat(stream=True).is_success
