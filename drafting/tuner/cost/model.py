"""The form of a step's time, and what is believed about it before any step is seen.

A step's time is the sum of three parts, and the log of each is linear in the state:

- decoding: a cell of a grid of batch sizes and K values, plus one of a grid of contexts and K;
- its prompt tokens, each at a price that may bend with their number and be higher at K>0;
- the drafter's pass over the previous step's prompts, where scheduling is asynchronous.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from drafting.plan import BATCH_GRID
from drafting.tuner.kalman import Array, rough, smooth

Index = NDArray[np.intp]
DECODING, PROMPTS, LATE_PROMPTS = range(3)

_LOG_BATCHES = np.log2(np.array(BATCH_GRID, dtype=float))
_LOG_CONTEXTS = np.linspace(12, 25.5, 10)  # of the whole batch; below the first, context is free
_USUAL_PROMPT_TOKENS = 512
# The last numbers of the state, all logs.
_PRICE, _BEND, _DRAFTER_SURCHARGE, _DRAFTER_SHARE = range(-4, 0)

# Rival rooflines, in units of the time to read the target's weights, each with its prior weight.
_TOKENS_PER_READ = {4 * 2 ** (n / 1.5): 1.0 for n in range(14)}
_DRAFTER_PASS = {0.02: 1.0, 0.07: 2.0, 0.15: 1.0, 0.4: 0.3, 1.2: 0.1}
_OVERLAP = {1.0: 1.0, 2.5: 1.0}  # reading and arithmetic add up, or the longer hides the other
_SLOWDOWN_AT_ANY_K = {1.0: 1.0, 1.5: 0.3, 2.2: 0.25, 3.2: 0.2}


class CostModel:
    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = np.array(lengths, dtype=float)
        self._cells = len(BATCH_GRID) * len(lengths)
        self.size = self._cells + len(_LOG_CONTEXTS) * len(lengths) + 4
        self._k = np.tile(self._lengths, len(BATCH_GRID))  # [cell]
        self._log_batch = np.repeat(_LOG_BATCHES, len(lengths))
        self._tokens = 2**self._log_batch * (self._k + 1)
        self._nearby = rough(self._log_batch, 6)
        self._same_k = self._nearby * (self._k[:, None] == self._k[None, :])
        speed: Array = np.zeros(self.size)
        speed[: self._cells] = speed[_PRICE] = 1
        self.drift: Array = speed[:, None] * speed
        """How the state moves when the whole machine speeds up or slows down."""

    def guesses(self) -> tuple[Array, Array]:
        """The state under each rival roofline, and the weight of each."""
        choices = _TOKENS_PER_READ, _DRAFTER_PASS, _OVERLAP, _SLOWDOWN_AT_ANY_K
        per_read, drafter, overlap, slowdown = np.array(list(product(*choices))).T[:, :, None]
        target = (1 + (self._tokens / per_read) ** overlap) ** (1 / overlap)
        seconds = 0.02 * (target + drafter * self._k) * slowdown ** (self._k > 0)
        means = np.zeros((len(seconds), self.size))
        means[:, : self._cells] = np.log(seconds)
        means[:, _PRICE] = np.log(0.02 / per_read[:, 0])
        means[:, _DRAFTER_SURCHARGE], means[:, _DRAFTER_SHARE] = 0.05, np.log(0.05)
        return means, np.array(list(product(*(c.values() for c in choices)))).prod(axis=1)

    def prior(self) -> Array:
        """How the truth may differ from a roofline."""
        k, log_batch = self._k, self._log_batch
        growth, drafts = np.log(k + 1), (k > 0).astype(float)
        prior = 4.0**2 * self.drift
        prior[: self._cells, : self._cells] += (
            0.2**2 * smooth(log_batch, 3)  # load, whatever K is
            + 0.15**2 * smooth(np.log2(self._tokens), 2)  # tokens verified, however divided
            + 0.08**2 * np.outer(growth, growth) * smooth(log_batch, 4)  # drafting further
            + 0.1**2 * np.outer(drafts, drafts) * self._nearby  # drafting at all
            + 0.06**2 * rough(k, 4) * self._nearby  # steps in K
            + 0.06**2 * self._same_k  # dips at one K
            + 0.02**2 * np.eye(len(k))
        )
        prior[self._cells : _PRICE, self._cells : _PRICE] = self._context_prior()
        prior[_PRICE:, _PRICE:] += np.diag(np.square([1.0, 0.1, 0.04, 1.0]))
        return prior

    def _context_prior(self) -> Array:
        """From one context to the next the time rises by an unknown amount, which differs most
        between K=0 and the rest: they often run different attention kernels."""
        rise = np.interp(_LOG_CONTEXTS, [12, 13.5, 16.5], [0, 0.15, 0.4])
        rises = np.outer(rise, rise) * rough(_LOG_CONTEXTS, 5)
        k = self._lengths
        growth, drafts = np.log(k + 1), (k > 0).astype(float)
        among_k = (
            0.4
            + 0.6 * np.outer(drafts, drafts)
            + 0.15**2 * np.outer(growth, growth)
            + 0.05**2 * np.eye(len(k))
        )
        return np.asarray(np.kron(rises.cumsum(axis=0).cumsum(axis=1), among_k))

    def jump(self, prompts: bool) -> Array:
        """How a sudden change moves the state: it may hit every K, or only what showed it."""
        jump = 0.5 * self.drift
        jump[: self._cells, : self._cells] += 0.5 * self._same_k
        jump[_PRICE, _PRICE] += prompts
        return jump

    def misjudgement(self, untimed: Array) -> Array:
        """How the state moves when a first timing surprises: that is no news of the timed cells."""
        moves = self._same_k * np.outer(untimed, untimed)  # [band, K] flattens to [cell]
        return np.pad(moves, (0, self.size - self._cells))

    def decoding_rows(self, batch: Array, column: Index, context_tokens: Array) -> Array:
        """What gives the log of the time to decode: [step, state]."""
        rows, step = np.zeros((len(batch), self.size)), np.arange(len(batch))
        for cell, weight in self._corners(batch, context_tokens):
            rows[step, cell + column] = weight
        return rows

    def log_decoding(self, state: Array, batch: Array, context_tokens: Array) -> Array:
        """The log of the time to decode: [batch, K]."""
        columns = np.arange(len(self._lengths))
        corners = self._corners(batch, context_tokens)
        return np.asarray(sum(w[:, None] * state[cell[:, None] + columns] for cell, w in corners))

    def _corners(self, batch: Array, context_tokens: Array) -> Iterator[tuple[Index, Array]]:
        """On each grid, the first cell of the sizes just below and above, with their weights."""
        grids = (0, batch, _LOG_BATCHES), (self._cells, context_tokens, _LOG_CONTEXTS)
        for start, sizes, grid in grids:
            position = np.interp(np.log2(np.maximum(sizes, 1)), grid, np.arange(len(grid)))
            lower = np.minimum(position.astype(np.intp), len(grid) - 2)
            yield start + lower * len(self._lengths), 1 - (position - lower)
            yield start + (lower + 1) * len(self._lengths), position - lower

    def prompt_rows(self, tokens: Array, column: Index) -> Array:
        """What gives the log of one prompt token's time, among `tokens` in all: [step, state]."""
        rows = np.zeros((len(tokens), self.size))
        rows[:, _PRICE] = 1
        rows[:, _BEND] = np.log(np.maximum(tokens, 8) / _USUAL_PROMPT_TOKENS)
        rows[:, _DRAFTER_SURCHARGE] = self._lengths[column] > 0
        return rows

    def late_prompt_rows(self, steps: int) -> Array:
        rows = np.zeros((steps, self.size))
        rows[:, [_PRICE, _DRAFTER_SHARE]] = 1
        return rows


def context_band(context_tokens: float) -> int:
    """The index of the nearest context on the grid."""
    return round(max(0, max(int(context_tokens), 1).bit_length() - 12.5) / 1.5)
