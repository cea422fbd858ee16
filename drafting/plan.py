"""The table that an engine follows between two words from the tuner."""

from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

BATCH_GRID = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_EDGES = [(low * high) ** 0.5 for low, high in pairwise(BATCH_GRID)]

# vLLM drafts in one step and verifies in the next, so one step at a K is never timed on its own.
PROBE_STEPS = 2


def band_of(batch_size: int) -> int:
    """The index of the nearest size in `BATCH_GRID`."""
    return bisect_left(_EDGES, batch_size)


@dataclass(frozen=True)
class Band:
    """What to do at batch sizes near one grid size."""

    k: int
    probes: tuple[int, ...] = ()
    """Other K values worth a try, the most promising first."""
    period: int = 0
    """Steps at `k` between two probes."""


@dataclass
class Plan:
    bands: tuple[Band, ...]
    max_batch_size: int | None = None
    """Admit no more requests than this at once, to keep the time per token."""
    since_probe: int = 0
    probe_steps: int = PROBE_STEPS
    _probes_made: int = field(default=0, init=False, repr=False)
    _probing: list[int] = field(default_factory=list, init=False, repr=False)

    @classmethod
    def fixed(cls, k: int) -> Self:
        return cls((Band(k),) * len(BATCH_GRID))

    def best(self, batch_size: int) -> int:
        """The K believed best. Unlike `choose`, this never probes and changes nothing."""
        return self.bands[band_of(batch_size)].k

    def choose(self, batch_size: int) -> int:
        """The K for the next step: the best one, and now and then a probe. Call it once a step."""
        band = self.bands[band_of(batch_size)]
        if self._probing:
            return self._probing.pop()
        if not band.probes or self.since_probe < band.period:
            self.since_probe += 1
            return band.k
        self._probing = [band.probes[self._probes_made % len(band.probes)]] * self.probe_steps
        self._probes_made += 1
        self.since_probe = 0
        return self._probing.pop()

    def resume(self, previous: "Plan") -> None:
        """Keep an engine's own rhythm of probes, however often its plan is replaced."""
        self.since_probe = previous.since_probe
        if any(band.probes for band in self.bands):
            self._probing = previous._probing

    def to_wire(self) -> list[Any]:
        bands = [[band.k, list(band.probes), band.period] for band in self.bands]
        return [bands, self.max_batch_size, self.since_probe, self.probe_steps]

    @classmethod
    def from_wire(cls, wire: list[Any]) -> Self:
        bands, *rest = wire
        return cls(tuple(Band(k, tuple(probes), n) for k, probes, n in bands), *rest)
