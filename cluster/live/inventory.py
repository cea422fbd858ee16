"""What a connected cluster has, and what runs on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray

from cluster.placement.capacity import Demand, Floor, Node, Seat
from cluster.ray_internals import free_resources


def deployed_configs(details: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By name. An application that was started from Python has none, and no config touches it."""
    return {
        name: app["deployed_app_config"]
        for name, app in details["applications"].items()
        if app.get("deployed_app_config") and app["status"] != "DELETING"
    }


def node_name(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})"


@dataclass(frozen=True)
class Survey:
    nodes: list[Node]
    """As they would be without the replicas in `running`."""
    floor: Floor
    """As they are."""
    running: list[list[Seat]]


def survey(details: dict[str, Any], demands: Sequence[Demand]) -> Survey:
    """`demands` are those of the releases that a new config would replace."""
    alive = sorted((node for node in ray.nodes() if node["Alive"]), key=node_name)
    index = {node["NodeID"]: number for number, node in enumerate(alive)}
    replicas = [
        (demand, [index[node] for node in stages])
        for demand in demands
        for stages in _replica_nodes(details, demand)
        if all(node in index for node in stages)
    ]
    gpus, cpus = [0.0] * len(alive), [0.0] * len(alive)
    for demand, stages in replicas:
        cpus[stages[0]] += demand.cpus
        for number in stages:
            gpus[number] += demand.gpus_each / demand.stages
    available, nodes = free_resources(), []
    for number, raw in enumerate(alive):
        node, free = Node.of(node_name(raw), raw["Resources"]), available.get(raw["NodeID"], {})
        taken = max(0, round(node.gpus - free.get("GPU", 0) - gpus[number], 4))
        cores = min(node.cpus, free.get("CPU", 0) + cpus[number])
        nodes.append(replace(node, cpus=cores, taken=taken))
    floor = Floor(nodes)
    held = ([floor.hold(d, *place) for place in enumerate(stages)] for d, stages in replicas)
    running = [seats for stages in held if (seats := list(filter(None, stages)))]
    return Survey(nodes, floor, running)


def _replica_nodes(details: dict[str, Any], demand: Demand) -> Iterator[list[str]]:
    deployments = details["applications"][demand.app]["deployments"]
    groups = ray.util.placement_group_table().values() if demand.stages > 1 else ()
    stages = {g["name"]: list(g["bundles_to_node_id"].values()) for g in groups}
    for replica in deployments.get(demand.key.title(), {}).get("replicas", ()):
        if replica.get("node_id"):
            yield stages.get(replica["actor_name"], [replica["node_id"]])
