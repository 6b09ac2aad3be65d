import itertools
from dataclasses import replace
from typing import get_args

import pytest
from support.configs import DENSE, EMBEDDING, HYBRID, MLA, MOE, saved
from support.guard import ILLEGAL_ACCESS
from support.known_faults import CASES, EAGLE, FP8, TOOLS, Case, speculating

from guarded_vllm.diagnosis.catalogue import shipped_signatures
from guarded_vllm.diagnosis.diagnosis import Category
from guarded_vllm.launch.evaluation import require_known_traits
from guarded_vllm.recovery.identity import identity
from guarded_vllm.recovery.prevention import prevented
from guarded_vllm.recovery.remedies import RemedyBook

FAULTS = RemedyBook().faults
ON_H20 = ["--profile", "h20", "--vllm-version", "0.32.0"]


def responses(case, **options):
    return {each.name: each.response for each in prevented(case.setup(**options)).met}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_an_entry_is_whole_and_has_a_launch_that_meets_it_and_a_twin_that_does_not(fault):
    assert fault.harm.endswith((".", '"'))
    assert fault.source.startswith("https://")
    assert fault.cure or fault.advice
    assert fault.cure or not fault.shows_as
    assert not fault.refused or fault.evidence == "source"
    assert set(fault.shows_as) <= {*get_args(Category), *(each.name for each in shipped_signatures())}
    require_known_traits([fault.when], fault.name)
    response, case, twin = CASES[fault.name]
    prevention = prevented(case.setup())
    (met,) = (each for each in prevention.met if each.name == fault.name)
    assert met.response == response
    assert (fault.remedy in prevention.precautions) == (response == "prevented")
    assert "$" not in met.harm + met.advice
    assert ("this change: " in met.advice) == bool(fault.cure)
    assert fault.name not in responses(twin)
    assert fault.name not in responses(case, deny=fault.name)
    assert responses(case, observe=True)[fault.name] == "warned"
    assert responses(case, checks=False)[fault.name] != "refused"


ORDINARY = [
    (DENSE, ""),
    (DENSE, "-tp 2 --max-model-len 16384 --gpu-memory-utilization 0.95"),
    (DENSE | {"quantization_config": {"quant_method": "awq"}}, f"{TOOLS} --enable-lora"),
    (DENSE, speculating("ngram", prompt_lookup_max=4)),
    (MOE | {"quantization_config": None}, "-tp 4 -ep"),
    (HYBRID, "-tp 2"),
    (MLA, "-tp 4"),
    (EMBEDDING, ""),
    ({}, "-tp 2"),
]


@pytest.mark.parametrize("profile", ["a100", "h20", "l20", "xpu-b70"])
def test_ordinary_launches_get_no_warning_and_no_refusal(profile):
    for version, (model, line) in itertools.product(
        ["0.11.0", "0.17.1", "0.24.0", "0.32.0", "0.36.0"], ORDINARY
    ):
        assert set(responses(Case(profile, version, model, line)).values()) <= {"prevented"}, (version, line)


@pytest.mark.parametrize(
    ("case", "options", "response"),
    [
        (Case("a100", "0.36.0", env={"VLLM_USE_FLASHINFER_SAMPLER": "1"}), {}, "warned"),
        (Case("a100", "0.36.0"), {"deny": "no-flashinfer-sampler"}, "warned"),
        (Case("a100", "0.36.0", {}), {"checks": False}, "prevented"),
        (Case("cuda", "0.36.0", card=Case("a100", "0").setup().launch.card), {}, "prevented"),
        (Case("cuda", "0.36.0", card=Case("a100", "0").setup().launch.card), {"profile": "cuda"}, "warned"),
        (Case("a100", "0.36.0", card=Case("l20", "0").setup().launch.card), {"profile": "a100"}, "prevented"),
        (Case("xpu-b70", "0.36.0", {}, "-tp 2"), {"profile": "xpu-b70"}, "prevented"),
        (Case("xpu-b70", "0.36.0", line="-tp 2 -cc.cudagraph_mode=FULL"), {}, "warned"),
        (Case("xpu-b70", "0.26.0", line="-tp 4", env={"VLLM_XPU_ENABLE_XPU_GRAPH": "1"}), {}, "warned"),
        (replace(CASES["sparse-mla-needs-hopper"][1], version="0.19.0+fork"), {}, "warned"),
    ],
)
def test_the_response_goes_by_the_cost_by_what_the_user_set_and_by_the_off_switches(case, options, response):
    assert list(responses(case, **options).values()) == [response]


def test_a_cpu_is_known_to_have_no_fault_of_a_card():
    assert "card" not in " ".join(prevented(Case("cpu", "0.32.0", DENSE).setup()).not_judged)


def test_a_fork_that_hides_its_release_gets_nothing_that_depends_on_the_release():
    prevention = prevented(Case("h20", "0.1.dev1+gabc", HYBRID).setup())
    assert prevention.precautions == ()
    assert "the release that this build" in " ".join(prevention.not_judged)


@pytest.mark.parametrize(
    "config",
    [
        {"text_config": 3},
        {"architectures": 7, "layer_types": {"a": 1}},
        {"moe_intermediate_size": 10**400, "max_position_embeddings": -1},
        MOE | {"quantization_config": "fp8"},
    ],
)
def test_an_odd_config_stops_no_launch(config):
    assert "refused" not in responses(Case("a100", "0.20.2", config, f"-tp 2 {FP8} {EAGLE}")).values()


def test_a_dropped_draft_keeps_the_launch_its_learned_remedies():
    setup = CASES["short-eagle-draft-crashes"][1].setup()
    assert identity(setup, prevented(setup).context.launch) == identity(setup, setup.launch)


def test_up_says_each_in_two_lines_and_a_crash_gets_the_cure_that_was_warned_of(site):
    config = site.write(
        "vllm.yaml", "enable_prefix_caching: true\nspeculative-config: {method: mtp}\nasync-scheduling: false"
    )
    site.fault(say=ILLEGAL_ACCESS, request="client", unless="--no-enable-prefix-caching")
    guard = site.serving(saved(site.folder / "m", HYBRID), *ON_H20, "--config", config)
    (prevention,) = (each for each in guard.events("note") if "Known fault" in each["message"])
    assert "--gdn-prefill-backend triton" in prevention["message"]
    assert "triton" in site.starts[0]["argv"]
    (warning,) = (each for each in guard.events("warning") if "Known fault" in each["message"])
    assert "hybrid-mtp-prefix-cache" in warning["message"]
    (fix,) = warning["details"]
    assert "--no-enable-prefix-caching" in fix
    guard.provoke()
    assert guard.wait_for("recovered")["remedies"] == ["no-prefix-caching"]


def test_diagnose_puts_the_cure_of_a_known_fault_first(site):
    log = f"""INFO 01-02 03:04:05 [a.py:1] vLLM API server version 0.36.0
INFO 01-02 03:04:05 [a.py:1] non-default args: {{'speculative_config': {{'method': 'mtp'}}, 'enable_prefix_caching': True}}
INFO 01-02 03:04:05 [a.py:1] Resolved architecture: Qwen3NextForCausalLM
{ILLEGAL_ACCESS}
"""
    first = [
        site.json("diagnose", "-", input=each)["remedies"][0]["name"]
        for each in (log, log.replace("Next", ""))
    ]
    assert first == ["no-prefix-caching", "no-flashinfer-sampler"]


def test_diagnose_takes_the_platform_from_the_profile_and_graphs_from_the_log(site):
    log = """INFO 01-02 03:04:05 [a.py:1] vLLM API server version 0.24.0
Capturing CUDA graphs (decode, FULL): 100%
RuntimeError: Watchdog caught collective operation timeout
"""
    remedies = site.json("diagnose", "--profile", "xpu", "-", input=log)["remedies"]
    assert not any("nccl" in each["name"] for each in remedies)
    assert "VLLM_XPU_ENABLE_XPU_GRAPH=0" in remedies[-1]["changes"]


def test_a_refusal_comes_before_the_spawn_and_doctor_agrees(site, gpu):
    gpu()
    words = [*site.launch, saved(site.folder / "m", CASES["sparse-mla-needs-hopper"][1].model), "--checks"]
    refusal = site.run("up", *words)
    assert (refusal.returncode, site.starts) == (78, [])
    assert "sparse MLA" in refusal.stderr
    report = site.json("doctor", *words)
    assert report["exit_code"] == 78
    assert set(report["known_faults"][0]) == {"name", "response", "harm", "advice", "source"}
    assert "issues/38006" in site.run("doctor", *words).stdout


def test_plan_and_reload_show_what_an_upgrade_gains_and_loses(site):
    profile = site.write("mine.yaml", "{extends: h20, guard: {vllm-version: 0.24.0}}")
    site.engine = [*site.engine[:2], "--no-checks", "--profile", str(profile)]
    words = [saved(site.folder / "m", HYBRID), "--speculative-config", '{"method": "mtp"}']
    site.serving(*words)
    plan = site.json("plan", *site.launch, *words, "--calculate-kv-scales", "--vllm-version", "0.36.0")
    assert plan["upgrade"] == {
        "from_version": "0.24.0",
        "gained": ["hybrid-mtp-prefix-cache"],
        "lost": ["flashinfer-sampler-hangs"],
        "removed_flags": ["--calculate-kv-scales"],
    }
    assert site.json("plan", *site.launch, *words)["upgrade"] is None
    profile.write_text(profile.read_text().replace("0.24.0", "0.36.0"))
    before_the_change_over = site.run("reload").stdout.partition("The port closes")[0]
    assert "gains these known faults: hybrid-mtp-prefix-cache" in before_the_change_over
    assert "loses these known faults: flashinfer-sampler-hangs" in before_the_change_over


OWN = """
extends: h20
known-faults:
  - name: ours
    when: {args: {max-num-seqs: ">512"}}
    harm: Our plugin overflows.
    cure: {env: {OUR_PLUGIN_IS_SAFE: 1}, cost: a little speed}
    evidence: seen
"""


@pytest.mark.quick
def test_a_profile_adds_its_own(site):
    words = ["--profile", site.write("mine.yaml", OWN), "m"]
    assert site.json("plan", *words)["env"] == {"OUR_PLUGIN_IS_SAFE": "1"}
    assert site.json("plan", *words, "--deny", "ours")["known_faults"] == []


@pytest.mark.quick
@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ("harm:", "hram:", "known-faults.0: unknown key 'hram'"),
        ("    harm: Our plugin overflows.", "", "known-faults.0: harm"),
        ("seen", "sure", "known-faults.0: evidence"),
        ("{env:", "{evn:", "known-faults.0: cure: unknown key 'evn'"),
        ("{env: {OUR_PLUGIN_IS_SAFE: 1}, cost: a little speed}", "eagre", "Did you mean eager?"),
        ("evidence: seen", "shows-as: [hnag]", "Did you mean hang?"),
        ("{args:", "{figures: {contxt: 1}, args:", "Did you mean context?"),
    ],
)
def test_a_malformed_entry_is_refused_with_its_file_and_key(site, right, wrong, said):
    refusal = site.run("plan", "--profile", site.write("mine.yaml", OWN.replace(right, wrong)), "m")
    assert (refusal.returncode, "mine.yaml" in refusal.stderr) == (2, True)
    assert said in refusal.stderr


def test_doctor_compares_the_driver_with_the_minor_version_of_cuda(site, gpu):
    gpu(cuda=12040, driver="550.90")
    site.write("env/torch-2.9.0+cu129.dist-info/METADATA", "Name: torch\nVersion: 2.9.0+cu129\n")
    env = {"PYTHONPATH": str(site.folder / "env")}
    assert (
        "has CUDA 12.4, and this vLLM was built with 12.9" in site.run("doctor", *site.launch, env=env).stdout
    )
    gpu(cuda=12090)
    assert "was built with" not in site.run("doctor", *site.launch, env=env).stdout
