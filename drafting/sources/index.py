"""A hashed index of n-grams: for the last tokens of a text, a place where they came before.

A table has one entry in each slot, and a new n-gram takes the slot of whatever was there. So it
never grows, needs no clearing, and forgets the oldest first. An entry is only a hint: whoever
follows one compares the tokens that it points at.
"""

import numpy as np
from numpy.typing import NDArray

from drafting.sources.compiling import compiled

Tokens = NDArray[np.int32]

ORDERS = (1, 2, 3, 5, 8, 16)
LONGEST_MATCH = 32
PRIME = 2**31 - 1
WEIGHTS = np.array([pow(48271, 1000 + n, PRIME) for n in range(LONGEST_MATCH)])

# An entry is a position, the lead of the token there over others that followed the same n-gram,
# and whether there were any others.
POSITION_BITS = 24
POSITION, VOTE, MOST_VOTES = (1 << POSITION_BITS) - 1, 1 << POSITION_BITS, 7
CONTESTED = 8 * VOTE


@compiled
def slot_of(text: Tokens, end: int, order: int, key: int, slots: int) -> int:
    total = key % PRIME
    for back in range(order):
        total += (text[end - 1 - back] + 2) * WEIGHTS[back]
    return total % PRIME & (slots - 1)


@compiled
def match_length(text: Tokens, end: int, source: Tokens, place: int, most: int) -> int:
    """How many of the tokens before `end` are also those before `place`."""
    length = 0
    while length < most and text[end - 1 - length] == source[place - 1 - length]:
        length += 1
    return length


@compiled
def insert(
    table: Tokens, key: int, text: Tokens, floor: int, start: int, end: int, written: Tokens
) -> int:
    """Index what follows each n-gram at `start` to `end`, reading no token before `floor`. Lists
    the slots in `written`, and returns their number."""
    count = 0
    for place in range(start, end):
        for order in ORDERS:
            if place - order < floor:
                break
            slot = slot_of(text, place, order, key, len(table))
            entry, new = table[slot], place | VOTE
            old, votes = entry & POSITION, entry // VOTE & MOST_VOTES
            if order <= old < len(text) and match_length(text, place, text, old, order) == order:
                if text[old] == text[place]:
                    new = place | min(votes + (old != place), MOST_VOTES) * VOTE | entry & CONTESTED
                else:  # Boyer and Moore's majority vote
                    new = (entry - VOTE if votes > 1 else new) | CONTESTED
            table[slot], written[count] = new, slot
            count += 1
    return count
