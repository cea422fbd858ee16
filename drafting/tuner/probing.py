"""When to try the K values that are not believed best.

A K is tried once the time that not knowing it is expected to have lost equals the time that a try
loses. So a load that lasts a moment is not explored, and one that lasts is explored to the end.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from drafting.plan import BATCH_GRID, PROBE_STEPS, Band, Plan, Probe, band_of
from drafting.step import Step
from drafting.tuner.cost.model import Index
from drafting.tuner.kalman import Array

# A change of workload is expected about this many steps apart.
_STEPS_BETWEEN_CHANGES = 2000
# Shares of all time for trying every K, however bad it looks: at first, and for ever after.
_FIRST_AUDIT_BUDGET, _AUDIT_BUDGET = 0.01, 0.0005
# The share by which the gap of a K that was never timed may be misjudged.
_EXTRAPOLATION_ERROR = 0.4
# Shares of all time for catching up after K=0: to watch acceptance, and for all probes together.
_WATCH_CATCH_UP_BUDGET, _CATCH_UP_BUDGET = 0.005, 0.01
# Even a try of an equally good K spoils two timings and ties up the next few steps.
_LEAST_PRICE = 0.15
# Probes in a row lose at most this share of the time.
_MOST_LOSS = 0.1
_PROBES_A_BAND = 4
_MOST_REPLICAS = 64
_NEVER = 10**9
# K is chosen by the requests scheduled, and a step is filed by those that decode, which are fewer.
_NEAR = np.abs(np.subtract.outer(*[np.arange(len(BATCH_GRID))] * 2)) <= 2


def probe_shares(gap: Array, doubt: Array, price: Array, tried: Array, lengths: Array) -> Array:
    """The share of steps that each K deserves: [band, K].

    `gap` is the log of its rate over the chosen K's, `doubt` the standard error of that, `price`
    the time that a step of it loses, in steps of the chosen K, and `tried` its timed steps. The
    share is the expected improvement over the price, so it fades as a K is ruled out or found
    equal. Logistic tails stand in for Gaussian ones, which would be too sure of a wrong model.
    """
    unseen = 1 / (1 + _NEAR @ tried) ** 2
    doubt = np.hypot(np.maximum(doubt, 1e-6), unseen * _EXTRAPOLATION_ERROR * gap)
    improvement = doubt / 1.7 * np.logaddexp(0, 1.7 * np.minimum(gap, 0) / doubt)
    audit = _FIRST_AUDIT_BUDGET * unseen + _AUDIT_BUDGET
    # Other K values say least about 0, which runs other kernels and no drafter.
    shares: Array = (improvement + audit / np.where(lengths, len(lengths), 1)) / (
        price + _LEAST_PRICE
    )
    return shares


def watch_share(best_case_gain: Array, price: Array, catch_up_price: Array) -> Array:
    """The share of steps that keep watch on acceptance at K=0, where nothing else shows it.

    Looking every T steps costs price / T, and finds a recovery T / 2 steps late. This is the T
    with the least loss in all. It is infinite when not even perfect drafts would pay.
    """
    gain = best_case_gain.clip(0, 1) / 2
    shares = np.sqrt(PROBE_STEPS * gain / (2 * _STEPS_BETWEEN_CHANGES * np.maximum(price, 0.05)))
    return np.asarray(np.minimum(shares, _WATCH_CATCH_UP_BUDGET / np.maximum(catch_up_price, 1e-9)))


def within_catch_up_budget(shares: Array, catch_up_price: Array) -> Array:
    """Thin out the probes that leave K=0. On a noisy machine many K values seem worth a try, and
    each try makes the drafter read every running request."""
    spent = shares.sum(axis=1) * catch_up_price
    return np.asarray(shares * (_CATCH_UP_BUDGET / np.maximum(spent, _CATCH_UP_BUDGET))[:, None])


class Schedule:
    """Turns shares into times, going by the steps observed, so that no plan starts afresh."""

    def __init__(self, lengths: Sequence[int], probe_steps: int) -> None:
        self._lengths, self._probe_steps = tuple(lengths), probe_steps
        shape = len(BATCH_GRID), len(lengths)
        self._waited = np.zeros(shape)  # steps near this band since this K last ran there
        self._spent = np.zeros(shape)  # the steps of that last try, on all replicas together
        self._periods = np.zeros(shape)
        self._bands = Plan.fixed(0).bands
        self._run: list[int] = []  # the latest steps, if they are a probe's
        self.since_probe = 0

    def observe(self, steps: Sequence[Step], chosen: Index) -> None:
        seen = [(band_of(len(step.accepted)), step.k) for step in steps if len(step.accepted)]
        in_use = [self._lengths[column] for column in chosen]
        due = [
            {probe.k for probe in band.probes if probe.wait < len(steps)} for band in self._bands
        ]
        for band, k in seen:
            if k == in_use[band] or (
                k in in_use[band : band + 3] and k not in (*due[band], *self._run)
            ):
                self.since_probe, self._run = self.since_probe + 1, []
            else:
                self.since_probe = 0
                self._run = [*self._run[-self._probe_steps :], k] if k in self._run else [k]
        counts = np.zeros_like(self._waited)
        for (band, k), count in Counter(seen).items():
            if k in self._lengths:
                counts[band, self._lengths.index(k)] = count
        counts = _NEAR @ counts
        self._spent[(counts > 0) & (self._waited > self._periods / 2)] = 0
        self._spent += counts
        bands, columns = np.nonzero(_NEAR)
        self._spent[bands, chosen[columns]] = 0
        self._waited = np.where(counts, 0, self._waited + counts.sum(axis=1, keepdims=True))

    def unfinished(self) -> list[int]:
        """The rest of a probe that was cut short, whose first step alone cannot be timed."""
        on_offer = [k for k in self._run[:1] if k in self._lengths]
        return on_offer * (self._probe_steps - len(self._run))

    def bands(
        self, chosen: Index, shares: Array, price: Array, unmeasured_zero: bool
    ) -> tuple[Band, ...]:
        self._periods = np.minimum(self._probe_steps / np.maximum(shares, 1e-12), _NEVER)
        # No K is tried twice before the others that are due have had their turn.
        repeats = np.maximum(self._periods, 3 * self._probe_steps * _PROBES_A_BAND)
        # Every replica makes a probe that is due, so the next waits as many periods.
        tries = np.clip(self._spent / self._probe_steps, 1, _MOST_REPLICAS)
        due = tries - self._waited / self._periods  # in periods
        if unmeasured_zero:
            due[:, 0], repeats[:, 0] = -np.inf, 0
        waits = np.maximum(due, 0) * self._periods
        waits[np.arange(len(chosen)), chosen] = np.inf
        order = np.lexsort((due, waits))[:, : min(_PROBES_A_BAND, len(self._lengths) - 1)]
        waits, periods, prices = (
            np.take_along_axis(table, order, axis=1) for table in (waits, repeats, price)
        )
        # What a dear probe shows may make the next needless, so that one waits for a new plan.
        lost = self._probe_steps * (prices.cumsum(axis=1) - prices)
        waits = np.maximum(waits, waits[:, :1] + lost / _MOST_LOSS)
        table = np.stack([np.array(self._lengths)[order], waits, periods], axis=-1)
        self._bands = tuple(
            Band(self._lengths[column], tuple(map(Probe._make, probes)))
            for column, probes in zip(
                chosen, np.minimum(table, _NEVER).astype(int).tolist(), strict=True
            )
        )
        return self._bands
