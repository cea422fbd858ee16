"""How one release's replicas give way to the next one's, on the GPUs that there are."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.placement.capacity import Demand, Floor, Node, NoRoomError, Seat, largest_first
from cluster.placement.spreading import batch_of

__all__ = ["SurgePlan", "batch_of", "next_rollout", "peak_gpus", "plan_surges"]


@dataclass(frozen=True)
class SurgePlan:
    demand: Demand
    surge: int
    """Replicas that start before any stops. With 0, they are replaced in turn."""
    stopped: int
    """In turn, how many are down at a time."""
    running: int

    @property
    def takes_all_down(self) -> bool:
        """Targets serve without their drafters, so only theirs is an outage."""
        all_down = self.running > 0 and self.stopped >= self.demand.replicas
        return all_down and self.demand.key == "target"

    def describe(self) -> str:
        name = self.demand.key.title()
        if not self.running:
            return f"{name}: {self.demand.replicas} to start."
        if self.surge:
            return f"{name}: a rollout surges by {self.surge}, so none is down."
        down = "every replica goes down" if self.takes_all_down else f"{self.stopped} at a time"
        return f"{name}: no room to surge, so a rollout replaces in turn ({down})."

    def options(self) -> dict[str, float]:
        """For the deployment. Serve rounds a surge up, and a batch down."""
        replicas = max(1, self.demand.replicas)
        if self.surge:
            return {"max_surge_percent": max(1, 100 * self.surge // replicas)}
        share = (max(1, self.stopped) + 0.5) / replicas
        return {"max_surge_percent": 0, "rolling_update_percentage": min(1.0, round(share, 6))}


def peak_gpus(demands: Sequence[Demand]) -> float:
    """With a surge of the full batch."""
    return sum((d.replicas + batch_of(d.replicas)) * d.gpus_each for d in demands)


def plan_surges(
    floor: Floor, demands: Sequence[Demand], running: Sequence[Sequence[Seat]]
) -> list[SurgePlan]:
    """`running` are the replicas to replace, as seated on `floor`. With a surge and no room, Serve
    would wait for ever, so each deployment's whole rollout is played through first."""
    surge_plans, reserved = [], list[list[Seat]]()
    kept = _without_surplus(floor, demands, running)
    floor.expect(demands)
    for demand in largest_first(demands):
        old = kept[demand.name]
        # Growth comes on top of the surge.
        batch, growth = batch_of(demand.replicas), demand.replicas - len(old)
        choices = [(surge, 0) for surge in _halving(batch)] if old else []
        choices += [(0, stopped) for stopped in range(batch, demand.replicas + 1)]
        for surge, stopped in choices:
            if _completes(floor, demand, old, surge, stopped):
                break
        else:  # drafters can wait for the GPUs that their targets' surge gives back
            surge, stopped = 0, batch
            if demand.key == "target" and demand.replicas:
                raise NoRoomError(
                    "target: its new replicas do not fit beside those that are running, even one "
                    "at a time. Add a node, or first roll out fewer replicas."
                )
        surge_plans.append(SurgePlan(demand, surge, stopped, len(old)))
        # Deployments roll at the same time, so the next cannot count on this one's spare GPUs.
        reserved += floor.seat(demand, max(0, growth + surge))
    for seats in reserved:
        floor.vacate(seats)
    return surge_plans


def next_rollout(demands: Sequence[Demand], nodes: Sequence[Node]) -> list[SurgePlan]:
    """From these demands to a release of the same shape."""
    floor = Floor(nodes)
    floor.expect(demands)
    running = [seats for d in largest_first(demands) for seats in floor.seat(d, d.replicas)]
    return plan_surges(floor, demands, running)


def _without_surplus(
    floor: Floor, demands: Sequence[Demand], running: Sequence[Sequence[Seat]]
) -> dict[tuple[str, str], list[Sequence[Seat]]]:
    """Serve at once stops the replicas that a smaller release has no use for."""
    wanted = {demand.name: demand.replicas for demand in demands}
    apps = {demand.app for demand in demands}
    kept = defaultdict[tuple[str, str], list[Sequence[Seat]]](list)
    for seats in running:
        name = seats[0].demand.name
        if len(kept[name]) < wanted.get(name, 0):
            kept[name].append(seats)
        elif name[0] in apps:
            floor.vacate(seats)
    return kept


def _halving(number: int) -> list[int]:
    return [number >> shift for shift in range(number.bit_length())]


def _completes(
    floor: Floor, demand: Demand, running: Sequence[Sequence[Seat]], surge: int, stopped: int
) -> bool:
    floor, old, started = floor.copy(), deque(running), 0
    while started < demand.replicas:
        while old and len(old) + started > demand.replicas - stopped:
            floor.vacate(old.popleft())
        wanted = min(demand.replicas + surge - len(old), demand.replicas) - started
        seated = len(floor.seat(demand, wanted))
        if not seated or (surge and not started and seated < wanted):
            return False
        started += seated
    return True
