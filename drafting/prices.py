"""What a step costs by the tokens that it verifies and the drafter's passes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

BATCH_GRID = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
# Every count at first, since kernels work on tiles of a few rows and their time rises in steps.
TOKEN_GRID = (
    *range(1, 17),
    *range(18, 33, 2),
    *(size * 2**octave for octave in range(10) for size in (40, 48, 64)),
)
_GRID = np.array(TOKEN_GRID, dtype=float)


@dataclass(frozen=True)
class Prices:
    """In seconds."""

    tokens: tuple[float, ...]
    """The target's pass over each count in `TOKEN_GRID`."""
    plain: tuple[float, ...]
    """For each band, what its requests and their contexts add in a step without drafts."""
    drafted: tuple[float, ...]
    """The same with drafts, which may take another attention kernel."""
    passes: tuple[float, ...]
    """For each band, one pass of the drafter."""

    @classmethod
    def flat(cls, token: float = 0.0, drafter_pass: float = 0.0) -> Self:
        """A step takes a second, and so much more for each further token and each pass."""
        free, passes = (0.0,) * len(BATCH_GRID), (drafter_pass,) * len(BATCH_GRID)
        return cls(tuple(1 + token * (n - 1) for n in TOKEN_GRID), free, free, passes)

    @cached_property
    def _curve(self) -> Any:
        return np.array(self.tokens)

    def verifying(self, band: int, batch_size: int, drafts: Any) -> Any:
        """The target's time for a batch, with each of these numbers of draft tokens in all."""
        requests = np.where(drafts > 0, self.drafted[band], self.plain[band])
        return np.interp(batch_size + drafts, _GRID, self._curve) + requests
