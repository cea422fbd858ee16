"""Which K values are on offer at each batch size, where a GPU has graphs for only some."""

from collections.abc import Mapping, Sequence

import numpy as np

from drafting.plan import BATCH_GRID, band_of
from drafting.tuner.kalman import Array

_BARRED = 100.0
"""Taken from the log of a rate."""


class Reach:
    def __init__(self, lengths: Sequence[int], largest_batch: Mapping[int, int]) -> None:
        bands = len(BATCH_GRID)
        ends = [band_of(largest_batch[k] + 1) if k in largest_batch else bands for k in lengths]
        self.offered = np.arange(bands)[:, None] < np.array(ends)
        """[band, K]"""
        # Drafting without graphs may still beat not drafting.
        drafting = np.array(lengths) > 0
        self.offered[~self.offered[:, drafting].any(axis=1)] |= drafting
        self.least_drafting = (self.offered & drafting).argmax(axis=1)
        """For each band, the column of its smallest K above 0."""

    def by_band(self, log_rates: Array) -> Array:
        """With each K that is not on offer too slow to be chosen."""
        return np.asarray(log_rates - _BARRED * ~self.offered)

    def at(self, batches: Array, log_rates: Array) -> Array:
        """The same for [batch, K]."""
        return np.asarray(log_rates - _BARRED * ~self.offered[[band_of(n) for n in batches]])
