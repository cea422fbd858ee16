"""Keeps the evidence of the gain on one kind of hardware, for as long as it is fresh."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from drafting.fleet.gain.comparisons import Comparison, Load, Sample, Work, compare
from drafting.fleet.gain.estimate import Gain, Period, estimate

_RUN_STEPS, _RUN_SECONDS = 32, 30.0
_PERIOD_STEPS, _PERIOD_SECONDS = 24, 5.0
_LEAST_PERIODS, _PERIODS = 4, 12
_COMPARISONS = 24
TRAFFIC_SECONDS = 600.0
# The tuner's probes can be hours apart on a CPU. Under a fixed K none is coming.
TUNED_SECONDS, FIXED_SECONDS = 6 * 3600.0, 900.0
_WIDEST = 2.0
"""Of the interval's high end over its low end."""

Lack = Literal["traffic", "comparisons", "precision"]


@dataclass
class _Run:
    """One replica's latest steps, which are compared only with each other."""

    began: float
    samples: list[Sample] = field(default_factory=list)


class Meter:
    """What work costs holds under any K. What is drafted and accepted does not, so the periods
    under each pin, and those under the tuner, are kept apart."""

    def __init__(self) -> None:
        self._runs: dict[str, _Run] = {}
        self._serials = count()
        self._comparisons = defaultdict[tuple[Load, Work], deque[Comparison]](
            lambda: deque(maxlen=_COMPARISONS)
        )
        self._periods = defaultdict[int | None, deque[Period]](lambda: deque(maxlen=_PERIODS + 1))

    def time(self, replica: str, samples: Iterable[Sample], now: float) -> None:
        if replica in self._runs and now - self._runs[replica].began > _RUN_SECONDS:
            self._end_run(replica)
        for sample in samples:
            if replica not in self._runs:
                self._runs[replica] = _Run(now)
            (run := self._runs[replica].samples).append(sample)
            if len(run) == _RUN_STEPS:
                self._end_run(replica)

    def _end_run(self, replica: str) -> None:
        run = self._runs.pop(replica)
        for load, work, comparison in compare(run.samples, next(self._serials), run.began):
            self._comparisons[load, work].append(comparison)

    def count(self, samples: Iterable[Sample], fixed_k: int | None, now: float) -> None:
        periods = self._periods[fixed_k]
        age = now - periods[-1].began if periods else TRAFFIC_SECONDS
        if age >= TRAFFIC_SECONDS or (age >= _PERIOD_SECONDS and _is_full(periods[-1])):
            periods.append(Period(now))
        for sample in samples:
            periods[-1].add(sample)

    def read(self, fixed_k: int | None, now: float) -> Gain | Lack:
        for replica in [name for name, run in self._runs.items() if now - run.began > _RUN_SECONDS]:
            self._end_run(replica)
        fresh = (p for p in self._periods[fixed_k] if now - p.began < TRAFFIC_SECONDS)
        periods = list(filter(_is_full, fresh))[-_PERIODS:]
        if len(periods) < _LEAST_PERIODS:
            return "traffic"
        since = now - (TUNED_SECONDS if fixed_k is None else FIXED_SECONDS)
        comparisons = {
            key: [each for each in made if each.at > since]
            for key, made in self._comparisons.items()
        }
        if not (gain := estimate(periods, comparisons)):
            return "comparisons"
        return gain if gain.high <= _WIDEST * gain.low else "precision"


def _is_full(period: Period) -> bool:
    return period.steps >= _PERIOD_STEPS
