"""Picks, for each batch size, the K with the most expected tokens a second."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

from drafting.acceptance import Acceptance
from drafting.belief import Array
from drafting.cost import Cost
from drafting.counts import Counts, count_by_k
from drafting.insight import Decision, Insight, Prediction, Watch
from drafting.memory import Memory, RememberedAcceptance, RememberedCost
from drafting.plan import BATCH_GRID, PROBE_STEPS, Plan, band_of
from drafting.probing import band_from, probe_shares, watch_share
from drafting.step import MAX_K, Step

# A challenger must be this much faster, plus as much again while the lead is in doubt.
_SWITCH_MARGIN = 0.005
# Restored knowledge counts for at most this much, so that fresh evidence soon outweighs it.
_REMEMBERED_STEPS, _REMEMBERED_ROUNDS = 30, 500


class Tuner:
    """Learns acceptance and step cost from steps, and turns them into plans.

    It is deterministic, and its only clock is the number of steps that it has been given.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        max_time_per_token_ms: float | None = None,
        *,
        probe_steps: int = PROBE_STEPS,
    ) -> None:
        if not len(lengths) or any(k != int(k) or not 0 <= k <= MAX_K for k in lengths):
            raise ValueError(f"lengths is {lengths!r}; list whole numbers from 0 to {MAX_K}")
        if max_time_per_token_ms is not None and not max_time_per_token_ms > 0:
            raise ValueError(f"max_time_per_token_ms is {max_time_per_token_ms}; make it positive")
        self.lengths = tuple(sorted({int(k) for k in lengths}))
        self._probe_steps = probe_steps
        self._limit_ms = max_time_per_token_ms
        self._acceptance = Acceptance(self.lengths)
        self._cost = Cost(self.lengths)
        self._watch = Watch()
        self._batches = np.array(BATCH_GRID, dtype=float)  # the latest size seen in each band
        self._batch = 1
        self._steps = self._since_probe = 0
        self._rounds = dict.fromkeys(self.lengths, 0)
        self._timed_share = 1.0
        self._changed_at = -math.inf
        self._best = self._log_rates(self._batches).argmax(axis=1)  # [band], a column of lengths
        self._decisions: deque[Decision] = deque(maxlen=20)
        self._in_use: tuple[int, int] | None = None  # (band, K) at the last plan
        self._max_batch_size: int | None = None
        self._limit_is_met = True

    def observe(self, steps: Iterable[Step]) -> None:
        steps = [step for step in steps if len(step.accepted)]
        counts = count_by_k(steps)
        if not steps:
            return
        self._steps += len(steps)
        self._acceptance.age(len(steps))
        self._cost.age(steps)
        for k, group in counts.items():
            if self._acceptance.observe(k, group):
                self._changed_at = self._steps
            if k in self._rounds:
                self._rounds[k] += group.rounds
        self._cost.observe(steps)

        best = [self.lengths[column] for column in self._best]
        for step in steps:
            self._batch = len(step.accepted)
            band = band_of(self._batch)
            self._batches[band] = self._batch
            self._since_probe = self._since_probe + 1 if step.k == best[band] else 0
            self._timed_share += 0.02 * ((not step.prefill_tokens) - self._timed_share)
        idle = {best[band] for band, _ in self._cost.measured} == {0}
        self._watch.update(len(steps), *self._acceptance.first_position(), never_pays=idle)

    def plan(self) -> Plan:
        log_tokens, token_cov = self._acceptance.predict()
        log_seconds = self._cost.log_seconds(self._batches)  # [band, K]
        log_rate = log_tokens - log_seconds  # of one request
        cov = self._cost.covariance(self._batches) + token_cov

        band, top = np.arange(len(BATCH_GRID)), log_rate.argmax(axis=1)
        lead = log_rate[band, top] - log_rate[band, self._best]
        margin = _SWITCH_MARGIN + np.minimum(_doubt(cov, self._best)[band, top], _SWITCH_MARGIN)
        self._best = np.where(lead > margin, top, self._best)

        gap = log_rate - log_rate[band, self._best, None]
        extra_cost = np.exp(log_seconds - log_seconds[band, self._best, None])
        shares = probe_shares(gap, _doubt(cov, self._best), extra_cost)
        if self.lengths[0] == 0 and len(self.lengths) > 1:
            best_case = ((np.array(self.lengths) + 1) / extra_cost).max(axis=1) - 1
            price = np.maximum(-np.expm1(gap[:, 1]) * extra_cost[:, 1], 0.05)
            shares[:, 1] += (self._best == 0) * watch_share(np.minimum(best_case, 1), price)
        shares[band, self._best] = 0
        # A probe that shares its step with a prompt teaches nothing about cost.
        shares *= max(self._timed_share, 0.1)

        self._limit_batch_size()
        self._note_decision()
        bands = tuple(
            band_from(self.lengths[column], self.lengths, row, self._probe_steps)
            for column, row in zip(self._best, shares.tolist(), strict=True)
        )
        return Plan(bands, self._max_batch_size, self._since_probe, self._probe_steps)

    def _log_rates(self, batches: Array) -> Array:
        """The log of one request's tokens a second: [batch, K]."""
        return self._acceptance.predict()[0] - self._cost.log_seconds(batches)

    def _limit_batch_size(self) -> None:
        """At one batch size the fastest K also has the least time per token, so the only way left
        to meet a limit on that time is a smaller batch."""
        if self._limit_ms is None or not self._cost.measured:
            return
        sizes = np.arange(1, BATCH_GRID[-1] + 1, dtype=np.float64)
        token_ms = 1000 * np.exp(-self._log_rates(sizes).max(axis=1))
        self._limit_is_met = bool(token_ms.min() <= self._limit_ms)
        # Out of reach, take the largest batch that is as good as the quickest.
        within = token_ms <= (self._limit_ms if self._limit_is_met else 1.02 * token_ms.min())
        largest = int(sizes[within][-1])
        self._max_batch_size = largest if largest < len(sizes) else None

    def _note_decision(self) -> None:
        band = band_of(self._batch)
        k = self.lengths[self._best[band]]
        previous, self._in_use = self._in_use, (band, k)
        if previous is None or previous[1] == k:
            return
        if self._steps - self._changed_at < 100:
            cause = "acceptance changed"
        else:
            cause = "the load changed" if previous[0] != band else "new measurements"
        rates = {p.k: p.tokens_per_second for p in self._predictions()}
        reason = (
            f"{cause}: at batch {self._batch}, K={k} should give {rates[k]:,.1f} tok/s against "
            f"{rates[previous[1]]:,.1f} at K={previous[1]}, with "
            f"{self._acceptance.first_position()[0]:.0%} of first drafts accepted"
        )
        self._decisions.append(Decision(self._steps, self._batch, previous[1], k, reason))

    def _predictions(self) -> list[Prediction]:
        tokens = np.exp(self._acceptance.predict()[0]).tolist()
        seconds = np.exp(self._cost.log_seconds(np.array([float(self._batch)]))[0]).tolist()
        return [
            Prediction(k, length, 1000 * time, self._batch * length / time)
            for k, length, time in zip(self.lengths, tokens, seconds, strict=True)
        ]

    def warnings(self) -> list[str]:
        warnings = self._watch.warnings()
        if not self._limit_is_met:
            warnings.append(
                f"No K or batch size meets max_time_per_token_ms={self._limit_ms:g}; "
                "serving as close to it as possible. Raise the limit or use faster hardware."
            )
        return warnings

    def explain(self) -> Insight:
        """What the tuner believes at the latest batch size, and why it last changed K."""
        return Insight(
            steps=self._steps,
            batch_size=self._batch,
            k=self.lengths[self._best[band_of(self._batch)]],
            max_batch_size=self._max_batch_size,
            acceptance_by_position=self._acceptance.chances(self.lengths[-1]).cumprod().tolist(),
            predictions=self._predictions() if self._cost.measured else [],
            decisions=list(self._decisions),
            warnings=self.warnings(),
        )

    def remember(self) -> Memory:
        """What has been learned, as plain measurements that do not depend on this model."""
        seconds = np.exp(self._cost.log_seconds(self._batches))
        return Memory(
            acceptance=[
                RememberedAcceptance(rounds=rounds, chances=self._acceptance.chances(k).tolist())
                for k, rounds in self._rounds.items()
                if k and rounds
            ],
            coverage=self._acceptance.coverage().tolist(),
            costs=[
                RememberedCost(
                    batch_size=int(self._batches[band]),
                    k=k,
                    seconds=seconds[band, self.lengths.index(k)],
                    steps=steps,
                )
                for (band, k), steps in sorted(self._cost.measured.items())
            ],
        )

    def recall(self, memory: Memory) -> None:
        """Take in what another tuner remembered, even one with other K values on offer."""
        for entry in memory.acceptance:
            k, rounds = len(entry.chances), min(entry.rounds, _REMEMBERED_ROUNDS)
            coverage = np.array((memory.coverage + [1.0] * k)[:k])
            survival = np.cumprod([1.0, *entry.chances])
            # Whole rounds only, and late positions of a weak drafter round to none.
            drafted, reached, accepted = (
                np.rint(rounds * coverage * share).astype(np.int64)
                for share in (1.0, survival[:-1], survival[1:])
            )
            self._acceptance.observe(k, Counts(0, rounds, drafted, reached, accepted))
            if k in self._rounds:
                self._rounds[k] += rounds
        for cost in sorted(memory.costs, key=lambda cost: -cost.steps):
            if cost.k in self.lengths:
                steps = min(cost.steps, _REMEMBERED_STEPS)
                self._cost.measure(cost.batch_size, cost.k, math.log(cost.seconds), steps)
                self._batches[band_of(cost.batch_size)] = cost.batch_size
        self._best = self._log_rates(self._batches).argmax(axis=1)


def _doubt(cov: Array, chosen: np.typing.NDArray[np.intp]) -> Array:
    """The standard error of each K's log rate less the chosen one's: [band, K]."""
    band = np.arange(len(cov))
    variance = np.einsum("bkk->bk", cov)
    difference = variance + variance[band, chosen, None] - 2 * cov[band, chosen]
    doubt: Array = np.sqrt(np.maximum(difference, 0))
    return doubt
