"""A Kalman filter: what is believed about some drifting numbers, and how firmly."""

import math

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


class Belief:
    """A Gaussian whose prior covariance says which numbers tend to move together."""

    def __init__(self, mean: Array, prior: Array, memory_steps: float) -> None:
        self.mean = mean
        self.cov = prior.copy()
        self._prior = prior
        self._memory_steps = memory_steps

    def age(self, steps: int) -> None:
        """Let certainty fade towards the prior's. The mean stays the best guess."""
        self.cov += -math.expm1(-steps / self._memory_steps) * (self._prior - self.cov)

    def update(self, rows: Array, values: Array, variances: Array) -> None:
        """Take in that `rows @ truth` was measured as `values`, with independent noise."""
        cross = self.cov @ rows.T  # [state, measurements]
        spread = rows @ cross + np.diag(variances)
        # The Cholesky form subtracts an exactly symmetric term, so rounding cannot pile up.
        inverse_root = np.linalg.inv(np.linalg.cholesky(spread))
        gain = cross @ inverse_root.T
        self.mean += gain @ (inverse_root @ (values - rows @ self.mean))
        self.cov -= gain @ gain.T


def smooth(x: Array, scale: float) -> Array:
    """Correlations of a curve that bends gently over `scale`."""
    return np.asarray(np.exp(-0.5 * np.square((x[:, None] - x[None, :]) / scale)))


def rough(x: Array, scale: float) -> Array:
    """Correlations of a curve that may jump anywhere; `scale` apart, it has mostly changed."""
    return np.asarray(np.exp(-np.abs(x[:, None] - x[None, :]) / scale))
