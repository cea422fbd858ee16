"""Recent steps: a release's, by which a rollout judges it, and one replica's."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

from drafting.counts import Tokens, first_drafts
from drafting.plan import band_of
from drafting.sources import HISTORY
from drafting.step import Step

_ENTRIES = 20_000
_LEAST_SAMPLES = 5
_IDLE_SECONDS = 3.0
_WANTED_SECONDS = 5.0

_WINDOW_SECONDS = 3.0
_WINDOW_STEPS = 500


@dataclass(frozen=True)
class Evidence:
    """That of users' requests. Steps with another release's drafts are no part of it."""

    drafted: int = 0
    """Rounds that the drafter had, or would have had without lookups."""
    accepted: int = 0
    """Those whose first draft was accepted. Unlike the mean length, this does not depend on K."""
    ms_per_token: dict[int, float] = field(default_factory=dict)
    """The median time between one request's tokens, by band of batch size. Rounds drafted from the
    history are left out, since a new release has none yet."""
    canned: "Evidence | None" = None
    """The same for the canned prompts. Their latency is at the best K that users could get."""
    empty: int = 0
    """Steps for which separate drafters answered with no tokens."""
    lack: str | None = None
    """If there are too few drafts: the likeliest cause, and its cure."""

    @property
    def on_canned(self) -> "Evidence":
        return self.canned or Evidence()


class _Entry(NamedTuple):
    at: float
    first: Tokens
    ms_per_token: dict[int, float]
    deliveries: Counter[str]
    k: int | None = None
    """Of a canned step. Users' steps are pooled, at whatever K they were given."""

    @classmethod
    def of(cls, at: float, steps: Sequence[Step], timed: bool = True) -> "_Entry":
        own = [step for step in steps if not step.borrowed]
        waited, tokens = defaultdict[int, float](float), defaultdict[int, int](int)
        for step in (step for step in own if timed and not (step.prefill_tokens or step.disturbed)):
            rounds = step.accepted
            if step.mix and HISTORY in step.mix.sources:
                pairs = zip(step.accepted, step.mix.sources, strict=True)
                rounds = [accepted for accepted, source in pairs if source != HISTORY]
            if len(rounds):
                waited[band := band_of(len(step.accepted))] += step.seconds * len(rounds)
                tokens[band] += len(rounds) + sum(rounds)
        times = {band: 1000 * waited[band] / tokens[band] for band in waited}
        deliveries = ("borrowed" if s.borrowed else s.delivery for s in steps if s.delivery)
        return cls(at, first_drafts(own), times, Counter[str](deliveries))


def _summed(entries: Iterable[_Entry], start: float) -> Evidence:
    recent = [entry for entry in entries if entry.at >= start]
    samples = defaultdict[tuple[int, int | None], list[float]](list)
    for entry in recent:
        for band, ms in entry.ms_per_token.items():
            samples[band, entry.k].append(ms)
    medians = [(median(ms), band) for (band, _), ms in samples.items() if len(ms) >= _LEAST_SAMPLES]
    return Evidence(
        sum(entry.first.drafted_tokens for entry in recent),
        sum(entry.first.accepted_tokens for entry in recent),
        {band: ms for ms, band in sorted(medians, reverse=True)},
        empty=sum(entry.deliveries["empty"] for entry in recent),
    )


class Ledger:
    def __init__(self) -> None:
        self._users: deque[_Entry] = deque(maxlen=_ENTRIES)
        self._canned: deque[_Entry] = deque(maxlen=_ENTRIES)
        self._asked_at = self._insisted_at = float("-inf")

    def add(self, now: float, steps: Sequence[Step], fixed_k: int | None = None) -> None:
        """`fixed_k` is what users get, unless K is tuned."""
        if users := [step for step in steps if not step.canned]:
            self._users.append(_Entry.of(now, users))
        for step in (step for step in steps if step.canned):  # a GPU's all fit in a report or two
            entry = _Entry.of(now, [step], timed=fixed_k in (None, step.k))
            self._canned.append(entry._replace(k=step.k))

    def is_insisted_on(self, now: float) -> bool:
        return now - self._insisted_at < _WANTED_SECONDS

    def wants_traffic(self, now: float) -> bool:
        """Whether it was lately asked and has no users, or was insisted on."""
        idle = not self._users or now - self._users[-1].at >= _IDLE_SECONDS
        return self.is_insisted_on(now) or (idle and now - self._asked_at < _WANTED_SECONDS)

    def ask(self, now: float, seconds: float, insist: bool = False) -> Evidence:
        self._asked_at = now
        if insist:
            self._insisted_at = now
        return self.since(now - seconds)

    def since(self, start: float) -> Evidence:
        canned = _summed(self._canned, start)
        return replace(_summed(self._users, start), canned=canned if canned != Evidence() else None)

    def deliveries(self, start: float) -> Counter[str]:
        counts = Counter[str]()
        for entry in (*self._users, *self._canned):
            if entry.deliveries and entry.at >= start:
                counts.update(entry.deliveries)
        return counts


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
