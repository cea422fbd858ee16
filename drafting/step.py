"""What the engine reports about one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

MAX_K = 64
# Outside these, a time is a fault of the clock.
_LEAST_SECONDS, _MOST_SECONDS = 1e-7, 1e6

Delivery = Literal["drafted", "unregistered", "unreachable", "set aside", "late", "empty"]
"""Whether separate drafters gave a step any draft, or else why not."""


@dataclass(frozen=True)  # with slots, this and `Mix` would be pickled in Python, and slowly
class Score:
    """How the drafter's tokens compared with the target's, whichever draft was verified."""

    tried: bytes = b""
    """For each request that it was asked about, its tokens up to the first wrong one, as far as
    the target got."""
    right: bytes = b""
    spared: int = 0
    """Further rounds that it would have had without lookups."""
    spared_right: int = 0
    """Those in which its first token would have been right, by a sample."""


@dataclass(frozen=True)
class Mix:
    """What a step whose drafts were chosen among sources did, in the place of K of everything."""

    sources: bytes
    """For each decoding request, an index into `SOURCES`."""
    slots: int
    """Draft positions that the target computed, padding included."""
    passes: int
    """Of the drafter, in this step's time."""
    drafting_seconds: float | None = None
    """The drafter's part of that time, where it can be told apart."""
    score: Score = Score()
    padded: bool = False
    """Whether a request costs its draft positions even where the drafter had nothing for it."""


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
    """Tokens in the cache, summed over the decoding requests."""

    mixed: bool = False
    """K changed, so the time covers drafting for another K."""

    waited: float = 0.0
    """The part of `seconds` spent waiting for separate drafters."""

    stalls: int = 0
    """Separate drafters that were given up on."""

    late_prefill_tokens: int = 0
    """The previous step's prompt tokens, if the drafter reads them in this one's time."""

    mix: Mix | None = None
    """With it, `k` is what the drafter was planned for, and a draft may be longer."""

    delivery: Delivery | None = None
    """None unless this step wanted drafts from separate drafters."""

    borrowed: bool = False
    """Some of its drafts came from another release's drafters."""

    canned: bool = False
    """Its requests are a rollout's canned prompts. A batch of both kinds makes a step for each."""

    disturbed: bool = False
    """Requests of the other kind have affected its time or its K."""

    @property
    def measurable(self) -> bool:
        """Whether `seconds` is the cost of one round at `k`, of prompts, or of both."""
        worked = len(self.accepted) > 0 or self.prefill_tokens > 0
        return worked and not self.mixed and _LEAST_SECONDS < self.seconds < _MOST_SECONDS

    @property
    def timed(self) -> bool:
        """Whether `seconds` is the cost of one round at `k` and of nothing else."""
        return self.measurable and not self.prefill_tokens and not self.late_prefill_tokens
