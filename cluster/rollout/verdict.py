"""Whether a new release is clearly worse than it may be."""

import math
from dataclasses import dataclass
from statistics import geometric_mean

from drafting.fleet.windows import Evidence

_SIGMAS = 3.0
LEAST_ROUNDS = 20


@dataclass(frozen=True)
class Standard:
    min_acceptance: float
    max_acceptance_drop: float
    max_slowdown: float
    observe_s: float
    deadline_s: float


def _bounds(evidence: Evidence) -> tuple[float, float]:
    """Wilson's interval for the share of first drafts accepted."""
    rounds, z2 = evidence.drafted, _SIGMAS**2
    if not rounds:
        return 0.0, 1.0
    centre = (evidence.accepted + z2 / 2) / (rounds + z2)
    spread = evidence.accepted * (rounds - evidence.accepted) / rounds + z2 / 4
    margin = _SIGMAS * math.sqrt(spread) / (rounds + z2)
    return centre - margin, centre + margin


def poor_acceptance(new: Evidence, old: Evidence, standard: Standard, final: bool) -> str | None:
    """Until the `final` look, even the floor must be missed beyond doubt."""
    if new.drafted < LEAST_ROUNDS:
        return None
    share, at_best = new.accepted / new.drafted, _bounds(new)[1]
    seen = f"its drafter has {share:.0%} of {new.drafted} first drafts accepted"
    if (share if final else at_best) < standard.min_acceptance:
        return f"{seen}, under the floor rollout.min_acceptance ({standard.min_acceptance:g})"
    if at_best < _bounds(old)[0] * (1 - standard.max_acceptance_drop):
        return (
            f"{seen}, against the old release's acceptance of {old.accepted / old.drafted:.0%} "
            f"(rollout.max_acceptance_drop is {standard.max_acceptance_drop:g})"
        )
    return None


def slowdown(new: Evidence, old: Evidence) -> float | None:
    """At like batch sizes, since a busier replica is slower whatever its release."""
    bands = new.ms_per_token.keys() & old.ms_per_token.keys()
    ratios = [new.ms_per_token[b] / old.ms_per_token[b] for b in bands if old.ms_per_token[b] > 0]
    return geometric_mean(ratios) if ratios and min(ratios) > 0 else None


def poor_latency(new: Evidence, old: Evidence, standard: Standard) -> str | None:
    if (ratio := slowdown(new, old)) and ratio > standard.max_slowdown:
        return (
            f"its latency between tokens is {ratio:.2f} times the old release's "
            f"(rollout.max_slowdown is {standard.max_slowdown:g})"
        )
    return None
