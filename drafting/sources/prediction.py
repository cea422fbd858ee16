"""How much of a predicted output appeared in the answer, as OpenAI's `usage` counts it."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

_RUN = 3


def tokens_that_appeared(prediction: Sequence[int], answer: Sequence[int]) -> int:
    """Follow the prediction through the answer. After an edit, go on from the nearest later place
    that shares a few tokens with it, or else the nearest earlier one. A token counts once."""
    places = defaultdict[tuple[int, ...], list[int]](list)
    for place in range(len(prediction) - _RUN + 1):
        places[tuple(prediction[place : place + _RUN])].append(place)
    appeared, place, following = set(), 0, True
    for at, token in enumerate(answer):
        following = following and place < len(prediction) and prediction[place] == token
        if not following and (found := places.get(tuple(answer[at : at + _RUN]))):
            place, following = found[min(bisect_left(found, place), len(found) - 1)], True
        if following:
            appeared.add(place)
            place += 1
    return len(appeared)
