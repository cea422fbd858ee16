"""The body of `GET /speculation`."""

from typing import Literal

from pydantic import BaseModel

from drafting.insight import Insight
from drafting.totals import Tally


class ReplicaStatus(BaseModel):
    id: str
    node: str
    hardware: str
    k: int
    batch_size: float
    tokens_per_second: float
    drafted_tokens: int
    accepted_tokens: int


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
    tuners: dict[str, Insight]
    """One for each kind of hardware."""
    warnings: list[str]
