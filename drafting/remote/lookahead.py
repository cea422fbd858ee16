"""The drafter's side: drafts on demand, and works ahead while the target verifies.

A round can end in two ways: all drafts are accepted and the target adds one token, or it replaces
one of them. The main branch carries on as if the first happened. Side branches take the drafter's
next-best token at its most doubtful positions. When the outcome arrives and a branch foresaw it,
the next draft is ready. A branch ends where a draft would: at K tokens, or once it is unsure.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from drafting.remote.protocol import Commit, Draft, ProtocolError

Guesses = list[tuple[int, float]]
"""The likeliest tokens at one position with their probabilities, the drafted one first."""

SIDE_BRANCHES = 8
_LEAST_CHANCE = 0.03
_ENOUGH_OF_K = 0.75


class Generator(Protocol):
    """Greedy generation. A sequence's jobs share their KV cache, even with ended ones."""

    max_length: int
    vocab_size: int

    def start(self, job: int, sequence: "Sequence", ahead: list[int]) -> None:
        """Continue the committed tokens and then `ahead`. A step follows before any stop."""

    def stop(self, job: int) -> None: ...
    def forget(self, sequence: "Sequence") -> None: ...
    def step(self) -> Iterable[tuple[int, Guesses]]: ...


@dataclass(eq=False)
class _Branch:
    owner: "Sequence"
    guesses: list[Guesses] = field(default_factory=list)
    """A position each, from the end of the committed tokens."""
    forced: int = 0
    """This many leading positions are an assumed outcome, and no draft."""
    job: int | None = None

    @property
    def tokens(self) -> list[int]:
        return [position[0][0] for position in self.guesses]


@dataclass(eq=False)
class Sequence:
    id: int
    replies: list[Draft]
    """Its connection's drafts that are ready to send."""
    committed: list[int] = field(default_factory=list)
    branches: list[_Branch] = field(default_factory=list)
    """The main one first."""
    k: int = 0
    offer: int = 0
    """The length of this round's draft."""
    least_chance: float = 0.0
    owed: int | None = None
    """The round that awaits a draft."""
    looks_ahead: bool = False
    forked: bool = False


class Lookahead:
    def __init__(self, generator: Generator, overlap: bool, max_branches: int) -> None:
        self.asks = self.hits = 0
        self.sequences: set[Sequence] = set()
        self._generator = generator
        self._overlap = overlap
        self._max_branches = max_branches
        self._width = SIDE_BRANCHES / 2
        self._running: dict[int, _Branch] = {}
        self._waiting: dict[_Branch, None] = {}  # in order
        self._urgent: set[Sequence] = set()
        self._jobs = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def urgent(self) -> bool:
        """Whether a target is waiting."""
        return bool(self._urgent)

    def steps_to_go(self, sequences: Iterable[Sequence]) -> int:
        """Until the next of these gets the draft that its target is waiting for."""
        owed = self._urgent.intersection(sequences)
        return min((s.offer - len(s.branches[0].guesses) for s in owed), default=0)

    def commit(
        self, sequence: Sequence, commit: Commit, k: int, round_: int, least_chance: float = 0.0
    ) -> None:
        if commit.start != len(sequence.committed):
            raise ProtocolError(f"sequence {sequence.id} does not continue at {commit.start}")
        self.sequences.add(sequence)
        if sequence.offer:
            self._adapt_width(sequence)
        # A target's padded vocabulary may hold ids that the drafter lacks.
        new = [token if token < self._generator.vocab_size else 0 for token in commit.tokens]
        sequence.committed += new
        foresaw = [
            b for b in sequence.branches if b.forced <= len(new) and b.tokens[: len(new)] == new
        ]
        main = max(foresaw, key=lambda b: len(b.guesses), default=None) or _Branch(sequence)
        self._drop(branch for branch in sequence.branches if branch is not main)
        main.guesses, main.forced = main.guesses[len(new) :], 0
        if commit.start and not commit.prime:
            self.asks += 1
            self.hits += bool(foresaw)
            self._urgent.add(sequence)

        sequence.branches, sequence.k, sequence.owed = [main], k, round_
        sequence.offer, sequence.least_chance = 0 if commit.prime else k, least_chance
        # A new sequence that wants a draft at once is a target's test question: nothing follows.
        sequence.looks_ahead = self._overlap and bool(commit.start or commit.prime)
        sequence.forked = not sequence.looks_ahead
        self._advance(main)

    def _adapt_width(self, sequence: Sequence) -> None:
        """More branches foresee more outcomes, but slow each other down. Keep as many as
        usually have most of their draft by the time that the outcome arrives."""
        unfinished = (b for b in sequence.branches if b.job is not None or b in self._waiting)
        enough = _ENOUGH_OF_K * sequence.k
        late = any(len(b.guesses) - (b.forced or sequence.offer) < enough for b in unfinished)
        self._width = min(max(self._width + (-0.4 if late else 0.1), 0), SIDE_BRANCHES)

    def release(self, sequence: Sequence) -> None:
        self._drop(sequence.branches)
        self._generator.forget(sequence)
        self.sequences.discard(sequence)
        self._urgent.discard(sequence)

    def step(self) -> None:
        """Generate one more token on every branch."""
        # Main branches first, so that each goes on where its last job ended.
        for branch in sorted(self._waiting, key=lambda branch: branch.forced > 0):
            # Working ahead must not delay a target that is waiting.
            if not self._urgent or branch.owner.owed is not None:
                del self._waiting[branch]
                branch.job = next(self._jobs)
                self._running[branch.job] = branch
                self._generator.start(branch.job, branch.owner, branch.tokens)
        for job, guesses in self._generator.step():
            if grown := self._running.get(job):
                grown.guesses.append(guesses)
                self._advance(grown)

    def _advance(self, branch: _Branch) -> None:
        sequence, length = branch.owner, len(branch.guesses)
        full = len(sequence.committed) + length >= self._generator.max_length
        if branch is sequence.branches[0]:
            if sequence.owed is not None and (full or _has_draft(branch, 0, sequence.offer)):
                self._reply(sequence)
            if sequence.owed is None and not sequence.forked:
                self._fork(sequence)
        ahead = branch.forced or sequence.offer + 1
        done = not sequence.looks_ahead or _has_draft(branch, ahead, sequence.k)
        if full or (sequence.owed is None and done):
            self._drop([branch])
        elif branch.job is None:
            self._waiting[branch] = None

    def _reply(self, sequence: Sequence) -> None:
        """Unsure tokens that are already made are offered all the same, since they cost no wait."""
        assert sequence.owed is not None
        offered = [position[0] for position in sequence.branches[0].guesses[: sequence.offer]]
        tokens, sure = [token for token, _ in offered], [chance for _, chance in offered]
        sequence.replies.append(Draft(sequence.id, sequence.owed, tokens, sure))
        sequence.offer, sequence.owed = len(offered), None
        self._urgent.discard(sequence)

    def _fork(self, sequence: Sequence) -> None:
        """As the draft leaves, and again with a guess at the token that the target may add."""
        main, *sides = sequence.branches
        sequence.forked = len(main.guesses) > sequence.offer
        count = min(int(self._width), self._max_branches // len(self.sequences))
        outcomes = likely_outcomes(main.guesses[: sequence.offer + 1], count)
        opened = {(side.forced - 1, side.tokens[side.forced - 1]): side for side in sides}
        self._drop(side for outcome, side in opened.items() if outcome not in outcomes)
        sequence.branches = [main]
        for position, token in outcomes:
            guesses = [*main.guesses[:position], [(token, 1.0)]]
            side = opened.get((position, token)) or _Branch(sequence, guesses, len(guesses))
            sequence.branches.append(side)
            self._advance(side)

    def _drop(self, branches: Iterable[_Branch]) -> None:
        for branch in branches:
            self._waiting.pop(branch, None)
            if branch.job is not None:
                self._generator.stop(branch.job)
                del self._running[branch.job]
                branch.job = None


def _has_draft(branch: _Branch, start: int, most: int) -> bool:
    """Whether what follows `start` is `most` tokens long, or too unsure to be worth another."""
    draft = branch.guesses[start:]
    chance = math.prod(_agreed(position[0][1]) for position in draft)
    return bool(draft) and (len(draft) >= most or chance < branch.owner.least_chance)


def _agreed(probability: float) -> float:
    """A greedy target agrees with the drafter's top token more often than its probability says."""
    return float(probability**0.6)


def likely_outcomes(draft: list[Guesses], count: int) -> list[tuple[int, int]]:
    """The likeliest ways for the target to depart from a draft, as (position, token)."""
    outcomes, reached = [], 1.0
    for position, ((_, top), *others) in enumerate(draft):
        agreed = _agreed(top)
        for token, probability in others:
            share = probability / max(1 - top, probability, 1e-9)
            outcomes.append((reached * (1 - agreed) * share**0.5, position, token))
        reached *= agreed
    best = sorted(outcomes, reverse=True)[:count]
    return [(position, token) for chance, position, token in best if chance >= _LEAST_CHANCE]
