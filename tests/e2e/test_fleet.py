"""Two models behind a gateway on several nodes, behind each proxy, rolled out under load."""

import contextlib
import os
from unittest.mock import patch

import httpx
import pytest
import yaml

from cluster.ray_internals import serve_details
from drafting.environment import WITH_HAPROXY
from serve.bench.ports import free_port
from serve.http.client import answers
from tests.clusters import ray_cluster, replicas, streaming_load
from tests.e2e import fleets
from tests.e2e.fleets import SEATS, by_replica, counting_prompts
from tests.servers import HANG_SECONDS, HAPROXY, eventually, paceline
from tests.tiny import args_for

pytestmark = pytest.mark.extended

# Engines share this machine's cores, so their latency says nothing about a release.
ROLLOUT = {"observe_s": 1, "max_slowdown": 1000}


class Fleet:
    """`chat` has a replica on each worker node. `other` has one, with a separate drafter."""

    def __init__(self, nodes, models, folder):
        self._nodes, self._path = nodes, folder / "config.yaml"
        self.ports = [free_port() for _ in range(3)]
        for port in self.ports[1:]:
            own = {"WORKER_PROXY_HTTP": port, "HAPROXY_METRICS": free_port()}
            nodes.add({f"RAY_SERVE_{name}_PORT": str(n) for name, n in own.items()}, num_cpus=2)
        self.head, *self.workers = (
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=HANG_SECONDS, trust_env=False)
            for port in self.ports
        )
        self.args = {
            "chat": fleets.model_args(models, "chat", "draft_model", replicas=2),
            "other": fleets.model_args(models, "other", "separate"),
        }

    def rollout(self, name=None, exits=0, rollout=None, drafter=None, **engine_args):
        args = {key: own | {"rollout": ROLLOUT} for key, own in self.args.items()}
        if name:
            target = args[name]["target"]
            args[name]["target"] = target | {"engine_args": target["engine_args"] | engine_args}
            args[name]["rollout"] = ROLLOUT | (rollout or {})
            args[name]["drafter"] = drafter or args[name]["drafter"]
        applications = fleets.fleet(**args)
        one_a_node = {"name": "Target", "ray_actor_options": {"num_cpus": 1.01}}
        applications[1]["deployments"] = [one_a_node]
        http = {"host": "127.0.0.1", "port": self.ports[0]}
        self._path.write_text(yaml.safe_dump({"http_options": http, "applications": applications}))
        done = paceline("rollout", self._path, "--address", self._nodes.address)
        print(output := done.stdout + done.stderr)
        assert done.returncode == exits, output
        self.args = self.args if exits else args
        return output

    def lengths(self):
        return {m["id"]: m["max_model_len"] for m in self.head.get("/v1/models").json()["data"]}

    @contextlib.contextmanager
    def failing_no_request(self, plain_text):
        url = str(self.head.base_url)
        with streaming_load(url, 1, model="chat") as a, streaming_load(url, 1, model="other") as b:
            yield
        print(f"{len(a.texts)} and {len(b.texts)} streams")
        for load in (a, b):
            assert (load.failures, set(load.texts)) == ([], {plain_text("abc", 40)})


@pytest.fixture(scope="module", params=["python", "haproxy"])
def fleet(request, models, tmp_path_factory):
    env = {}
    if request.param == "haproxy":  # replicas drain for as long as they do by default
        env = {name: value for name, value in HAPROXY.items() if "DRAIN" not in name} | WITH_HAPROXY
    with patch.dict(os.environ, env), ray_cluster() as nodes:
        fleet = Fleet(nodes, models, tmp_path_factory.mktemp("fleet"))
        fleet.rollout()
        for worker in fleet.workers:
            eventually(lambda worker=worker: answers(f"{worker.base_url}/health"))
        yield fleet


def ids(application, deployment="Target"):
    return {replica["replica_id"] for replica in replicas(application, deployment)}


def test_a_burst_at_one_nodes_address_uses_both_nodes(fleet):
    assert len({replica["node_id"] for replica in replicas("chat")}) == 2
    for prefix in ("", "/chat"):
        with fleets.burst(fleet.workers[0], "chat", 2 * SEATS, f"{prefix}/v1/completions") as got:
            assert got == [200] * 2 * SEATS
        eventually(
            lambda: not by_replica(fleet.head, "paceline_requests_in_flight", "chat").total()
        )


def test_turns_find_their_cache_through_whichever_node_they_come(fleet):
    with counting_prompts(fleet.head, "chat") as counts:
        hits = fleets.converse_at_once([fleet.head, *fleet.workers], "chat", 6)
    print(f"{sum(hits)} of {len(hits)} later turns hit the cache; {list(counts.values())}")
    assert sum(hits) >= 0.9 * len(hits)
    assert len(counts) == 2


def test_one_model_rolls_out_and_the_other_back_and_no_request_fails(fleet, models, plain_text):
    # A good drafter may meet any floor, in the few drafts that a busy machine makes.
    bad = {"drafter": args_for(models, "useless")["drafter"], "rollout": {"min_acceptance": 1}}
    before = {name: ids(name) for name in fleet.args}
    gateways = ids("gateway", "Gateway")
    with fleet.failing_no_request(plain_text):
        assert "Rolled out" in fleet.rollout("other", max_model_len=2000)
        assert ids("chat") == before["chat"]
        assert (others := ids("other")).isdisjoint(before["other"])

        told = fleet.rollout("chat", exits=1, max_model_len=1900, **bad)
        assert "min_acceptance" in told
    assert fleet.lengths() == {"chat": 2048, "other": 2000}
    assert (ids("other"), ids("gateway", "Gateway")) == (others, gateways)
    assert {app["status"] for app in serve_details()["applications"].values()} == {"RUNNING"}
