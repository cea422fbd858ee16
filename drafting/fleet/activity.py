"""What one replica did in its last few seconds of work."""

from collections import Counter, deque
from collections.abc import Iterable

from drafting.step import Step

_WINDOW_SECONDS = 3.0
_WINDOW_STEPS = 500


class Activity:
    def __init__(self) -> None:
        self._steps: deque[Step] = deque()
        self._seconds = 0.0

    def add(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if len(step.accepted):
                self._steps.append(step)
                self._seconds += step.seconds
        # A few steps always stay, so that one slow probe does not pass for the K in use.
        while len(self._steps) > 5 and (
            self._seconds > _WINDOW_SECONDS or len(self._steps) > _WINDOW_STEPS
        ):
            self._seconds -= self._steps.popleft().seconds

    def steps_by_k(self) -> Counter[int]:
        return Counter(step.k for step in self._steps)

    def batch_size(self) -> float:
        return sum(len(step.accepted) for step in self._steps) / max(len(self._steps), 1)

    def tokens_per_second(self) -> float:
        tokens = sum(len(step.accepted) + sum(step.accepted) for step in self._steps)
        return tokens / self._seconds if self._seconds > 0 else 0.0
