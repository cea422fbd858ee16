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
    key: str
    """The section of the config that makes it."""
    accelerator: Accelerator
    devices: float
    """For each replica: whole GPUs, or a share of one."""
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


def require_room(demands: Iterable[Demand], nodes: Iterable[Mapping[str, float]]) -> None:
    """Refuse what these nodes' resources cannot hold, since Ray would wait for ever."""
    free = [dict(node) for node in nodes]
    cpus = sum(node.get("CPU", 0) for node in free)
    for demand in demands:
        cpus -= demand.replicas * _CPU_RESERVATION
        if cpus < 0:
            raise PacelineError(f"{demand.key}.replicas: there are too few cores; run fewer")
        if demand.accelerator.is_cpu:
            continue
        label = f"accelerator_type:{demand.accelerator.ray_type}"
        suitable = [node for node in free if label in node and node.get("GPU")]
        found, unplaced = sum(node["GPU"] for node in suitable), demand.replicas
        for node in suitable:
            gpus = int(node["GPU"])
            room = gpus // demand.devices if demand.devices >= 1 else gpus * int(1 / demand.devices)
            placed = min(unplaced, int(room))
            node["GPU"] -= placed * demand.devices
            unplaced -= placed
        if unplaced:
            raise PacelineError(
                f"{demand.key}.accelerator: {demand.replicas} x {demand.devices:g} "
                f"{demand.accelerator.name} GPUs are needed, and Ray finds {found:g} free of type "
                f"{demand.accelerator.ray_type}. On an AMD host, install paceline[rocm]: Ray needs "
                "its amdsmi to see GPUs. Without GPUs, set accelerator: cpu."
            )
