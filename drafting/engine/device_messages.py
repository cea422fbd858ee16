"""What a scheduler and the lookup on its devices tell each other, with each step and its result."""

from dataclasses import dataclass, fields
from typing import Any

from vllm.v1.outputs import ModelRunnerOutput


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

    def anon_repr(self) -> str:
        """What vLLM logs when a step fails."""
        return "Orders"


class NotedOutput(ModelRunnerOutput):
    notes: Any
    """For each request: its verified draft's source and length, then the drafter's own tokens."""

    @classmethod
    def of(cls, output: Any, notes: Any) -> "NotedOutput":
        noted = cls.__new__(cls)
        for field in fields(output):
            setattr(noted, field.name, getattr(output, field.name))
        noted.notes = notes
        return noted
