"""What a replica asks Ray for."""

from collections.abc import Iterable, Mapping
from typing import Any

from cluster.placement.capacity import CPU_RESERVATION, Demand, Node, lay_out


def actor_options(demand: Demand) -> dict[str, Any]:
    """One actor holds all of a replica's GPUs, which keeps them on one node. Under pipeline
    parallelism, vLLM's workers take them from the replica's placement group instead."""
    if demand.accelerator.is_cpu or demand.stages > 1:
        return {"num_cpus": CPU_RESERVATION}
    return {
        "num_cpus": CPU_RESERVATION,
        "num_gpus": demand.devices,
        "accelerator_type": demand.accelerator.ray_type,
    }


def placement_options(demand: Demand) -> dict[str, Any]:
    """Options of `serve.deployment`. A stage is one bundle, and Ray never splits a bundle."""
    options: dict[str, Any] = {"ray_actor_options": actor_options(demand)}
    if demand.stages > 1:
        stage = {"GPU": demand.devices, f"accelerator_type:{demand.accelerator.ray_type}": 0.001}
        bundles = [{**stage, "CPU": CPU_RESERVATION}, *[stage] * (demand.stages - 1)]
        options |= {"placement_group_bundles": bundles, "placement_group_strategy": "PACK"}
    return options


def require_room(demands: Iterable[Demand], nodes: Iterable[Mapping[str, float]]) -> None:
    """Refuse what these nodes' resources cannot hold, since Ray would wait for ever."""
    lay_out(list(demands), [Node.of("", resources) for resources in nodes])
