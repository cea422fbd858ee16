"""What a scheduler and its devices tell each other, with each step and its result."""

from dataclasses import dataclass, fields
from typing import Any

from vllm.v1.outputs import ModelRunnerOutput

from drafting.engine.scheduling.recorder import DeviceSeconds


@dataclass(repr=False)
class Orders:
    """Every rank gets the same, so all draft alike."""

    changes: Any
    """To the store."""
    chances: Any
    names: list[str]
    rows: Any
    """For each of those requests, its row of `drafting.sources.copies`."""
    copy_tokens: int
    passes: int
    paused: bool = False
    """K is 0. Otherwise a step without passes is one that lookups serve."""

    def anon_repr(self) -> str:
        """What vLLM logs when a step fails."""
        return "Orders"


class NotedOutput(ModelRunnerOutput):
    notes: Any = None
    """For each request: its verified draft's source and length, then the drafter's own tokens."""
    real_drafts: list[int] | None = None
    """Without lookups: for each request, the drafts that were verified and were not padding."""
    seconds: DeviceSeconds | None = None

    @classmethod
    def of(cls, output: Any) -> "NotedOutput":
        noted = cls.__new__(cls)
        for field in fields(output):
            setattr(noted, field.name, getattr(output, field.name))
        return noted
