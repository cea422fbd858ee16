"""A cluster's free GPUs and cores, filled as Serve's controller fills them."""

import copy
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from cluster.placement.demand import Demand, Node, NoRoomError, Seat
from cluster.placement.spreading import WHOLE, Claim, Crowd, Spot, choose_spot

_Name = tuple[str, str]


class Floor:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self._cpus = [node.cpus for node in nodes]
        self._free = [
            [round(WHOLE * min(1, max(0, gpu + 1 - node.taken))) for gpu in range(node.gpus)]
            for node in nodes
        ]
        self._demands: dict[_Name, Demand] = {}
        self._placed = Counter[_Name]()
        self._current = defaultdict[_Name, Counter[int]](Counter)  # by node, of the newest release
        self._engines = Counter[int]()  # on each node's cores

    def copy(self) -> "Floor":
        twin = copy.copy(self)
        twin._cpus, twin._free = list(self._cpus), [list(free) for free in self._free]
        twin._demands, twin._current = dict(self._demands), copy.deepcopy(self._current)
        twin._placed, twin._engines = self._placed.copy(), self._engines.copy()
        return twin

    def expect(self, demands: Sequence[Demand]) -> None:
        """New releases, for which spreading leaves room. Their seated replicas become outdated."""
        for demand in demands:
            self._demands[demand.name] = demand
            self._current.pop(demand.name, None)

    def seat(self, demand: Demand, count: int) -> list[list[Seat]]:
        """Up to `count` replicas, each as the seats of its stages."""
        self._demands.setdefault(demand.name, demand)
        if demand.accelerator.is_cpu:
            return self._on_cores(demand, count)
        suitable = [
            index
            for index, node in enumerate(self.nodes)
            if node.ray_type == demand.accelerator.ray_type
        ]
        if demand.stages > 1:
            return self._span(demand, count, suitable)
        if demand.key == "target":
            return self._spread(demand, count, suitable)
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
        self._demands.setdefault(demand.name, demand)
        return self._take(demand, 0, stage, node)

    def vacate(self, seats: Sequence[Seat]) -> None:
        for seat in seats:
            self._cpus[seat.node] += seat.demand.cpus * (seat.stage == 0)
            self._placed[seat.demand.name] -= 1
            self._engines[seat.node] -= seat.demand.accelerator.is_cpu
            for gpu in seat.gpus:
                self._free[seat.node][gpu] += _share(seat.demand)

    def _on_cores(self, demand: Demand, count: int) -> list[list[Seat]]:
        on_cpu = (name for name, d in self._demands.items() if d.accelerator.is_cpu)
        staying = sum((self._current[name] for name in on_cpu), Counter[int]())

        def crowd(node: int) -> tuple[Crowd, int]:
            has_gpus = bool(self.nodes[node].gpus)
            return Crowd(staying[node], self._engines[node], has_gpus, -self._cpus[node]), node

        emptiest = sorted(map(crowd, range(len(self.nodes))))
        seated: list[list[Seat]] = []
        while emptiest and len(seated) < count:
            _, node = heapq.heappop(emptiest)
            if seat := self._take(demand, len(seated), 0, node):
                seated.append([seat])
                staying[node] += 1
                heapq.heappush(emptiest, crowd(node))
        return seated

    def _spread(self, demand: Demand, count: int, suitable: list[int]) -> list[list[Seat]]:
        spots, free = defaultdict[Spot, list[int]](list), Counter[int]()

        def note(node: int) -> None:
            free[sum(self._free[node])] += 1
            if _room(demand, self._free[node]) and self._cpus[node] >= demand.cpus:
                spot = Spot(self._current[demand.name][node], sum(self._free[node]))
                heapq.heappush(spots[spot], node)

        for node in suitable:
            note(node)
        seated: list[list[Seat]] = []
        while spots and len(seated) < count:
            spot = choose_spot(spots, demand.devices, free, self._claims_beside(demand))
            node = heapq.heappop(spots[spot])
            if not spots[spot]:
                del spots[spot]
            free[spot.free] -= 1
            if seat := self._take(demand, len(seated), 0, node):
                seated.append([seat])
            note(node)
        return seated

    def _claims_beside(self, demand: Demand) -> Iterator[Claim]:
        for name, other in self._demands.items():
            if other.accelerator.ray_type == demand.accelerator.ray_type:
                placed = self._placed[name] + (name == demand.name)
                yield Claim(other.devices, other.replicas * other.stages, placed)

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
        self._placed[demand.name] += 1
        self._current[demand.name][node] += 1
        self._engines[node] += demand.accelerator.is_cpu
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
        more = math.ceil(stages / _room(demand, [WHOLE] * largest))
        left = sum(sum(self._free[index]) for index in suitable) / WHOLE
        return NoRoomError(
            f"{needed}, and {seated} of the {demand.replicas} replicas fit. The other {unseated} "
            f"need {unseated * demand.gpus_each:g} GPUs, {demand.devices:g} to a node at least, "
            f"and {left:g} are left. Add {more} node{'s' * (more > 1)} of {largest} GPUs, or "
            f"lower {demand.key}.replicas."
        )


def _share(demand: Demand) -> int:
    return round(WHOLE * min(demand.devices, 1))


def _room(demand: Demand, free: Sequence[int]) -> int:
    return sum(left // _share(demand) for left in free) // math.ceil(demand.devices)


def _shape(demand: Demand) -> Iterator[float]:
    yield demand.replicas
    if demand.stages > 1:
        yield demand.stages
    yield demand.devices
