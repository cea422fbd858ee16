"""A fleet's gain on each kind of hardware, or else what would measure it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence

from drafting.fleet.failures import Failures
from drafting.fleet.gain.comparisons import Sample
from drafting.fleet.gain.estimate import Gain
from drafting.fleet.gain.meter import Lack, Meter
from drafting.fleet.messages import Replica, Settings
from drafting.step import Step

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 2.0
_SETTLING_SECONDS = 2.0
"""For so long after a pin changes, reports may hold steps from before it."""
_FAILED = "measuring the gain failed with {}, which affects nothing else; please report it"
_PIN_0 = "pinning K=0 for a moment, a few times under load, would measure it"


class Gains:
    """It only watches: it asks for no step, and an exception in it goes no further."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._failures = Failures(logger, _FAILED.format, clock)
        self._meters = defaultdict[str, Meter](Meter)
        self._fixed: dict[str, tuple[int | None, float]] = {}  # by hardware: K, and since when
        self._readings: dict[tuple[str, int | None], tuple[Gain | Lack, float]] = {}

    def add(
        self, replica: Replica, steps: Sequence[Step], settings: Settings, fixed_k: int | None
    ) -> None:
        with self._failures.survived():
            now, hardware = self._clock(), replica.hardware
            if self._fixed.setdefault(hardware, (fixed_k, float("-inf")))[0] != fixed_k:
                self._fixed[hardware] = fixed_k, now
            has_drafter = settings.method != "lookup"
            samples = [s for step in steps if (s := Sample.of(step, has_drafter))]
            self._meters[hardware].time(replica.id, samples, now)
            if now - self._fixed[hardware][1] < _SETTLING_SECONDS:
                samples = [sample for sample in samples if sample.k == fixed_k]
            if samples:
                self._meters[hardware].count(samples, fixed_k, now)

    def read(self, replica: Replica, settings: Settings, fixed_k: int | None) -> Gain | str:
        """That on its hardware, or why there is none."""
        if not settings.method:
            return "there is no drafter"
        if fixed_k == 0:
            return "K is fixed at 0, so nothing is drafted"
        now, key = self._clock(), (replica.hardware, fixed_k)
        with self._failures.survived():
            if key not in self._readings or now - self._readings[key][1] >= _REFRESH_SECONDS:
                self._readings[key] = self._meters[replica.hardware].read(fixed_k, now), now
        if failures := self._failures.warnings():
            return failures[0]
        reading = self._readings[key][0]
        return _advice(reading, replica, settings, fixed_k) if isinstance(reading, str) else reading


def _advice(lack: Lack, replica: Replica, settings: Settings, fixed_k: int | None) -> str:
    if replica.held:
        return "this engine cannot run K=0; `paceline bench CONFIG` would measure it"
    if lack == "traffic":
        return "it takes about 100 recent steps without prompts, over 15 s or more"
    few = "too few steps without drafts at this load"
    cause = few if lack == "comparisons" else "step times or acceptance vary too much so far"
    if settings.method == "lookup" or (fixed_k is None and 0 in settings.lengths):
        return f"{cause}; more traffic, or {_PIN_0}"
    return f"{cause}, and K=0 is not being tried; {_PIN_0}"
