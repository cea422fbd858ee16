"""What the engine reports about one step."""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_K = 64


@dataclass(frozen=True, slots=True)
class Step:
    """One pass of the target over a batch."""

    k: int
    """The proposal length that this step verified."""

    seconds: float

    accepted: Sequence[int]
    """For each decoding request, the draft tokens accepted, without the target's own token."""

    drafted: Sequence[int] | None = None
    """For each of those requests, the draft tokens verified. None means `k` for all."""

    prefill_tokens: int = 0
    """Prompt tokens computed in this step."""

    context_tokens: int = 0
    """Tokens in the cache for the whole batch."""

    mixed: bool = False
    """The time covers drafting for another K, or drafting over a prompt."""

    waited: float = 0.0
    """The part of `seconds` spent waiting for separate drafters."""

    stalls: int = 0
    """Separate drafters that were given up on."""

    @property
    def timed(self) -> bool:
        """Whether `seconds` is the cost of one round at `k` and of nothing else."""
        clean = not self.mixed and not self.prefill_tokens
        return clean and len(self.accepted) > 0 and 0 < self.seconds < float("inf")
