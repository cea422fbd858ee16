"""An engine made of two formulas, for driving a tuner."""

from collections import Counter

import numpy as np

from drafting import Step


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
