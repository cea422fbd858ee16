"""Foresees where Ray will put each replica. Ray does the placing; this loads none of it."""

import bisect
import copy
import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from cluster.accelerators import Accelerator
from drafting.errors import PacelineError

# Engines divide a node's cores among themselves. Ray's count only has to leave room for its own
# tasks, even on a small machine.
CPU_RESERVATION = 0.25
_TYPE_PREFIX = "accelerator_type:"
_WHOLE = 10_000  # Ray counts in ten-thousandths of a resource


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
    def least(self) -> int:
        return self.replicas if self.min_replicas is None else self.min_replicas

    @property
    def gpus_each(self) -> float:
        return 0 if self.accelerator.is_cpu else self.devices * self.stages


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


class Floor:
    """The nodes' free GPUs and cores, filled as Serve's packing fills them."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self._cpus = [node.cpus for node in nodes]
        self._free = [
            [round(_WHOLE * min(1, max(0, gpu + 1 - node.taken))) for gpu in range(node.gpus)]
            for node in nodes
        ]

    def copy(self) -> "Floor":
        twin = copy.copy(self)
        twin._cpus, twin._free = list(self._cpus), [list(free) for free in self._free]
        return twin

    def seat(self, demand: Demand, count: int) -> list[list[Seat]]:
        """Up to `count` replicas, each as the seats of its stages."""
        if demand.accelerator.is_cpu:
            return self._spread(demand, count)
        suitable = [
            index
            for index, node in enumerate(self.nodes)
            if node.ray_type == demand.accelerator.ray_type
        ]
        if demand.stages > 1:
            return self._span(demand, count, suitable)
        seated: list[list[Seat]] = []
        # The fullest node that has room stays the best fit for as long as it has any.
        for node in sorted(suitable, key=lambda index: sum(self._free[index])):
            if len(seated) == count:
                break
            while len(seated) < count and (seat := self._take(demand, len(seated), 0, node)):
                seated.append([seat])
        return seated

    def hold(self, demand: Demand, stage: int, node: int) -> Seat | None:
        """Note a stage that is running already."""
        return self._take(demand, 0, stage, node)

    def vacate(self, seats: Sequence[Seat]) -> None:
        for seat in seats:
            self._cpus[seat.node] += seat.demand.cpus * (seat.stage == 0)
            for gpu in seat.gpus:
                self._free[seat.node][gpu] += _share(seat.demand)

    def _spread(self, demand: Demand, count: int) -> list[list[Seat]]:
        seated: list[list[Seat]] = []
        nodes = sorted(range(len(self.nodes)), key=lambda index: -self._cpus[index])
        while nodes := [node for node in nodes if self._cpus[node] >= demand.cpus]:
            for node in nodes:
                if len(seated) >= count:
                    return seated
                if seat := self._take(demand, len(seated), 0, node):
                    seated.append([seat])
        return seated

    def _span(self, demand: Demand, count: int, suitable: list[int]) -> list[list[Seat]]:
        """Ray packs a placement group's bundles on the emptiest nodes."""
        emptiest = [(-sum(self._free[node]), node) for node in suitable]
        heapq.heapify(emptiest)
        seated: list[list[Seat]] = []
        while len(seated) < count:
            seats: list[Seat] = []
            while emptiest and len(seats) < demand.stages:
                _, node = heapq.heappop(emptiest)
                while seat := self._take(demand, len(seated), len(seats), node):
                    seats.append(seat)
                    if len(seats) == demand.stages:
                        heapq.heappush(emptiest, (-sum(self._free[node]), node))
                        break
            if len(seats) < demand.stages:
                self.vacate(seats)
                break
            seated.append(seats)
        return seated

    def _take(self, demand: Demand, replica: int, stage: int, node: int) -> Seat | None:
        cpus, free, share = demand.cpus * (stage == 0), self._free[node], _share(demand)
        wanted = 0 if demand.accelerator.is_cpu else math.ceil(demand.devices)
        fitting = [gpu for gpu, left in enumerate(free) if left >= share]
        if self._cpus[node] < cpus or len(fitting) < wanted:
            return None
        gpus = tuple(sorted(fitting, key=free.__getitem__)[:wanted])
        self._cpus[node] -= cpus
        for gpu in gpus:
            free[gpu] -= share
        return Seat(demand, replica, stage, node, gpus)

    def shortage(self, demand: Demand, seated: int) -> NoRoomError:
        """Why only `seated` of a demand's replicas fit."""
        kind = demand.accelerator
        if kind.is_cpu:
            return NoRoomError(f"{demand.key}.replicas: there are too few cores; run fewer")
        shape = " x ".join(f"{n:g}" for n in _shape(demand))
        needed = f"{demand.key}.accelerator: {shape} {kind.name} GPUs are needed"
        suitable = [i for i, node in enumerate(self.nodes) if node.ray_type == kind.ray_type]
        largest = max((self.nodes[index].gpus for index in suitable), default=0)
        if not largest:
            return NoRoomError(
                f"{needed}, and Ray finds 0 of type {kind.ray_type}. On an AMD host, install "
                "paceline[rocm]: Ray needs its amdsmi to see GPUs. Without GPUs, set "
                "accelerator: cpu."
            )
        if demand.devices > largest:
            return NoRoomError(
                f"{needed}, but a tensor-parallel group stays on one node, and the largest has "
                f"{largest}. Lower target.tensor_parallel_size, and span nodes with "
                "target.pipeline_parallel_size."
            )
        room = {index: _room(demand, self._free[index]) for index in suitable}
        if any(room[index] and self._cpus[index] < demand.cpus for index in suitable):
            return NoRoomError(
                f"{demand.key}.replicas: nodes with free {kind.name} GPUs have too few cores; "
                f"give Ray {demand.cpus:g} cores there for each replica"
            )
        unseated = demand.replicas - seated
        stages = unseated * demand.stages - sum(room.values())
        more = math.ceil(stages / _room(demand, [_WHOLE] * largest))
        left = sum(sum(self._free[index]) for index in suitable) / _WHOLE
        return NoRoomError(
            f"{needed}, and {seated} of the {demand.replicas} replicas fit. The other {unseated} "
            f"need {unseated * demand.gpus_each:g} GPUs, {demand.devices:g} to a node at least, "
            f"and {left:g} are left. Add {more} node{'s' * (more > 1)} of {largest} GPUs, or "
            f"lower {demand.key}.replicas."
        )


def _share(demand: Demand) -> int:
    return round(_WHOLE * min(demand.devices, 1))


def _room(demand: Demand, free: Sequence[int]) -> int:
    return sum(left // _share(demand) for left in free) // math.ceil(demand.devices)


def _shape(demand: Demand) -> Iterator[float]:
    yield demand.replicas
    if demand.stages > 1:
        yield demand.stages
    yield demand.devices


def largest_first(demands: Sequence[Demand]) -> list[Demand]:
    return sorted(demands, key=lambda d: (d.accelerator.is_cpu, -d.gpus_each))


def lay_out(demands: Sequence[Demand], nodes: Sequence[Node]) -> list[Seat]:
    """Every replica's seats, or an error that says what is missing."""
    floor, seats = Floor(nodes), list[Seat]()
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
