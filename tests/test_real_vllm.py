"""Real vLLM on the CPU. A start takes half a minute, so faults are chained through one guard."""

import itertools
import json
import re
import shlex
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import pytest
from support.builders import launch
from support.guard import ILLEGAL_ACCESS, SAMPLER_FAULT, eventually, free_port, is_alive
from support.models import CHAT_MODEL, INSTRUCT_MODEL, POOLING_MODELS, TWO_RANK_MODEL, or_skip
from support.real import FITS, SMALL, USUAL, real_vllm

from guarded_vllm.recovery.remedies import RemedyBook, Step

pytestmark = pytest.mark.engine
slow = pytest.mark.slow
AS_ON_CUDA = ["--profile", "cuda", "--no-checks"]
PROMPTS = ["Tell me a story about a lighthouse.", "猫について日本語で書いてください。"]


@contextmanager
def under_load(guard, clients=4):
    done = threading.Event()

    def client():
        while not done.wait(0.2):
            guard.provoke(max_tokens=32, ignore_eos=True)

    with ThreadPoolExecutor(clients) as pool:
        try:
            for _ in range(clients):
                pool.submit(client)
            yield
        finally:
            done.set()


def test_the_main_job(real):
    """Serve; fall back to safe mode; lose the API server; stop during a start."""
    guard = real.serving(CHAT_MODEL, *SMALL, *FITS, "--fallback", "safe", env={"VLLM_CPU_CI_ENV": "1"})
    curl = shlex.split(guard.events("ready")[0]["details"][0].removeprefix("Try: "))
    assert json.loads(subprocess.check_output([*curl, "--silent"]))["choices"][0]["message"]["content"]

    printed = re.search(r"KV cache size: ([\d,]+) tokens", guard.stdout.read_text())[1].replace(",", "")
    assert (
        f"or {printed} tokens" in real.json("plan", *real.launch, CHAT_MODEL, *SMALL, *FITS)["fit"]["summary"]
    )

    real.fault(unless="--enforce-eager")
    assert guard.chat().status_code == 500
    assert guard.wait_for("ready", 2)["remedies"] == ["safe-mode"]
    assert guard.chat().is_success

    tree = guard.descendant("vllm serve").children(recursive=True)
    shared = {
        each.path for process in tree for each in process.memory_maps() if each.path.startswith("/dev/shm/")
    }
    guard.descendant("vllm serve").kill()
    guard.wait_for("starting", 3)
    assert len(tree) >= 2
    assert not any(is_alive(each.pid) for each in tree)
    assert not any(Path(each).exists() for each in shared)

    eventually(lambda: len(real.processes()) > 3, real.patience)
    assert guard.stop() == 0


@slow
def test_the_smallest_remedy_and_whom_not_to_blame(real):
    """A sampler fault; a client's fatal text; a killed worker; a stop during a stream."""
    real.fault(say=SAMPLER_FAULT, unless="VLLM_USE_FLASHINFER_SAMPLER=0")
    guard = real.serving(CHAT_MODEL, *SMALL, *FITS, *AS_ON_CUDA, env={"VLLM_CPU_CI_ENV": "1"})
    assert guard.events("ready")[0]["remedies"] == ["no-flashinfer-sampler"]
    assert "--enforce-eager" not in guard.events("starting")[1]["message"]

    for text in (ILLEGAL_ACCESS, f"x\n{ILLEGAL_ACCESS}\n"):
        assert guard.chat(model=text).status_code == 404
    assert guard.chat(max_tokens=60, ignore_eos=True).is_success
    assert len(guard.events("failure")) == 1
    guard.descendant("VLLM::Worker").kill()
    assert guard.wait_for("recovered", 2)["category"] == "unexplained"

    body = {"prompt": "Once", "max_tokens": 900, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{guard.url}/v1/completions", json=body, timeout=60) as answer:
        next(lines := answer.iter_lines())
        assert guard.stop() == 0
        lines.close()
    assert len(guard.events("failure")) == 2


@slow
def test_a_small_cache_recovers_by_vllms_number_and_a_frozen_engine_is_replaced(real):
    guard = real.serving(
        or_skip(INSTRUCT_MODEL),
        *SMALL,
        "--enforce-eager",
        "--kv-cache-memory-bytes",
        100000000,
        "--stall-timeout",
        15,
    )
    assert guard.events("ready")[0]["remedies"] == ["shorter-context"]
    length = guard.get("/v1/models").json()["data"][0]["max_model_len"]
    assert f"estimated maximum model length is {length}" in guard.stdout.read_text()

    guard.descendant("VLLM::EngineCore").suspend()
    assert guard.wait_for("failure", 2)["category"] == "hang"
    guard.wait_for("recovered", 2)
    with under_load(guard):
        guard.descendant("VLLM::Worker").suspend()
        assert guard.wait_for("failure", 3)["category"] == "hang"
    assert "GET /health" not in guard.stdout.read_text()


@slow
def test_the_shakedown_meets_the_crash_of_pipeline_parallelism(real):
    guard = real.up(CHAT_MODEL, *USUAL, "-pp", 2, "--max-restarts", 0)
    assert (guard.exit_code(), guard.events("ready")) == (75, [])
    assert "Application startup complete" in guard.said
    assert "AssertionError" in real.json("incidents", "last")["cause"]["evidence"]


def streamed(client, prompt, request_id):
    chunks = list(
        client.chat.completions.create(
            model=CHAT_MODEL,
            messages=[{"role": "user", "content": prompt}],
            max_tokens=40,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_headers={"X-Request-Id": request_id},
            extra_body={"ignore_eos": True},
        )
    )
    *pieces, usage = chunks
    assert len({(each.id, each.created) for each in chunks}) == 1
    assert not any(getattr(each.choices[0], "token_ids", None) for each in pieces)
    return (
        "".join(each.choices[0].delta.content for each in pieces),
        pieces[-1].choices[0].finish_reason,
        usage.usage,
    )


@slow
def test_clients_of_the_gateway_see_no_crash(real):
    """Eight streams run through a killed worker, a fault and a hang; then comes a killer."""
    guard = real.serving(CHAT_MODEL, *USUAL, "--gateway", "--api-key", "secret", "--stall-timeout", 15)
    with (
        openai.OpenAI(base_url=f"{guard.url}/v1", api_key="secret", max_retries=0) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        uncut = [streamed(client, prompt, "uncut") for prompt in PROMPTS]
        assert not uncut[1][0].isascii()
        for number, (death, token) in enumerate([("kill", 10), ("raise", 11), ("hang", 12)], 2):
            real.fault(death, request="cut-1", token=token, once=True)
            answers = pool.map(
                lambda each, number=number: streamed(client, PROMPTS[each % 2], f"{number}-cut-{each}"),
                range(8),
            )
            assert list(answers) == uncut * 4
            assert guard.wait_for("ready", number) == guard.events("ready")[-1]

        real.fault(say="IndexError: list index out of range", request="killer")
        innocents = pool.map(lambda each: streamed(client, PROMPTS[0], f"innocent-{each}"), range(3))
        eventually(
            lambda: (
                "} 3.0"
                in guard.get("/metrics").text.partition("\nvllm:num_requests_running")[2].partition("\n")[0]
            )
        )
        with pytest.raises(openai.APIError, match="died twice"):  # Keep-alives have begun its stream by then.
            streamed(client, "A killer", "killer")
        with pytest.raises(openai.UnprocessableEntityError):
            streamed(client, "A killer", "killer")
        assert list(innocents) == uncut[:1] * 3
    assert len(guard.events("failure")) == 5
    assert '127.0.0.1:0 - "POST /v1/chat/completions' in guard.stdout.read_text()


@slow
@pytest.mark.parametrize("cure", [None, "--no-enable-prefix-caching"])
def test_five_killers_among_ordinary_traffic(real, cure):
    # The limits on restarts are the defaults. An ordinary request may wait through all ten starts.
    real.engine = ["--vllm", real_vllm(), "--gateway-hold-seconds", "3000"]
    guard, done = real.serving(CHAT_MODEL, *USUAL, "--gateway"), threading.Event()
    real.fault(
        say="IndexError: list index out of range", request="killer", **{"unless": cure} if cure else {}
    )

    def ordinary(client):
        texts = (f"Tell me about {client} and {serial}." for serial in itertools.count())
        requests = itertools.takewhile(lambda _: not done.is_set(), texts)
        answers = [
            guard.chat(text, request_id=uuid.uuid4().hex, max_tokens=12, stream=bool(client))
            for text in requests
        ]
        return all(each.is_success and '"error"' not in each.text for each in answers) and len(answers)

    with ThreadPoolExecutor() as pool:
        traffic = [pool.submit(ordinary, client) for client in range(2)]
        try:
            statuses = [
                guard.chat(f"Killer {each}", request_id=f"killer{each}").status_code for each in range(5)
            ]
            statuses.append(guard.chat("Killer 0", request_id="killer0").status_code)
        finally:
            done.set()
    assert all(each.result() for each in traffic)
    assert (statuses, len(guard.events("failure"))) == (([422] + [200] * 5, 3) if cure else ([422] * 6, 10))
    assert guard.events("ready")[-1]["remedies"] == (["no-prefix-caching"] if cure else [])


@slow
def test_what_clients_see_of_a_recovery_besides_inference(real):
    """An adapter comes back; the models and a preflight are answered meanwhile; a pause shows; a killer is drilled."""
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    guard = real.serving(
        or_skip(INSTRUCT_MODEL), *USUAL, "--gateway", "--enable-lora", "--allowed-origins", '["*"]', env=env
    )
    assert guard.post("/v1/load_lora_adapter", lora_name="mine", lora_path=real.make_an_adapter()).is_success
    asking = {
        "Origin": "https://a.test",
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-a",
    }

    def seen():
        preflight = httpx.options(f"{guard.url}/v1/completions", headers=asking)
        granted = {
            name: value.removesuffix(", QUERY")  # Only the newest Starlette has this method.
            for name, value in preflight.headers.items()
            if name.startswith("access-control")
        }
        return (
            [each["id"] for each in guard.get("/v1/models").json()["data"]],
            guard.get("/version").json(),
            granted,
        )

    answer, before = guard.chat(model="mine").json()["choices"], seen()
    guard.descendant("VLLM::Worker").kill()
    guard.wait_for("starting", 2)
    assert (seen(), len(guard.events("ready"))) == (before, 1)
    assert guard.chat(model="mine").json()["choices"] == answer
    guard.post("/pause")
    eventually(lambda: "serving, but" in real.run("status").stdout)
    guard.stop()

    real.fault(
        say="IndexError: list index out of range", request="killer", unless="--no-enable-prefix-caching"
    )
    file = real.write("killer.json", '{"prompt": "Killer", "request_id": "killer"}')
    words = [*real.launch, CHAT_MODEL, *USUAL, "--only", "no-prefix-caching", "--request", file]
    assert real.json("drill", *words)["cure"] == "no-prefix-caching"


PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = make_arg_parser(FlexibleArgumentParser())
for words in json.load(sys.stdin):
    validate_parsed_serve_args(parser.parse_args(words))
    print("accepted")
"""


def test_the_real_parser_accepts_every_remedy(real):
    book = RemedyBook()
    steps = [Step(name, 1 if remedy.computed else None) for name, remedy in book.items()]
    lines = [
        book.applied(launch("m -tp 2", platform=each), [step]).argv[2:]
        for step in steps
        for each in ("cuda", "xpu")
    ]
    python = Path(real_vllm()).with_name("python")
    parsed = subprocess.run(
        [python, "-c", PARSE], input=json.dumps(lines), env=real.env, capture_output=True, text=True
    )
    assert parsed.stdout.count("accepted\n") == len(lines), parsed.stderr


@pytest.mark.parametrize(
    "words", [["--no-such-flag"], ["--swap-space", 4], ["--max-model-len", 10**6], ["--model", "./none"]]
)
def test_the_checks_refuse_what_real_vllm_would(real, words):
    model = [] if "--model" in words else [CHAT_MODEL]
    result = real.run("up", *real.launch, *model, *words)
    assert result.returncode == 78
    assert "Starting:" not in result.stderr


@slow
@pytest.mark.parametrize(
    ("words", "category"), [(["--no-such-flag"], "config"), (["--max-model-len", 10**6], "config")]
)
def test_without_checks_a_wrong_launch_is_started_once(real, words, category):
    result = real.run("up", *real.launch, CHAT_MODEL, "--no-checks", *words)
    assert result.returncode == 78
    assert result.stderr.count("Starting:") == 1
    assert f"Cause: {category}" in result.stderr


@slow
@pytest.mark.parametrize("words", [[], ["--disable-log-stats"]])
def test_a_saturated_server_is_left_alone_and_a_frozen_one_is_not(real, words):
    guard = real.serving(CHAT_MODEL, *USUAL, "--max-num-seqs", 1, "--stall-timeout", 8, *words)
    with ThreadPoolExecutor(6) as pool:
        assert all(
            each.is_success
            for each in pool.map(lambda _: guard.chat(max_tokens=100, ignore_eos=True), range(6))
        )
    assert guard.events("failure") == []
    with under_load(guard):
        guard.descendant("VLLM::EngineCore").suspend()
        assert guard.wait_for("failure", patience=40)["category"] == "hang"
    guard.wait_for("recovered")
    guard.descendant("VLLM::Worker").suspend()
    assert guard.wait_for("failure", 2, patience=40)["category"] == "hang"


@slow
@pytest.mark.parametrize("model", POOLING_MODELS)
def test_a_pooling_model_is_probed_on_its_own_route(real, model):
    guard = real.serving(
        or_skip(model),
        *SMALL,
        "--enforce-eager",
        "--kv-cache-memory-bytes",
        10**8,
        "--stall-timeout",
        8,
        "--api-key",
        "k3y!",
    )
    real.fault("hang", once=True)
    assert guard.wait_for("failure", patience=40)["category"] == "hang"
    assert any(
        "execute_model" in line for line in eventually(lambda: real.json("incidents", "last")["stacks"])
    )


@slow
def test_six_kills_in_a_row_leave_it_at_full_speed(real):
    real.engine = ["--vllm", real_vllm()]  # The limits are the defaults.
    guard = real.serving(CHAT_MODEL, *USUAL, *AS_ON_CUDA)
    for number, title in enumerate(["VLLM::Worker", "VLLM::EngineCore", "vllm serve"] * 2, 1):
        guard.descendant(title).kill()
        assert guard.wait_for("recovered", number)["remedies"] == []
        assert real.json("incidents", "last")["cause"]["from_outside"]
    assert guard.chat().is_success


@slow
@pytest.mark.parametrize("persists", [False, True])
def test_a_guess_is_tried_without_after_its_probation(real, persists):
    words = [CHAT_MODEL, *USUAL, "--no-async-scheduling", "--probation", 2]
    fault = real.fault(unless="--no-enable-prefix-caching")
    guard = real.serving(*words, "--deny", "safe-mode")
    assert guard.events("ready")[0]["remedies"] == ["no-prefix-caching"]
    eventually(lambda: "the next `up` or `reload` leaves it out\n" in real.run("status").stdout)
    guard.stop()
    if not persists:
        fault.unlink()
    started = [each["remedies"] for each in real.serving(*words).events("starting")]
    assert started == ([[], ["no-prefix-caching"]] if persists else [[]])


@slow
def test_a_worker_that_spins_is_caught_and_under_observe_left_running(real):
    guard = real.serving(CHAT_MODEL, *USUAL, "--stall-timeout", 30, "--observe")
    real.fault("spin", once=True)
    assert guard.wait_for("failure", patience=60)["category"] == "hang"
    assert any(
        "Worker): running" in line for line in eventually(lambda: real.json("incidents", "last")["activity"])
    )
    assert is_alive(guard.descendant("VLLM::Worker").pid)


@slow
def test_other_ways_to_die(real):
    guard = real.serving(
        CHAT_MODEL, *USUAL, "--stall-timeout", 3000, env={"VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "1"}
    )
    for number, death in enumerate(["raise", "segfault", "raise-then-hang"], 1):
        real.fault(death, once=True, request="client")
        guard.provoke()
        assert guard.wait_for("recovered", number)["category"] == "kernel_fault"


@slow
@pytest.mark.parametrize("words", [[], ["--gateway"]])
def test_a_stop_drains(real, words):
    guard = real.serving(CHAT_MODEL, *USUAL, "--shutdown-timeout", 60, *words)
    body = {"prompt": "Once", "max_tokens": 150, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{guard.url}/v1/completions", json=body, timeout=60) as answer:
        next(lines := answer.iter_lines())
        guard.process.terminate()
        assert '"finish_reason":"length"' in "".join(lines)
    assert guard.exit_code() == 0


@slow
def test_a_drill(real):
    results = real.json(
        "drill", *real.launch, CHAT_MODEL, *USUAL, "--only", "no-prefix-caching", "--load-seconds", 3
    )["results"]
    assert [(each["starts"], each["tokens_per_second"] > 0) for each in results] == [(True, True)] * 2


@slow
def test_a_followers_fault_is_named_on_the_leader_and_cured_on_both_nodes(real, other_real):
    port = free_port()
    words = [
        or_skip(TWO_RANK_MODEL),
        *USUAL,
        *AS_ON_CUDA,
        "--nnodes",
        2,
        "-tp",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]
    real.env["GUARDED_VLLM_NODE_KEY"] = other_real.env["GUARDED_VLLM_NODE_KEY"] = "shared"
    follower = other_real.up(*words, "--node-rank", 1, "--headless", "--leader", f"http://127.0.0.1:{port}")
    leader = real.serving(*words, "--status-port", port)
    follower.wait_for("ready")

    other_real.fault(say=SAMPLER_FAULT, unless="VLLM_USE_FLASHINFER_SAMPLER=0")
    with suppress(httpx.TransportError):
        leader.post("/v1/completions", prompt="Once")
    for guard in (leader, follower):
        assert guard.wait_for("ready", 2)["remedies"] == ["no-flashinfer-sampler"]
    (failure,) = leader.events("failure")
    assert failure["category"] == "kernel_fault"
    assert "on node 1 (" in failure["message"]

    follower.descendant("VLLM::Worker").kill()
    assert follower.wait_for("ready", 3)["remedies"] == ["no-flashinfer-sampler"]
    cause = real.status["last_cause"]
    assert cause["node"].startswith("node 1")
    assert cause["from_outside"]
    assert leader.post("/v1/completions", prompt="Once").is_success
