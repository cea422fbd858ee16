"""What replicas need, what nodes have, and where the two meet."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cluster.accelerators import Accelerator
from drafting.errors import PacelineError

# Engines divide a node's cores among themselves. Ray's count only has to leave room for its own
# tasks, even on a small machine.
CPU_RESERVATION = 0.25
_TYPE_PREFIX = "accelerator_type:"


@dataclass(frozen=True)
class Demand:
    key: str
    """The section of the config that makes it."""
    accelerator: Accelerator
    devices: float
    """For each stage of each replica: whole GPUs, or a share of one."""
    replicas: int
    """The most, when it autoscales."""
    stages: int = 1
    min_replicas: int | None = None
    """Set when it autoscales."""
    app: str = ""
    cpus: float = CPU_RESERVATION

    @property
    def name(self) -> tuple[str, str]:
        """Of its deployment, in every release."""
        return self.app, self.key

    @property
    def least(self) -> int:
        return self.replicas if self.min_replicas is None else self.min_replicas

    @property
    def gpus_each(self) -> float:
        return 0 if self.accelerator.is_cpu else self.devices * self.stages


def cpu_engines(demands: Iterable[Demand]) -> int:
    return sum(demand.replicas for demand in demands if demand.accelerator.is_cpu)


@dataclass(frozen=True)
class Node:
    name: str
    ray_type: str | None
    gpus: int
    cpus: float = math.inf
    """Free cores."""
    taken: float = 0.0
    """GPUs that others hold."""

    @classmethod
    def of(cls, name: str, resources: Mapping[str, float]) -> "Node":
        types = (
            key.removeprefix(_TYPE_PREFIX) for key in resources if key.startswith(_TYPE_PREFIX)
        )
        return cls(name, next(types, None), int(resources.get("GPU", 0)), resources.get("CPU", 0))


@dataclass(frozen=True)
class Seat:
    """Where one stage of one replica runs."""

    demand: Demand
    replica: int
    stage: int
    node: int
    gpus: tuple[int, ...]


class NoRoomError(PacelineError):
    pass
