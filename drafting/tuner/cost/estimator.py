"""Learns how long a step takes, from its batch size, K, context and prompts."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from drafting.plan import BATCH_GRID, band_of
from drafting.step import Step
from drafting.tuner.cost.linearisation import linearised, log_sum
from drafting.tuner.cost.model import DECODING, PROMPTS, CostModel, context_band
from drafting.tuner.cost.timings import OUTLIER_SIGMAS, Noise, Timing, pool
from drafting.tuner.kalman import Array, Mixture
from drafting.tuner.saved_state import RememberedCost, RememberedPrompts
from drafting.tuner.traffic import Traffic

_MEMORY_STEPS = 1_000_000
_SLOW_STEPS_TO_BELIEVE = 3
_DRIFT_A_SECOND = 0.04
# Restored knowledge counts for at most this much, so that fresh evidence soon outweighs it.
_REMEMBERED_STEPS = 30


class Cost:
    def __init__(self, lengths: Sequence[int]) -> None:
        self._column = {k: column for column, k in enumerate(lengths)}
        self._model = CostModel(lengths)
        self._filter = Mixture(*self._model.guesses(), self._model.prior(), _MEMORY_STEPS)
        self._noise, self._prompt_noise = Noise(), Noise()
        self._previous: Step | None = None
        self._odd: Counter[tuple[int, bool]] = Counter()  # surprising steps in a row
        self._decoding: dict[tuple[int, ...], Timing] = {}  # by band, K and context
        self._prompts: dict[tuple[int, ...], Timing] = {}  # by octave of tokens, and K>0
        self.measured = np.zeros((len(BATCH_GRID), len(lengths)))
        """Steps learned from, by band and K."""

    def observe(self, steps: Sequence[Step]) -> None:
        self._filter.age(len(steps))
        steps = [step for step in steps if step.measurable and step.k in self._column]
        if not steps:
            return
        # A machine speeds up and slows down from second to second, at every K alike. Allowing for
        # that, a K is judged against the steps around it, not those of a quieter minute.
        seconds = min(sum(step.seconds for step in steps), 2)
        self._filter.cov += _DRIFT_A_SECOND**2 * seconds * self._model.drift
        for step in steps:
            if step.timed:
                last, self._previous = self._previous, step
                if last and (last.k, len(last.accepted)) == (step.k, len(step.accepted)):
                    self._noise.add((math.log(step.seconds) - math.log(last.seconds)) / 2**0.5)
        timings = pool(steps, self._noise.level)
        # A lone step may be a hiccup, which shows only against the steps around it.
        for lone in (False, True):
            if group := [timing for timing in timings if (timing.steps == 1) == lone]:
                self._measure(group)

    def _parts(self, timings: Sequence[Timing]) -> tuple[Array, Array]:
        """The log of each part of each timing is `rows @ state + offsets`."""
        _, batch, context, prompts, late, *_ = np.array(timings, dtype=float).T
        column = np.array([self._column[timing.k] for timing in timings])
        # With nothing to decode, the weights are still read once.
        rows = [self._model.decoding_rows(batch, column * (batch > 0), context)]
        rows += [self._model.prompt_rows(prompts, column), self._model.late_prompt_rows(len(late))]
        return np.stack(rows, axis=1), _log(np.stack([np.ones_like(late), prompts, late], axis=1))

    def _measure(self, timings: list[Timing]) -> None:
        rows, offsets = self._parts(timings)
        parts = rows @ self._filter.mean + offsets
        spread = np.sqrt(np.einsum("tpp->tp", self._filter.covariance(rows)).clip(0))
        expected = log_sum(parts)
        low, high = (log_sum(parts + n * OUTLIER_SIGMAS * spread) - expected for n in (-1, 1))
        kept = [
            n
            for n, timing in enumerate(timings)
            if self._believes(timing, timing.log_seconds - expected[n], low[n], high[n])
        ]
        if not kept:
            return
        timings, rows, offsets = [timings[n] for n in kept], rows[kept], offsets[kept]
        values = np.array([timing.log_seconds for timing in timings])
        variances = np.array([self._variance(timing) for timing in timings])
        if any(timing.has_prompts for timing in timings):
            alone = np.array([not timing.batch for timing in timings])
            self._filter.update(*linearised(self._filter, rows, offsets, values, variances, alone))
        else:
            self._filter.update(rows[:, DECODING], values, variances)
        for timing in timings:
            self._count(timing)

    def _variance(self, timing: Timing) -> float:
        noise = self._prompt_noise if timing.has_prompts else self._noise
        return noise.level**2 / timing.steps

    def _believes(self, timing: Timing, surprise: float, low: float, high: float) -> bool:
        """Ignore a hiccup, but make room in the estimate for a lasting change."""
        key, noise = (timing.k, timing.has_prompts), math.sqrt(self._variance(timing))
        if timing.has_prompts and high < 2 * OUTLIER_SIGMAS * noise:
            self._prompt_noise.add(surprise * math.sqrt(timing.steps))
        if abs(surprise) > math.hypot(high if surprise > 0 else low, OUTLIER_SIGMAS * noise):
            self._odd[key] += timing.steps
            # Little speaks against a K's first timings, and each costs a probe.
            untried = not self.measured[band_of(round(timing.batch)), self._column[timing.k]]
            doubtful = surprise > 0 or timing.has_prompts
            if doubtful and self._odd[key] + untried < _SLOW_STEPS_TO_BELIEVE:
                return False
            if untried and not timing.has_prompts:
                self._filter.cov += surprise**2 * self._model.misjudgement(
                    1.0 * (self.measured == 0)
                )
            else:
                self._filter.cov += surprise**2 * self._model.jump(timing.has_prompts)
        self._odd[key] = 0
        return True

    def _count(self, timing: Timing) -> None:
        def add(table: dict[tuple[int, ...], Timing], key: tuple[int, ...]) -> None:
            earlier = table[key].steps if key in table else 0
            table[key] = timing._replace(steps=earlier + timing.steps)

        if timing.batch:
            band = band_of(round(timing.batch))
            self.measured[band, self._column[timing.k]] += timing.steps
            add(self._decoding, (band, timing.k, context_band(timing.context_tokens)))
        if timing.prefill_tokens:
            add(self._prompts, (int(timing.prefill_tokens).bit_length(), timing.k > 0))

    def tried(self, traffic: Traffic) -> Array:
        """Steps learned from at about the present context: [band, K]."""
        tried = np.zeros_like(self.measured)
        contexts = [context_band(batch * traffic.context) for batch in traffic.batches]
        for (band, k, context), timing in self._decoding.items():
            if abs(context - contexts[band]) <= 1:
                tried[band, self._column[k]] += timing.steps
        return tried

    def log_seconds(self, batches: Array, context: float) -> Array:
        """The log of the time to decode, at `context` tokens a request: [batch, K]."""
        return _bounded(self._model.log_decoding(self._filter.mean, batches, batches * context))

    def predict(self, traffic: Traffic, tokens: Array) -> tuple[Array, Array, Array]:
        """The log of a mean step's time, with the prompts that `tokens` a round let in: [band, K].

        Then decoding's share of that time, and the covariance of the logs: [band, K, K].
        """
        batch = np.repeat(traffic.batches, len(tokens))
        column = np.tile(np.arange(len(tokens)), len(traffic.batches))
        rows = self._model.decoding_rows(batch, column, batch * traffic.context)
        total, share = rows @ self._filter.mean, np.ones(len(rows))
        prompts, late, at_once = traffic.prompts_for(batch * tokens[column])
        if prompts.any():
            late_rows = self._model.late_prompt_rows(len(batch))
            stack = np.stack([rows, self._model.prompt_rows(at_once, column), late_rows], axis=1)
            parts = stack @ self._filter.mean + _log(np.stack([share, prompts, late], axis=1))
            total = log_sum(parts)
            shares = np.exp(parts - total[:, None])
            rows, share = np.einsum("tp,tps->ts", shares, stack), shares[:, DECODING]
        shape = len(traffic.batches), len(tokens)
        cov = self._filter.covariance(rows.reshape(*shape, -1))
        return _bounded(total).reshape(shape), share.reshape(shape), cov

    def expect(self, step: Step, k: int) -> tuple[float, float]:
        """The seconds that such a step should take at `k`, and their standard error."""
        counts = len(step.accepted), step.context_tokens, step.prefill_tokens
        timing = Timing(k, *counts, step.late_prefill_tokens, 0, 1)
        rows, offsets = self._parts([timing])
        parts = np.exp(_bounded(rows[0] @ self._filter.mean) + offsets[0])
        variance = parts @ self._filter.covariance(rows[0]) @ parts
        return parts.sum(), math.sqrt(variance + parts.sum() ** 2 * self._variance(timing))

    def prompt_token_seconds(self, tokens: float, k: int) -> float:
        rows = self._model.prompt_rows(np.array([tokens]), np.array([self._column[k]]))
        return math.exp(_bounded(rows @ self._filter.mean)[0])

    def remember(self) -> tuple[list[RememberedCost], list[RememberedPrompts]]:
        timings = [self._decoding[key] for key in sorted(self._decoding)]
        rows = self._parts(timings)[0][:, DECODING] if timings else np.zeros((0, self._model.size))
        logs = _bounded(rows @ self._filter.mean)
        costs = [
            RememberedCost(
                batch_size=round(t.batch),
                k=t.k,
                seconds=math.exp(log),
                steps=t.steps,
                context_tokens=round(t.context_tokens),
            )
            for t, log in zip(timings, logs, strict=True)
        ]
        prompts = [
            RememberedPrompts(
                tokens=math.ceil(t.prefill_tokens),
                k=t.k,
                token_seconds=self.prompt_token_seconds(t.prefill_tokens, t.k),
                steps=t.steps,
            )
            for _, t in sorted(self._prompts.items())
        ]
        return costs, prompts

    def recall(self, costs: list[RememberedCost], prompts: list[RememberedPrompts]) -> None:
        timings = [
            Timing(c.k, c.batch_size, c.context_tokens, 0, 0, math.log(c.seconds), c.steps)
            for c in costs
        ] + [Timing(p.k, 0, 0, p.tokens, 0, math.log(p.token_seconds), p.steps) for p in prompts]
        for timing in timings:
            if timing.k in self._column:
                timing = timing._replace(steps=min(timing.steps, _REMEMBERED_STEPS))
                rows = self._parts([timing])[0][:, DECODING if timing.batch else PROMPTS]
                values = np.array([[timing.log_seconds], [self._variance(timing)]])
                self._filter.update(rows, *values)
                self._count(timing)


def _bounded(log_seconds: Array) -> Array:
    """Timings that contradict each other wildly can extrapolate beyond what a float holds."""
    return log_seconds.clip(-25, 25)


def _log(amounts: Array) -> Array:
    """A part that is absent counts as too small to matter."""
    return np.asarray(np.log(np.maximum(amounts, 1e-30)))
