"""Real Ray on logical GPUs labelled MI355X, against what `paceline plan` says."""

import json
import os
from collections import Counter, defaultdict

import pytest
import ray
from ray import serve
from ray.serve.schema import ServeDeploySchema
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster import ray_internals
from cluster.kuberay import MANAGED_LABEL
from cluster.live.controller import start_serve
from serve.bench.ports import free_port
from serve.config.validation import read_args
from tests.clusters import ray_cluster, replicas
from tests.servers import HANG_SECONDS, eventually, paceline, write_config

MI355X = {
    "num_gpus": 8,
    "num_cpus": 2,
    "resources": {"accelerator_type:AMD-Instinct-MI355X-OAM": 1},
}
SEPARATE = {"method": "draft_model", "model": "d", "placement": "separate"}


def target(**keys):
    return {"target": {"model": "m", "accelerator": "MI355X", **keys}}


@pytest.fixture(scope="module")
def nodes():
    with ray_cluster() as nodes:
        for _ in range(3):
            nodes.add(**MI355X)
        yield nodes


@pytest.fixture
def deploy(nodes):
    def deploy(args, *others, **keys):
        app = {"name": "chat", "import_path": "tests.e2e.sitters:build", "args": args, **keys}
        http = {"host": "127.0.0.1", "port": free_port()}
        schema = ServeDeploySchema(
            applications=[app, *others], http_options=http, proxy_location="Disabled"
        )
        start_serve(schema, read_args(args)[0].demands())
        ray_internals.deploy(schema)
        eventually(lambda: {a.status for a in serve.status().applications.values()} == {"RUNNING"})

    yield deploy
    for name in serve.status().applications:
        serve.delete(name)
    eventually(lambda: ray.available_resources().get("GPU") == 24)


def planned(folder, args, *cluster):
    done = paceline("plan", write_config(folder, args), "--json", *cluster)
    assert done.returncode == 0, done.stderr
    return [(s["node"], s["deployment"], s["gpus"]) for s in json.loads(done.stdout)["seats"]]


def layout(seats):
    """Like nodes are interchangeable, as are a node's GPUs."""
    by_node = defaultdict(list)
    for node, deployment, gpus in seats:
        by_node[node].append((deployment, gpus))
    return sorted(
        (sorted((name, len(gpus)) for name, gpus in held), len({g for _, i in held for g in i}))
        for held in by_node.values()
    )


@pytest.mark.parametrize(
    "args",
    [
        pytest.param(target(tensor_parallel_size=2, replicas=5), marks=pytest.mark.extended),
        target(tensor_parallel_size=4, replicas=3)
        | {"drafter": SEPARATE | {"replicas": 3, "num_gpus": 0.5}},
        pytest.param(target(tensor_parallel_size=8, replicas=2), marks=pytest.mark.extended),
    ],
    ids=["tp2", "tp4-drafters", "tp8"],
)
def test_replicas_land_as_planned(tmp_path, deploy, args):
    def visible(_replica):
        masks = map(os.environ.get, ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"))
        return next(filter(None, masks)).split(",")

    deploy(args)
    landed = []
    for name in ("Target", "Drafter"):
        for replica in replicas(deployment=name):
            actor = ray.get_actor(replica["actor_name"])
            landed.append(
                (replica["node_id"], name, ray.get(ray_internals.call_in_actor(actor, visible)))
            )
    assert layout(landed) == layout(planned(tmp_path, args, "--nodes", 3))


def per_node(app="chat"):
    return sorted(Counter(replica["node_id"] for replica in replicas(app)).values())


@pytest.mark.extended
def test_replicas_stay_spread_through_a_rollout_and_scaling_moves_none(deploy):
    def ids():
        return {replica["replica_id"] for replica in replicas()}

    def scaled_to(count, model):
        options = {"name": "Target", "num_replicas": count, "max_surge_percent": 1}
        deploy(target(model=model, tensor_parallel_size=2), deployments=[options])

    scaled_to(3, "old")
    old = ids()
    assert per_node() == [1, 1, 1]
    scaled_to(3, "new")
    eventually(lambda: len(ids()) == 3 and not ids() & old)
    new = ids()
    assert per_node() == [1, 1, 1]
    scaled_to(4, "new")
    eventually(lambda: len(ids()) == 4)
    assert (new < ids(), per_node()) == (True, [1, 1, 2])


@pytest.mark.extended
def test_small_replicas_leave_whole_nodes_to_an_application_that_is_built_later(deploy):
    large = {"name": "large", "route_prefix": "/large", "args": target(tensor_parallel_size=8)}
    large["args"]["target"]["replicas"] = 2
    deploy(target(replicas=3), large | {"import_path": "tests.e2e.sitters:build_slowly"})
    assert (per_node(), per_node("large")) == ([3], [1, 1])


@pytest.mark.extended
def test_replicas_on_the_cpu_are_not_packed(deploy):
    deploy(target())  # which starts a controller that packs
    on_cpu = {"accelerator": "cpu", "replicas": 2}
    other = {"name": "other", "route_prefix": "/other", "import_path": "tests.e2e.sitters:build"}
    deploy(target(**on_cpu), other | {"args": target(accelerator="cpu")})
    eventually(lambda: len(replicas()) == 2)
    assert len({replica["node_id"] for replica in replicas() + replicas("other")}) == 3


@pytest.mark.extended
def test_busy_drafters_are_scaled_up_and_idle_targets_are_not(deploy):
    some = {"min": 1, "max": 2}
    deploy(target(replicas=some) | {"drafter": SEPARATE | {"replicas": some}})
    eventually(lambda: len(replicas(deployment="Drafter")) == 2)
    assert len(replicas()) == 1


@pytest.mark.extended
def test_a_replica_of_sixteen_gpus_keeps_each_stage_on_one_node(
    tmp_path, nodes, deploy, monkeypatch
):
    from vllm.platforms import current_platform

    from drafting.engine.workers.stages import worker_bundles

    monkeypatch.setattr(current_platform, "ray_device_key", "GPU")  # as on ROCm
    args = target(tensor_parallel_size=8, pipeline_parallel_size=2)
    seats = planned(tmp_path, args, "--address", nodes.address)
    deploy(args)
    (replica,) = replicas()
    group = ray.util.get_placement_group(replica["actor_name"])
    ranks = worker_bundles(group)
    stages = [{node for _, node, _ in stage} for stage in (ranks[:8], ranks[8:])]
    assert (len(ranks), [len(nodes) for nodes in stages]) == (16, [1, 1])
    landed = [(min(nodes), "Target", range(8)) for nodes in stages]
    assert layout(landed) == layout(seats) == [([("Target", 8)], 8)] * 2

    # What vLLM's executor asks for each worker fits the bundle.
    worker = ray.remote(num_cpus=0, num_gpus=1)(lambda: ray.get_runtime_context().get_node_id())
    bundle, node, _ = ranks[-1]
    strategy = PlacementGroupSchedulingStrategy(group, bundle)
    assert (
        ray.get(worker.options(scheduling_strategy=strategy).remote(), timeout=HANG_SECONDS) == node
    )

    # To this config the sitters are someone else's, and leave one node.
    refused = paceline("plan", tmp_path / "config.yaml", "--address", nodes.address)
    assert refused.returncode == 1
    assert "Add 1 node of 8 GPUs" in refused.stderr


@pytest.mark.extended
def test_plan_names_what_is_wrong_with_a_node_and_rollout_leaves_a_rayservice(
    tmp_path, nodes, request
):
    for package, version in (("paceline", "0.0.1"), ("vllm", "0.31.0")):
        (folder := tmp_path / f"{package}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    env = {"PYTHONPATH": str(tmp_path), "HIP_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": "2,3"}
    odd = nodes.add(env, num_gpus=2, labels={MANAGED_LABEL: "chat"})
    request.addfinalizer(lambda: nodes.kill(odd))
    config = write_config(tmp_path, target())

    done = paceline("plan", config, "--address", nodes.address)
    assert done.returncode == 0, done.stderr
    warnings = [line for line in done.stderr.splitlines() if line.startswith("warning")]
    findings = ("no accelerator type", "Paceline is 0.0.1", "vLLM is 0.31.0", "CUDA_VISIBLE")
    for finding, line in zip(findings, warnings, strict=True):
        assert finding in line
        assert odd.node_id[:6] in line

    done = paceline("rollout", config, "--offline", "--address", nodes.address)
    assert done.returncode == 1
    assert "RayService" in done.stderr
    assert "kubectl apply" in done.stderr
