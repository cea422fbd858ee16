"""Learns `Prices` from steps whose drafts have any lengths.

A step's time is a sum of parts. Each is an amount times a price, and the state holds the prices'
logs, which an extended Kalman filter follows.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from drafting.plan import BATCH_GRID
from drafting.prices import TOKEN_GRID, Prices
from drafting.step import Step
from drafting.tuner.kalman import Array, KalmanFilter, rough, smooth
from drafting.tuner.saved_state import RememberedCost
from drafting.tuner.traffic import Traffic

_LOG_TOKENS, _LOG_BATCHES = np.log2(TOKEN_GRID), np.log2(BATCH_GRID)
# The state: the machine's speed, four prices, and two curves. All but the first are relative to it.
_SPEED, _REQUEST, _CONTEXT, _DRAFTED_CONTEXT, _READ = range(5)
_TOKENS = slice(5, 5 + len(TOKEN_GRID))
_PASSES = slice(_TOKENS.stop, _TOKENS.stop + len(BATCH_GRID))
# The parts: those of the target, and then the drafter's passes and its reading of new tokens.
_OF_DRAFTER = np.array([0, 0, 0, 0, 1, 1], dtype=float)

_MEMORY_STEPS = 200_000
_LATEST_STEPS = 12
_NOISE, _NOISE_WITH_PROMPTS, _DRIFT_A_SECOND = 0.1, 0.25, 0.04
_HICCUP_SIGMAS = 3.0
_OPTIMISM_SIGMAS = 0.3
"""A number of tokens that is seldom tried is quoted low, so that it gets tried."""


def _prior() -> tuple[Array, Array]:
    mean, cov = np.zeros(_PASSES.stop), np.zeros((_PASSES.stop, _PASSES.stop))
    mean[:5] = np.log([0.05, 1e-3, 1e-6, 1e-6, 1e-3])
    cov[:5, :5] = np.diag(np.square([4.0, 1.5, 1.5, 2.0, 1.5]))
    rooflines = np.log1p(np.array(TOKEN_GRID) / np.geomspace(4, 1000, 16)[:, None])
    steps = np.interp(_LOG_TOKENS, [5, 6], [0.16, 0.05])
    mean[_TOKENS] = rooflines.mean(axis=0)
    cov[_TOKENS, _TOKENS] = np.cov(rooflines.T) + np.outer(steps, steps) * rough(_LOG_TOKENS, 0.6)
    mean[_PASSES] = np.log(0.08 * (1 + np.array(BATCH_GRID) / 128))
    cov[_PASSES, _PASSES] = 1 + 0.5**2 * smooth(_LOG_BATCHES, 3)
    return mean, cov


def _work(step: Step, regular: bool = False) -> tuple[int, ...]:
    """Requests, drafts, passes, context, prompt tokens, and those that the drafter reads late. A
    regular step has K drafts for each request that the drafter did not fail, from K passes."""
    batch, mix = len(step.accepted), step.mix
    failed = mix.score.tried.count(0) if mix and not mix.padded else 0
    drafts, passes = (batch - failed) * step.k, step.k
    if mix and not regular:
        drafts, passes = mix.slots, mix.passes
    return batch, drafts, passes, step.context_tokens, step.prefill_tokens, step.late_prefill_tokens


def _between(sizes: Array, grid: Array) -> Array:
    """The weights that interpolate on a grid of logs: [size, grid]."""
    place = np.interp(np.log2(np.maximum(sizes, 1)), grid, np.arange(len(grid)))
    return np.asarray(np.maximum(1 - np.abs(place[:, None] - np.arange(len(grid))), 0))


class Pricing:
    def __init__(self) -> None:
        self._filter = KalmanFilter(*_prior(), _MEMORY_STEPS)
        self._usual_tokens = 1.0

    def _parts(self, work: Array) -> Array:
        """Seconds: [step, part]."""
        batch, drafts, passes, context, prompts, late = work.T
        state, tokens = self._filter.mean, batch + drafts + prompts
        prices = np.exp(state[:5])
        parts = (
            np.exp(np.interp(np.log2(np.maximum(tokens, 1)), _LOG_TOKENS, state[_TOKENS])),
            prices[_REQUEST] * batch,
            prices[_CONTEXT] * context,
            prices[_DRAFTED_CONTEXT] * context * (drafts > 0),
            prices[_READ] * (tokens + late) * (passes > 0),
            np.exp(np.interp(np.log2(np.maximum(batch, 1)), _LOG_BATCHES, state[_PASSES])) * passes,
        )
        return np.asarray(prices[_SPEED] * np.stack(parts, axis=1))

    def observe(self, steps: Sequence[Step]) -> None:
        self._filter.age(len(steps))
        steps = [step for step in steps[-4 * _LATEST_STEPS :] if step.measurable][-_LATEST_STEPS:]
        measured: list[tuple[tuple[int, ...], Array, float]] = []
        for step in steps:
            work, drafting = _work(step), step.mix.drafting_seconds if step.mix else None
            if drafting is None:
                measured.append((work, np.ones(6), step.seconds))
            elif drafting < step.seconds:
                measured.append((work, 1 - _OF_DRAFTER, step.seconds - drafting))
                if drafting > 0 and step.mix and step.mix.passes:
                    measured.append((work, _OF_DRAFTER, drafting))
        if measured:
            elapsed = min(sum(step.seconds for step in steps), 2)
            self._filter.cov[_SPEED, _SPEED] += _DRIFT_A_SECOND**2 * elapsed
            self._measure(
                *(np.array(column, dtype=float) for column in zip(*measured, strict=True))
            )
        if decoding := [sum(_work(step)[:2]) for step in steps if len(step.accepted)]:
            self._usual_tokens = float(np.median(decoding))

    def _measure(self, work: Array, included: Array, seconds: Array) -> None:
        parts = self._parts(work) * included
        shares = parts / parts.sum(axis=1, keepdims=True)
        batch, drafts, _, _, prompts, late = work.T
        rows = np.ones((len(work), _PASSES.stop))
        rows[:, _REQUEST : _READ + 1] = shares[:, 1:5]
        rows[:, _TOKENS] = shares[:, :1] * _between(batch + drafts + prompts, _LOG_TOKENS)
        rows[:, _PASSES] = shares[:, 5:] * _between(batch, _LOG_BATCHES)
        noise = np.where((prompts + late > 0) | (included[:, 0] == 0), _NOISE_WITH_PROMPTS, _NOISE)
        bound = _HICCUP_SIGMAS * np.sqrt(((rows @ self._filter.cov) * rows).sum(axis=1) + noise**2)
        surprise = np.log(seconds / parts.sum(axis=1)).clip(-bound, bound)
        self._filter.update(rows, rows @ self._filter.mean + surprise, noise**2)

    def recall(self, costs: Sequence[RememberedCost]) -> None:
        for c in costs:
            work = c.batch_size, c.batch_size * c.k, c.k, c.context_tokens, 0, 0
            self._measure(np.array([work], dtype=float), np.ones((1, 6)), np.array([c.seconds]))

    def as_regular(self, steps: Sequence[Step]) -> list[Step]:
        """Each with the time that it would have taken with K drafts a request, from K passes."""
        steps = list(steps)
        odd = [n for n, step in enumerate(steps) if step.mix and _work(step) != _work(step, True)]
        if odd:
            actual, regular = (
                self._parts(np.array([_work(steps[n], as_k) for n in odd], dtype=float)).sum(axis=1)
                for as_k in (False, True)
            )
            for n, factor in zip(odd, (regular / actual).tolist(), strict=True):
                steps[n] = replace(steps[n], seconds=steps[n].seconds * factor)
        return steps

    def prices(self, traffic: Traffic) -> Prices:
        state, cov = self._filter.mean, self._filter.cov[_TOKENS, _TOKENS]
        usual = _between(np.array([self._usual_tokens]), _LOG_TOKENS)[0]
        doubt = np.sqrt(np.maximum(cov.diagonal() + usual @ cov @ usual - 2 * cov @ usual, 0))
        curve = np.exp(state[_SPEED] + state[_TOKENS] - _OPTIMISM_SIGMAS * doubt)
        work = np.zeros((len(BATCH_GRID), 6))
        work[:, 0], work[:, 1:3], work[:, 3] = traffic.batches, 1, traffic.batches * traffic.context
        parts = self._parts(work)
        columns = (
            np.minimum.accumulate(curve[::-1])[::-1],  # more tokens never cost less
            parts[:, 1:3].sum(axis=1),
            parts[:, 1:4].sum(axis=1),
            parts[:, 4:].sum(axis=1),
        )
        return Prices(*(tuple(column.tolist()) for column in columns))
