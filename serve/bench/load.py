"""What a benchmark sends, and when: by streams, at a rate, or as it was logged."""

import heapq
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice

from drafting.errors import PacelineError
from serve.bench.bodies import Endpoint, requests
from serve.bench.prompts import Workload, in_turns
from serve.bench.results import Level
from serve.bench.traffic.request import Request
from serve.bench.turn import Turn

__all__ = ["Endpoint", "Load", "Paced", "Replay", "Turn", "requests"]

_MOST_TURNS_A_SESSION = 64
"""So many records for each session of a phase are searched for its turns."""
MAX_PHASE_REQUESTS = 100_000
_REPLAY_BYTES = 256 << 20
"""Of a log, in all repeats together."""
_SORTED_MIB = 32
_BYTES_A_RECORD, _BYTES_A_TOKEN = 1000, 6

_Phase = tuple[str, Level, list[Request]]


@dataclass(frozen=True)
class Load:
    """A closed loop: each stream sends its next request when its last is answered."""

    workloads: list[Workload]
    levels: Sequence[int]
    shift: bool = False
    max_tokens: int = 128
    requests: int = 8
    rounds: int = 1
    repeats: int = 3
    caps: bool = False
    """Whether `max_tokens` also holds for a request that has a limit of its own."""
    _turns: list[list[Turn]] = field(default_factory=list, init=False, compare=False)
    _coming: list[Iterator[list[_Phase]]] = field(default_factory=list, init=False, compare=False)

    def turns(self, group: int = 0) -> list[Turn]:
        """Every phase of every repeat, for one group of arms."""
        return [turn for n in range(self.repeats) for turn in self._of(group * self.repeats + n)]

    def phases(self, repeat: int = 0) -> list[_Phase]:
        """Each takes prompts that no earlier phase or repeat had, for as long as there are any."""
        return [(turn.workload, turn.level, turn.requests) for turn in self._of(repeat)]

    def _of(self, repeat: int) -> list[Turn]:
        if not self._coming:
            self._coming.append(self._repeats())
        while (n := len(self._turns)) <= repeat:
            phases, turns = next(self._coming[0]), []
            for place, (name, level, sent) in enumerate(phases):
                number = n * len(phases) + place
                arrivals = self._arrivals(number, place, sent)
                turns.append(Turn(number, n, place, name, level, sent, arrivals))
            self._turns.append(turns)
        return self._turns[repeat]

    def _repeats(self) -> Iterator[list[_Phase]]:
        groups = [[workload] for workload in self.workloads] if self.shift else [self.workloads]
        sources = [self._phases("mixed" if len(g) > 1 else g[0].name, in_turns(g)) for g in groups]
        while True:
            yield [phase for source in sources for phase in next(source)]

    def _phases(self, name: str, source: Iterator[Request]) -> Iterator[list[_Phase]]:
        """A stream takes a whole session, so a phase's size counts those."""
        ahead: list[Request] = []
        sizes = [(level, max(self.requests, self.rounds * level)) for level in self.levels]
        while True:
            yield [(name, level, _take_sessions(size, ahead, source)) for level, size in sizes]

    def _arrivals(self, number: int, place: int, sent: list[Request]) -> list[float] | None:
        return None


@dataclass(frozen=True)
class Paced(Load):
    """An open loop: requests arrive at random, whatever the server does."""

    rates: Sequence[float] = ()
    seconds: float = 0

    def _phases(self, name: str, source: Iterator[Request]) -> Iterator[list[_Phase]]:
        sizes = [max(self.requests, math.ceil(rate * self.seconds)) for rate in self.rates]
        if max(sizes) > MAX_PHASE_REQUESTS:
            raise PacelineError(
                f"a phase of {max(sizes):,} requests is beyond the limit of "
                f"{MAX_PHASE_REQUESTS:,}; lower --rate or --duration"
            )
        while True:
            yield [
                (name, f"{rate:g} req/s", list(islice(source, size)))
                for rate, size in zip(self.rates, sizes, strict=True)
            ]

    def _arrivals(self, number: int, place: int, sent: list[Request]) -> list[float]:
        """Poisson's, scaled so that every phase has exactly its rate."""
        rng, rate = random.Random(number), self.rates[place % len(self.rates)]
        times = list(accumulate((rng.expovariate(1) for _ in sent), initial=0.0))
        return [time * len(sent) / rate / times[-1] for time in times[:-1]]


@dataclass(frozen=True)
class Replay(Load):
    """An open loop on each log's own clock. A repeat takes the log's next stretch, or all of it."""

    requests: int = MAX_PHASE_REQUESTS
    """The most in a stretch, as `seconds` is its longest."""
    speed: float = 1
    seconds: float = 600
    cut: set[str] = field(default_factory=set, init=False, compare=False)
    """The workloads that are more than one stretch."""

    def _repeats(self) -> Iterator[list[_Phase]]:
        level = f"{self.speed:g}x the log's pace"
        sources = [(workload.name, self._stretches(workload)) for workload in self.workloads]
        while True:
            yield [(name, level, next(source)) for name, source in sources]

    def _stretches(self, workload: Workload) -> Iterator[list[Request]]:
        room = _REPLAY_BYTES / self.repeats / len(self.workloads)
        while True:
            stretch: list[Request] = []
            last, size = 0, 0
            for request in _by_time(workload):
                span = _logged_at(request) - _logged_at(stretch[0]) if stretch else 0
                if span / self.speed > self.seconds or len(stretch) == self.requests or size > room:
                    self.cut.add(workload.name)
                    yield stretch
                    last, stretch, size = len(stretch), [], 0
                stretch.append(request)
                size += request.lengths.tokens * _BYTES_A_TOKEN if request.lengths else request.size
            if 2 * len(stretch) >= last:  # a scrap would weigh as much as a whole stretch
                yield stretch

    def _arrivals(self, number: int, place: int, sent: list[Request]) -> list[float]:
        return [(_logged_at(request) - _logged_at(sent[0])) / self.speed for request in sent]


def _take_sessions(count: int, ahead: list[Request], source: Iterator[Request]) -> list[Request]:
    """Their turns may lie among those of other sessions, which are left in `ahead`."""
    sent: list[Request] = []
    others: list[Request] = []
    chosen: set[object] = set()
    waiting, in_sessions = iter(ahead), False
    for request in islice(chain(waiting, source), count * _MOST_TURNS_A_SESSION):
        if len(chosen) < count:
            chosen.add(request.session or len(sent))
            sent.append(request)
        else:
            (sent if request.session in chosen else others).append(request)
        in_sessions = in_sessions or bool(request.session)
        if len(chosen) == count and not in_sessions:
            break
    ahead[:] = [*others, *waiting]
    return sent


def _by_time(workload: Workload) -> Iterator[Request]:
    """Logs are written as requests end, or session by session, so it reads ahead to sort them."""
    ahead: list[tuple[float, int, Request]] = []
    size, latest, sessions = 0, -math.inf, dict[str, float]()
    for number, request in enumerate(workload):
        if request.session in sessions and request.seconds is None and not request.unread_time:
            request = replace(request, seconds=sessions[request.session])  # it follows at once
        if (at := _logged_at(request)) < latest:
            raise PacelineError(
                f"{request.place}: this arrived before requests more than {_SORTED_MIB} MiB "
                "above it; sort the file by its timestamps, oldest first"
            )
        sessions |= {request.session: at} if request.session else {}
        heapq.heappush(ahead, (at, number, request))
        size += request.size + _BYTES_A_RECORD
        while size > _SORTED_MIB << 20:
            latest, _, first = heapq.heappop(ahead)
            size -= first.size + _BYTES_A_RECORD
            yield first
    yield from (request for *_, request in sorted(ahead))


def _logged_at(request: Request) -> float:
    if request.seconds is None:
        problem = "there is no `timestamp` to replay it by"
        if request.unread_time:
            problem = f"its timestamp is {request.unread_time!r:.40}"
        raise PacelineError(
            f"{request.place}: {problem}; give one as a number or in ISO 8601, or send the file "
            "by --concurrency or --rate"
        )
    return request.seconds
