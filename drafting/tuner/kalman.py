"""Kalman filters: estimates of some drifting numbers, and their uncertainty."""

import math

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_NEGLIGIBLE = 1e-4
# However badly a guess has done, some fresh evidence can bring it back.
_LEAST_LOG_WEIGHT = -25.0


class KalmanFilter:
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


class Mixture:
    """Gaussians with one covariance and different means.

    A Kalman filter's covariance does not depend on its mean, so each further guess costs only a
    vector. Together they can say that a number is unknown to a factor of a thousand, and yet that
    two measurements settle it.
    """

    def __init__(self, means: Array, weights: Array, prior: Array, memory_steps: float) -> None:
        self.cov = prior.copy()
        self._means = means  # [guess, state]
        self._prior = prior
        self._memory_steps = memory_steps
        self._weigh(np.log(weights))

    def _weigh(self, log_weights: Array) -> None:
        self._log_weights = np.maximum(log_weights - log_weights.max(), _LEAST_LOG_WEIGHT)
        live = self._log_weights > math.log(_NEGLIGIBLE)
        weights = np.exp(self._log_weights[live])
        weights /= weights.sum()
        self.mean: Array = weights @ self._means[live]
        self._disagreement = np.sqrt(weights)[:, None] * (self._means[live] - self.mean)

    def age(self, steps: int) -> None:
        """Let certainty fade towards the prior's. The mean stays the best guess."""
        self.cov += -math.expm1(-steps / self._memory_steps) * (self._prior - self.cov)

    def covariance(self, rows: Array) -> Array:
        """That of `rows @ truth`: [..., row, state] gives [..., row, row]."""
        flat = rows.reshape(-1, rows.shape[-1])
        within = (flat @ self.cov).reshape(rows.shape) @ rows.swapaxes(-1, -2)
        between = (flat @ self._disagreement.T).reshape(*rows.shape[:-1], -1)
        total: Array = within + between @ between.swapaxes(-1, -2)
        return total

    def update(self, rows: Array, values: Array, variances: Array) -> None:
        """Take in that `rows @ truth` was measured as `values`, with independent noise."""
        cross = self.cov @ rows.T  # [state, measurement]
        inverse_root = np.linalg.inv(np.linalg.cholesky(rows @ cross + np.diag(variances)))
        gain = cross @ inverse_root.T
        surprises = (values - self._means @ rows.T) @ inverse_root.T  # [guess, measurement]
        self._means += surprises @ gain.T
        self.cov -= gain @ gain.T
        self._weigh(self._log_weights - 0.5 * np.square(surprises).sum(axis=1))
