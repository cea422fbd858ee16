"""The gain of recent steps, with its 95% interval.

Plain steps are too rare to time every minute. But once some work is known to take 1.3 plain steps,
each step of it tells what a plain one would take at that moment. So

    gain = the sum of (tokens a request x a plain step's seconds) / the sum of seconds
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np

from drafting.fleet.gain.comparisons import PLAIN, Comparison, Load, Sample, Work
from drafting.plan import band_of
from drafting.student_t import critical_t
from drafting.tuner.kalman import Array

_LEAST_PLAIN_STEPS = 2
_LEAST_GAUGES, _LEAST_COVERED = 0.25, 0.75
_NOISE_DEGREES = 6
"""The scatter among like steps counts as so many comparisons, until their own outweighs it."""
_MOST_DEGREES = 30

Comparisons = Mapping[tuple[Load, Work], Sequence[Comparison]]


class Gain(NamedTuple):
    value: float
    low: float
    high: float


@dataclass
class _Sums:
    steps: int = 0
    tokens: float = 0.0
    seconds: float = 0.0
    work_seconds: float = 0.0


@dataclass
class Period:
    """The sums of some consecutive steps."""

    began: float
    steps: int = 0
    sums: defaultdict[tuple[Load, int], defaultdict[Work | None, _Sums]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(_Sums))
    )
    """By load and band, and then by work. A ratio holds across a load, but a price does not."""

    def add(self, sample: Sample) -> None:
        sums = self.sums[sample.load, band_of(sample.batch)][sample.work]
        self.steps += 1
        sums.steps += 1
        sums.tokens += sample.tokens
        sums.seconds += sample.seconds
        sums.work_seconds += sample.work_seconds


def estimate(periods: Sequence[Period], comparisons: Comparisons) -> Gain | None:
    """None unless most of their time was at loads where work has been compared with plain steps."""
    ratios = {
        key: math.exp(fmean(each.log_ratio for each in made))
        for key, made in comparisons.items()
        if sum(each.plain_steps for each in made) >= _LEAST_PLAIN_STEPS
    }
    plain, actual, everything = np.zeros(len(periods)), np.zeros(len(periods)), 0.0
    reliance = defaultdict[tuple[Load, Work], float](float)
    for n, period in enumerate(periods):
        for (load, _), works in period.sums.items():
            seconds = sum(sums.seconds for sums in works.values())
            everything += seconds
            known = {w: 1.0 if w == PLAIN else ratios.get((load, w)) for w in works if w}
            # What each work's steps amount to in plain steps.
            gauges = {work: ratio * works[work].steps for work, ratio in known.items() if ratio}
            steps = sum(sums.steps for sums in works.values())
            if sum(works[work].steps for work in gauges) < _LEAST_GAUGES * steps:
                continue
            price = sum(works[work].work_seconds for work in gauges) / sum(gauges.values())
            without = price * sum(sums.tokens for sums in works.values())
            plain[n] += without
            actual[n] += seconds
            for work in gauges.keys() - {PLAIN}:
                reliance[load, work] += without * gauges[work] / sum(gauges.values())
    if actual.sum() < _LEAST_COVERED * everything or np.count_nonzero(actual) < 2:
        return None
    shares = {key: seconds / plain.sum() for key, seconds in reliance.items()}
    margin = math.hypot(
        _margin_of_periods(plain[actual > 0], actual[actual > 0]),
        _margin_of_ratios(shares, comparisons),
    )
    value = float(plain.sum() / actual.sum())
    return Gain(value, value * math.exp(-margin), value * math.exp(margin))


def _margin_of_periods(plain: Array, actual: Array) -> float:
    """In the log of the gain, from chance in what was accepted. Steps in a row are alike, so whole
    periods are the samples."""
    errors, count = plain / plain.sum() - actual / actual.sum(), len(plain)
    return critical_t(count - 1) * math.sqrt(errors @ errors * count / (count - 1))


def _margin_of_ratios(shares: Mapping[tuple[Load, Work], float], comparisons: Comparisons) -> float:
    """In the log of the gain, which relies on each ratio by its share."""
    # For each serial: its weight, the error that it shows, and the error expected of it.
    parts = defaultdict[int, Array](lambda: np.zeros(3))
    for key, share in shares.items():
        made = comparisons[key]
        count, mean = len(made), fmean(each.log_ratio for each in made)
        for each in made:
            expected = math.sqrt(each.variance)
            shown = (each.log_ratio - mean) / math.sqrt(1 - 1 / count) if count > 1 else expected
            parts[each.serial] += share / count * np.array([1, shown, expected])
    if not parts:
        return 0.0
    weights, shown, expected = np.transpose(list(parts.values()))
    own = weights.sum() ** 2 / (weights @ weights) - 1
    degrees = own + _NOISE_DEGREES
    variance = (own * (shown @ shown) + _NOISE_DEGREES * (expected @ expected)) / degrees
    # Comparisons that disagree are believed at once, since one of them may hold a stall.
    variance = max(variance, shown @ shown)
    return critical_t(min(round(degrees), _MOST_DEGREES)) * math.sqrt(variance)
