"""Notes each change of the K in use, with its cause."""

import math
from collections import deque
from collections.abc import Mapping, Sequence

from drafting.plan import band_of
from drafting.tuner.explanation import Decision
from drafting.tuner.traffic import Traffic

_RECENT_STEPS = 100
_LEAST_SHIFT = 0.05

Estimate = tuple[float, float]
"""The chance that a first draft is accepted, and its standard error."""


class Decisions:
    def __init__(self) -> None:
        self.latest: deque[Decision] = deque(maxlen=20)
        self._in_use: tuple[int, int, float] | None = None  # K, band and context at the last plan
        self._first_ks: Sequence[int] = ()
        self._alarm_at = self._context_moved_at = -math.inf
        self._before_alarm: Estimate = (0.0, 1.0)

    def alarm(self, step: int, before: Estimate) -> None:
        """Acceptance was surprising. So are a first look at it, and a first look at a longer K."""
        if step - self._alarm_at >= _RECENT_STEPS or before[1] < self._before_alarm[1] / 2:
            self._before_alarm = before
        self._alarm_at = step

    def note(
        self,
        step: int,
        ks: Sequence[int],
        traffic: Traffic,
        rates: Mapping[int, float],
        acceptance: Estimate,
    ) -> None:
        """`ks` is the new plan's K for each band, and `rates` holds tokens a second by K."""
        if not step:
            self._first_ks = ks
            return
        band, context = band_of(traffic.batch), math.log2(1024 + traffic.context)
        k = ks[band]
        previous = self._in_use or ((self._first_ks or ks)[band], band, context)
        self._in_use = k, band, context
        if abs(context - previous[2]) > 1:
            self._context_moved_at = step
        if previous[0] == k:
            return
        if step - self._alarm_at < _RECENT_STEPS and _differ(self._before_alarm, acceptance):
            cause = "acceptance changed"
        elif previous[1] != band or step - self._context_moved_at < _RECENT_STEPS:
            cause = "the load changed"
        else:
            cause = "new measurements"
        reason = (
            f"{cause}: at batch {traffic.batch}, K={k} should give {rates[k]:,.1f} tok/s against "
            f"{rates[previous[0]]:,.1f} at K={previous[0]}, with "
            f"{acceptance[0]:.0%} of first drafts accepted"
        )
        self.latest.append(Decision(step, traffic.batch, previous[0], k, reason))


def _differ(first: Estimate, second: Estimate) -> bool:
    return abs(first[0] - second[0]) > _LEAST_SHIFT + 3 * math.hypot(first[1], second[1])
