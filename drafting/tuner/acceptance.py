"""How many tokens a round yields at each K.

The chance that position i is accepted, given that all before it were, is `base[i] + offset[K]`.
The base is shared by every K and wanders from one position to the next, so a position not yet
tried continues its neighbours. The offset is small: a longer block is often accepted a little less.
"""

import math
from collections.abc import Sequence

import numpy as np

from drafting.counts import Counts
from drafting.tuner.kalman import Array, KalmanFilter, rough

_PRIOR_CHANCE = 0.7
_MEMORY_STEPS = 60_000
# A two-sided CUSUM over standardised surprises. Surprises under the slack never add up.
_SLACK, _ALARM = 1.0, 5.0
_COVERAGE_MEMORY_ROUNDS = 1000


class Acceptance:
    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = np.array(lengths)
        self._n = n = max(*lengths, 1)
        position = np.arange(n, dtype=float)
        self._shift = np.zeros((2 * n + 1, 2 * n + 1))  # how a change of workload moves the state
        self._shift[:n, :n] = 1 + 0.25 * rough(position, 6) + 0.02 * np.eye(n)
        prior = 0.22**2 * self._shift
        prior[n:, n:] = 0.03**2 * rough(np.arange(n + 1, dtype=float), 6)
        mean = np.concatenate([np.full(n, _PRIOR_CHANCE), np.zeros(n + 1)])
        self._filter = KalmanFilter(mean, prior, _MEMORY_STEPS)
        # n-gram lookup, grammars and late drafters offer fewer tokens than K asks for.
        self._asked, self._given = np.ones(n), np.ones(n)
        self._runs = {+1: np.zeros(3), -1: np.zeros(3)}  # [CUSUM, excess acceptances, trials]

    def age(self, steps: int) -> None:
        self._filter.age(steps)

    def observe(self, k: int, counts: Counts) -> bool:
        """Learn from rounds at one K. Return whether they show a change of workload."""
        width = min(k, self._n)
        kept = math.exp(-counts.rounds / _COVERAGE_MEMORY_ROUNDS)
        self._asked[:width] = kept * self._asked[:width] + counts.rounds
        self._given[:width] = kept * self._given[:width] + counts.drafted[:width]

        tried = np.flatnonzero(counts.reached[:width])
        if not len(tried):
            return False
        rows = np.zeros((len(tried), len(self._filter.mean)))
        rows[np.arange(len(tried)), tried] = 1
        rows[:, self._n + width] = 1
        trials, wins = counts.reached[tried].astype(float), counts.accepted[tried]
        expected = rows @ self._filter.mean
        bounded = expected.clip(0.1, 0.9)
        noise = bounded * (1 - bounded)

        total = trials @ rows
        spread = math.sqrt(trials @ noise + total @ self._filter.cov @ total)
        shift = self._detect(float(wins.sum() - trials @ expected), spread, float(trials.sum()))
        if shift:
            self._filter.cov += shift**2 * self._shift
        self._filter.update(rows, wins / trials, noise / trials)
        return bool(shift)

    def _detect(self, excess: float, spread: float, trials: float) -> float:
        """The size of a change in the chance of acceptance, once there is one for sure, else 0."""
        for sign, run in self._runs.items():
            run += (sign * excess / spread - _SLACK, excess, trials)
            shift = float(run[1] / run[2]) if run[0] > _ALARM else 0.0
            if shift or run[0] <= 0:
                run[:] = 0
            if shift:
                return shift
        return 0.0

    def chances(self, k: int) -> Array:
        """For each position up to `k`, the chance of acceptance once it is reached."""
        mean = self._filter.mean
        chances: Array = (mean[:k] + mean[self._n + k]).clip(0.002, 0.998)
        return chances

    def first_position(self) -> tuple[float, float]:
        """The chance that the first draft is accepted, and its standard error."""
        return float(self._filter.mean[0].clip(0, 1)), math.sqrt(self._filter.cov[0, 0])

    def coverage(self) -> Array:
        """For each position, the share of rounds in which the drafter delivers when asked."""
        coverage: Array = np.minimum.accumulate(self._given / self._asked)
        return coverage

    def predict(self) -> tuple[Array, Array]:
        """The log of tokens a round for each K on offer, and the covariance of those logs."""
        n, mean = self._n, self._filter.mean
        chance = (mean[None, :n] + mean[n + self._lengths, None]).clip(
            0.002, 0.998
        )  # [K, position]
        within = np.arange(n)[None, :] < self._lengths[:, None]
        survival = chance.cumprod(axis=1) * within * self.coverage()
        tokens = 1 + survival.sum(axis=1)
        slope = np.zeros((len(tokens), len(mean)))  # d log(tokens) / d state
        slope[:, :n] = survival[:, ::-1].cumsum(axis=1)[:, ::-1] / chance / tokens[:, None]
        slope[np.arange(len(tokens)), n + self._lengths] = slope[:, :n].sum(axis=1)
        return np.log(tokens), slope @ self._filter.cov @ slope.T
