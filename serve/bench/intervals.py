"""Geometric means with 95% intervals: Student's t on the logarithms."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from statistics import fmean

from drafting.student_t import critical_t as critical_t


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None
    """None if nothing was measured twice."""
    count: int

    def text(self, figure: str = "{:.2f}", unit: str = "x", sample: str = "pair") -> str:
        value = figure.format(self.value) + unit
        if not self.interval:
            few = f"one {sample}" if self.count == 1 else f"one {sample} of each phase"
            return f"{value} ({few}, so no interval)"
        low, high = map(figure.format, self.interval)
        return f"{value} ({low} to {high}, {self.count} {sample}s)"


def estimate(samples: Iterable[tuple[Hashable, float]]) -> Estimate:
    """Each sample comes with what it measured, such as a workload. Those weigh the same.

    They differ by design, so only the scatter among the repeats of each counts as noise.
    """
    strata = defaultdict(list)
    for measured, sample in samples:
        strata[measured].append(math.log(sample))
    logs = list(strata.values())
    means, count = list(map(fmean, logs)), sum(map(len, logs))
    mean, degrees = fmean(means), count - len(logs)
    if not degrees:
        return Estimate(math.exp(mean), None, count)
    variance = sum((x - m) ** 2 for xs, m in zip(logs, means, strict=True) for x in xs) / degrees
    margin = critical_t(degrees) * math.sqrt(variance * sum(1 / len(xs) for xs in logs)) / len(logs)
    return Estimate(math.exp(mean), (math.exp(mean - margin), math.exp(mean + margin)), count)
