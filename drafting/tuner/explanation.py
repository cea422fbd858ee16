"""What the tuner tells people: predictions, decisions and warnings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from drafting.step import Score

_COLLAPSED = "Acceptance has collapsed"
_USELESS_ACCEPTANCE = 0.1
_COLLAPSE_FRACTION = 0.4
_PEAK_MEMORY_STEPS = 1_000_000
_STEPS_BEFORE_ADVICE = 300
_SPARED_MEMORY_STEPS = 100


@dataclass(frozen=True)
class Prediction:
    k: int
    mean_accepted_length: float
    step_ms: float
    tokens_per_second: float


@dataclass(frozen=True)
class Decision:
    step: int
    batch_size: int
    from_k: int
    to_k: int
    reason: str


@dataclass(frozen=True)
class Explanation:
    steps: int
    batch_size: int
    k: int
    max_batch_size: int | None
    acceptance_by_position: list[float]
    predictions: list[Prediction]
    decisions: list[Decision]
    warnings: list[str]

    @property
    def gain(self) -> float | None:
        """The predicted speed at the chosen K over that at 0, if both are on offer. It rests on the
        prior as well as on steps, so it is no measurement: `drafting.fleet.gain` makes that."""
        speeds = {prediction.k: prediction.tokens_per_second for prediction in self.predictions}
        return speeds[self.k] / speeds[0] if speeds.get(0) and self.k in speeds else None

    @property
    def collapsed(self) -> bool:
        return any(warning.startswith(_COLLAPSED) for warning in self.warnings)


class Watch:
    """Notices a drafter that has stopped working, or that never pays."""

    def __init__(self) -> None:
        self._peak = 0.0
        self._collapsed = False
        self._unpaid_steps = 0
        self._rounds = np.zeros(3)  # its own, those that lookups spared it, and the right of those

    def spare(self, scores: Sequence[Score]) -> None:
        self._rounds *= math.exp(-len(scores) / _SPARED_MEMORY_STEPS)
        rounds = [(len(score.tried), score.spared, score.spared_right) for score in scores]
        self._rounds += np.sum(rounds, axis=0)

    def update(self, steps: int, acceptance: float, error: float, never_pays: bool) -> None:
        """`acceptance` is that of the first position, and `error` its standard error."""
        own, spared, spared_right = self._rounds.tolist()
        # Lookups take the easy rounds, and a drafter is not judged by the hard ones alone.
        acceptance = (acceptance * (own + 1) + spared_right) / (own + 1 + spared)
        faded = self._peak * math.exp(-steps / _PEAK_MEMORY_STEPS)
        self._peak = max(faded, acceptance - 3 * error)
        floor = max(_USELESS_ACCEPTANCE, _COLLAPSE_FRACTION * self._peak)
        # Raised only when sure, and cleared only when the estimate itself has recovered.
        self._collapsed = acceptance + (0 if self._collapsed else error) < floor
        self._unpaid_steps = self._unpaid_steps + steps if never_pays else 0

    def warnings(self) -> list[str]:
        found = []
        if self._collapsed:
            found.append(
                f"{_COLLAPSED}: the target rejects most first drafts. Unless the "
                "workload changed, suspect a wrong drafter checkpoint or attention kernel."
            )
        if self._unpaid_steps >= _STEPS_BEFORE_ADVICE:
            found.append(
                "Speculation does not pay at any load seen. Removing the drafter, for `method: "
                "lookup`, would free its memory, and on a GPU the time that it takes even at K=0."
            )
        return found
