"""The record of a rollout under way."""

from typing import Any, Literal

from pydantic import BaseModel

from drafting.fleet.windows import Evidence


class Entry(BaseModel):
    previous: dict[str, Any] | None
    """The application's last good config. None if it is new."""
    release: str
    """The code version that was applied in its place."""
    baseline: Evidence = Evidence()


class Journal(BaseModel):
    format: Literal["paceline-rollout"] = "paceline-rollout"
    version: Literal[1] = 1
    job: str
    """The Ray job of the command that follows it."""
    apps: dict[str, Entry] = {}
