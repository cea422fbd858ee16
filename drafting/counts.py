"""Acceptance counts by K and draft position, and running totals of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from drafting.sources import DRAFTER, SOURCES
from drafting.step import Score, Step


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
    width = max(k, int(drafted.max(initial=0))) if any(step.mix for step in steps) else k
    if len(drafted) != len(accepted) or (accepted > drafted).any() or drafted.max() > width:
        raise ValueError(
            f"a step at k={k} needs accepted <= drafted <= k for each request; "
            "leave the target's own token out of `accepted`"
        )
    return Counts(
        steps=len(steps),
        rounds=len(accepted),
        drafted=_beyond(drafted, width),
        reached=_beyond(np.minimum(accepted + 1, drafted), width),
        accepted=_beyond(accepted, width),
    )


def count_drafter_by_k(steps: Iterable[Step]) -> dict[int, Counts]:
    """The drafter's rounds, as if it alone had drafted. A draft that was cut short, or that the
    target did not follow to its end, is no short delivery."""
    groups: defaultdict[int, list[Score]] = defaultdict(list)
    plain = []
    for step in steps:
        if not step.mix:
            plain.append(step)
        elif step.mix.score.tried:
            groups[step.k].append(step.mix.score)
    counts = count_by_k(plain)
    for k, scores in groups.items():
        tried, right = _joined(s.tried for s in scores), _joined(s.right for s in scores)
        delivered = np.full(k, np.count_nonzero(tried))
        counts[k] = Counts(len(scores), len(tried), delivered, _beyond(tried, k), _beyond(right, k))
    return counts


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
class Tokens:
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(
            self.drafted_tokens + other.drafted_tokens, self.accepted_tokens + other.accepted_tokens
        )

    def __neg__(self) -> "Tokens":
        return Tokens(-self.drafted_tokens, -self.accepted_tokens)


def first_drafts(steps: Iterable[Step]) -> Tokens:
    """The drafter's first token in each round that it had, or would have had without lookups."""
    drafted = accepted = 0
    for step in steps:
        if step.mix:
            score = step.mix.score
            drafted += len(score.tried) - score.tried.count(0) + score.spared
            accepted += len(score.right) - score.right.count(0) + score.spared_right
        else:
            size = len(step.accepted)
            accepted += size - step.accepted.count(0)
            drafted += size * (step.k > 0) if step.drafted is None else size - step.drafted.count(0)
    return Tokens(drafted, accepted)


def _copied(steps: Sequence[Step]) -> dict[str, Tokens]:
    """By each source but the drafter."""
    mixes = [(step.mix.sources, step.drafted or b"", step.accepted) for step in steps if step.mix]
    sources, *counts = (_joined(mix[part] for mix in mixes) for part in range(3))
    drafted, accepted = (np.bincount(sources, weights, len(SOURCES)) for weights in counts)
    return {
        name: Tokens(int(drafted[n]), int(accepted[n]))
        for n, name in enumerate(SOURCES)
        if n != DRAFTER and drafted[n]
    }


@dataclass(frozen=True)
class Totals:
    by_k: dict[int, Tally] = field(default_factory=dict)
    copied: dict[str, Tokens] = field(default_factory=dict)
    first_drafts: Tokens = Tokens()

    @classmethod
    def of(cls, steps: Iterable[Step]) -> "Totals":
        """Of users' requests."""
        steps = [step for step in steps if not step.canned]
        by_k = {
            k: Tally(c.steps, c.rounds, tuple(c.drafted.tolist()), tuple(c.accepted.tolist()))
            for k, c in count_by_k(steps).items()
        }
        return cls(by_k, _copied(steps), first_drafts(steps))

    def __add__(self, other: "Totals") -> "Totals":
        keys = sorted(self.by_k.keys() | other.by_k.keys())
        by_k = {k: self.by_k.get(k, Tally()) + other.by_k.get(k, Tally()) for k in keys}
        copied = {name: n + other.copied.get(name, Tokens()) for name, n in self.copied.items()}
        return Totals(by_k, other.copied | copied, self.first_drafts + other.first_drafts)

    def __sub__(self, other: "Totals") -> "Totals":
        by_k = {k: -tally for k, tally in other.by_k.items()}
        change = self + Totals(by_k, {s: -n for s, n in other.copied.items()}, -other.first_drafts)
        by_k = {k: tally for k, tally in change.by_k.items() if tally.rounds}
        copied = {name: n for name, n in change.copied.items() if n.drafted_tokens}
        return Totals(by_k, copied, change.first_drafts)

    @property
    def by_source(self) -> dict[str, Tokens]:
        overall = self.overall
        own = Tokens(sum(overall.drafted), sum(overall.accepted))
        own += -sum(self.copied.values(), Tokens())
        return dict.fromkeys(SOURCES, Tokens()) | self.copied | {SOURCES[DRAFTER]: own}

    @property
    def overall(self) -> Tally:
        return sum(self.by_k.values(), Tally())
