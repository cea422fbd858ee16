"""What a replica asks Ray for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cluster.accelerators import Accelerator
from drafting.faults import PacelineError

# Engines divide a node's cores among themselves. Ray's count only has to leave room for its own
# tasks, even on a small machine.
_CPU_RESERVATION = 0.25


@dataclass(frozen=True)
class Demand:
    accelerator: Accelerator
    devices: int
    """For each replica."""
    replicas: int


def actor_options(demand: Demand) -> dict[str, Any]:
    """One actor holds all of a replica's GPUs, which keeps them on one node."""
    if demand.accelerator.is_cpu:
        return {"num_cpus": _CPU_RESERVATION}
    return {
        "num_cpus": _CPU_RESERVATION,
        "num_gpus": demand.devices,
        "accelerator_type": demand.accelerator.ray_type,
    }


def require_room(demand: Demand, nodes: Iterable[Mapping[str, float]]) -> None:
    """Refuse what these nodes' resources cannot hold, since Ray would wait for ever."""
    if demand.accelerator.is_cpu:
        return
    label = f"accelerator_type:{demand.accelerator.ray_type}"
    gpus = [int(node.get("GPU", 0)) for node in nodes if label in node]
    if sum(count // demand.devices for count in gpus) < demand.replicas:
        raise PacelineError(
            f"target.accelerator: {demand.replicas} x {demand.devices} {demand.accelerator.name} "
            f"GPUs are needed, and Ray finds {sum(gpus)} of type {demand.accelerator.ray_type}. "
            "On an AMD host, install paceline[rocm]: Ray needs its amdsmi to see GPUs. "
            "Without GPUs, set accelerator: cpu."
        )
