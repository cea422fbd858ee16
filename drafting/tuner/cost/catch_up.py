"""What it costs to leave K=0, where a drafter that has been idle must read what it skipped."""

from collections.abc import Sequence

import numpy as np

from drafting.plan import BATCH_GRID, band_of
from drafting.step import Step
from drafting.tuner.cost.estimator import Cost
from drafting.tuner.kalman import Array
from drafting.tuner.traffic import Traffic

# Until it is measured, a skipped token is taken to cost this share of a prompt token.
_PRIOR_SHARE = 0.08
_CONTEXT_IF_UNKNOWN = 256
_KEPT_AT_EACH_RISE = 0.8
# A load is expected to last as long again as it has, and at least this long.
_LEAST_STAY_STEPS = 8


class CatchUp:
    """Fits seconds = price x tokens skipped to the excess time of the steps in which K rises."""

    def __init__(self, lengths: Sequence[int], cost: Cost) -> None:
        self._lengths, self._cost = lengths, cost
        self._previous: Step | None = None
        self._marks_changes = False
        self._skipped = 0
        self._stay = np.zeros(len(BATCH_GRID))
        self._weight = self._weighted_price = 0.0
        self._free = False

    def observe(self, steps: Sequence[Step]) -> None:
        rise = None
        self._marks_changes |= any(step.mixed for step in steps)
        for step in steps:
            before, self._previous = self._previous, step
            if not step.k:
                self._skipped += len(step.accepted) + step.prefill_tokens
                if len(step.accepted):
                    band = band_of(len(step.accepted))
                    self._stay[max(band - 1, 0) : band + 2] += 1
            elif before and not before.k:
                # An unmarked rise among marked ones is where two replicas' steps meet.
                if before.mixed or step.mixed or not self._marks_changes:
                    rise = before, step, self._skipped
                self._skipped, self._stay[:] = 0, 0
        if rise and rise[1].k in self._lengths and not self._lengths[0]:
            self._learn(*rise)

    def _learn(self, before: Step, after: Step, skipped: int) -> None:
        self._free = not self._marks_changes
        cached = after.context_tokens or _CONTEXT_IF_UNKNOWN * len(after.accepted)
        skipped, excess, variance = min(skipped, cached), 0.0, 0.0
        for step in (before, after):
            if step.mixed and 0 < step.seconds < np.inf:
                seconds, error = self._cost.expect(step, step.k)
                # The last step at 0 also drafts for the new K, which is some part of that K's cost.
                drafting = max(self._cost.expect(step, after.k)[0] - seconds, 0) / 2
                excess += step.seconds - seconds - drafting
                variance += error**2 + drafting**2
        if skipped and variance:
            variance += (0.2 * excess) ** 2
            self._weight *= _KEPT_AT_EACH_RISE
            self._weighted_price *= _KEPT_AT_EACH_RISE
            self._weight += skipped**2 / variance
            self._weighted_price += skipped * excess / variance

    def _token_seconds(self) -> float:
        if self._free or self._lengths[0]:
            return 0.0
        guess = _PRIOR_SHARE * self._cost.prompt_token_seconds(512, 0)
        return max(0, (1 / guess + self._weighted_price) / (1 / guess**2 + self._weight))

    def seconds(self, traffic: Traffic) -> Array:
        """What leaving K=0 would cost now: [band]."""
        cached = traffic.batches * (traffic.context or _CONTEXT_IF_UNKNOWN)
        return np.asarray(self._token_seconds() * np.minimum(cached, self._skipped))

    def stay_steps(self) -> Array:
        """How long the load may be expected to stay near each band, to pay that back."""
        return self._stay + _LEAST_STAY_STEPS

    def remember(self) -> float | None:
        return self._token_seconds() if self._weight or self._free else None

    def recall(self, token_seconds: float | None) -> None:
        if token_seconds is not None and not self._lengths[0]:
            error = max(token_seconds, _PRIOR_SHARE * self._cost.prompt_token_seconds(512, 0)) / 5
            self._weight = error**-2
            self._weighted_price = token_seconds * self._weight
