"""`paceline plan`."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cluster.placement.capacity import Demand, Node, Seat, largest_first, lay_out, nodes_needed
from cluster.rollout.surge import SurgePlan, batch_of, next_rollout, peak_gpus
from drafting.errors import PacelineError
from serve.cli.shared.drawing import draw
from serve.cli.shared.output import print_faults, say
from serve.config.file import read_sound_config


def plan(path: Path, count: int | None, gpus: int, address: str | None, as_json: bool) -> None:
    if address and count:
        raise PacelineError("--nodes describes a cluster and --address names one; give only one")
    file = read_sound_config(path, load_ray=bool(address))
    demands = file.demands()
    if address:
        from cluster.live.connection import connected
        from serve.cli.shared.live_cluster import look_over

        with connected(address):
            found = look_over(file)
        print_faults(found.faults)
        nodes = found.survey.nodes
    else:
        nodes = described(demands, count, gpus)
    seats = lay_out(demands, nodes)
    surge_plans = next_rollout(demands, nodes)
    if as_json:
        print(json.dumps(_as_json(nodes, seats, surge_plans), indent=1))
    else:
        summary = [*_summary(nodes, surge_plans), *on_one_node(seats)]
        say("\n".join([*draw(nodes, seats), "", *summary]))


def described(demands: Sequence[Demand], count: int | None, gpus: int) -> list[Node]:
    """Nodes of the target's GPUs. Without a `count`, as few as will do."""
    kinds = list(dict.fromkeys(d.accelerator.ray_type for d in largest_first(demands)))
    on_gpus = [kind for kind in kinds if kind]
    if count and len(on_gpus) > 1:
        raise PacelineError("--nodes describes one kind of GPU, and this config has two; omit it")
    counts = {kind: count or nodes_needed(demands, kind, gpus) for kind in on_gpus}
    types: list[str | None] = [kind for kind, n in counts.items() for _ in range(n)]
    types = types or [None] * (count or 1)
    return [Node(f"node {index}", kind, gpus if kind else 0) for index, kind in enumerate(types)]


def _summary(nodes: Sequence[Node], surge_plans: Sequence[SurgePlan]) -> Iterator[str]:
    demands = [surge_plan.demand for surge_plan in surge_plans]
    if steady := sum(demand.replicas * demand.gpus_each for demand in demands):
        kinds = {demand.accelerator.ray_type for demand in demands}
        free = sum(node.gpus - node.taken for node in nodes if node.ray_type in kinds)
        yield f"Steady: {steady:g} of {free:g} GPUs."
        yield f"Peak during a rollout that surges in full: {peak_gpus(demands):g} GPUs."
    else:
        peak = sum(demand.replicas + batch_of(demand.replicas) for demand in demands)
        yield f"Peak during a rollout: {peak} replicas on the CPU."
    for surge_plan in surge_plans:
        yield f"{surge_plan.demand.app} {surge_plan.describe()}"


def on_one_node(seats: Sequence[Seat]) -> Iterator[str]:
    nodes = defaultdict[Demand, set[int]](set)
    for seat in seats:
        nodes[seat.demand].add(seat.node)
    for demand, used in nodes.items():
        if demand.key == "target" and demand.replicas > 1 and len(used) == 1:
            yield f"{demand.app} Target: all {demand.replicas} are lost with their one node."


def _as_json(nodes: Sequence[Node], seats: Sequence[Seat], surge_plans: Sequence[SurgePlan]) -> Any:
    demands = [surge_plan.demand for surge_plan in surge_plans]
    return {
        "gpus": math.fsum(demand.replicas * demand.gpus_each for demand in demands),
        "peak_gpus": peak_gpus(demands),
        "surges": all(surge_plan.surge for surge_plan in surge_plans),
        "seats": [
            {
                "app": seat.demand.app,
                "deployment": seat.demand.key.title(),
                "replica": seat.replica,
                "stage": seat.stage,
                "node": nodes[seat.node].name,
                "gpus": seat.gpus,
            }
            for seat in seats
        ],
    }
