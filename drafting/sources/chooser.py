"""Chooses each step's drafts among the sources, and keeps a fair score of the drafter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from drafting.plan import Plan, band_of
from drafting.prices import Prices
from drafting.sources import DRAFTER
from drafting.sources.chances import COLUMNS, POSITION_ROW, POSITIONS
from drafting.sources.choice import Stop, lengths_that_pay, width_that_pays
from drafting.sources.lookup import Drafts, Lookup
from drafting.step import Score

# A copy serves a request if it promises this many times the drafter's usual gain.
_SERVES = 2.5
_SERVED_SHARE = 0.9
_AUDIT_STEPS = 8
"""Of the steps that lookups serve, one in so many runs the drafter all the same, to score it."""
_USUAL_MEMORY_TOKENS = 200


@dataclass
class Round:
    """A batch's next drafts, while they are being chosen."""

    slots: Any
    drafts: Drafts
    caps: Any
    """Of the drafter's tokens."""
    passes: int
    """The most that the drafter is to make."""
    prices: Prices | None
    """None where K is pinned or fixed. Every draft is then verified whole."""


def _carried(drafts: Drafts, ahead: int) -> Any:
    """The chance that each copy survives `ahead` tokens, and then each token after those. One that
    was cut only by its cap goes on as it ended."""
    chances = drafts.chances
    last = chances[:, max(int(np.count_nonzero(chances, axis=1).max()) - 1, 0), None]
    later = np.hstack([np.ones_like(last), np.where(chances, chances, last), last.repeat(ahead, 1)])
    return later.cumprod(axis=1)[:, ahead:] * np.hstack([np.ones_like(last), chances > 0])


class Chooser:
    def __init__(self, lookup: Lookup, copy_tokens: int, has_drafter: bool) -> None:
        self.lookup, self._copy_tokens, self._has_drafter = lookup, copy_tokens, has_drafter
        self._right, self._tried = 7.0, 10.0
        self._served_steps = 0
        self._served = self._resting = False
        self._unscored = self._reach = 0

    @property
    def _usual_chance(self) -> float:
        return max(self._right / self._tried, 0.01)

    def copy_cap(self, k: int, plan: Plan) -> int:
        free = plan.prices and self._has_drafter
        return self._copy_tokens if free else min(k, self._copy_tokens)

    def score(self, slots: Any, made: Sequence[Sequence[int]], k: int, asked: Any) -> Score:
        """Take in a step's tokens. `asked` says which requests the drafter had been asked about.

        A copy can do the work of several of the drafter's rounds, and they are the easy ones. So
        the drafter's first token at the start of a copy stands for them all, and for the rounds
        in which the drafter rested since it was last asked.
        """
        tried, right = self.lookup.advance(slots, made)
        if not k or not self._has_drafter or not len(slots):
            return Score()
        rounds = -(-np.fromiter(map(len, made), np.int64, len(made)) // (max(k, self._reach) + 1))
        spared = (rounds - 1) * (tried > 0)
        if not tried.any():
            self._unscored += int(rounds.sum()) * self._resting
        elif self._served:
            each, self._unscored = divmod(self._unscored, int(np.count_nonzero(tried)))
            spared += each * (tried > 0)
        kept = np.exp(-int(tried.sum()) / _USUAL_MEMORY_TOKENS)
        self._right = kept * self._right + int(right.sum())
        self._tried = kept * self._tried + int(tried.sum())
        counts = tried[asked].tobytes(), right[asked].tobytes()
        return Score(*counts, int(spared.sum()), int(spared[right > 0].sum()))

    def begin(
        self, slots: Any, k: int, plan: Plan, may_rest: bool, stops: bool = False, ahead: int = 0
    ) -> Round:
        """Look up, and say how far to run the drafter. One that `stops` when it is unsure may go
        beyond K while it is sure. It drafts after at most `ahead` more tokens."""
        lookup, priced = self.lookup, plan.prices is not None
        passes = (max(k, plan.largest_k) if stops and priced and k else k) * self._has_drafter
        drafts = lookup.copies(slots, lookup.caps(slots, self.copy_cap(k, plan), priced))
        caps = lookup.caps(slots, passes, priced)
        self._reach, passes = passes, passes * bool(caps.any())
        may_rest = bool(passes and priced and may_rest)
        self._served = may_rest and self._are_served(_carried(drafts, ahead)[:, 1:], caps)
        self._served_steps += self._served
        self._resting = self._served and self._served_steps % _AUDIT_STEPS != 0
        if self._served:
            passes = 0 if self._resting else 1 if stops else passes
        return Round(slots, drafts, caps, passes, plan.prices)

    def _are_served(self, survival: Any, caps: Any) -> bool:
        usual = np.concatenate([[0], (self._usual_chance ** np.arange(1, caps.max() + 1)).cumsum()])
        served = survival.sum(axis=1) >= _SERVES * usual[caps]
        return bool(served.mean() >= _SERVED_SHARE)

    def stop(self, begun: Round) -> Stop | None:
        if not begun.prices or begun.passes < 2:
            return None
        known = self.lookup.chances, self._usual_chance
        return Stop.at(begun.prices, *known, begun.passes, begun.caps, begun.drafts)

    def offer(self, begun: Round, drafted: Any, sure: Any) -> None:
        """The drafter's tokens and confidences: [request, position]. `NO_TOKEN` ends a row, and a
        confidence is NaN where it is unknown."""
        typed = np.ascontiguousarray(drafted, np.int32), np.ascontiguousarray(sure, np.float32)
        self.lookup.merge(begun.slots, begun.caps, begun.drafts, *typed)

    def lengths(self, begun: Round, passes: int, room: int) -> Any:
        """How much of each draft to verify."""
        assert begun.prices
        spent = passes * begun.prices.passes[band_of(len(begun.slots))]
        return lengths_that_pay(begun.drafts.chances.cumprod(axis=1), begun.prices, spent, room)

    def width(self, begun: Round, passes: int, widths: Sequence[int], survival: Any = None) -> int:
        """The same where all drafts have one length, which is one of `widths`."""
        assert begun.prices
        survival = begun.drafts.chances.cumprod(axis=1) if survival is None else survival
        spent = passes * begun.prices.passes[band_of(len(begun.slots))]
        return width_that_pays(survival, begun.prices, spent, widths)

    def foreseen(self, begun: Round, passes: int, ahead: int) -> Any:
        """The survival of drafts that a device makes after a step whose result is not yet known,
        and which gains at most `ahead` tokens. A copy that survives it goes on. Otherwise the new
        draft is like the batch's others, or the drafter's."""
        chances = begun.drafts.chances
        survival, width = chances.cumprod(axis=1), chances.shape[1]
        positions = np.minimum(np.arange(width), POSITIONS - 1)
        drafter = self.lookup.chances[(POSITION_ROW + positions) * COLUMNS].cumprod()
        drafter = drafter * (np.arange(width) < np.minimum(begun.caps, passes)[:, None])
        if ahead:
            later = _carried(begun.drafts, ahead)
            fresh = survival.mean(axis=0) * (begun.drafts.sources != DRAFTER)[:, None]
            survival = later[:, 1:] + (1 - later[:, :1]) * np.maximum(fresh, drafter)
        return np.maximum(survival, drafter)
