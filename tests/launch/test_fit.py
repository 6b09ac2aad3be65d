import json
import shlex
import socket
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.configs import DENSE, EMBEDDING, HYBRID, MAMBA, MLA, MOE, SLIDING, saved
from support.known_faults import FP8, MTP, Case

from guarded_vllm.launch.fit import estimate_of
from guarded_vllm.launch.weight_files import weight_files
from guarded_vllm.recovery.prevention import prevented

GIB = 1 << 30
LLAMA_70B = DENSE | {
    "model_type": "llama",
    "hidden_size": 8192,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
LARGE = Case("l20", "0.32.0", LLAMA_70B, weights_gib=131.4)


def fit(case):
    return prevented(case.setup()).fit


def test_a_model_that_is_too_large_gets_the_size_that_would_do():
    found = fit(LARGE)
    assert (found.verdict, found.longest_context, found.kv_bytes_per_token) == (
        "too-large",
        0,
        80 * 2 * 8 * 128 * 2,
    )
    assert found.suggestions == ("--tensor-parallel-size 8",)


@pytest.mark.parametrize(
    ("case", "fix"),
    [
        (replace(LARGE, line="-tp 8 --max-model-len 200000"), "--max-model-len 131072 or less"),
        (replace(LARGE, weights_gib=135 / GIB), "git lfs pull"),
    ],
)
def test_a_context_beyond_the_models_and_pointer_files_never_fit(case, fix):
    assert (fit(case).verdict, fix in fit(case).summary) == ("unknown", True)


@pytest.mark.parametrize(
    "line", ["-tp 4", "-tp 2 -pp 2", "-tp 2 -q fp8", "-tp 4 --gpu-memory-utilization 0.8"]
)
def test_each_suggestion_can_be_pasted_and_then_fits(line):
    suggestions = fit(replace(LARGE, line=line)).suggestions
    assert any(each.startswith("--max-model-len") for each in suggestions) or "0.8" in line
    assert {fit(replace(LARGE, line=f"{line} {each}")).verdict for each in suggestions} == {"fits"}


def test_an_fp8_cache_is_suggested_only_where_no_known_fault_forbids_it():
    case = Case("h20", "0.32.0", MLA | {"num_hidden_layers": 60}, "--max-model-len 32768", weights_gib=84.4)
    plain = case.model | {
        "model_type": "llama",
        "kv_lora_rank": None,
        "num_key_value_heads": 2,
        "head_dim": 144,
    }
    assert FP8 in fit(replace(case, model=plain)).suggestions
    assert fit(case).verdict == "tight"
    assert FP8 not in fit(case).suggestions


def test_windows_and_states_do_not_grow_with_the_context():
    def growth(model, line=""):
        cache = estimate_of(Case("h20", "0.32.0", model, line, weights_gib=1).setup().launch).cache
        return (cache.bytes_for(32768) - cache.bytes_for(16384)) / 16384

    one_layer = 2 * 4 * 128 * 2
    assert [growth(each) / one_layer for each in (DENSE, SLIDING, MAMBA)] == [8, 2, 2]
    assert growth(HYBRID, MTP) == 1.5 * growth(HYBRID)
    assert growth(DENSE, "-tp 8") == growth(DENSE, "-tp 4")


def test_data_parallel_ranks_share_only_the_experts():
    def weights(model):
        return (
            estimate_of(Case("h20", "0.32.0", model, "-dp 4 -ep", weights_gib=40).setup().launch).weights
            / GIB
        )

    assert (weights(DENSE), weights(MOE)) == (40, pytest.approx(10.3, abs=0.2))


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ("--kv-cache-memory-bytes 1G", "fits"),
        ("--kv-cache-memory-bytes 100M", "too-large"),
        ("--kv-cache-memory-bytes 50G", "too-large"),
        ("--num-gpu-blocks-override 100 --max-model-len auto", "fits"),
    ],
)
def test_a_cache_of_fixed_size_must_hold_the_context_and_fit_the_card(line, verdict):
    assert fit(Case("l20", "0.32.0", line=line, weights_gib=10)).verdict == verdict


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (replace(LARGE, model=EMBEDDING), "type 'bert'"),
        (replace(LARGE, model=LLAMA_70B | {"num_hidden_layers": 10**9}), "1000000000 layers"),
        (replace(LARGE, model=LLAMA_70B | {"num_attention_heads": "many"}), "num_attention_heads"),
        (replace(LARGE, model=LLAMA_70B | {"layer_types": ["odd"]}), "kind of layer"),
        (replace(LARGE, line="--kv-cache-dtype turboquant_k8v4"), "turboquant"),
        (replace(LARGE, line="-tp 3"), "Use one of 1, 2, 4, 8, 16"),
        (replace(LARGE, weights_gib=0), "size of the weights"),
        (replace(LARGE, profile="cuda"), "size of the card"),
    ],
)
def test_what_is_not_understood_is_unknown_with_the_reason(case, reason):
    found = fit(case)
    assert (found.verdict, found.longest_context) == ("unknown", None)
    assert reason in found.summary


ODD = st.sampled_from(
    [None, True, -1, 0, 1, 3, 10**12, 10**400, 1.5, float("nan"), "", "x", [], [[]], {}, {"a": 1}]
)
KEYS = sorted({*HYBRID, *MLA, *MAMBA, *SLIDING, "text_config", "quantization_config", "rope_scaling"})
LINES = [
    "",
    "-tp 2 -pp 3 -dp 2",
    "-tp 0",
    "--block-size 0 -q fp8",
    "--gpu-memory-utilization nan",
    "--cpu-offload-gb inf",
    MTP,
]


@given(
    st.sampled_from([DENSE, MOE, HYBRID, MLA, MAMBA, SLIDING]),
    st.dictionaries(st.sampled_from(KEYS), ODD, max_size=3),
    st.sampled_from(LINES),
)
def test_no_config_makes_it_fail(model, odd, line):
    assert fit(Case("l20", "0.32.0", model | odd, line, weights_gib=30)).summary.endswith(".")


def test_each_weight_counts_once_and_a_partial_download_not_at_all():
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    others = ["consolidated.safetensors", "original/model.safetensors", "pytorch_model.bin"]
    assert (weight_files([*shards, *others]), weight_files(shards[:1])) == (shards, [])


def test_plan_asks_the_hub_for_sizes_and_no_weights_and_says_which_card_it_assumed(site, server):
    siblings = [{"rfilename": "model.safetensors", "size": 141 * 10**9}]
    server.answer = LLAMA_70B | {"id": "org/large", "siblings": siblings}
    env = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(site.folder / "hub")}
    plan = site.json("plan", "--profile", "a100", "org/large", env=env)
    assert (plan["fit"]["verdict"], plan["fit"]["weights_bytes"]) == ("too-large", 141 * 10**9)
    assert [path.rpartition("/")[2] for path in server.paths if "/resolve/" in path] == ["config.json"]
    said = site.run("plan", "--profile", "a100", "org/large", env=env).stdout
    assert all(each in said for each in ("taken to have 80 GiB", "Use --tensor-parallel-size 4"))
    server.keys.clear()
    offline = site.json("plan", "--profile", "a100", "org/large", env=env | {"HF_HUB_OFFLINE": "1"})
    assert ("the Hub was not asked" in offline["fit"]["summary"], server.keys) == (True, [])


def test_a_gated_model_a_silent_hub_and_gguf_are_unknown(site, server):
    def reason(model, url):
        env = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(site.folder / "hub")}
        found = site.json("plan", "--profile", "l20", model, env=env)["fit"]
        assert found["verdict"] == "unknown"
        return found["summary"]

    server.failures, server.failure_status = 9, 401
    assert "gated" in reason("org/gated", server.url)
    assert "GGUF" in reason("org/model-GGUF:Q4_K_M", server.url)
    assert "no model is named" in reason("--seed=1", server.url)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "the Hub" in reason("org/model", f"http://127.0.0.1:{silent.getsockname()[1]}")


def test_up_warns_once_and_starts_and_refuses_only_a_size_that_vllm_would(site, gpu):
    for number in range(4):
        gpu(number)
    words = [
        saved(site.folder / "m", LLAMA_70B | {"num_attention_heads": 48, "num_key_value_heads": 8}),
        "--checks",
    ]
    site.write("m/model.safetensors.index.json", json.dumps({"metadata": {"total_size": 141 * 10**9}}))
    refusal = site.run("up", *site.launch, *words, *shlex.split("-tp 3"))
    assert (refusal.returncode, site.starts) == (78, [])
    assert "8 KV heads" in refusal.stderr
    assert "Use one of 1, 2, 4, 8, 16." in refusal.stderr
    guard = site.serving(*words)
    site.kill_engine()
    guard.wait_for("recovered")
    assert guard.said.count("It does not fit") == 1
