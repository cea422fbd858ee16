"""All that lookups read besides a request's own tokens: past answers, predictions, and the index.

It is one array of a fixed size. A GPU keeps a copy, which `take_changes` keeps equal.
"""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from drafting.sources import NO_TOKEN
from drafting.sources.index import ORDERS, Tokens, insert

BLOCK = 16
"""Each block of texts has one owner, and a text ends with `NO_TOKEN` inside its last block."""
LEAD_IN = 4
"""A text begins with the last tokens of its prompt, by which its start is found."""
_MOST_WAITING = 1 << 16


@dataclass(frozen=True)
class Sizes:
    """The texts have at most 2^24 tokens together, and each table's size is a power of two."""

    history_tokens: int = 12 << 20
    prediction_tokens: int = 4 << 20
    history_slots: int = 1 << 25
    request_slots: int = 1 << 24
    """For the contexts and predictions of all running requests."""

    @property
    def parts(self) -> tuple[int, int, int, int]:
        tokens = self.history_tokens + self.prediction_tokens
        return tokens, 2 * tokens // BLOCK, self.history_slots, self.request_slots


class Parts(NamedTuple):
    texts: Any
    owners: Any
    history_table: Any
    request_table: Any

    @classmethod
    def of(cls, memory: Any, sizes: Sizes, int64: Any) -> "Parts":
        """Views of an array or a tensor."""
        ends = np.cumsum(sizes.parts).tolist()
        texts, owners, *tables = (memory[e - n : e] for e, n in zip(ends, sizes.parts, strict=True))
        return cls(texts, owners.view(int64), *tables)


def owner_of(salt: str) -> int:
    """Positive. A prediction's owner is negative, and 0 is nobody."""
    digest = hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1 | 1


class _Unindexed(NamedTuple):
    owner: int
    floor: int
    start: int
    end: int


class Store:
    def __init__(self, sizes: Sizes, mirrored: bool = False) -> None:
        self.memory = np.zeros(sum(sizes.parts), dtype=np.int32)  # pages are taken when written
        self.parts = Parts.of(self.memory, sizes, np.int64)
        self._starts = Parts(0, *np.cumsum(sizes.parts[:-1]).tolist())
        self._rings = range(sizes.history_tokens), range(sizes.history_tokens, sizes.parts[0])
        self._heads = [ring.start for ring in self._rings]
        self._unindexed: deque[_Unindexed] = deque(maxlen=_MOST_WAITING)
        self._changed: list[Any] | None = [] if mirrored else None

    def add(self, owner: int, tokens: Sequence[int] | Tokens) -> int:
        """Write a text over the oldest, and return where it goes on after its lead-in."""
        predicted = owner < 0
        ring = self._rings[predicted]
        tokens = tokens[: len(ring) - 1]
        size = (len(tokens) // BLOCK + 1) * BLOCK
        start = self._heads[predicted] if self._heads[predicted] + size <= ring.stop else ring.start
        end = self._heads[predicted] = start + size
        self.parts.texts[start:end] = NO_TOKEN
        self.parts.texts[start : start + len(tokens)] = tokens
        self.parts.owners[start // BLOCK : end // BLOCK] = owner
        if self._changed is not None:
            owners = self._starts.owners + np.arange(2 * start // BLOCK, 2 * end // BLOCK)
            self._changed += [np.arange(start, end), owners]
        text = _Unindexed(owner, start, start + LEAD_IN, start + len(tokens))
        (self._unindexed.appendleft if predicted else self._unindexed.append)(text)
        return text.start

    @property
    def is_indexed(self) -> bool:
        return not self._unindexed

    def index(self, budget: int) -> None:
        """Index that many more tokens of the texts."""
        while self._unindexed and budget > 0:
            owner, floor, start, end = text = self._unindexed.popleft()
            if (stop := min(end, start + budget)) < end:
                self._unindexed.appendleft(text._replace(start=stop))
            self.insert(owner, self.parts.texts, floor, start, max(start, stop), owner > 0)
            budget -= max(stop - start, 1)

    def insert(
        self, key: int, text: Tokens, floor: int, start: int, end: int, history: bool = False
    ) -> None:
        table = self.parts.history_table if history else self.parts.request_table
        written = np.empty((end - start) * len(ORDERS), dtype=np.int32)
        self.wrote(written[: insert(table, key, text, floor, start, end, written)], history)

    def wrote(self, slots: Tokens, history: bool = False) -> None:
        if self._changed is not None:
            starts = self._starts
            self._changed.append(
                slots + (starts.history_table if history else starts.request_table)
            )

    def take_changes(self) -> Tokens:
        """Places in `memory` and their values: [2, change]. A place may come twice, alike."""
        places = np.concatenate([np.zeros(0, np.int32), *(self._changed or ())], dtype=np.int32)
        self._changed = []
        return np.stack([places, self.memory[places]])
