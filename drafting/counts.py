"""Acceptance counts by proposal length and draft position."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from drafting.step import Step


@dataclass(frozen=True)
class Counts:
    """Rounds at one K. A round is one request in one step; each array has a cell per position."""

    steps: int
    rounds: int
    drafted: NDArray[np.int64]
    """Rounds that had a draft at this position."""
    reached: NDArray[np.int64]
    """Of those, the rounds whose earlier drafts were all accepted."""
    accepted: NDArray[np.int64]


def count_by_k(steps: Iterable[Step]) -> dict[int, Counts]:
    groups: defaultdict[int, list[Step]] = defaultdict(list)
    for step in steps:
        if len(step.accepted):
            groups[step.k].append(step)
    return {k: _count(k, group) for k, group in groups.items()}


def _count(k: int, steps: list[Step]) -> Counts:
    accepted = _joined(step.accepted for step in steps)
    drafted = _joined(
        bytes([k]) * len(step.accepted) if step.drafted is None else step.drafted for step in steps
    )
    if len(drafted) != len(accepted) or (accepted > drafted).any() or drafted.max() > k:
        raise ValueError(
            f"a step at k={k} needs accepted <= drafted <= k for each request; "
            "leave the target's own token out of `accepted`"
        )
    return Counts(
        steps=len(steps),
        rounds=len(accepted),
        drafted=_beyond(drafted, k),
        reached=_beyond(np.minimum(accepted + 1, drafted), k),
        accepted=_beyond(accepted, k),
    )


def _joined(rows: Iterable[Sequence[int]]) -> NDArray[np.uint8]:
    # bytes(row) would copy the raw memory of a NumPy array, not its values.
    packed = b"".join(row if isinstance(row, bytes) else bytes(iter(row)) for row in rows)
    return np.frombuffer(packed, dtype=np.uint8)


def _beyond(lengths: NDArray[np.uint8], k: int) -> NDArray[np.int64]:
    """How many of `lengths` exceed 0, 1, ... k - 1."""
    within = np.bincount(lengths, minlength=k + 1).cumsum()[:k]
    return np.asarray(len(lengths) - within)
