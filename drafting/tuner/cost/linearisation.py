"""Lets a linear filter learn the logs of a step's parts from the log of their sum."""

import numpy as np

from drafting.tuner.cost.model import DECODING, PROMPTS
from drafting.tuner.kalman import Array, Mixture


def log_sum(parts: Array) -> Array:
    return np.asarray(np.logaddexp.reduce(parts, axis=-1))


def linearised(
    mixture: Mixture, rows: Array, offsets: Array, values: Array, variances: Array, alone: Array
) -> tuple[Array, Array, Array]:
    """The timings as linear measurements, around the parts that explain them best.

    The log of each part is `rows @ state + offsets`. `alone` marks steps that decode nothing, whose
    decoding part is only a guess. The result is what `Mixture.update` takes.
    """
    steps = np.arange(len(rows))
    before = rows @ mixture.mean
    cov = mixture.covariance(rows.reshape(-1, rows.shape[-1])).reshape(before.shape * 2)
    own = cov[steps, :, steps]
    split = own[:, DECODING, DECODING] + own[:, PROMPTS, PROMPTS] - 2 * own[:, DECODING, PROMPTS]
    parts = before
    for _ in range(12):  # Gauss-Newton
        total = log_sum(parts + offsets)
        shares = np.exp(parts + offsets - total[:, None])
        linear = values - total + (shares * parts).sum(axis=1)
        # The straight line is wrong by this much while the split between the parts is unknown.
        bend = np.minimum(shares[:, DECODING] * shares[:, PROMPTS] * split, 0.4)
        noise = variances + bend**2 / 2 + alone * (shares[:, DECODING] / 2) ** 2
        cross = np.einsum("ipjq,jq->ipj", cov, shares)
        spread = np.einsum("ip,ipj->ij", shares, cross) + np.diag(noise)
        surprise = linear - (shares * before).sum(axis=1)
        move = before + cross @ np.linalg.solve(spread, surprise) - parts
        if (furthest := np.abs(move).max()) < 0.02:
            break
        parts = parts + move / max(1, furthest)
    return np.einsum("tp,tps->ts", shares, rows), linear, noise
