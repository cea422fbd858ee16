"""Each look at a release's evidence: whether it is bad, good, or must be waited for."""

from dataclasses import dataclass, field, replace

from cluster.rollout.change import Change
from cluster.rollout.verdict import (
    AMPLE_ROUNDS,
    LEAST_ROUNDS,
    alike,
    is_timed,
    missing_acceptance,
    poor_acceptance,
    poor_latency,
    scored,
    slowdown,
)
from drafting.fleet.windows import Evidence

_THIN_SECONDS = 15.0
"""How long more evidence is waited for, where there is some."""
MISSING_SECONDS = 90.0
"""The same where there should be some, and is none. Serve restarts an Autotuner in about ten."""
_CANNED_ROUNDS = 100

SILENT = (
    "its Autotuner does not answer, so it cannot be judged. See the Autotuner's log under serve/ "
    "among Ray's logs, and whether this node reaches the Autotuner's."
)
_UNTIMED = (
    "no step of it was timed, so its latency cannot be judged. See the replicas' logs, and whether "
    "they reach their Autotuner."
)


@dataclass(frozen=True)
class Windows:
    """How many seconds back to read each of the `Readings`. None leaves one empty."""

    overall: float
    recent: float | None = None
    old: float | None = None


@dataclass(frozen=True)
class Readings:
    overall: Evidence | None
    """The new release's since it was applied, for its acceptance. None if it did not answer."""
    recent: Evidence = field(default_factory=Evidence)
    """The new release's, for its latency."""
    old: Evidence = field(default_factory=Evidence)
    """The old release's over the same time, while both run."""


@dataclass(frozen=True)
class Verdict:
    failure: str | None
    findings: str | None = None
    """What the final look has measured."""


def baseline_suffices(evidence: Evidence, waited_s: float, drafts: bool = True) -> bool:
    """It needs the canned prompts as well as any traffic, since that may end during the rollout."""
    canned = evidence.on_canned
    enough = not drafts or canned.drafted >= _CANNED_ROUNDS
    if enough and canned.ms_per_token and not 0 < evidence.drafted < AMPLE_ROUNDS:
        return True
    some = scored(evidence)[0].drafted >= LEAST_ROUNDS if drafts else is_timed(evidence)
    return waited_s > (_THIN_SECONDS if some else MISSING_SECONDS / 2)


def wants_canned(change: Change, overall: Evidence | None) -> bool:
    canned = (overall or Evidence()).on_canned
    if change.drafts and change.standard.judges_acceptance:
        return canned.drafted < _CANNED_ROUNDS
    return canned == Evidence() and not (overall and overall.ms_per_token)


def early_look(change: Change, readings: Readings, baseline: Evidence) -> str | None:
    standard = change.standard
    if reason := poor_acceptance(readings.overall or Evidence(), baseline, standard, final=False):
        return reason
    # Side by side, the old release shows whether it is the traffic that has changed.
    slower = poor_latency(readings.recent, baseline, standard)
    return slower and poor_latency(readings.recent, readings.old, standard)


def final_look(
    change: Change, readings: Readings, baseline: Evidence, settled_s: float, waited_s: float
) -> Verdict:
    """`waited_s` is the time since the first such look. Evidence that is late is waited for."""
    overall, recent, standard = readings.overall, readings.recent, change.standard
    if overall is None:
        return Verdict(SILENT if waited_s > MISSING_SECONDS else None)
    if reason := poor_acceptance(overall, baseline, standard, final=False):
        return Verdict(reason)
    if missing := _missing(change, overall, baseline):
        return Verdict(missing if waited_s > MISSING_SECONDS else None)
    if reason := poor_acceptance(overall, baseline, standard, final=True):
        return Verdict(reason if settled_s > _THIN_SECONDS else None)
    if is_timed(baseline) and not slowdown(recent, baseline):
        if waited_s <= _THIN_SECONDS:
            return Verdict(None)
        if not change.shares_cores:  # replicas answered them as they started
            recent = replace(recent, canned=overall.canned)
    findings = _findings(change, overall, baseline, slowdown(recent, baseline))
    return Verdict(poor_latency(recent, baseline, standard), findings)


def _missing(change: Change, overall: Evidence, baseline: Evidence) -> str | None:
    if change.drafts and (missing := missing_acceptance(overall, baseline, change.standard)):
        return missing
    return _UNTIMED if is_timed(baseline) and not is_timed(overall) else None


def _findings(change: Change, overall: Evidence, baseline: Evidence, ratio: float | None) -> str:
    own, kind = scored(overall)
    acceptance = "no drafts whose acceptance is judged"
    if own.drafted >= LEAST_ROUNDS:
        acceptance = f"{own.accepted / own.drafted:.0%} of first drafts accepted{kind}"
        if change.previous and change.drafted_before and not alike(overall, baseline):
            acceptance += ", and none of the old release's to compare with"
    latency = f"{ratio:.2f} times the old latency" if ratio else "no like load to judge latency"
    return f"{acceptance}; {latency}"
