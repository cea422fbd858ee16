"""Recent steps: a release's, by which a rollout judges it, and one replica's."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median

from drafting.counts import first_drafts
from drafting.plan import band_of
from drafting.sources import HISTORY
from drafting.step import Step

_ENTRIES = 20_000
_LEAST_SAMPLES = 5
_IDLE_SECONDS = 3.0

_WINDOW_SECONDS = 3.0
_WINDOW_STEPS = 500


@dataclass(frozen=True)
class Evidence:
    drafted: int = 0
    """Rounds that the drafter had, or would have had without lookups."""
    accepted: int = 0
    """Those whose first draft was accepted. Unlike the mean length, this does not depend on K."""
    ms_per_token: dict[int, float] = field(default_factory=dict)
    """The median time between one request's tokens, by band of batch size. Rounds drafted from the
    history are left out, since a new release has none yet."""


class Ledger:
    def __init__(self) -> None:
        self._entries: deque[tuple[float, Evidence]] = deque(maxlen=_ENTRIES)
        self._wanted_until = float("-inf")

    def add(self, now: float, steps: Sequence[Step]) -> None:
        if not steps:
            return
        waited, tokens = defaultdict[int, float](float), defaultdict[int, int](int)
        for step in (step for step in steps if not step.prefill_tokens):
            rounds = step.accepted
            if step.mix and HISTORY in step.mix.sources:
                pairs = zip(step.accepted, step.mix.sources, strict=True)
                rounds = [accepted for accepted, source in pairs if source != HISTORY]
            if len(rounds):
                waited[band := band_of(len(step.accepted))] += step.seconds * len(rounds)
                tokens[band] += len(rounds) + sum(rounds)
        times = {band: 1000 * waited[band] / tokens[band] for band in waited}
        first = first_drafts(steps)
        self._entries.append((now, Evidence(first.drafted_tokens, first.accepted_tokens, times)))

    def wants_traffic(self, now: float) -> bool:
        """Whether it was lately asked, and had no fresh steps."""
        return now < self._wanted_until

    def ask(self, now: float, seconds: float) -> Evidence:
        if not self._entries or now - self._entries[-1][0] >= _IDLE_SECONDS:
            self._wanted_until = now + _IDLE_SECONDS
        return self.since(now - seconds)

    def since(self, start: float) -> Evidence:
        recent = [entry for at, entry in self._entries if at >= start]
        samples = defaultdict[int, list[float]](list)
        for entry in recent:
            for band, ms in entry.ms_per_token.items():
                samples[band].append(ms)
        return Evidence(
            sum(entry.drafted for entry in recent),
            sum(entry.accepted for entry in recent),
            {band: median(ms) for band, ms in samples.items() if len(ms) >= _LEAST_SAMPLES},
        )


class Activity:
    def __init__(self) -> None:
        self._steps: deque[Step] = deque()
        self._seconds = 0.0

    def add(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if len(step.accepted):
                self._steps.append(step)
                self._seconds += step.seconds
        # A few steps always stay, so that one slow probe does not pass for the K in use.
        while len(self._steps) > 5 and (
            self._seconds > _WINDOW_SECONDS or len(self._steps) > _WINDOW_STEPS
        ):
            self._seconds -= self._steps.popleft().seconds

    def steps_by_k(self) -> Counter[int]:
        return Counter(step.k for step in self._steps)

    def batch_size(self) -> float:
        return sum(len(step.accepted) for step in self._steps) / max(len(self._steps), 1)

    def tokens_per_second(self) -> float:
        tokens = sum(len(step.accepted) + sum(step.accepted) for step in self._steps)
        return tokens / self._seconds if self._seconds > 0 else 0.0
