"""Picks, for each batch size, the K with the most expected tokens a second."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from drafting.counts import Counts, count_by_k, count_drafter_by_k
from drafting.plan import BATCH_GRID, PROBE_STEPS, Plan, band_of
from drafting.step import MAX_K, Step
from drafting.tuner.acceptance import Acceptance
from drafting.tuner.cost.catch_up import CatchUp
from drafting.tuner.cost.estimator import Cost
from drafting.tuner.cost.model import Index
from drafting.tuner.cost.pricing import Pricing
from drafting.tuner.decisions import Decisions
from drafting.tuner.explanation import Explanation, Prediction, Watch
from drafting.tuner.kalman import Array
from drafting.tuner.probing import Schedule, probe_shares, watch_share, within_catch_up_budget
from drafting.tuner.reach import Reach
from drafting.tuner.saved_state import Memory, RememberedAcceptance
from drafting.tuner.traffic import Traffic

_BANDS = np.arange(len(BATCH_GRID))
# A challenger must be this much faster, plus as much again while the lead is in doubt.
_SWITCH_MARGIN = 0.005
# Restored knowledge counts for at most this much, so that fresh evidence soon outweighs it.
_REMEMBERED_ROUNDS = 500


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
        priced: bool = False,
        has_drafter: bool = True,
    ) -> None:
        """The plans of a `priced` tuner carry prices. Without a drafter, K only caps copies."""
        if not len(lengths) or any(k != int(k) or not 0 <= k <= MAX_K for k in lengths):
            raise ValueError(f"lengths is {lengths!r}; list whole numbers from 0 to {MAX_K}")
        if max_time_per_token_ms is not None and not max_time_per_token_ms > 0:
            raise ValueError(f"max_time_per_token_ms is {max_time_per_token_ms}; make it positive")
        self.lengths = tuple(sorted({int(k) for k in lengths}))
        self._probe_steps = probe_steps
        self._limit_ms = max_time_per_token_ms
        self._acceptance = Acceptance(self.lengths)
        self._cost = Cost(self.lengths)
        self._catch_up = CatchUp(self.lengths, self._cost)
        self._pricing, self._has_drafter = Pricing() if priced else None, has_drafter
        self._traffic = Traffic()
        self._schedule = Schedule(self.lengths, probe_steps)
        self._decisions = Decisions()
        self._watch = Watch()
        self._steps = 0
        self._rounds = dict.fromkeys(self.lengths, 0)
        self._reach = Reach(self.lengths, {})
        # For each band, a column of lengths: the fastest, and the one in the plan.
        self._best = self._chosen = self._log_rates(self._traffic.batches).argmax(axis=1)
        self._max_batch_size: int | None = None
        self._limit_is_met = True

    def keep_within(self, reach: Mapping[int, int]) -> None:
        """Offer each of these K values only up to its batch size."""
        self._reach = Reach(self.lengths, reach)

    def observe(self, steps: Iterable[Step]) -> None:
        steps = [step for step in steps if len(step.accepted) or step.prefill_tokens]
        counts = count_by_k(steps)
        if not steps:
            return
        decoding = sum(group.steps for group in counts.values())
        self._steps += decoding
        self._acceptance.age(decoding)
        before = self._acceptance.first_position()
        if self._pricing:
            self._pricing.observe(steps)
            steps = self._pricing.as_regular(steps) if self._has_drafter else steps
        scored = self._has_drafter and any(step.mix for step in steps)
        for k, group in (count_drafter_by_k(steps) if scored else counts).items():
            if self._acceptance.observe(k, group):
                self._decisions.alarm(self._steps, before)
            if k in self._rounds:
                self._rounds[k] += group.rounds
        self._cost.observe(steps)
        self._catch_up.observe(steps)
        self._traffic.observe(steps, _tokens_made(counts.values()))
        self._schedule.observe(steps, self._chosen)
        seen = self._best[self._cost.measured.any(axis=1)]
        idle = {self.lengths[column] for column in seen} == {0}
        if self._has_drafter:
            self._watch.spare([step.mix.score for step in steps if step.mix])
            self._watch.update(decoding, *self._acceptance.first_position(), never_pays=idle)

    def plan(self) -> Plan:
        log_tokens, token_cov = self._acceptance.predict()
        log_seconds, decoding, cov = self._cost.predict(self._traffic, np.exp(log_tokens))
        log_rate = log_tokens - log_seconds  # of one request: [band, K]
        # More tokens bring more prompts, so acceptance speeds up only the time spent decoding.
        cov += decoding[:, :, None] * token_cov * decoding[:, None, :]
        self._choose(self._reach.by_band(log_rate), np.exp(log_seconds), cov)
        shares, price = self._shares(log_rate, np.exp(log_seconds), decoding, cov)
        unmeasured_zero = self.lengths[0] == 0 and not self._cost.measured[:, 0].any()
        bands = self._schedule.bands(self._chosen, shares, price, unmeasured_zero)

        self._limit_batch_size()
        band = band_of(self._traffic.batch)
        rates = dict(zip(self.lengths, self._traffic.batch * np.exp(log_rate[band]), strict=True))
        acceptance = self._acceptance.first_position()
        self._decisions.note(self._steps, [b.k for b in bands], self._traffic, rates, acceptance)
        rhythm = self._schedule.since_probe, self._probe_steps, self._schedule.unfinished()
        prices = self._pricing.prices(self._traffic) if self._pricing else None
        return Plan(bands, self._max_batch_size, *rhythm, prices, self.lengths[-1])

    def _choose(self, log_rate: Array, seconds: Array, cov: Array) -> None:
        top = log_rate.argmax(axis=1)
        lead = log_rate[_BANDS, top] - log_rate[_BANDS, self._best]
        margin = _SWITCH_MARGIN + np.minimum(_doubt(cov, self._best)[_BANDS, top], _SWITCH_MARGIN)
        self._best = np.where(lead > margin, top, self._best)
        # An idle drafter is woken only for a load that should last until it has paid that back.
        saved = -np.expm1(log_rate[:, 0] - log_rate[_BANDS, self._best]) * seconds[:, 0]
        catch_up = self._catch_up.seconds(self._traffic)
        stays = (catch_up > 0) & (saved * self._catch_up.stay_steps() < catch_up)
        self._chosen = np.where(stays, 0, self._best)

    def _shares(
        self, log_rate: Array, seconds: Array, decoding: Array, cov: Array
    ) -> tuple[Array, Array]:
        """The share of steps in which to try each K, and the time that one loses: [band, K]."""
        lengths, unit = np.array(self.lengths, dtype=float), seconds[_BANDS, self._chosen]
        gap = log_rate - log_rate[_BANDS, self._chosen, None]
        catch_up = self._catch_up.seconds(self._traffic) / self._probe_steps / unit
        price = -np.expm1(np.minimum(gap, 0)) * seconds / unit[:, None]
        # Whatever is predicted, a step at 0 takes no longer than one that drafts.
        price = np.where(lengths > 0, price, np.minimum(price, 1))
        price += catch_up[:, None] * (lengths > 0)
        doubt = _doubt(cov, self._chosen)
        shares = probe_shares(gap, doubt, price, self._cost.tried(self._traffic), lengths)
        shares, least = shares * self._reach.offered, self._reach.least_drafting
        if self.lengths[0] == 0 and len(self.lengths) > 1:
            perfect = (decoding * seconds / (lengths + 1)).min(axis=1)
            best_case = 1 / (perfect / seconds[:, 0] + (1 - decoding[:, 0]) + 1e-9) - 1
            watch = watch_share(best_case, price[_BANDS, least], catch_up)
            shares[_BANDS, least] += (self._chosen == 0) * watch
            # A price that is only guessed must not keep the tuner at 0.
            if self._catch_up.remember() and self._cost.measured[:, 1:].any():
                idle = self._chosen == 0
                shares[:, 1:] = within_catch_up_budget(shares[:, 1:], catch_up * idle)
        return shares, price

    def _log_rates(self, batches: Array) -> Array:
        """The log of one request's tokens a second, prompts aside: [batch, K]."""
        log_seconds = self._cost.log_seconds(batches, self._traffic.context)
        return self._reach.at(batches, self._acceptance.predict()[0] - log_seconds)

    def _limit_batch_size(self) -> None:
        """At one batch size the fastest K also has the least time per token, so the only way left
        to meet a limit on that time is a smaller batch."""
        if self._limit_ms is None or not self._cost.measured.any():
            return
        sizes = np.arange(1, BATCH_GRID[-1] + 1, dtype=np.float64)
        token_ms = 1000 * np.exp(-self._log_rates(sizes).max(axis=1))
        self._limit_is_met = bool(token_ms.min() <= self._limit_ms)
        # Out of reach, take the largest batch that is as good as the quickest.
        within = token_ms <= (self._limit_ms if self._limit_is_met else 1.02 * token_ms.min())
        largest = int(sizes[within][-1])
        self._max_batch_size = largest if largest < len(sizes) else None

    def _predictions(self) -> list[Prediction]:
        batch, context = self._traffic.batch, self._traffic.context
        tokens = np.exp(self._acceptance.predict()[0]).tolist()
        seconds = np.exp(self._cost.log_seconds(np.array([float(batch)]), context)[0]).tolist()
        return [
            Prediction(k, length, 1000 * time, batch * length / time)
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

    def explain(self) -> Explanation:
        """What the tuner believes at the latest batch size, and why it last changed K."""
        return Explanation(
            steps=self._steps,
            batch_size=self._traffic.batch,
            k=self.lengths[self._chosen[band_of(self._traffic.batch)]],
            max_batch_size=self._max_batch_size,
            acceptance_by_position=self._acceptance.chances(self.lengths[-1]).cumprod().tolist(),
            predictions=self._predictions() if self._cost.measured.any() else [],
            decisions=list(self._decisions.latest),
            warnings=self.warnings(),
        )

    def remember(self) -> Memory:
        """What has been learned, as plain measurements that do not depend on this model."""
        costs, prompts = self._cost.remember()
        return Memory(
            acceptance=[
                RememberedAcceptance(rounds=rounds, chances=self._acceptance.chances(k).tolist())
                for k, rounds in self._rounds.items()
                if k and rounds
            ],
            coverage=self._acceptance.coverage().tolist(),
            costs=costs,
            prompts=prompts,
            catch_up_token_seconds=self._catch_up.remember(),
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
        self._cost.recall(memory.costs, memory.prompts)
        if self._pricing and self._has_drafter:
            self._pricing.recall(memory.costs)
        self._catch_up.recall(memory.catch_up_token_seconds)
        for cost in sorted(memory.costs, key=lambda cost: cost.steps):
            self._traffic.batches[band_of(cost.batch_size)] = cost.batch_size
            self._traffic.context = cost.context_tokens / cost.batch_size
        self._best = self._chosen = self._log_rates(self._traffic.batches).argmax(axis=1)


def _tokens_made(counts: Iterable[Counts]) -> int:
    return sum(group.rounds + int(group.accepted.sum()) for group in counts)


def _doubt(cov: Array, chosen: Index) -> Array:
    """The standard error of each K's log rate less the chosen one's: [band, K]."""
    band = np.arange(len(cov))
    variance = np.einsum("bkk->bk", cov)
    difference = variance + variance[band, chosen, None] - 2 * cov[band, chosen]
    doubt: Array = np.sqrt(np.maximum(difference, 0))
    return doubt
