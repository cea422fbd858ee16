"""The target's side: which drafter has which request, and which drafters are worth waiting for.

The target owns the truth. It sends committed tokens, any drafter can rebuild from them, and
whatever goes wrong here, the step goes on without drafts.
"""

import itertools
import queue
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from drafting.remote.channel import Channel, Inbox
from drafting.remote.protocol import Ask, Commit, Draft, Drafts, Endpoint
from drafting.remote.waiting import CircuitBreaker, WaitBudget
from drafting.step import Delivery

_LONG_CATCH_UP = 80
"""A drafter that is more tokens behind than this catches up without being waited for."""
_MAX_TOKENS_A_MESSAGE = 4 << 20
_REDIAL_SECONDS = 1.0
_MOVE_SECONDS = 2.0
"""Moving a request costs a prefill, so it outlasts a shorter absence of its drafter."""
_SILENCE_SECONDS = 20.0


@dataclass(eq=False)
class _Drafter:
    channel: Channel
    dialled_at: float
    breaker: CircuitBreaker
    owed_since: float | None = None
    """Since when it has been asked for drafts without delivering one in time."""
    expected_at: float = 0.0
    """When it says that its next draft of this round will arrive."""
    sequences: dict[int, "_Sequence"] = field(default_factory=dict)
    placed: int = 0
    has_answered: bool = False
    commits: list[Commit] = field(default_factory=list)
    released: list[int] = field(default_factory=list)
    waited: list[float] = field(default_factory=list)

    @property
    def usable(self) -> bool:
        return self.breaker.lost_at is None and not self.channel.closed


@dataclass(eq=False)
class _Sequence:
    name: str
    id: int
    drafter: _Drafter
    sent: int = 0
    priming_since: float | None = None
    drafted_in: int = -1


class RemoteDrafts:
    def __init__(self, vocab_size: int) -> None:
        self.wait_budget = WaitBudget()
        self.stalls = 0
        """Times that a drafter kept the target waiting in vain, and was set aside for it."""
        self.confidences: dict[str, list[float]] = {}
        """Of the drafts of the latest round."""
        self.borrowed = False
        """Whether another release's drafter gave any of them."""
        self._least_chance = 0.0
        self._vocab_size = vocab_size
        self._inbox: Inbox = queue.Queue(maxsize=1024)
        self._drafters: dict[str, _Drafter] = {}
        self._sequences: dict[str, _Sequence] = {}
        self._ids = itertools.count()
        self._round = self._k = self._batch = 0
        self._drafting = True
        self._asked_at = 0.0
        self._resumed_at = time.perf_counter()
        self._awaited: set[_Sequence] = set()
        self._asked: set[_Drafter] = set()
        self._drafts: dict[str, list[int]] = {}

    def connect(self, endpoints: Iterable[Endpoint]) -> None:
        """Dial new drafters. A connection ends only when it fails, not when it goes unlisted."""
        self._drain()
        now = time.perf_counter()
        for name, drafter in list(self._drafters.items()):
            if drafter.channel.closed and now - drafter.dialled_at > _REDIAL_SECONDS:
                del self._drafters[name]
        for endpoint in endpoints:
            if endpoint.id not in self._drafters:
                channel = Channel(endpoint, self._vocab_size, self._inbox)
                self._drafters[endpoint.id] = _Drafter(channel, now, CircuitBreaker(now))
        for drafter in self._drafters.values():
            if not drafter.placed and self._drafting:  # so that it is ready for the first request
                self._try(drafter, now)
        self._flush()

    def wait_at_least(self, seconds: float) -> None:
        if seconds > self.wait_budget.floor_seconds:  # those that were too slow may now do
            for drafter in self._drafters.values():
                drafter.breaker.try_again_soon()
        self.wait_budget.floor_seconds = seconds

    def prime(self, k: int, prompts: Mapping[str, Sequence[int]]) -> None:
        """Have drafters read new prompts while the target does."""
        if k and prompts:
            self._k = k
            self.release(prompts)  # a request that resumes after preemption starts afresh
            self._commit(prompts)
        self._flush()

    def ask(
        self, k: int, committed: Mapping[str, Sequence[int]], least_chance: float = 0.0
    ) -> bool:
        """After a step, ask for the next drafts. Return whether any are now on their way."""
        self._drain()
        now = time.perf_counter()
        if committed:
            self.wait_budget.note_step(now - self._resumed_at)
        drafted = [
            s for s in map(self._sequences.get, committed) if s and s.drafted_in == self._round
        ]
        if drafted:
            gained = sum(len(committed[s.name]) - s.sent - 1 for s in drafted)
            self.wait_budget.note_accepted(gained / len(drafted))

        self._round, self._drafting = self._round + 1, k > 0
        self._asked_at, self._batch = now, len(committed)
        self._awaited, self._drafts, self.confidences = set(), {}, {}
        self._least_chance, self.borrowed = least_chance, False
        if k and committed:
            self._k = k
            self._commit(committed)
            for drafter in self._drafters.values():
                self._try(drafter, now)
        self._flush()
        return bool(self._awaited)

    def collect(self) -> dict[str, list[int]]:
        """Before a step, take the drafts that are in, waiting for the rest while that pays."""
        began = time.perf_counter()
        asked, self._asked = dict.fromkeys(self._asked, 0.0), set()
        self._drain()
        while self._awaited:
            missing, present = len(self._awaited), len(self._drafts)
            budget = self.wait_budget.seconds(missing, present, self._batch - missing - present)
            late = {sequence.drafter for sequence in self._awaited}
            deadline = self._asked_at + budget
            if min(drafter.expected_at for drafter in late) > deadline:
                break
            arrived = self._receive(deadline - time.perf_counter())
            asked |= dict.fromkeys(late, time.perf_counter() - began)
            if not arrived:
                break
        self._resumed_at = now = time.perf_counter()
        for drafter, seconds in asked.items():
            drafter.waited = [*drafter.waited[-15:], seconds]
            owed = drafter.owed_since
            if owed is not None and now - owed >= self.wait_budget.seconds():
                self.stalls += 1
                drafter.owed_since = None
                drafter.breaker.lose(now)
            elif owed is None:
                drafter.breaker.note_timely_round()
        drafts, self._drafts, self._awaited = self._drafts, {}, set()
        return drafts

    def delivery(self, drafts: Mapping[str, list[int]]) -> Delivery:
        """Judge what `collect` has just returned, in a round that wanted drafts."""
        drafters = self._drafters.values()
        if drafts:
            return "drafted" if any(drafts.values()) else "empty"
        if any(drafter.usable for drafter in drafters):
            return "late"
        if any(drafter.has_answered and not drafter.channel.closed for drafter in drafters):
            return "set aside"
        return "unreachable" if drafters else "unregistered"

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            self._drafts.pop(name, None)
            if sequence := self._sequences.pop(name, None):
                del sequence.drafter.sequences[sequence.id]
                sequence.drafter.released.append(sequence.id)
                self._awaited.discard(sequence)
                if not sequence.drafter.sequences:
                    sequence.drafter.owed_since = None

    def _commit(self, committed: Mapping[str, Sequence[int]]) -> None:
        now, room = time.perf_counter(), _MAX_TOKENS_A_MESSAGE
        for name, tokens in committed.items():
            if not (sequence := self._place(name)):
                continue
            drafter, behind = sequence.drafter, len(tokens) - sequence.sent
            if sequence.priming_since is not None:
                if now - sequence.priming_since > _SILENCE_SECONDS:
                    drafter.channel.close("it does not answer")
                continue
            if not 0 < behind <= room:
                continue
            room -= behind
            prime = not sequence.sent or behind > _LONG_CATCH_UP
            drafter.commits.append(
                Commit(sequence.id, sequence.sent, list(tokens[-behind:]), prime)
            )
            sequence.sent = len(tokens)
            if prime:
                sequence.priming_since = now
            else:
                self._awaited.add(sequence)
                self._asked.add(drafter)
                drafter.expected_at = 0.0
                drafter.owed_since = drafter.owed_since or self._asked_at

    def _place(self, name: str) -> _Sequence | None:
        """A request stays with its drafter, unless that is out of use and another is not."""
        sequence = self._sequences.get(name)
        if sequence and sequence.drafter.usable:
            return sequence
        if sequence and not sequence.drafter.channel.closed:
            away = time.perf_counter() - (sequence.drafter.breaker.lost_at or 0)
            if away < _MOVE_SECONDS:
                return None
        if not (usable := [drafter for drafter in self._drafters.values() if drafter.usable]):
            return None
        self.release([name])
        drafter = min(
            usable, key=lambda d: (d.channel.endpoint.borrowed, len(d.sequences), d.placed)
        )
        drafter.placed += 1
        sequence = self._sequences[name] = _Sequence(name, next(self._ids), drafter)
        drafter.sequences[sequence.id] = sequence
        return sequence

    def _try(self, drafter: _Drafter, now: float) -> None:
        """Time a drafter that is out of use, on a question that nobody waits for."""
        breaker = drafter.breaker
        if breaker.trial and now - breaker.trial[1] > _SILENCE_SECONDS:
            drafter.channel.close("it does not answer")
        elif breaker.trial_is_due(now):
            breaker.trial = (next(self._ids), now)
            drafter.commits.append(Commit(breaker.trial[0], 0, [0]))
            self.wait_budget.forget_a_little()

    def _flush(self) -> None:
        for drafter in self._drafters.values():
            if drafter.commits or drafter.released:
                k = max(self._k, 1)
                news = drafter.commits, drafter.released, drafter.waited
                drafter.channel.send(Ask(self._round, k, *news, self._least_chance))
                drafter.commits, drafter.released, drafter.waited = [], [], []

    def _drain(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._handle(*self._inbox.get_nowait())

    def _receive(self, seconds: float) -> bool:
        if seconds <= 0:
            return False
        try:
            self._handle(*self._inbox.get(timeout=seconds))
        except queue.Empty:
            return False
        return True

    def _handle(self, channel: Channel, arrived_at: float, message: Drafts | None) -> None:
        drafter = self._drafters.get(channel.endpoint.id)
        if not drafter or drafter.channel is not channel:
            return
        drafter.has_answered |= message is not None
        for draft in message.drafts if message else ():
            if draft.round > self._round or max(draft.tokens, default=0) >= self._vocab_size:
                channel.close("it sent a token or a round that does not exist")
            if not channel.closed:
                self._take(drafter, draft, arrived_at)
        if message and message.round == self._round:
            drafter.expected_at = arrived_at + message.eta
        if channel.closed:
            drafter.owed_since = None
            self._awaited = {s for s in self._awaited if s.drafter is not drafter}

    def _take(self, drafter: _Drafter, draft: Draft, arrived_at: float) -> None:
        if drafter.breaker.trial and draft.sequence == drafter.breaker.trial[0]:
            drafter.breaker.judge_trial(arrived_at, self.wait_budget.seconds())
            drafter.released.append(draft.sequence)
        elif sequence := drafter.sequences.get(draft.sequence):
            if sequence in self._awaited and draft.round == self._round:
                self._awaited.remove(sequence)
                self._drafts[sequence.name] = draft.tokens[: self._k]
                self.confidences[sequence.name] = draft.confidences
                self.borrowed |= drafter.channel.endpoint.borrowed
                sequence.drafted_in, drafter.owed_since = self._round, None
            elif not draft.tokens:
                sequence.priming_since = None
