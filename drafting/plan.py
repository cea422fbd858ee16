"""The table that an engine follows between two words from the tuner."""

from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Self

import msgspec

from drafting.prices import BATCH_GRID as BATCH_GRID
from drafting.prices import Prices

_EDGES = [(low * high) ** 0.5 for low, high in pairwise(BATCH_GRID)]

# vLLM drafts in one step and verifies in the next, so one step at a K is never timed on its own.
PROBE_STEPS = 2
_REPORT_LAG_STEPS = 200


def band_of(batch_size: int) -> int:
    """The index of the nearest size in `BATCH_GRID`."""
    return bisect_left(_EDGES, batch_size)


class Probe(NamedTuple):
    """When to try a K that is not believed best, in steps from the start of the plan."""

    k: int
    wait: int
    period: int


@dataclass(frozen=True)
class Band:
    """What to do at batch sizes near one grid size."""

    k: int
    probes: tuple[Probe, ...] = ()
    """The most pressing first."""


@dataclass
class Plan:
    bands: tuple[Band, ...]
    max_batch_size: int | None = None
    """Admit no more requests than this at once, to keep the time per token."""
    since_probe: int = 0
    probe_steps: int = PROBE_STEPS
    probing: list[int] = field(default_factory=list)
    """The steps that are left of a probe."""
    prices: Prices | None = None
    """With them, an engine verifies as much of each draft as pays. Without, K caps every draft."""
    largest_k: int = 0
    """On offer. With prices, a drafter that is sure may go this far."""
    _age: int = field(default=0, init=False, repr=False)
    _probed_at: dict[int, int] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def fixed(cls, k: int) -> Self:
        return cls((Band(k),) * len(BATCH_GRID))

    def best(self, batch_size: int) -> int:
        """The K believed best. Unlike `choose`, this never probes and changes nothing."""
        return self.bands[band_of(batch_size)].k

    def choose(self, batch_size: int) -> int:
        """The K for the next step: the best one, and now and then a probe. Call it once a step."""
        self._age += 1
        if self.probing:
            return self.probing.pop()
        band = self.bands[band_of(batch_size)]
        # The rest keeps probes to a third of the steps, and lets the tuner hear of the last one.
        if self.since_probe >= 2 * self.probe_steps:
            for k, wait, period in band.probes:
                if self._age > wait and self._age > self._probed_at.get(k, -period) + period:
                    self.probing = [k] * self.probe_steps
                    self._probed_at[k], self.since_probe = self._age, 0
                    return self.probing.pop()
        self.since_probe += 1
        return band.k

    def resume(self, previous: "Plan") -> None:
        """Finish an engine's probe and its rest, however often its plan is replaced."""
        self.since_probe = previous.since_probe
        if any(band.probes for band in self.bands):
            self.probing = previous.probing
            # This plan may have been made before the tuner saw the latest probes.
            ages = ((k, at - previous._age) for k, at in previous._probed_at.items())
            self._probed_at = {k: at for k, at in ages if at > -_REPORT_LAG_STEPS}

    def to_wire(self) -> dict[str, Any]:
        wire: dict[str, Any] = msgspec.to_builtins(self)
        return wire

    @classmethod
    def from_wire(cls, wire: dict[str, Any]) -> Self:
        return msgspec.convert(wire, cls)
