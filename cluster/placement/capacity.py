"""Foresees where Ray will put each replica. Ray does the placing; this loads none of it."""

import bisect
import math
from collections.abc import Sequence

from cluster.placement.demand import CPU_RESERVATION, Demand, Node, NoRoomError, Seat
from cluster.placement.floor import Floor

__all__ = [
    "CPU_RESERVATION",
    "Demand",
    "Floor",
    "NoRoomError",
    "Node",
    "Seat",
    "largest_first",
    "lay_out",
    "nodes_needed",
]


def largest_first(demands: Sequence[Demand]) -> list[Demand]:
    return sorted(demands, key=lambda d: (d.accelerator.is_cpu, -d.gpus_each))


def lay_out(demands: Sequence[Demand], nodes: Sequence[Node]) -> list[Seat]:
    """Every replica's seats, or an error that says what is missing."""
    floor, seats = Floor(nodes), list[Seat]()
    floor.expect(demands)
    for demand in largest_first(demands):
        seated = floor.seat(demand, demand.replicas)
        if len(seated) < demand.replicas:
            raise floor.shortage(demand, len(seated))
        seats += (seat for stages in seated for seat in stages)
    return seats


def nodes_needed(demands: Sequence[Demand], ray_type: str, gpus: int) -> int:
    """The fewest nodes of `gpus` GPUs of this type that hold the demands for it."""
    own = [demand for demand in demands if demand.accelerator.ray_type == ray_type]
    node = Node("", ray_type, gpus)

    def enough(count: int) -> bool:
        try:
            lay_out(own, [node] * count)
        except NoRoomError:
            return False
        return True

    most = max(1, sum(demand.replicas * demand.stages for demand in own))
    least = max(1, math.ceil(round(sum(d.replicas * d.gpus_each for d in own) / gpus, 4)))
    if enough(least):
        return least
    lay_out(own, [node] * most)  # raises if no number of them would do
    return bisect.bisect_left(range(most), True, least, key=enough)
