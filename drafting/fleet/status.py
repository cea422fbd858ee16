"""The body of `GET /speculation`."""

from typing import Literal

from pydantic import BaseModel

from drafting.counts import Tally
from drafting.tuner.explanation import Insight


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


class DrafterLoad(BaseModel):
    load: float = 0.0
    """The share of the last half second that its engine was at work."""
    targets: int = 0
    sequences: int = 0
    rounds: int = 0
    hits: int = 0
    """Rounds whose outcome it had foreseen."""
    hit_rate: float = 0.0
    wait_ms: float = 0.0
    """How long a target has lately waited for it, in a step."""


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


class Status(BaseModel):
    method: str | None
    placement: str | None
    k: int
    pinned: int | None
    max_k: int
    lengths: list[int]
    held: str | None
    """Why K cannot change on this engine, if it cannot."""
    autotuner: Literal["tuning", "off", "unreachable"]
    drafted_tokens: int
    accepted_tokens: int
    mean_accepted_length: float
    acceptance_by_position: list[float]
    by_k: dict[int, Tally]
    replicas: list[ReplicaStatus]
    drafters: list[DrafterStatus] = []
    tuners: dict[str, Insight]
    """One for each kind of hardware."""
    warnings: list[str]
    releases: list[ReleaseStatus] = []
    """Two during a rollout, the newer first."""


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
            "replicas": [replica for status in serving for replica in status.replicas],
            "drafters": [drafter for status in newest_first for drafter in status.drafters],
            "warnings": list(dict.fromkeys(w for status in serving for w in status.warnings)),
        }
    )
