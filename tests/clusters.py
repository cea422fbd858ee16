"""A real Ray cluster of several nodes on this machine, and streaming load to put on it."""

import contextlib
import json
import os
import threading
import time
from dataclasses import dataclass, field
from unittest.mock import patch

import httpx
import psutil
import ray
from ray.cluster_utils import Cluster

from cluster.ray_internals import serve_details
from drafting.environment import CHECKED, EQUAL_PRIORITY
from tests.servers import HANG_SECONDS, ROOT

_SMALL = {"object_store_memory": 100 << 20}


class Nodes:
    def __init__(self):
        head = {"num_cpus": 0, "include_dashboard": False, "no_monitor": True, **_SMALL}
        # A lost node refuses its checks, and is noticed in seconds. A slow one gets a minute.
        checks = {"health_check_period_ms": 1000, "health_check_timeout_ms": 60_000}
        head["_system_config"] = checks | {"num_workers_soft_limit": 0}
        self._cluster = Cluster(initialize_head=True, head_node_args=head)
        self.address = self._cluster.address

    def add(self, env=None, **options):
        with patch.dict(os.environ, env or {}):
            return self._cluster.add_node(**{"num_cpus": 1, **_SMALL, **options})

    def by_id(self, node_id):
        return next(node for node in self._cluster.list_all_nodes() if node.node_id == node_id)

    def kill(self, node):
        """As a power cut does: the raylet and all below it at once."""
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._cluster.remove_node(node, allow_graceful=False)

    def close(self):
        for node in self._cluster.list_all_nodes():
            if not node.head:
                self.kill(node)
        ray.serve.context._set_global_client(None)
        ray.shutdown()
        self._cluster.shutdown()


@contextlib.contextmanager
def ray_cluster():
    with patch.dict(os.environ, EQUAL_PRIORITY | {"PYTHONPATH": str(ROOT), CHECKED: "1"}):
        nodes = Nodes()
        try:
            ray.init(nodes.address, namespace="serve", log_to_driver=False)
            yield nodes
        finally:
            nodes.close()


def replicas(app="chat", deployment="Target", state="RUNNING"):
    deployments = serve_details()["applications"].get(app, {}).get("deployments", {})
    return [r for r in deployments.get(deployment, {}).get("replicas", []) if r["state"] == state]


def stream_text(http, prompt, max_tokens, **more):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    with http.stream("POST", "/v1/completions", json=body | more | {"stream": True}) as response:
        events = [line[6:] for line in response.raise_for_status().iter_lines() if line]
    assert events[-1] == "[DONE]", events[-2:]
    return "".join(json.loads(event)["choices"][0]["text"] for event in events[:-1])


@dataclass
class Outcomes:
    texts: list = field(default_factory=list)
    failures: list = field(default_factory=list)


@contextlib.contextmanager
def streaming_load(url, streams=2, pause=0.3, prompt="abc", **more):
    outcomes, stop = Outcomes(), threading.Event()

    def client():
        with httpx.Client(base_url=url, timeout=HANG_SECONDS, trust_env=False) as http:
            while not stop.is_set():
                try:
                    outcomes.texts.append(stream_text(http, prompt, 40, **more))
                except Exception as error:
                    outcomes.failures.append(repr(error))
                time.sleep(pause)

    threads = [threading.Thread(target=client) for _ in range(streams)]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        stop.set()
        for thread in threads:
            thread.join()
