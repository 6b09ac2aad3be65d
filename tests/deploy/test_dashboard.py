"""The dashboard's queries and the alerts, against a real Prometheus that scrapes a guard on the stand-in."""

import json
import subprocess
import time
from contextlib import suppress

import httpx
import pytest
import yaml
from support.guard import ROOT, eventually, free_port
from support.replicas import in_the_background

ALERTS = ROOT / "deploy/prometheus/alerts.yaml"
PANELS = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
VARIABLES = {"$instance": ".*", "$__rate_interval": "1m", "$__range": "10m"}


class Prometheus:
    def __init__(self, scraped_port):
        self.scraped_port = scraped_port
        self.address = f"127.0.0.1:{free_port()}"
        self.began = time.time()

    def series(self, query):
        """Return the labels of every series that the query has had since the start."""
        for name, value in VARIABLES.items():
            query = query.replace(name, value)
        span = {"start": self.began, "end": time.time(), "step": "0.1"}
        answer = httpx.get(f"http://{self.address}/api/v1/query_range", params={"query": query, **span})
        return [each["metric"] for each in answer.raise_for_status().json()["data"]["result"]]

    def await_scrape_of(self, query):
        def is_there():
            with suppress(httpx.HTTPError):
                return self.series(query)

        eventually(is_there, explain=lambda: query)


@pytest.fixture
def prometheus(tmp_path, needs):
    needs("prometheus")
    server = Prometheus(free_port())
    job = {"job_name": "guarded-vllm", "static_configs": [{"targets": [f"127.0.0.1:{server.scraped_port}"]}]}
    settings = {"global": {"scrape_interval": "300ms"}, "rule_files": [str(ALERTS)], "scrape_configs": [job]}
    (file := tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(settings))
    words = [
        f"--config.file={file}",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={server.address}",
    ]
    with subprocess.Popen(["prometheus", *words], stderr=subprocess.DEVNULL) as process:
        yield server
        process.terminate()


def test_a_crash_a_reload_and_a_drain_show_in_every_panel_and_in_the_right_alerts(site, prometheus):
    guard = site.serving("--gateway", "--status-port", prometheus.scraped_port, "--profile", "a100")
    prometheus.await_scrape_of("guarded_vllm_ready == 1")

    site.fault(request="client", once=True)
    site.fault("hang", at="start", once=True)
    crash = in_the_background(guard.chat)
    prometheus.await_scrape_of("guarded_vllm_waiting_requests == 1 and guarded_vllm_present_wait_seconds > 0")
    eventually(lambda: len(site.starts) == 2)
    guard.descendant("standin").kill()
    assert crash.result().is_success

    hang = site.fault("hang", at="imports")
    site.fault("raise", at="start", only="--seed")
    reload = in_the_background(site.run, "reload", "--seed", 1)
    prometheus.await_scrape_of("guarded_vllm_reloading == 1")
    hang.unlink()
    assert reload.result().returncode == 1

    assert site.run("drain").returncode == 0
    prometheus.await_scrape_of("guarded_vllm_drained == 1 and guarded_vllm_ready == 0")
    prometheus.await_scrape_of("guarded_vllm_unready_seconds_total > guarded_vllm_wait_seconds_total")

    queries = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]
    assert len(queries) > 15
    assert [each for each in queries if not prometheus.series(each)] == []
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    met = {
        rule["alert"].removeprefix("GuardedVllm")
        for rule in group["rules"]
        if prometheus.series(rule["expr"])
    }
    assert met == {"Down", "ReloadFailed", "LeftDrained"}
