"""How much of a batch's drafts pays: what gives the most expected tokens a second."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from drafting.plan import band_of
from drafting.prices import Prices
from drafting.sources.chances import COLUMNS, CONFIDENCE_ROW, CONFIDENCES, POSITION_ROW, POSITIONS

_HOPELESS = 0.01
# A pass also opens the way to the passes after it.
_LOOKING_AHEAD = 1.2
_SURE_COPY = 0.9


def lengths_that_pay(survival: Any, prices: Prices, spent_seconds: float, room: int) -> Any:
    """A length for each request, `room` tokens at most in all. `survival` is each token's chance
    of being reached and accepted, [request, position], so the likeliest come first in each row."""
    batch = len(survival)
    rows, _ = found = np.nonzero(survival > _HOPELESS)
    order = np.argsort(-survival[found], kind="stable")[: max(room, 0)]
    tokens = batch + np.concatenate([[0], survival[found][order].cumsum()])
    seconds = prices.verifying(band_of(batch), batch, np.arange(len(tokens))) + spent_seconds
    return np.bincount(rows[order[: np.argmax(tokens / seconds)]], minlength=batch)


def width_that_pays(
    survival: Any, prices: Prices, spent_seconds: float, widths: Sequence[int]
) -> int:
    """One of `widths` for the whole batch, whose shorter drafts are padded."""
    batch, options = len(survival), np.array(widths)
    gains = np.concatenate([[0], survival.sum(axis=0).cumsum()])
    tokens = batch + gains[np.minimum(options, len(gains) - 1)]
    seconds = prices.verifying(band_of(batch), batch, batch * options) + spent_seconds
    return widths[int(np.argmax(tokens / seconds))]


@dataclass
class Stop:
    """Says after each of the drafter's passes whether another pays. It serves one step."""

    chances: Any
    usual_chance: float
    token_prices: Any
    """In tokens forgone: of verifying one more draft at each position."""
    pass_price: float
    caps: Any
    copies: Any
    copy_chances: Any
    survival: Any = 1.0
    agree: Any = True
    position: int = 0

    @classmethod
    def at(
        cls, prices: Prices, chances: Any, usual: float, passes: int, caps: Any, copies: Any
    ) -> "Stop":
        batch, band, lengths = len(caps), band_of(len(caps)), np.arange(passes + 1)
        seconds = prices.verifying(band, batch, batch * lengths)
        rate = batch * np.max((usual**lengths).cumsum() / (seconds + lengths * prices.passes[band]))
        token_prices, pass_price = rate * np.diff(seconds) / batch, rate * prices.passes[band]
        heads = (table[:, :passes] for table in copies[:2])
        return cls(chances, usual, token_prices, pass_price, np.minimum(caps, passes), *heads)

    @property
    def least_chance(self) -> float:
        """The same rule as one number, for a drafter that has neither the copies nor the batch."""
        price = self.token_prices.mean() + self.pass_price / len(self.caps) / _LOOKING_AHEAD
        return float(price / self.usual_chance)

    def after(self, tokens: Any, confidences: Any) -> bool:
        """Whether to stop, given each request's newest draft. A confidence may be NaN."""
        at, self.position = self.position, self.position + 1
        if self.position >= len(self.token_prices):
            return True
        by_confidence = CONFIDENCE_ROW + np.searchsorted(CONFIDENCES, confidences)
        rows = np.where(np.isnan(confidences), POSITION_ROW + min(at, POSITIONS - 1), by_confidence)
        self.agree = self.agree & (tokens == self.copies[:, at])
        copied, next_copied = self.agree * self.copy_chances[:, at : at + 2].T
        self.survival = self.survival * np.maximum(self.chances[rows * COLUMNS], copied)
        gains = self.survival * self.usual_chance - self.token_prices[at + 1]
        useful = (gains > 0) & (self.caps > self.position) & (next_copied < _SURE_COPY)
        return bool(_LOOKING_AHEAD * gains[useful].sum() < self.pass_price)
