"""The running requests' texts, and the drafts that can be copied for them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from drafting.sources import NO_TOKEN, SOURCES, copies
from drafting.sources.chances import PRIOR, Chances
from drafting.sources.copies import FIELDS, FLOOR, KEY, LAST, LENGTH, MAX_K
from drafting.sources.index import LONGEST_MATCH, POSITION, PRIME, Tokens
from drafting.sources.store import LEAD_IN, Sizes, Store

INDEXED_A_STEP = 2048
"""Tokens of prompts and past answers, so that a long one does not stall the other streams."""


@dataclass(frozen=True)
class Shape:
    requests: int
    context_tokens: int
    vocab_size: int
    width: int
    """The longest draft of any source."""
    sizes: Sizes = field(default_factory=Sizes)


class Drafts(NamedTuple):
    """A row for each request. Past a draft's end are `NO_TOKEN` and a chance of 0."""

    tokens: Tokens
    chances: Chances
    """Of each token, once those before it are accepted."""
    sources: Any


def lead_in(prompt: Sequence[int]) -> list[int]:
    return [*[NO_TOKEN] * LEAD_IN, *prompt[-LEAD_IN:]][-LEAD_IN:]


class Lookup:
    def __init__(self, shape: Shape, mirrored: bool = False) -> None:
        self.shape, self.store = shape, Store(shape.sizes, mirrored)
        # Few arrays, since passing one to compiled code takes longer than a lookup.
        self._learned = np.stack([PRIOR, 0 * PRIOR, 0 * PRIOR])
        self.chances: Chances = self._learned[0]
        self.slots: dict[str, int] = {}
        self._free = list(range(shape.requests))[::-1]
        self._texts = np.zeros((shape.requests, shape.context_tokens), dtype=np.int32)
        self.rows = np.zeros((shape.requests, FIELDS), dtype=np.int64)
        guesses = shape.requests, len(SOURCES), shape.width
        self._guessed = np.full((2, *guesses), NO_TOKEN, np.int32)  # tokens, and their cells
        self._requests = self._texts, self.rows, self._guessed
        self._parts = tuple(self.store.parts)
        self._unread: dict[int, Sequence[int]] = {}
        self._serials = itertools.count(1)
        nobody = self.batch([])  # compiles everything now, and not in a user's step
        self.store.insert(1, self._texts[0], 0, 0, 0)
        self.advance(nobody, [])
        self.note_drafter(nobody, np.zeros((0, 1), dtype=np.int32))

    def add(
        self,
        name: str,
        tokens: Sequence[int],
        *,
        owner: int = 0,
        prediction: Sequence[int] | Tokens = (),
        prompt_tokens: int | None = None,
        max_k: int = PRIME,
        last: int = PRIME,
        copied: bool = True,
    ) -> None:
        """Begin a request. `owner` names its history, `last` is its greatest length, and `tokens`
        are read over the next steps, so they may grow but not change."""
        self.remove(name)
        slot = self.slots[name] = self._free.pop()
        serial, length = next(self._serials), len(tokens)
        key = 1 + serial * 48271**2 % PRIME if copied and length < POSITION else 0
        prompt, predictor, offset = prompt_tokens or length, 0, 0
        if key and len(prediction):
            predictor, start = (
                -key - serial * PRIME,
                lead_in(tokens[max(prompt - LEAD_IN, 0) : prompt]),
            )
            offset = self.store.add(predictor, np.concatenate([start, prediction])) - prompt
        self.rows[slot] = length, length, key, owner, predictor, offset, max_k, last
        self._guessed[0, slot] = NO_TOKEN
        if key:
            self._unread[slot] = tokens
            self._read(slot, LONGEST_MATCH)

    def remove(self, name: str) -> None:
        if (slot := self.slots.pop(name, None)) is not None:
            self._free.append(slot)
            self._unread.pop(slot, None)

    def index(self, budget: int = INDEXED_A_STEP) -> None:
        """Half goes to prompts, from the end of each, and what is left to the store's texts."""
        if self._unread:
            share = max(budget // 2 // len(self._unread), LONGEST_MATCH)
            for slot in list(itertools.islice(self._unread, budget // 2 // share)):
                budget -= self._read(slot, share)
        self.store.index(budget)

    def _read(self, slot: int, count: int) -> int:
        row, text = self.rows[slot], self._texts[slot]
        known = int(row[FLOOR])
        floor = row[FLOOR] = max(known - count, 0)
        text[floor:known] = self._unread[slot][floor:known]
        # The n-grams that reach back past the floor wait for the next piece.
        start = floor + LONGEST_MATCH // 2 if floor else 0
        end = min(known + LONGEST_MATCH // 2, int(row[LENGTH]))
        self.store.insert(int(row[KEY]), text, floor, min(start, end), end)
        if not floor:
            del self._unread[slot]
        return known - floor

    def batch(self, names: Sequence[str]) -> Any:
        return np.fromiter(map(self.slots.__getitem__, names), np.int64, len(names))

    def advance(self, batch: Any, made: Sequence[Sequence[int]]) -> Any:
        """Take in each request's new tokens. Returns how many tokens of the drafter's last draft
        they judged, and how many of those were right: [2, request]."""
        new = np.fromiter(itertools.chain(map(len, made), *made), np.int32)
        vocab = self.shape.vocab_size
        judged, written = copies.advance(
            self._parts, self._requests, self._learned, vocab, batch, new
        )
        self.store.wrote(written)
        return judged

    def caps(self, batch: Any, most: int, to_the_end: bool = False) -> Any:
        """The longest draft of each request. `to_the_end` leaves out what it has no room for."""
        rows = self.rows[batch]
        caps = np.minimum(rows[:, MAX_K], min(most, self.shape.width))
        return np.minimum(caps, rows[:, LAST] - rows[:, LENGTH] - 1) if to_the_end else caps

    def copies(self, batch: Any, caps: Any) -> Drafts:
        return Drafts(*copies.best_copies(self._guessed, self.chances, batch, caps))

    def note_drafter(self, batch: Any, drafted: Tokens) -> None:
        """Its tokens, where a device has already made the choice."""
        caps, drafted = np.zeros_like(batch), np.ascontiguousarray(drafted)
        sure = np.full(drafted.shape, np.nan, dtype=np.float32)
        self.merge(batch, caps, self.copies(batch, caps), drafted, sure)

    def merge(self, batch: Any, caps: Any, drafts: Drafts, drafted: Tokens, sure: Chances) -> None:
        """Let the drafter's tokens compete with `drafts`. `sure` is NaN where it is unknown."""
        copies.merge(self._guessed, self.chances, batch, caps, drafted, sure, tuple(drafts))
