"""Real engines on two worker nodes. The tests run in order, on one cluster."""

import concurrent.futures
import copy
import subprocess
from types import SimpleNamespace

import httpx
import pytest
import ray
import yaml

from cluster.live.inventory import deployed_configs
from cluster.ray_internals import serve_details
from serve.bench.ports import free_port
from tests.clusters import ray_cluster, replicas, stream_text, streaming_load
from tests.servers import BIN, eventually, paceline, samples
from tests.tiny import args_for


@pytest.fixture(scope="module")
def fleet(models, tmp_path_factory):
    path, port = tmp_path_factory.mktemp("rollout") / "config.yaml", free_port()
    args = args_for(models, "draft_model")
    args["target"]["replicas"] = 2
    args["rollout"] = {"observe_s": 3, "max_slowdown": 10}  # three engines share this machine

    def write(args, *others):
        app = {"name": "chat", "import_path": "serve.app:build", "args": args}
        whole_core = {"name": "Target", "ray_actor_options": {"num_cpus": 1}}
        apps = [app | {"deployments": [whole_core]}, *others]
        outer = {"http_options": {"host": "127.0.0.1", "port": port}, "proxy_location": "HeadOnly"}
        path.write_text(yaml.safe_dump(outer | {"applications": apps}))
        return path

    with ray_cluster() as nodes:
        workers = [nodes.add(num_cpus=1) for _ in range(2)]  # a replica on each

        def rollout(args, *flags, others=()):
            return paceline("rollout", write(args, *others), "--address", nodes.address, *flags)

        other = {
            "name": "other",
            "import_path": "tests.e2e.neighbour:app",
            "route_prefix": "/other",
        }
        done = rollout(args, others=[other])
        assert done.returncode == 0, done.stdout + done.stderr
        url = f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            yield SimpleNamespace(
                nodes=nodes,
                workers=workers,
                args=args,
                write=write,
                rollout=rollout,
                url=url,
                http=http,
            )


def ids():
    return {replica["replica_id"] for replica in replicas()}


@pytest.mark.extended
def test_a_lost_node_fails_only_its_own_requests_and_its_replica_returns(fleet, plain_text):
    def in_flight():
        found = (s for s in samples(fleet.http) if s.name == "vllm:num_requests_running")
        counts = {sample.labels["replica"]: int(sample.value) for sample in found}
        return sum(counts.values()) == len(streams) and counts

    victim, expected, streams = replicas()[0], plain_text("abc", 900), []
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        # Serve routes a burst by the queues from before it, so all six could meet on one replica.
        for wave in (1, 1, 4):
            streams += [pool.submit(stream_text, fleet.http, "abc", 900) for _ in range(wave)]
            on_victim = eventually(in_flight)[victim["replica_id"]]
        fleet.nodes.kill(next(node for node in fleet.workers if node.node_id == victim["node_id"]))
        finished = [stream.result() for stream in streams if not stream.exception()]
    assert 0 < on_victim < 6
    assert finished == [expected] * (6 - on_victim)
    assert stream_text(fleet.http, "abc", 40) == plain_text("abc", 40)

    node = fleet.nodes.add(num_cpus=2)  # with room to surge
    eventually(lambda: node.node_id in {replica["node_id"] for replica in replicas()}, 300)


def test_new_tuner_settings_restart_no_engine(fleet):
    before, args = ids(), fleet.args | {"autotune": {"lengths": [0, 2, 4]}}
    done = fleet.rollout(args)
    assert done.returncode == 0, done.stderr
    assert "autotune.lengths: unset -> [0, 2, 4]" in done.stdout
    eventually(lambda: fleet.http.get("/speculation").json()["lengths"] == [0, 2, 4])
    assert ids() == before


@pytest.mark.extended
def test_a_good_rollout_fails_no_request_even_when_interrupted(fleet, plain_text):
    fleet.http.put("/speculation", json={"pinned": 2}).raise_for_status()
    fleet.args["target"]["engine_args"]["max_model_len"] = 1024
    before, expected = ids(), plain_text("abc", 40)
    neighbour = fleet.http.get("/other").json()
    command = [
        BIN / "paceline",
        "rollout",
        fleet.write(fleet.args),
        "--address",
        fleet.nodes.address,
    ]
    with streaming_load(fleet.url) as load:
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
            assert any("starting" in line for line in first.stdout)
            first.kill()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            second = pool.submit(fleet.rollout, fleet.args)
            eventually(lambda: len(fleet.http.get("/speculation").json()["releases"]) == 2, 300)
            done = second.result()
    assert done.returncode == 0, done.stdout + done.stderr
    assert "interrupted" in done.stdout
    assert (load.failures, set(load.texts)) == ([], {expected})
    assert len(ids() - before) == 2
    assert fleet.http.get("/v1/models").json()["data"][0]["max_model_len"] == 1024
    assert fleet.http.get("/speculation").json()["pinned"] == 2
    assert fleet.http.get("/other").json() == neighbour
    fleet.http.put("/speculation", json={"pinned": None}).raise_for_status()


def rolled_back(fleet, args, expected):
    before = deployed_configs(serve_details())
    with streaming_load(fleet.url) as load:
        done = fleet.rollout(args)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "error: rolled back" in done.stderr, done.stdout + done.stderr
    assert (load.failures, set(load.texts)) == ([], {expected})
    assert deployed_configs(serve_details()) == before
    assert len(ids()) == 2
    print(done.stdout, done.stderr)
    return done.stderr


@pytest.mark.extended
def test_a_useless_drafter_is_rolled_back_and_fails_no_request(fleet, models, plain_text):
    args = fleet.args | {"drafter": args_for(models, "useless")["drafter"]}
    assert "first drafts accepted" in rolled_back(fleet, args, plain_text("abc", 40))


@pytest.mark.extended
def test_wrong_tokens_never_reach_a_user(fleet, plain_text):
    args = copy.deepcopy(fleet.args)
    args["target"]["engine_args"]["worker_cls"] = "tests.e2e.liar.Liar"
    assert "self-test" in rolled_back(fleet, args, plain_text("abc", 40))


@pytest.mark.extended
def test_a_missed_deadline_is_rolled_back(fleet, plain_text):
    args = copy.deepcopy(fleet.args) | {"rollout": {"deadline_s": 3}}
    args["target"]["engine_args"]["max_model_len"] = 512
    assert "deadline" in rolled_back(fleet, args, plain_text("abc", 40))


@pytest.mark.extended
def test_a_dry_run_applies_nothing(fleet):
    before, args = deployed_configs(serve_details()), copy.deepcopy(fleet.args)
    args["target"]["engine_args"]["max_model_len"] = 512
    done = fleet.rollout(args, "--dry-run")
    assert "max_model_len: 1024 -> 512" in done.stdout
    assert "surges by 1" in done.stdout
    assert deployed_configs(serve_details()) == before


@pytest.mark.extended
def test_without_room_replicas_go_in_turn_and_a_lone_one_only_when_told(fleet, plain_text):
    holder = ray.remote(num_cpus=1)(type("Holder", (), {})).remote()
    ray.get(holder.__ray_ready__.remote())
    args, before = copy.deepcopy(fleet.args), ids()
    args["target"]["engine_args"]["max_model_len"] = 512
    with streaming_load(fleet.url) as load:
        done = fleet.rollout(args)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "in turn" in done.stdout
    assert (load.failures, set(load.texts)) == ([], {plain_text("abc", 40)})
    assert len(now := ids() - before) == 2

    args["target"]["replicas"] = 1
    assert fleet.rollout(args).returncode == 0
    assert len(ids() & now) == 1
    second = ray.remote(num_cpus=1)(type("Holder", (), {})).remote()
    ray.get(second.__ray_ready__.remote())
    args["target"]["engine_args"]["max_model_len"] = 256
    assert "--allow-downtime" in fleet.rollout(args).stderr
    assert fleet.rollout(args, "--allow-downtime", "--dry-run").returncode == 0
