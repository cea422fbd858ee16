import json
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.accelerators import find_accelerator
from cluster.placement.capacity import Demand, Floor, Node, NoRoomError, lay_out, nodes_needed
from cluster.rollout.surge import plan_surges
from drafting.checks.checkpoint import Checkpoint
from drafting.engine.options import paceline_options
from drafting.engine.support.pipeline import staged_model_faults
from serve.config.validation import read_args
from tests.servers import paceline, write_config

MI355X = find_accelerator("MI355X")


def nodes(count, gpus=8):
    return [Node(str(index), MI355X.ray_type, gpus) for index in range(count)]


def targets(size, replicas, stages=1):
    return Demand("target", MI355X, size, replicas, stages)


def args(drafter=None, **target):
    return {"target": {"model": "m", "accelerator": "MI355X", **target}, "drafter": drafter}


@given(
    st.sampled_from([1, 2, 3, 4, 6, 8]),
    st.integers(1, 3),
    st.integers(1, 9),
    st.sampled_from([0.1, 0.25, 0.4, 1.0]),
    st.integers(1, 12),
)
def test_no_gpu_is_given_twice_and_no_node_is_spare(size, stages, replicas, share, drafters):
    demands = [Demand("drafter", MI355X, share, drafters), targets(size, replicas, stages)]
    count = nodes_needed(demands, MI355X.ray_type, 8)
    seats, used = lay_out(demands, nodes(count)), Counter()
    for seat in seats:
        assert len(seat.gpus) == max(1, seat.demand.devices)
        used.update({(seat.node, gpu): min(1, seat.demand.devices) for gpu in seat.gpus})
    assert len(seats) == replicas * stages + drafters
    assert max(used.values()) < 1.0001
    with pytest.raises(NoRoomError):
        lay_out(demands, nodes(count - 1))


def test_drafters_fill_left_over_gpus():
    seats = lay_out([Demand("drafter", MI355X, 1, 4), targets(4, 3)], nodes(4))
    by_key = {key: {s.node for s in seats if s.demand.key == key} for key in ("target", "drafter")}
    assert by_key == {"target": {0, 1, 2}, "drafter": {0}}


def surge_plan(count, old, new):
    floor = Floor(nodes(count))
    (planned,) = plan_surges(floor, [new], floor.seat(old, old.replicas))
    return planned


@pytest.mark.parametrize(
    ("count", "old", "new", "surge", "stopped", "outage"),
    [
        (2, targets(8, 1), targets(8, 1), 1, 0, False),
        (1, targets(8, 1), targets(8, 1), 0, 1, True),
        (2, targets(8, 2), targets(8, 2), 0, 1, False),
        (11, targets(8, 10), targets(8, 10), 1, 0, False),  # less than the full batch
        (2, targets(8, 1), targets(8, 2), 0, 1, False),  # the spare node goes to growth
        (1, targets(4, 2), targets(8, 1), 0, 1, True),
        (1, targets(4, 2), targets(4, 1), 1, 0, False),  # the surplus replica makes room
        (1, targets(4, 1), targets(8, 1), 0, 1, True),  # spare GPUs, but too few on one node
        (3, targets(8, 1, 2), targets(8, 1, 2), 0, 1, True),
    ],
)
def test_a_rollout_surges_only_where_it_can_finish(count, old, new, surge, stopped, outage):
    planned = surge_plan(count, old, new)
    assert (planned.surge, planned.stopped, planned.takes_all_down) == (surge, stopped, outage)
    assert -(-planned.options()["max_surge_percent"] * new.replicas // 100) == surge


def test_drafters_can_take_the_gpus_of_a_target_that_goes():
    floor, new = Floor(nodes(1)), [targets(4, 1), Demand("drafter", MI355X, 1, 1)]
    planned = plan_surges(floor, new, floor.seat(targets(4, 2), 2))
    assert [surge_plan.takes_all_down for surge_plan in planned] == [False, False]


def test_a_negative_count_is_refused(tmp_path):
    deployments = [{"name": "Target", "num_replicas": -1, "graceful_shutdown_timeout_s": 1e999}]
    done = paceline(
        "plan", write_config(tmp_path, args(accelerator="cpu"), deployments=deployments)
    )
    assert "num_replicas: is -1" in done.stderr


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ({"tensor_parallel_size": 16}, "pipeline_parallel_size"),
        ({"tensor_parallel_size": 4, "replicas": 7}, "Add 2 nodes of 8 GPUs"),
        ({"tensor_parallel_size": 8, "replicas": {"min": 1, "max": 3}}, "Add 1 node of 8 GPUs"),
        ({"replicas": {"min": 3, "max": 2}}, "target.replicas: min (3) is above max"),
        ({"replicas": {"min": 1, "mx": 2}}, "target.replicas.mx: unknown key"),
    ],
)
def test_what_cannot_fit_is_refused_with_what_is_missing(tmp_path, target, words):
    done = paceline("plan", write_config(tmp_path, args(**target)), "--nodes", 2)
    assert done.returncode == 1
    assert words in done.stderr


def test_a_thousand_nodes_are_drawn_briefly_and_without_ray(tmp_path):
    config = write_config(tmp_path, args(tensor_parallel_size=4, replicas=1500))
    command = [sys.executable, "-X", "importtime", "-m", "serve.cli", "plan", config]
    done = subprocess.run([*command, "--nodes", "1000"], capture_output=True, text=True)
    assert " ray." not in done.stderr
    assert "T1499" in done.stdout
    assert done.stdout.count("498 more alike") == 2  # with two replicas, and with one
    assert "7200 GPUs" in done.stdout
    assert len(json.loads(paceline("plan", config, "--json").stdout)["seats"]) == 1500


@pytest.mark.parametrize("address", ["127.0.0.1:9", "http://127.0.0.1:9", "127.0.0.1"])
def test_a_wrong_address_is_refused_at_once(tmp_path, address):
    done = paceline("plan", write_config(tmp_path, args()), "--address", address)
    assert done.stderr.startswith("error: --address")


@pytest.mark.parametrize(
    ("drafter", "key"),
    [
        ({"method": "draft_model", "model": "d"}, None),
        ({"method": "mtp"}, None),
        ({"method": "mtp", "model": "assistant"}, "drafter.method"),
        ({"method": "draft_model", "model": "d", "placement": "separate"}, "drafter.placement"),
    ],
)
def test_methods_that_cannot_span_nodes_are_refused(drafter, key):
    config, faults = read_args(args(drafter, tensor_parallel_size=8, pipeline_parallel_size=2))
    assert [fault.key for fault in faults] == ([key] if key else [])
    options = paceline_options(config.engine_spec())
    assert (options["distributed_executor_backend"], options["pipeline_parallel_size"]) == (
        "ray",
        2,
    )


@pytest.mark.parametrize(("kind", "refused"), [("qwen3", False), ("qwen3_moe", True)])
def test_eagle3_spans_nodes_only_where_hidden_states_do(kind, refused):
    config = read_args(args({"method": "eagle3", "model": "d"}, pipeline_parallel_size=2))[0]
    target = Checkpoint("m", {"model_type": kind}, None, None, {})
    assert bool(list(staged_model_faults(config.engine_spec(), target, None))) == refused
