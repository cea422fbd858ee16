"""The tokens that a drafter has missed, cut into passes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Span(NamedTuple):
    row: int
    """The request's place in the batch."""
    start: int
    end: int


def chunks(spans: Iterable[Span], budget: int, extra: int) -> Iterator[list[Span]]:
    """Cut spans, in order, into passes of `budget` tokens. Each piece takes `extra` more."""
    chunk: list[Span] = []
    room = budget
    for row, start, end in spans:
        while start < end:
            length = min(end - start, room - extra)
            chunk.append(Span(row, start, start + length))
            start, room = start + length, room - length - extra
            if room <= extra:
                yield chunk
                chunk, room = [], budget
    if chunk:
        yield chunk
