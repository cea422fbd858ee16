"""An engine made of two formulas, for driving a tuner."""

import math
import random
from collections import Counter

import numpy as np

from drafting import Step
from drafting.step import Mix


def compute_bound(k, batch):
    """Drafting is cheap and a lone request's verification free; in a batch every token costs."""
    return 0.01 * (1 + 0.05 * k + batch * (k + 1) / 40)


class World:
    def __init__(self, chance=0.8, seconds=compute_bound, seed=0):
        self.chance, self.seconds, self.rng = chance, seconds, np.random.default_rng(seed)

    def step(self, k, batch):
        accepted = (self.rng.random((batch, k)) < self.chance).cumprod(axis=1).sum(axis=1)
        return Step(k, self.seconds(k, batch) * self.rng.lognormal(0, 0.05), accepted.tolist())

    def rate(self, k, batch):
        return batch * sum(self.chance**i for i in range(k + 1)) / self.seconds(k, batch)

    def regret(self, k, batch, lengths):
        return 1 - self.rate(k, batch) / max(self.rate(n, batch) for n in lengths)

    def drive(self, tuner, batch, steps):
        used = Counter()
        for _ in range(steps // 25):
            plan = tuner.plan()
            made = [self.step(plan.choose(batch), batch) for _ in range(25)]
            tuner.observe(made)
            used.update(step.k for step in made)
        return used


def self_drafting(k, batch):
    """Each pass of the drafter costs what the target's does."""
    return 0.01 * (1 + k + batch * (k + 1) / 40)


class Machine:
    """By how much it slows each step: jitter, spells of some ten steps, stalls, and a drift that
    wanders over some 500."""

    def __init__(self, seed, jitter=0.1, spells=0.1, stalls=0.02, drift=0.4):
        self._rng = random.Random(f"machine {seed}")
        self._jitter, self._spells, self._stalls, self._drift = jitter, spells, stalls, drift
        self._spell = self._level = 0.0

    def slowdown(self):
        rng = self._rng
        self._spell = 0.9 * self._spell + rng.gauss(0, self._spells * 0.436)
        self._level = 0.998 * self._level + rng.gauss(0, self._drift * 0.063)
        stall = rng.uniform(2, 8) if rng.random() < self._stalls else 1
        return stall * math.exp(rng.gauss(0, self._jitter) + self._spell + self._level)


class NoisyEngine:
    """Verifies the K of the step before, pays for catching up after K=0, and knows its true gain.

    With `copies`, spells of five steps start that often, in which lookups serve at any K.
    """

    def __init__(self, machine, chance=0.8, seconds=compute_bound, copies=0.0, seed=0):
        self.machine, self.chance, self.seconds, self.copies = machine, chance, seconds, copies
        self._rng = random.Random(f"engine {seed}")
        self._k, self._copying = 0, False
        self._quiet = []  # for each step: its expected tokens' time without drafts, and its own

    def step(self, next_k, batch):
        rng, k, self._k = self._rng, self._k, next_k
        self._copying = rng.random() < (0.8 if self._copying else self.copies)
        width, passes, chance = (12, 0, 0.95) if self._copying else (k, next_k, self.chance)
        accepted = [
            min(width, int(math.log(1 - rng.random(), chance))) if chance < 1 else width
            for _ in range(batch)
        ]
        plain = self.seconds(0, batch)
        seconds = 1.5 * plain if self._copying else self.seconds(k, batch)
        seconds += 3 * plain * (not k and next_k > 0)
        self._quiet.append((plain * sum(chance**i for i in range(width + 1)), seconds))
        mix = Mix(bytes(batch), width * batch, passes) if self.copies else None
        seconds *= self.machine.slowdown()
        return Step(k, seconds, accepted, [width] * batch, mixed=k != next_k, mix=mix)

    def gain(self, steps):
        """That of so many latest steps, with average luck and on a quiet machine."""
        without, actual = map(sum, zip(*self._quiet[-steps:], strict=True))
        return without / actual
