"""Running totals of speculation, which add up across steps and replicas."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest

from drafting.counts import count_by_k
from drafting.step import Step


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
