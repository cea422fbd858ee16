"""Published K sweeps, as a simulated engine for the tuner to drive."""

import csv
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from drafting import Step

PUBLISHED = Path(__file__).parent / "data" / "amd_sweeps.csv"


@dataclass(frozen=True)
class Phase:
    steps: int
    batch: int
    health: float = 1.0
    """Multiplies the chance of acceptance at every position."""
    context: int = 0
    """Tokens in the cache for each request."""


@dataclass(frozen=True)
class Sweep:
    name: str
    cost: dict[int, float]
    """By K, a step's time in baseline steps, at batch 32."""
    survival: dict[int, list[float]]
    drafting_attention: float = 12.0
    """How much more a token of context costs at K>0, whose kernel does not split the cache."""

    @property
    def lengths(self) -> list[int]:
        return sorted(self.cost)

    def seconds(self, k: int, phase: Phase) -> float:
        load = phase.batch / 32
        short = 0.8 + 0.2 * load + (self.cost[k] - 1) * (0.3 + 0.7 * load)
        attention = load * phase.context / 50_000 * (self.drafting_attention if k else 1)
        return 0.01 * (short + attention)

    def surviving(self, k: int, phase: Phase) -> np.ndarray:
        return np.array(self.survival[k]) * phase.health ** np.arange(1, k + 1)

    def tokens(self, k: int, phase: Phase) -> float:
        return phase.batch * (1 + float(self.surviving(k, phase).sum()))

    def rate(self, k: int, phase: Phase) -> float:
        return self.tokens(k, phase) / self.seconds(k, phase)

    def accept(self, k: int, phase: Phase, rng: np.random.Generator) -> np.ndarray:
        survived = rng.random((phase.batch, 1)) < self.surviving(k, phase)
        return survived.sum(axis=1).astype(np.uint8)

    def step(self, k: int, phase: Phase, rng: np.random.Generator) -> Step:
        accepted, cached = self.accept(k, phase, rng).tobytes(), phase.batch * phase.context
        return Step(k, self.seconds(k, phase) * noise(rng), accepted, context_tokens=cached)

    def losing(self) -> "Sweep":
        """This sweep with a drafter so slow that every K loses to 0, and a larger K loses less."""
        rates = np.linspace(0.6, 0.88, len(self.cost) - 1)
        pairs = zip(self.lengths[1:], rates, strict=True)
        cost = {k: (1 + sum(self.survival[k])) / rate for k, rate in pairs}
        return replace(self, cost={0: 1.0, **cost})


def noise(rng: np.random.Generator) -> float:
    """8% on a step's time, and one step in a hundred six times slower."""
    return max(0.2, rng.normal(1, 0.08)) * (6 if rng.random() < 0.01 else 1)


def load(path: Path = PUBLISHED) -> list[Sweep]:
    rows = defaultdict(list)
    with path.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            rows[f"{row['target']} {row['method']} {row['workload']}"].append(row)
    sweeps = []
    for name, measured in rows.items():
        cost, survival = {0: 1.0}, {0: []}
        for row in measured:
            k, slowdown = int(row["k"]), float(row["baseline_tok_s"]) / float(row["tok_s"])
            cost[k] = float(row["mean_accepted_length"]) * slowdown
            survival[k] = [float(share) for share in row["acceptance_by_position"].split()]
        sweeps.append(Sweep(name, cost, survival))
    return sweeps
