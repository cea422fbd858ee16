"""Past answers on their way between replicas. Loads no numba."""

from collections.abc import Iterable
from dataclasses import dataclass, field

MESSAGE_BYTES = 64 << 10
"""Ray sends a message of under 100 KB directly, and not through a store that may spill to disk."""
_RECORD_BYTES = 64
LONGEST_ANSWER = (MESSAGE_BYTES - _RECORD_BYTES) // 4
"""In tokens. A longer one is kept in pieces."""
_KEPT_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class Answer:
    owner: int = field(repr=False)
    """Whose history it belongs to: a digest of a salt."""
    tokens: bytes = field(repr=False)
    """As int32, with the lead-in."""

    @property
    def size(self) -> int:
        return len(self.tokens) + _RECORD_BYTES


def is_full(message: Iterable[Answer]) -> bool:
    """Whether more is likely to be waiting."""
    return sum(answer.size for answer in message) > MESSAGE_BYTES // 2


class AnswerLog:
    """The latest answers, which each reader gets once, but for those that it wrote."""

    def __init__(self, kept_bytes: int = _KEPT_BYTES) -> None:
        self._entries: dict[int, tuple[str, Answer]] = {}
        self._first, self._room = 0, kept_bytes
        self._next: dict[str, int] = {}

    def write(self, author: str, answers: Iterable[Answer]) -> None:
        for answer in answers:
            self._entries[self._first + len(self._entries)] = author, answer
            self._room -= answer.size
        while self._room < 0:
            self._room += self._entries.pop(self._first)[1].size
            self._first += 1

    def read(self, reader: str) -> list[Answer]:
        """One message's worth, the oldest first."""
        message, room = [], MESSAGE_BYTES
        at = max(self._next.get(reader, 0), self._first)
        while at in self._entries:
            author, answer = self._entries[at]
            if author != reader:
                if (room := room - answer.size) < 0:
                    break
                message.append(answer)
            at += 1
        self._next[reader] = at
        return message

    def keep_readers(self, readers: Iterable[str]) -> None:
        self._next = {reader: self._next[reader] for reader in readers if reader in self._next}
