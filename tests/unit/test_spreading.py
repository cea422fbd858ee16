from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.accelerators import find_accelerator
from cluster.placement import floor
from cluster.placement.capacity import Demand, Floor, Node, lay_out, nodes_needed
from cluster.placement.scheduling import Deployment, Pick, pick_node, spare_proxies
from cluster.placement.spreading import tightest
from cluster.rollout.surge import next_rollout
from tests.servers import ROOT, paceline

MI355X, CPU = find_accelerator("MI355X"), find_accelerator("cpu")
KIND = f"accelerator_type:{MI355X.ray_type}"
SHAPES = st.lists(
    st.tuples(st.sampled_from([1, 2, 3, 4, 6, 8]), st.integers(1, 7)), min_size=1, max_size=3
)


def nodes(count):
    return [Node(str(index), MI355X.ray_type, 8) for index in range(count)]


def targets(*shapes):
    return [Demand("target", MI355X, *shape, app=str(n)) for n, shape in enumerate(shapes)]


def per_node(seats, demand):
    return sorted(Counter(seat.node for seat in seats if seat.demand == demand).values())


@pytest.mark.parametrize(
    ("count", "shapes", "spread"),
    [
        (2, [(2, 3)], [[1, 2]]),
        (9, [(2, 3)], [[1, 1, 1]]),
        (2, [(2, 2), (1, 2)], [[1, 1], [1, 1]]),
        (3, [(1, 2), (8, 1)], [[2], [1]]),  # the free node is the large one's surge
        (4, [(1, 3), (8, 1)], [[1, 2], [1]]),
        (2, [(3, 2), (2, 5)], [[2], [1, 4]]),  # apart, the first would leave room for four
    ],
)
def test_replicas_spread_as_far_as_there_is_room(count, shapes, spread):
    seats = lay_out(demands := targets(*shapes), nodes(count))
    assert [per_node(seats, demand) for demand in demands] == spread


@given(SHAPES, st.integers(0, 2), st.sampled_from([0.25, 0.4, 1]), st.integers(0, 5))
def test_spreading_costs_no_node_and_no_surge(shapes, spare, share, drafters):
    def cost():
        count = nodes_needed(demands, MI355X.ray_type, 8)
        surges = next_rollout(demands, nodes(count + spare))
        return count, [plan.surge for plan in surges if plan.demand.key == "target"]

    demands = [*targets(*shapes), Demand("drafter", MI355X, share, drafters, app="0")]
    with pytest.MonkeyPatch.context() as packing:
        packing.setattr(floor, "choose_spot", lambda spots, *_: tightest(spots))
        packed = cost()
    assert cost() == packed


@given(SHAPES, st.integers(0, 2))
def test_the_controller_places_as_the_plan_does(shapes, spare):
    demands = targets(*sorted(shapes, reverse=True))
    count = nodes_needed(demands, MI355X.ray_type, 8) + spare
    totals = {str(node): {"GPU": 8, KIND: 1} for node in reversed(range(count))}
    free = {node: dict(total) for node, total in totals.items()}
    live = [
        Deployment("Target", {"GPU": d.devices, KIND: 0.001}, d.replicas, Counter(), Counter())
        for d in demands
    ]
    for own in live:
        for _ in range(own.most):
            fitting = [node for node in free if free[node]["GPU"] >= own.gpus]
            node = pick_node(own, live, fitting, free, totals).node
            own.current[node] += 1
            free[node]["GPU"] -= own.gpus
    seats = lay_out(demands, nodes(count))
    assert [sorted(d.current.values()) for d in live] == [per_node(seats, d) for d in demands]


def test_a_new_release_spreads_whatever_the_old_one_holds():
    ground, (demand,) = Floor(nodes(2)), targets((2, 2))
    ground.hold(demand, 0, 0)
    ground.hold(demand, 0, 0)
    ground.expect([demand])
    assert {seat.node for (seat,) in ground.seat(demand, 2)} == {0, 1}


def test_replicas_on_the_cpu_get_a_node_each_and_return_to_it():
    demands = [Demand("target", CPU, 1, 1, app="a"), Demand("drafter", CPU, 1, 1, app="a")]
    demands.append(replace(demands[0], app="b"))
    ground = Floor([*nodes(1), *(Node(str(n), None, 0, 8) for n in range(3))])
    assert [ground.seat(demand, 1)[0][0].node for demand in demands] == [1, 2, 3]
    ground = Floor(ground.nodes[1:])
    before = [ground.seat(demand, 1)[0][0].node for demand in demands]
    ground.expect(demands[2:])
    assert ground.seat(demands[2], 1)[0][0].node == before[2]


def test_gateways_keep_apart():
    gateway = Deployment("Gateway", {}, 2, Counter(["head"]), Counter())
    free = {"head": {}, "worker": {"CPU": 8}}
    assert pick_node(gateway, [gateway], ["head", "worker"], free, free) == Pick("worker")
    assert pick_node(gateway, [gateway], ["head"], free, free).wants_node


def test_a_replica_waits_only_for_a_better_place_and_not_for_ever():
    alone, crowding, apart = Pick("a"), Pick("a", wants_node=True), Pick("a", breaks_up=True)
    assert alone.settle(0, building=True, workers_missing=True) == alone
    assert crowding.settle(0, building=True, workers_missing=False) == crowding
    assert [crowding.settle(s, False, True) for s in (119, 120)] == [None, crowding]
    assert [apart.settle(s, True, False) for s in (59, 60)] == [None, Pick()]


def test_only_the_spare_nodes_of_each_kind_keep_a_proxy():
    idle = {"a": {KIND: 1}, "b": {KIND: 1}, "c": {"CPU": 8}}
    assert spare_proxies(idle, 1, had_one={"b"}) == {"b", "c"}
    assert spare_proxies(idle, float("inf"), had_one=()) == {"a", "b", "c"}


def test_plan_and_render_say_when_one_node_holds_all_replicas():
    example, words = ROOT / "configs/llama-3.3-70b-separate.yaml", "lost with their one node"
    assert words in paceline("plan", example).stdout
    assert words not in paceline("plan", example, "--nodes", 2).stdout
    assert words in paceline("render", example, "--image", "p:1").stderr
