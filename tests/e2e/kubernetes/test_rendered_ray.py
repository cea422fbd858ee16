"""Real Ray, given a rendered Serve config in the order in which KubeRay gives it."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter

import httpx
import psutil
import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from cluster import ray_internals
from cluster.live.controller import start_serve
from drafting.environment import CHECKED, EQUAL_PRIORITY, EVERY_POD, HAPROXY
from serve.bench.ports import free_port
from serve.cli.render import Choices, render
from tests.clusters import ray_cluster, replicas, stream_text, streaming_load
from tests.e2e.kubernetes.control_plane import require
from tests.e2e.test_placement import MI355X, target
from tests.servers import BIN, ROOT, eventually, write_config
from tests.tiny import args_for

pytestmark = pytest.mark.extended

SECONDS = 180
POD = {name: value for name, value in EVERY_POD.items() if name != HAPROXY}


def rendered(folder, args, spare_nodes):
    """The manifest's worker and Serve config, moved to loopback."""
    choices = Choices("paceline:1", None, None, 8, spare_nodes, None, False)
    spec = next(yaml.safe_load_all(render(write_config(folder, args), choices)))["spec"]
    worker = spec["rayClusterConfig"]["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]
    http = {"http_options": {"host": "127.0.0.1", "port": free_port()}}
    return worker, yaml.safe_load(spec["serveConfigV2"]) | http


def answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code == 200
    return False


def test_replicas_wait_for_late_workers_and_a_spare_worker_becomes_ready(tmp_path, monkeypatch):
    for name, value in POD.items():
        monkeypatch.setenv(name, value)
    worker, config = rendered(tmp_path, target(tensor_parallel_size=2, replicas=2), spare_nodes=2)
    config["applications"][0]["import_path"] = "tests.e2e.sitters:build"
    schema, ports = ServeDeploySchema(**config), {}

    def join():
        port = free_port()
        ports[nodes.add({"RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(port)}, **MI355X).node_id] = port

    with ray_cluster() as nodes:
        start_serve(schema, [])
        ray_internals.deploy(schema)
        eventually(lambda: len(replicas(state="STARTING")) == 2, SECONDS)
        join()
        eventually(replicas, SECONDS)
        join()
        join()
        eventually(lambda: len(replicas()) == 2, SECONDS)
        assert list(Counter(replica["node_id"] for replica in replicas()).values()) == [1, 1]
        path = worker["readinessProbe"]["httpGet"]["path"]
        urls = [f"http://127.0.0.1:{port}{path}" for port in ports.values()]
        eventually(lambda: all(map(answers, urls)), SECONDS)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(command, env):
    """Leaving the block kills it and all below it at once, as the loss of a pod does."""
    with subprocess.Popen(list(map(str, command)), env=os.environ | env) as process:
        try:
            yield
        finally:
            parent = psutil.Process(process.pid)
            for member in [parent, *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


# `ray start` adds no node to a Ray that is kept on loopback.
JOIN = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict.fromkeys(("min_worker_port", "max_worker_port", "node_manager_port"), 0)
sizes = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 10**8}
params = RayParams(gcs_address=sys.argv[1], dashboard_agent_listen_port=None, **ports, **sizes)
node = Node(params, head=False)
signal.pause()
"""
DEPLOY = """
import sys, ray, yaml
from ray.serve.schema import ServeDeploySchema
from cluster import ray_internals
from cluster.live.controller import start_serve
ray.init(sys.argv[1], namespace="serve")
start_serve(schema := ServeDeploySchema(**yaml.safe_load(sys.stdin)), [])
ray_internals.deploy(schema)
"""


def test_with_redis_an_engine_serves_through_the_loss_of_the_head(models, tmp_path):
    require("redis-server")
    worker, config = rendered(tmp_path, args_for(models, "draft_model"), spare_nodes=0)
    redis, gcs, port, password = free_port(), free_port(), free_port(), secrets.token_hex(8)
    address, url = f"127.0.0.1:{gcs}", f"http://127.0.0.1:{port}"
    env = POD | EQUAL_PRIORITY | {"PYTHONPATH": str(ROOT), CHECKED: "1"}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    # The rest of these variables are KubeRay's.
    on_head = env | {
        "RAY_REDIS_ADDRESS": f"127.0.0.1:{redis}",
        "RAY_external_storage_namespace": "a",
    }
    on_worker = env | {"RAY_gcs_rpc_server_reconnect_timeout_s": "600"}
    on_worker |= {v["name"]: v["value"] for v in worker["env"] if v.get("value") == "nobind"}
    on_worker |= {"OMP_NUM_THREADS": "1", "RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(port)}
    head = [BIN / "ray", "start", "--head", "--block", "--disable-usage-stats", "--port", gcs]
    head += ["--num-cpus=0", "--object-store-memory=100000000", "--include-dashboard=false"]
    head += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    head += ["--redis-password", password, "--ray-client-server-port", free_port()]
    store = ["redis-server", "--bind", "127.0.0.1", "--port", redis, "--requirepass", password]

    def replica_ids():
        return [replica["id"] for replica in http.get("/speculation").json().get("replicas", [])]

    def head_serves():
        return answers(f"http://127.0.0.1:{config['http_options']['port']}/health")

    with contextlib.ExitStack() as stack:
        head += ["--temp-dir", folder := stack.enter_context(tempfile.TemporaryDirectory())]
        stack.enter_context(running([*store, "--dir", tmp_path], {}))
        http = stack.enter_context(httpx.Client(base_url=url, timeout=SECONDS, trust_env=False))
        with running(head, on_head):
            eventually(lambda: listens(gcs), SECONDS)
            deploy = [sys.executable, "-c", DEPLOY, address]
            subprocess.run(
                deploy, input=yaml.safe_dump(config), text=True, env=os.environ | env, check=True
            )
            stack.enter_context(running([sys.executable, "-c", JOIN, address], on_worker))
            eventually(lambda: answers(f"{url}/health"), SECONDS)
            before, text = eventually(replica_ids, SECONDS), stream_text(http, "abc", 40)
            load = stack.enter_context(streaming_load(url))
        served = len(load.texts)
        time.sleep(20)
        assert len(load.texts) > served + 4
        os.remove(f"{folder}/ray_current_cluster")  # a new pod has none, and Ray would refuse
        with running(head, on_head):
            eventually(head_serves, SECONDS)
            served = len(load.texts)
            eventually(lambda: len(load.texts) > served + 20 or load.failures, SECONDS)
            assert (load.failures, set(load.texts)) == ([], {text})
            assert eventually(replica_ids, SECONDS) == before
