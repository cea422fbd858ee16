"""Whether the engine would serve a request."""

import contextlib
import time

import psutil

_FROZEN_SECONDS = 10.0
"""An engine that answers nothing and uses no processor time for this long is frozen."""
_HUNG_SECONDS = 600.0
"""A hung GPU collective keeps a core spinning, so in the end no answer is enough."""


class StallDetector:
    """Tells a frozen engine from one in a long prefill, which also answers late but is at work."""

    def __init__(self) -> None:
        self._worked = 0.0
        self._worked_at = time.monotonic()

    def stalled(self, unanswered_seconds: float) -> bool:
        now = time.monotonic()
        if unanswered_seconds < 1:
            self._worked_at = now
            return False
        worked = _children_cpu_seconds()
        if abs(worked - self._worked) > 0.5:
            self._worked, self._worked_at = worked, now
        idle_seconds = min(now - self._worked_at, unanswered_seconds)
        return idle_seconds > _FROZEN_SECONDS or unanswered_seconds > _HUNG_SECONDS


def _children_cpu_seconds() -> float:
    total = 0.0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(child.cpu_times()[:2])
    return total
