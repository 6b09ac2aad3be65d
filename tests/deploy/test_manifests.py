import re
import shutil
import subprocess
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import yaml
from support.guard import ROOT

from guarded_vllm.reporting.metrics import exposition
from guarded_vllm.state.schemas import Status

LWS_VARIABLES = {"LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": "1", "LWS_LEADER_ADDRESS": "leader"}


def pod_templates(resource):
    group = resource["spec"].get("leaderWorkerTemplate", {})
    return filter(
        None, [resource["spec"].get("template"), group.get("leaderTemplate"), group.get("workerTemplate")]
    )


@pytest.mark.parametrize(
    ("overlay", "gpu"),
    [("nvidia", "nvidia.com/gpu"), ("intel", "gpu.intel.com/xe"), ("multi-node", "nvidia.com/gpu")],
)
def test_the_manifests_fit_the_schemas_and_the_guard(site, needs, overlay, gpu):
    needs("kubectl")
    resources = list(
        yaml.safe_load_all(
            subprocess.check_output(["kubectl", "kustomize", ROOT / "deploy/kubernetes" / overlay])
        )
    )
    pods = [
        {"apiVersion": "v1", "kind": "Pod", **template}
        for each in resources
        for template in pod_templates(each)
    ]
    assert pods
    for resource in (*(each for each in resources if each["kind"] != "LeaderWorkerSet"), *pods):
        kubernetes_validate.validate(resource, "1.30", strict=True)
    for pod in pods:
        (container,) = pod["spec"]["containers"]
        assert gpu in container["resources"]["limits"]
        assert "/" in container["image"]
        assert [
            container[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "liveness", "readiness")
        ] == [
            "/livez",
            "/livez",
            "/readyz",
        ]
        assert set(container["resources"]["requests"]) == {"cpu", "memory"}
        words = [
            re.sub(r"\$\((\w+)\)", lambda found: LWS_VARIABLES[found[1]], word) for word in container["args"]
        ]
        assert not any(
            word.startswith(("--status-port", "--leader")) for word in site.json("plan", *words)["argv"]
        )


def test_the_peers_component_names_a_headless_service_of_the_pods_and_their_key(site, needs):
    needs("kubectl")
    shutil.copytree(ROOT / "deploy/kubernetes", site.folder / "kubernetes")
    with (site.folder / "kubernetes/nvidia/kustomization.yaml").open("a") as overlay:
        overlay.write("components: [../peers]\n")
    built = subprocess.check_output(["kubectl", "kustomize", site.folder / "kubernetes/nvidia"])
    resources = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(built)}
    kubernetes_validate.validate(workload := resources["StatefulSet", "vllm"], "1.30", strict=True)
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    variables = {each["name"]: each.get("value", "from-a-field") for each in container["env"]}
    peer = urlsplit(variables["GUARDED_VLLM_GATEWAY_PEER"])
    service = resources["Service", peer.hostname]["spec"]
    assert (service["clusterIP"], service["selector"]) == (
        "None",
        workload["spec"]["selector"]["matchLabels"],
    )
    assert {"name": "http", "containerPort": peer.port} in container["ports"]
    assert variables["GUARDED_VLLM_NODE_KEY"]
    assert site.run("plan", *container["args"], env=variables).returncode == 0


def test_the_alerts_fire_and_name_metrics_that_exist(needs):
    needs("promtool")
    rules, metrics = ROOT / "deploy/prometheus/alerts.yaml", exposition(Status("a"))
    for words in (
        ["check", "rules", rules],
        ["test", "rules", ROOT / "tests/deploy/alerts.yaml"],
        ["check", "metrics"],
    ):
        checked = subprocess.run(["promtool", *words], input=metrics, capture_output=True)
        assert checked.returncode == 0, checked.stdout + checked.stderr
    assert all(name.encode() in metrics for name in re.findall(r"guarded_vllm_\w+", rules.read_text()))
