"""A replica's side of routing. A router claims a seat before it sends a request, so the request is
not refused, and other routers learn from the seats taken what the replica's cache holds."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from serve.routing.policy import Load
from serve.routing.prompts import Prompt

_SEAT_SECONDS = 10.0
"""After this, the request is taken to have got lost."""
_HALF_LIFE_SECONDS = 60.0
_JOURNAL = 1024


@dataclass(frozen=True)
class Claim:
    router: str
    request_id: str
    prompt: Prompt
    tenant: str = ""


class Answer(Enum):
    SEATED = auto()
    FULL = auto()
    CONTESTED = auto()
    """Only the seats of requests that have not arrived are in the way, and those may be lost."""
    UNKNOWN_KEY = auto()
    """Every replica would refuse it, so it takes no seat."""


@dataclass(frozen=True)
class News:
    load: Load
    cursor: int
    prompts: list[Prompt]
    """Those that other routers have sent."""


class Seats:
    """Routers call from the actor's thread, and requests arrive on another."""

    def __init__(
        self, in_flight: Callable[[], int], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._in_flight, self._clock = in_flight, clock
        self._lock = threading.RLock()
        self._waiting: deque[tuple[float, Claim]] = deque()
        self._journal: deque[Claim] = deque(maxlen=_JOURNAL)
        self._served = 0
        self._recent, self._recent_bytes, self._faded_at = 0.0, 0.0, clock()

    def hold(self, claim: Claim) -> None:
        with self._lock:
            self._waiting.append((self._clock() + _SEAT_SECONDS, claim))

    def take(self, request_id: str) -> None:
        """The request has arrived, and has been admitted."""
        with self._lock:
            seat = next((s for s in self._waiting if s[1].request_id == request_id), None)
            if seat:
                self._waiting.remove(seat)
                self._journal.append(seat[1])
                self._served += 1
                self._fade()
                self._recent += 1
                self._recent_bytes += seat[1].prompt.size

    def waiting(self) -> list[Claim]:
        with self._lock:
            while self._waiting and self._waiting[0][0] < self._clock():
                self._waiting.popleft()
            return [claim for _, claim in self._waiting]

    def load(self) -> Load:
        with self._lock:
            self._fade()
            sizes = [claim.prompt.size for claim in self.waiting()]
            active = self._in_flight() + len(sizes)
            return Load(active, self._recent + len(sizes), self._recent_bytes + sum(sizes))

    def news(self, router: str, cursor: int) -> News:
        with self._lock:
            unseen = itertools.islice(reversed(self._journal), self._served - cursor)
            prompts = [claim.prompt for claim in unseen if claim.router != router]
            return News(self.load(), self._served, prompts[::-1])

    def _fade(self) -> None:
        before, self._faded_at = self._faded_at, self._clock()
        left = 0.5 ** ((self._faded_at - before) / _HALF_LIFE_SECONDS)
        self._recent *= left
        self._recent_bytes *= left
