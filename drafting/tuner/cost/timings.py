"""Pools like steps into timings, and estimates how noisy a step's time is."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, median_low
from typing import NamedTuple

from drafting.plan import band_of
from drafting.step import Step
from drafting.tuner.cost.model import context_band

OUTLIER_SIGMAS = 3.5
_MIN_NOISE = 0.04


class Timing(NamedTuple):
    """The mean of several like steps."""

    k: int
    batch: float
    context_tokens: float
    prefill_tokens: float
    late_prefill_tokens: float
    log_seconds: float
    steps: int

    @property
    def has_prompts(self) -> bool:
        return self.prefill_tokens + self.late_prefill_tokens > 0


class Noise:
    """The standard deviation of the log of a step's time."""

    def __init__(self) -> None:
        self.level = 0.1
        self._samples = 5

    def add(self, error: float) -> None:
        # The mean size of a Gaussian error is 0.8 standard deviations.
        sample = min(abs(error) / 0.8, 3 * self.level)
        self._samples = min(self._samples + 1, 50)
        self.level = max(_MIN_NOISE, self.level + (sample - self.level) / self._samples)


def pool(steps: Iterable[Step], noise: float) -> list[Timing]:
    groups: defaultdict[tuple[int, ...], list[Step]] = defaultdict(list)
    for step in steps:
        # The bit length of a square counts half octaves.
        prompts = (
            int(step.prefill_tokens**2).bit_length(),
            int(step.late_prefill_tokens).bit_length() // 2 + bool(step.late_prefill_tokens),
        )
        batch = band_of(len(step.accepted)) if len(step.accepted) else -1
        groups[step.k, batch, context_band(step.context_tokens), *prompts].append(step)
    return [_mean(group, noise) for group in groups.values()]


def _mean(group: list[Step], noise: float) -> Timing:
    # The lower median, since a hiccup only ever makes a step slower.
    slack = OUTLIER_SIGMAS * noise + (0 if group[0].timed else math.log(2) / 2)
    ceiling = median_low(step.seconds for step in group) * math.exp(slack)
    kept = [step for step in group if step.seconds <= ceiling]
    return Timing(
        kept[0].k,
        fmean([len(step.accepted) for step in kept]),
        fmean([step.context_tokens for step in kept]),
        fmean([step.prefill_tokens for step in kept]),
        fmean([step.late_prefill_tokens for step in kept]),
        fmean([math.log(step.seconds) for step in kept]),
        len(kept),
    )
