"""When K is not the tuner's to choose."""

import time

from drafting.errors import PacelineError
from drafting.fleet.messages import Pin, Settings


def later(first: Pin, second: Pin) -> Pin:
    return second if second.stamp > first.stamp else first


def next_pin(k: int | None, current: Pin, max_k: int, held: str | None) -> Pin:
    if k is not None and not 0 <= k <= max_k:
        raise PacelineError(f"pinned is {k}; use a K from 0 to {max_k}, or null to tune")
    if held and k not in (None, max_k):
        raise PacelineError(f"pinned is {k}, but {held}")
    return Pin(k, max(time.time(), current.stamp + 1e-3))


def fixed_k(settings: Settings, pin: Pin, held: str | None) -> int | None:
    """None if K is tuned."""
    if pin.k is not None and not held:
        return pin.k
    return settings.max_k if held or not settings.tuning else None
