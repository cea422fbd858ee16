"""The body of `GET /speculation`."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel

from drafting.counts import Tally, Tokens, Totals
from drafting.fleet.gain.estimate import Gain
from drafting.fleet.members import SILENT_SECONDS, Member
from drafting.fleet.messages import Pin, SelfTest
from drafting.fleet.tuners import Tuners
from drafting.remote.load import DrafterLoad
from drafting.tuner.explanation import Explanation


class ReplicaStatus(BaseModel):
    id: str
    node: str
    release: str = ""
    hardware: str
    k: int
    batch_size: float
    tokens_per_second: float
    drafted_tokens: int
    accepted_tokens: int
    # Of builtin types, since a release that has no `SelfTest` must be able to unpickle this.
    self_tested: list[int] = []
    self_test_skipped: str | None = None


class DrafterStatus(DrafterLoad):
    id: str
    node: str


class ReleaseStatus(BaseModel):
    id: str
    replicas: int
    method: str | None
    k: int
    pinned: int | None
    drafted_tokens: int
    accepted_tokens: int
    mean_accepted_length: float


GainStatus = dict[str, float | str | None]
"""`value`, `low` and `high`, or else in `unmeasured` the reason and what would measure it. Of
builtin types, since a release that has no `Gain` must be able to unpickle this."""


class Status(BaseModel):
    method: str | None
    placement: str | None
    k: int
    pinned: int | None
    max_k: int
    lengths: list[int]
    held: str | None
    """Why K cannot change on this engine, if it cannot."""
    autotuner: Literal["tuning", "off", "unreachable", "failing"]
    drafted_tokens: int
    accepted_tokens: int
    mean_accepted_length: float
    acceptance_by_position: list[float]
    by_k: dict[int, Tally]
    by_source: dict[str, Tokens] = {}
    first_drafts: Tokens | None = None
    replicas: list[ReplicaStatus]
    drafters: list[DrafterStatus] = []
    tuners: dict[str, Explanation]
    """One for each kind of hardware."""
    warnings: list[str]
    releases: list[ReleaseStatus] = []
    """Two during a rollout, the newer first."""
    gains: dict[str, GainStatus] = {}
    """Decode speed over that without drafts, with its 95% interval, for each kind of hardware."""


def across_releases(newest_first: list[Status]) -> Status:
    """The figures of the newest release that serves, with the replicas of all."""
    serving = [status for status in newest_first if status.replicas] or newest_first[:1]
    releases = [
        ReleaseStatus(
            id=status.replicas[0].release,
            replicas=len(status.replicas),
            **status.model_dump(include=ReleaseStatus.model_fields.keys() - {"replicas"}),
        )
        for status in serving
        if status.replicas
    ]
    return serving[0].model_copy(
        update={
            "releases": releases,
            "gains": getattr(serving[0], "gains", {}),  # an earlier release's pickle has none
            "replicas": [replica for status in serving for replica in status.replicas],
            "drafters": [drafter for status in newest_first for drafter in status.drafters],
            "warnings": list(dict.fromkeys(w for status in serving for w in status.warnings)),
        }
    )


def describe(
    tuners: Tuners, pin: Pin, live: Sequence[Member], totals: Totals, now: float
) -> Status:
    """All but the drafters, the tuners, the gains and the warnings."""
    settings, overall = tuners.settings, totals.overall

    def k_in_use(members: Sequence[Member]) -> int:
        if pin.k is not None:
            return pin.k
        if used := sum((member.activity.steps_by_k() for member in members), Counter[int]()):
            return used.most_common(1)[0][0]
        return tuners.plan(members[0].replica, pin).best(1) if members else settings.max_k

    latest = max((member.worked_at for member in live), default=0.0)
    return Status(
        method=settings.method,
        placement=settings.placement,
        k=k_in_use([member for member in live if member.worked_at >= latest - SILENT_SECONDS]),
        pinned=pin.k,
        max_k=settings.max_k,
        lengths=list(settings.lengths),
        held=next((member.replica.held for member in live if member.replica.held), None),
        autotuner="tuning" if settings.tuning else "off",
        drafted_tokens=sum(overall.drafted),
        accepted_tokens=sum(overall.accepted),
        mean_accepted_length=overall.mean_accepted_length,
        acceptance_by_position=overall.acceptance_by_position,
        by_k=totals.by_k,
        by_source=totals.by_source,
        first_drafts=totals.first_drafts,
        replicas=[_describe_replica(member, k_in_use([member]), now) for member in live],
        tuners={},
        warnings=[],
    )


def describe_gain(gain: Gain | str) -> GainStatus:
    if isinstance(gain, str):
        return dict.fromkeys(Gain._fields) | {"unmeasured": gain}
    return {**gain._asdict(), "unmeasured": None}


def _describe_replica(member: Member, k: int, now: float) -> ReplicaStatus:
    working, overall = now - member.worked_at < SILENT_SECONDS, member.totals.overall
    test = member.replica.self_test or SelfTest()
    return ReplicaStatus(
        id=member.replica.id,
        node=member.replica.node,
        release=member.replica.release,
        hardware=member.replica.hardware,
        k=k,
        batch_size=member.activity.batch_size() if working else 0,
        tokens_per_second=member.activity.tokens_per_second() if working else 0,
        drafted_tokens=sum(overall.drafted),
        accepted_tokens=sum(overall.accepted),
        self_tested=list(test.lengths),
        self_test_skipped=test.skipped,
    )


class DatedStatus(NamedTuple):
    since: float
    """When its Autotuner started, by the calendar."""
    status: Status
