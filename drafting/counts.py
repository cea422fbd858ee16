"""Acceptance counts by K and draft position, and running totals of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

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


@dataclass(frozen=True)
class Tally:
    """Counts by draft position. A round is one request in one step."""

    steps: int = 0
    rounds: int = 0
    drafted: tuple[int, ...] = ()
    accepted: tuple[int, ...] = ()

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.steps + other.steps,
            self.rounds + other.rounds,
            tuple(map(sum, zip_longest(self.drafted, other.drafted, fillvalue=0))),
            tuple(map(sum, zip_longest(self.accepted, other.accepted, fillvalue=0))),
        )

    def __neg__(self) -> "Tally":
        drafted, accepted = (tuple(-n for n in row) for row in (self.drafted, self.accepted))
        return Tally(-self.steps, -self.rounds, drafted, accepted)

    @property
    def mean_accepted_length(self) -> float:
        """Tokens a round, the target's own included, over rounds that had a draft, as in vLLM."""
        return 1 + sum(self.accepted) / self.drafted[0] if any(self.drafted) else 1.0

    @property
    def acceptance_by_position(self) -> list[float]:
        """Of the rounds drafted that far, the share that survived to each position."""
        return [won / n for won, n in zip(self.accepted, self.drafted, strict=True) if n]


@dataclass(frozen=True)
class Totals:
    by_k: dict[int, Tally] = field(default_factory=dict)

    @classmethod
    def of(cls, steps: Iterable[Step]) -> "Totals":
        return cls(
            {
                k: Tally(c.steps, c.rounds, tuple(c.drafted.tolist()), tuple(c.accepted.tolist()))
                for k, c in count_by_k(steps).items()
            }
        )

    def __add__(self, other: "Totals") -> "Totals":
        keys = sorted(self.by_k.keys() | other.by_k.keys())
        return Totals({k: self.by_k.get(k, Tally()) + other.by_k.get(k, Tally()) for k in keys})

    def __sub__(self, other: "Totals") -> "Totals":
        change = self + Totals({k: -tally for k, tally in other.by_k.items()})
        return Totals({k: tally for k, tally in change.by_k.items() if tally.rounds})

    @property
    def overall(self) -> Tally:
        return sum(self.by_k.values(), Tally())
