"""The record of a rollout under way."""

from typing import Any, Literal

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from drafting.fleet.windows import Evidence

_FIRST = ("drafted", "accepted", "ms_per_token")
"""All that a baseline had in version 1. It is read as that of users' requests."""


class Entry(BaseModel):
    previous: dict[str, Any] | None
    """The application's last good config. None if it is new."""
    release: str
    """The code version that was applied in its place."""
    baseline: Evidence = Evidence()
    restoring_args: dict[str, Any] | None = None
    """For `previous`, with the commits that it ran."""

    @model_serializer(mode="wrap")
    def _as_given(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """What version 2 added is left out while it is unset, so version 1 is stored as it was."""
        fields = serialize(self)
        fields["baseline"] = {k: v for k, v in fields["baseline"].items() if v or k in _FIRST}
        return {k: v for k, v in fields.items() if v is not None or k == "previous"}


class Journal(BaseModel):
    format: Literal["paceline-rollout"] = "paceline-rollout"
    version: Literal[1, 2] = 2
    job: str
    """The Ray job of the command that follows it."""
    apps: dict[str, Entry] = {}
