"""Whether a new release is clearly worse than it may be. Users' requests are compared with users',
and canned prompts with canned."""

import math
from dataclasses import dataclass, replace
from statistics import geometric_mean

from drafting.fleet.deliveries import ADVICE
from drafting.fleet.windows import Evidence

_SIGMAS = 3.0
LEAST_ROUNDS = 20
AMPLE_ROUNDS = 200
_ON_CANNED = " on canned prompts"
_WAIVER = (
    "To roll out whatever its acceptance, set rollout.min_acceptance: 0 and "
    "rollout.max_acceptance_drop: 1."
)


@dataclass(frozen=True)
class Standard:
    min_acceptance: float
    max_acceptance_drop: float
    max_slowdown: float
    observe_s: float
    deadline_s: float

    @property
    def judges_acceptance(self) -> bool:
        return self.min_acceptance > 0 or self.max_acceptance_drop < 1


def _bounds(evidence: Evidence) -> tuple[float, float]:
    """Wilson's interval for the share of first drafts accepted."""
    rounds, z2 = evidence.drafted, _SIGMAS**2
    if not rounds:
        return 0.0, 1.0
    centre = (evidence.accepted + z2 / 2) / (rounds + z2)
    spread = evidence.accepted * (rounds - evidence.accepted) / rounds + z2 / 4
    margin = _SIGMAS * math.sqrt(spread) / (rounds + z2)
    return centre - margin, centre + margin


def scored(evidence: Evidence) -> tuple[Evidence, str]:
    """Users' drafts if there are enough, and else the canned prompts', with the words for that."""
    if evidence.drafted >= LEAST_ROUNDS:
        return evidence, ""
    return evidence.on_canned, _ON_CANNED


def alike(new: Evidence, old: Evidence) -> list[tuple[Evidence, Evidence, str]]:
    """The pairs whose acceptance can be compared. Canned prompts do not overrule ample traffic,
    for which a drafter may have been trained."""
    pairs = [(new, old, "")]
    if min(new.drafted, old.drafted) < AMPLE_ROUNDS:
        pairs.append((new.on_canned, old.on_canned, _ON_CANNED))
    return [pair for pair in pairs if min(pair[0].drafted, pair[1].drafted) >= LEAST_ROUNDS]


def _seen(evidence: Evidence, kind: str) -> str:
    share = evidence.accepted / evidence.drafted
    return f"its drafter has {share:.0%} of {evidence.drafted} first drafts accepted{kind}"


def poor_acceptance(new: Evidence, old: Evidence, standard: Standard, final: bool) -> str | None:
    """Until the `final` look, even the floor must be missed beyond doubt, and where users have had
    drafts, theirs are waited for."""
    if not final and old.drafted >= LEAST_ROUNDS:
        new = replace(new, canned=None)
    own, kind = scored(new)
    if own.drafted >= LEAST_ROUNDS:
        share = own.accepted / own.drafted if final else _bounds(own)[1]
        if share < standard.min_acceptance:
            floor = f"rollout.min_acceptance ({standard.min_acceptance:g})"
            return f"{_seen(own, kind)}, under the floor {floor}"
    for ours, theirs, kind in alike(new, old):
        if _bounds(ours)[1] < _bounds(theirs)[0] * (1 - standard.max_acceptance_drop):
            return (
                f"{_seen(ours, kind)}, against the old release's acceptance of "
                f"{theirs.accepted / theirs.drafted:.0%} "
                f"(rollout.max_acceptance_drop is {standard.max_acceptance_drop:g})"
            )
    return None


def missing_acceptance(new: Evidence, old: Evidence, standard: Standard) -> str | None:
    """For a release that has a drafter: why it cannot be judged, if it cannot."""
    if not standard.judges_acceptance:
        return None
    if not new.drafted and new.empty >= LEAST_ROUNDS:
        return f"users' requests got no drafts: {ADVICE['empty']} {_WAIVER}"
    if (count := max(new.drafted, new.on_canned.drafted)) < LEAST_ROUNDS:
        why = new.lack or "its drafter gave none. Run `paceline check`, and see the replicas' logs."
        return f"it has {count} drafts, too few to judge its acceptance: {why} {_WAIVER}"
    compared = standard.max_acceptance_drop < 1 and scored(old)[0].drafted >= LEAST_ROUNDS
    if compared and not alike(new, old):
        return (
            "one release has drafted only for users and the other only for canned prompts, so "
            "they cannot be compared. Roll out again, or set rollout.max_acceptance_drop: 1."
        )
    return None


def is_timed(evidence: Evidence) -> bool:
    return bool(evidence.ms_per_token or evidence.on_canned.ms_per_token)


def slowdown(new: Evidence, old: Evidence) -> float | None:
    return _ratio(new, old) or _ratio(new.on_canned, old.on_canned)


def _ratio(new: Evidence, old: Evidence) -> float | None:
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
