"""Which node a replica takes. Serve's controller and `plan` both go by these rules.

Serve's own `max_replicas_per_node` would not do: changing it restarts every replica, and it keeps a
lost node's replicas off the free GPUs of the others.
"""

import math
import operator
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

WHOLE = 10_000
"""One GPU. Ray counts in ten-thousandths of a resource."""

_BATCH_SHARE = 0.2


class Spot(NamedTuple):
    """A node that has room for a target's replica."""

    siblings: int
    """Replicas there of the same deployment and release."""
    free: int


class Claim(NamedTuple):
    """A deployment on one kind of GPU."""

    gpus: float
    most: int
    placed: int


class Crowd(NamedTuple):
    """A node that has room for a replica on the CPU. The least is the best."""

    staying: int
    """Engines on its cores that no rollout is replacing."""
    engines: int
    has_gpus: bool
    less_free_cores: float


def batch_of(replicas: int) -> int:
    """How many a rollout replaces at a time."""
    return math.ceil(_BATCH_SHARE * replicas)


def tightest(spots: Iterable[Spot]) -> Spot:
    """Where packing would put it."""
    return min(spots, key=lambda spot: (spot.free, spot.siblings))


def choose_spot(
    spots: Collection[Spot], gpus: float, free: Mapping[int, int], claims: Iterable[Claim]
) -> Spot:
    """The one with the fewest siblings, unless that leaves another replica or a surge less room
    than packing would. `free` counts this kind's nodes by their free GPUs, and `claims` take this
    replica as placed."""
    if (packed := tightest(spots)) == min(spots):
        return packed
    wanted = _still_wanted(claims)

    def room_after(spot: Spot) -> list[int]:
        left = Counter(free)
        left[spot.free] -= 1
        left[spot.free - _size(gpus)] += 1
        return [_pack(left, size, count) for size, count in wanted]

    def costs_nothing(spot: Spot) -> bool:
        return spot == packed or all(map(operator.ge, room_after(spot), least))

    least = room_after(packed)
    return next(filter(costs_nothing, sorted(spots)))


def _size(gpus: float) -> int:
    """A share counts as what it makes unusable: two of 0.4 fill a GPU."""
    size = max(1, round(WHOLE * gpus))
    return size if size >= WHOLE else WHOLE // (WHOLE // size)


def _still_wanted(claims: Iterable[Claim]) -> list[tuple[int, int]]:
    """Sizes and counts: replicas that are yet to be placed, and then surges, the largest first."""
    ordered = sorted(claims, reverse=True)
    steady = [(_size(c.gpus), c.most - c.placed) for c in ordered]
    surges = [(_size(c.gpus), batch_of(c.most) + min(0, c.most - c.placed)) for c in ordered]
    return [(size, count) for size, count in steady + surges if count > 0]


def _pack(free: Counter[int], size: int, count: int) -> int:
    """Fill the fullest nodes first, and return how many fit."""
    left = count
    for level in sorted(level for level in free if level >= size):
        while left and free[level] > 0:
            each = min(level // size, left)
            nodes = min(free[level], left // each)
            free[level] -= nodes
            free[level - each * size] += nodes
            left -= each * nodes
    return count - left
