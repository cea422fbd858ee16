"""How much time to spend on K values that are not believed best."""

import numpy as np

from drafting.belief import Array
from drafting.plan import PROBE_STEPS, Band

_MAX_SHARE = 1 / 3
# A change of workload is expected about this many steps apart.
_STEPS_BETWEEN_CHANGES = 2000
# Every K gets this much of the time in all, however bad it looks, in case a cost was misjudged.
_AUDIT_BUDGET = 0.0005


def probe_shares(gap: Array, doubt: Array, extra_cost: Array) -> Array:
    """The share of steps that each K deserves: [band, K].

    `gap` is the log of its rate over the chosen K's, `doubt` the standard error of that, and
    `extra_cost` its step time over the chosen K's. The share is the expected improvement over the
    price of a try, so it fades as a K is ruled out or found equal. Logistic tails stand in for
    Gaussian ones, which would be too sure of a wrong model.
    """
    doubt = np.maximum(doubt, 1e-6)
    improvement = doubt / 1.7 * np.logaddexp(0, 1.7 * np.minimum(gap, 0) / doubt)
    price = -np.expm1(np.minimum(gap, 0)) * extra_cost + 0.15
    shares: Array = (improvement + _AUDIT_BUDGET / gap.shape[1]) / price
    return shares


def watch_share(best_case_gain: Array, price: Array) -> Array:
    """The share of steps that keep watch on acceptance at K=0, where nothing else shows it.

    Looking every T steps costs price / T, and finds a recovery T / 2 steps late. This is the T
    with the least loss in all. It is infinite when not even perfect drafts would pay.
    """
    gain = np.maximum(best_case_gain, 0) / 2
    shares: Array = np.sqrt(PROBE_STEPS * gain / (2 * _STEPS_BETWEEN_CHANGES * price))
    return shares


def band_from(k: int, lengths: tuple[int, ...], shares: list[float], probe_steps: int) -> Band:
    total = min(sum(shares), _MAX_SHARE)
    if total <= 0:
        return Band(k)
    ranked = sorted(zip(shares, lengths, strict=True), reverse=True)
    probes = tuple(length for share, length in ranked if share >= ranked[0][0] / 3)
    return Band(k, probes, round(probe_steps * (1 - total) / total))
