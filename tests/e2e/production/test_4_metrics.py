import json
import math
import os
import re
import shutil
import subprocess

import httpx
import pytest
import yaml

from serve.bench.ports import free_port
from serve.http.client import answers
from tests.e2e.production.conftest import KEY
from tests.servers import HANG_SECONDS, ROOT, eventually

MONITORING = ROOT / "infra" / "monitoring"
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
with_prometheus = pytest.mark.skipif(
    not all(map(shutil.which, ["prometheus", "promtool"]))
    and "REQUIRE_PROMETHEUS" not in os.environ,
    reason="needs Prometheus, which .ci/run installs",
)


def serve_and_measure(server):
    """A pin of 2 has a gain once K=0 has run beside it, however often a noisy host needs that."""
    if not server.status()["gains"].get("cpu", {}).get("value"):
        server.pin(0)
        server.complete("a", 20)
        server.pin(2)
    return server.complete("a", 100)


def test_what_the_dashboard_and_alerts_name_is_exported(server):
    server.pin(2)
    text = " ".join([*QUERIES, (MONITORING / "alerts.yaml").read_text()])
    named = set(re.findall(r"(?:paceline_|vllm:)\w+", text))
    eventually(lambda: serve_and_measure(server) and named <= {s.name for s in server.samples()})
    server.pin(None)
    (replica,) = server.replicas()
    assert {sample.labels["replica"] for sample in server.samples()} == {replica["id"]}
    eventually(
        lambda: (
            server.metric("paceline_accepted_tokens_total") == server.status()["accepted_tokens"]
        )
    )


@with_prometheus
def test_the_alerts_fire_when_they_should():
    command = ["promtool", "test", "rules", "alerts.test.yaml"]
    done = subprocess.run(command, cwd=MONITORING, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@with_prometheus
def test_every_dashboard_query_returns_data(server, tmp_path):
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    # The interval is also the longest that a scrape may take.
    config |= {"global": {"scrape_interval": "2s"}, "rule_files": [str(MONITORING / "alerts.yaml")]}
    config["scrape_configs"][0] |= {
        "authorization": {"credentials": KEY},
        "static_configs": [{"targets": [server.url.removeprefix("http://")]}],
    }
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def has_data(query):
        query = query.replace("$application", "chat").replace("$__rate_interval", "1m")
        url = f"http://{address}/api/v1/query"
        answer = httpx.get(url, params={"query": query}, timeout=HANG_SECONDS, trust_env=False)
        rows = answer.raise_for_status().json()["data"]["result"]
        return any(math.isfinite(float(row["value"][1])) for row in rows)

    server.pin(2)
    command = ["prometheus", *flags, f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path) as prometheus:
        try:
            eventually(
                lambda: prometheus.poll() is not None or answers(f"http://{address}/-/ready")
            )
            assert prometheus.poll() is None
            eventually(lambda: serve_and_measure(server) and all(map(has_data, QUERIES)))
        finally:
            prometheus.terminate()
