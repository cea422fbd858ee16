"""Which arms are up together, and in what order they take a turn."""

from collections.abc import Sequence
from typing import TypeVar

_Arm = TypeVar("_Arm")

# For an arm that is larger than those before it, and for what arms take under load.
_RESERVE = 0.05


def another_fits(taken_bytes: Sequence[int], available_bytes: int, total_bytes: int) -> bool:
    """An arm not yet started is taken to need as much as the largest so far, cache included."""
    return max(taken_bytes) + _RESERVE * total_bytes <= available_bytes


def in_order(arms: Sequence[_Arm], repeat: int, place: int) -> list[_Arm]:
    """Rotated from phase to phase and from repeat to repeat, so that drift favours no arm."""
    first = (repeat + place) % len(arms)
    return [*arms[first:], *arms[:first]]
