"""Student's t distribution, for 95% intervals."""

import functools

import mpmath

_OUTSIDE = 0.05


@functools.cache
def critical_t(degrees: int) -> float:
    def excess(t: float) -> float:
        """P(|T| > t) is the regularised incomplete beta function I(n / (n + t²); n/2, 1/2)."""
        x = degrees / (degrees + t * t)
        return float(mpmath.betainc(degrees / 2, 0.5, 0, x, regularized=True)) - _OUTSIDE

    # It lies between the normal distribution's 1.96 and the 12.71 of one degree.
    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect", tol=1e-8, verify=False))
