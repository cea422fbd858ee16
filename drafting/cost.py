"""How long a step takes, by batch size and K.

The state is the log of the step time on a grid of batch sizes and K values; a batch between two
grid sizes is interpolated. Nearby cells are correlated, so one measurement informs its neighbours,
but every K and every cell also has a term of its own, so steps and dips are learned as they are.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, median_low

import numpy as np

from drafting.belief import Array, Belief, rough, smooth
from drafting.plan import BATCH_GRID, band_of
from drafting.step import Step

_LOG_GRID = np.log2(np.array(BATCH_GRID, dtype=float))
_MEMORY_STEPS = 1_000_000
_OUTLIER_SIGMAS = 3.5
_SLOW_STEPS_TO_BELIEVE = 3
_MIN_NOISE = 0.04
_DRIFT_A_SECOND = 0.04


class Cost:
    def __init__(self, lengths: Sequence[int]) -> None:
        self._column = {k: column for column, k in enumerate(lengths)}
        k = np.tile(np.array(lengths, dtype=float), len(BATCH_GRID))  # [cell]
        log_batch = np.repeat(_LOG_GRID, len(lengths))
        tokens = 2**log_batch * (k + 1)
        same_k = k[:, None] == k[None, :]
        nearby = rough(log_batch, 6)
        growth, drafts = np.log(k + 1), (k > 0).astype(float)
        cells = (
            4.0**2  # the hardware's speed
            + 0.7**2 * smooth(log_batch, 3)  # load, whatever K is
            + 0.5**2 * smooth(np.log2(tokens), 2.5)  # tokens verified, however they are divided
            + 0.25**2 * np.outer(growth, growth) * smooth(log_batch, 4)  # drafting further
            + 0.2**2 * np.outer(drafts, drafts) * nearby  # drafting at all
            + 0.08**2 * rough(k, 4) * nearby  # steps in K
            + 0.08**2 * same_k * nearby  # dips at one K
            + 0.02**2 * np.eye(len(k))
        )
        # The last number of the state is the effect of long contexts.
        prior = np.pad(cells, (0, 1))
        prior[-1, -1] = 0.3**2
        # A first guess: reading the weights, plus drafting, plus arithmetic on each token.
        guess = np.log(0.02 * (1 + 0.08 * k + tokens / 128))
        self._belief = Belief(np.append(guess, 0.1), prior, _MEMORY_STEPS)
        # How a sudden change moves the state: it may hit every K, or only the one that showed it.
        self._jump = np.pad(0.5 + 0.5 * same_k * nearby, (0, 1))
        self._noise = 0.1
        self._context = 0.0
        self._previous: tuple[int, int, float] | None = None
        self._slow: Counter[int] = Counter()
        self.measured: Counter[tuple[int, int]] = Counter()
        """Timed steps seen, by band and K."""

    def age(self, steps: Sequence[Step]) -> None:
        self._belief.age(len(steps))
        # A machine speeds up and slows down from second to second, at every K alike. Allowing for
        # that, a K is judged against the steps around it, not those of a quieter minute.
        seconds = sum(step.seconds for step in steps if step.timed)
        self._belief.cov[:-1, :-1] += _DRIFT_A_SECOND**2 * min(seconds, 60)

    def observe(self, steps: Iterable[Step]) -> None:
        groups: defaultdict[tuple[int, int], list[Step]] = defaultdict(list)
        for step in steps:
            if step.timed and step.k in self._column:
                groups[band_of(len(step.accepted)), step.k].append(step)
                self._track_noise(step)
        for (_, k), group in groups.items():
            logs = [math.log(step.seconds) for step in group]
            # The lower median, since a hiccup only ever makes a step slower.
            ceiling = median_low(logs) + _OUTLIER_SIGMAS * self._noise
            kept = [step for step, log in zip(group, logs, strict=True) if log <= ceiling]
            batch = fmean(len(step.accepted) for step in kept)
            self._context = math.log1p(fmean(s.context_tokens for s in kept) / batch / 1024)
            self.measure(batch, k, fmean(log for log in logs if log <= ceiling), len(kept))

    def _track_noise(self, step: Step) -> None:
        """Estimate the spread of log times from like steps in a row."""
        current = (step.k, len(step.accepted), math.log(step.seconds))
        if self._previous and self._previous[:2] == current[:2]:
            # For Gaussian noise, two draws are 1.13 standard deviations apart on average.
            sample = min(abs(current[2] - self._previous[2]) / 1.13, 3 * self._noise)
            self._noise = max(_MIN_NOISE, self._noise + 0.02 * (sample - self._noise))
        self._previous = current

    def measure(self, batch: float, k: int, log_seconds: float, steps: int) -> None:
        """Take in the mean of the log times of several steps."""
        (lower,), (weight,) = _interpolation(np.array([batch], dtype=float))
        row = np.zeros(len(self._belief.mean))
        cell = lower * len(self._column) + self._column[k]
        row[[cell, cell + len(self._column), -1]] = 1 - weight, weight, self._context
        variance = self._noise**2 / steps
        surprise = log_seconds - row @ self._belief.mean
        if surprise**2 > _OUTLIER_SIGMAS**2 * (variance + row @ self._belief.cov @ row):
            self._slow[k] += steps
            if surprise > 0 and self._slow[k] < _SLOW_STEPS_TO_BELIEVE:
                return
            self._belief.cov += surprise**2 * self._jump
        self._slow[k] = 0
        self._belief.update(row[None], np.array([log_seconds]), np.array([variance]))
        self.measured[band_of(round(batch)), k] += steps

    def log_seconds(self, batches: Array) -> Array:
        """The log of the step time: [batch, K]."""
        lower, weight = _interpolation(batches)
        grid = self._belief.mean[:-1].reshape(len(BATCH_GRID), -1)
        between: Array = grid[lower] + weight[:, None] * (grid[lower + 1] - grid[lower])
        return between + float(self._belief.mean[-1]) * self._context

    def covariance(self, batches: Array) -> Array:
        """The covariance of those logs among the K values of each batch: [batch, K, K]."""
        lower, weight = _interpolation(batches)
        shape = (len(BATCH_GRID), len(self._column))
        cov = self._belief.cov[:-1, :-1].reshape(*shape, *shape)
        ends = ((lower, 1 - weight), (lower + 1, weight))
        terms = [(u * v)[:, None, None] * cov[i, :, j, :] for i, u in ends for j, v in ends]
        total: Array = np.sum(terms, axis=0)
        return total


def _interpolation(batches: Array) -> tuple[np.typing.NDArray[np.int64], Array]:
    """For each batch size, the grid index below it and the weight of the one above."""
    position = np.interp(np.log2(batches), _LOG_GRID, np.arange(len(BATCH_GRID)))
    lower = np.minimum(position.astype(np.int64), len(BATCH_GRID) - 2)
    return lower, position - lower
