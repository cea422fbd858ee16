"""One step's lookups for a whole batch, compiled. `drafting/engine/kernels/lookup.py` is the same
on a GPU, and a test holds the two equal."""

from typing import Any

import numpy as np

from drafting.sources import CONTEXT, DRAFTER, HISTORY, NO_TOKEN, PREDICTION, SOURCES
from drafting.sources.chances import Chances, copy_cell, drafter_cell, evidence_of, learn
from drafting.sources.compiling import compiled
from drafting.sources.index import (
    LONGEST_MATCH,
    ORDERS,
    POSITION,
    Tokens,
    insert,
    match_length,
    slot_of,
)
from drafting.sources.store import BLOCK

# A request's row of numbers. Its tokens are known from FLOOR to LENGTH. Its prediction is expected
# to go on at LENGTH + OFFSET in the store.
LENGTH, FLOOR, KEY, OWNER, PREDICTION_OWNER, OFFSET, MAX_K, LAST = range(8)
FIELDS = 8

LEAST_WORTH = 0.1
"""Drafts are compared by their expected tokens, each less about what verifying it costs."""
PREDICTION_FAVOUR = 1.25
"""The same text is often in the prompt too, but only a prediction keeps its place."""
_SURE_MATCH = 4
_SOURCES, _LONGEST_FIRST = len(SOURCES), ORDERS[::-1]


@compiled
def _find(
    text: Tokens, row: Any, table: Tokens, key: int, source: Tokens, owners: Any, owner: int
) -> tuple[int, int, int]:
    """By the longest n-gram that is known: where to copy from, the match, and its evidence."""
    end, known = row[LENGTH], row[LENGTH] - row[FLOOR]
    low, high = (0, len(source)) if owner else (row[FLOOR], end)
    for order in _LONGEST_FIRST:
        if order <= known:
            entry = table[slot_of(text, end, order, key, len(table))]
            place = entry & POSITION
            if low + order <= place < high and (not owner or owners[place // BLOCK] == owner):
                most = min(LONGEST_MATCH, known, place - low)
                match = match_length(text, end, source, place, most)
                if match >= order:
                    return place, match, evidence_of(entry)
    return -1, 0, 0


@compiled
def _find_in_prediction(text: Tokens, row: Any, store: Any) -> tuple[int, int, int]:
    """It keeps its place, unless the answer matches it better elsewhere."""
    texts, owners, _, table = store
    owner, end = row[PREDICTION_OWNER], row[LENGTH]
    place, match, evidence = _find(text, row, table, owner, texts, owners, owner)
    kept = end + row[OFFSET]
    inside = kept >= 0 and kept < len(texts)
    if inside and owners[kept // BLOCK] == owner and texts[kept] != NO_TOKEN:
        most = min(LONGEST_MATCH, end - row[FLOOR], kept)
        kept_match = match_length(text, end, texts, kept, most)
        if kept_match >= match:
            return kept, kept_match, 0
    if match >= _SURE_MATCH:
        row[OFFSET] = place - end
    return place, match, evidence


@compiled
def _look_up(text: Tokens, row: Any, store: Any, vocab: int, guesses: Any, cells: Any) -> None:
    texts, owners, history_table, request_table = store
    for source in range(CONTEXT, _SOURCES):
        place, match, evidence = -1, 0, 0
        if source == CONTEXT:
            place, match, evidence = _find(text, row, request_table, row[KEY], text, owners, 0)
        elif source == HISTORY and row[OWNER]:
            owner = row[OWNER]
            place, match, evidence = _find(text, row, history_table, owner, texts, owners, owner)
        elif source == PREDICTION and row[PREDICTION_OWNER]:
            place, match, evidence = _find_in_prediction(text, row, store)
        at = place
        for position in range(guesses.shape[1] * (place >= 0)):
            token = text[at] if source == CONTEXT else texts[at]
            if not 0 <= token < vocab:  # the end, or what stands for an image
                break
            guesses[source, position] = token
            cells[source, position] = copy_cell(source, match, evidence, position)
            # A copy that reaches the present repeats itself.
            at = place if source == CONTEXT and at + 1 == row[LENGTH] else at + 1


@compiled
def _worth(chances: Chances) -> float:
    survival, worth = 1.0, 0.0
    for chance in chances:
        survival *= chance
        worth += max(survival - LEAST_WORTH, 0.0)
    return worth


@compiled
def advance(
    store: Any, requests: Any, learned: Any, vocab: int, slots: Any, new: Tokens
) -> tuple[Any, Tokens]:
    """Judge the last guesses by each request's new tokens, index those, and guess again.
    `new` has their numbers, and then the tokens. Returns how many of the drafter's tokens
    were judged and right, [2, request], and the slots written."""
    texts, rows, guessed = requests
    guesses, cells = guessed[0], guessed[1]
    judged = np.zeros((2, len(slots)), dtype=np.uint8)
    written = np.empty(len(new) * len(ORDERS), dtype=np.int32)
    taken, count = len(slots), 0
    for n, slot in enumerate(slots):
        text, row, made = texts[slot], rows[slot], new[taken : taken + new[n]]
        taken += new[n]
        for source in range(_SOURCES):
            for position in range(min(len(made), guesses.shape[2])):
                guess = guesses[slot, source, position]
                if guess == NO_TOKEN:
                    break
                right = guess == made[position]
                learn(learned, cells[slot, source, position], right)
                if source == DRAFTER:
                    judged[0, n] += 1
                    judged[1, n] += right
                if not right:
                    break
        guesses[slot] = NO_TOKEN
        start = row[LENGTH]
        end = row[LENGTH] = min(start + len(made), len(text))
        if row[KEY]:
            for place in range(start, end):
                text[place] = made[place - start]
            count += insert(store[3], row[KEY], text, row[FLOOR], start, end, written[count:])
            _look_up(text, row, store, vocab, guesses[slot], cells[slot])
    return judged, written[:count]


@compiled
def best_copies(guessed: Any, known: Chances, slots: Any, caps: Any) -> tuple[Any, Any, Any]:
    """For each request, the copy that is worth most: its tokens, their chances, and its source."""
    guesses, cells = guessed[0], guessed[1]
    width = guesses.shape[2]
    tokens = np.full((len(slots), width), NO_TOKEN, dtype=np.int32)
    chances = np.zeros((len(slots), width), dtype=np.float32)
    sources = np.zeros(len(slots), dtype=np.uint8)
    own = np.empty(width, dtype=np.float32)
    for n, slot in enumerate(slots):
        best = -1.0
        for source in range(CONTEXT, _SOURCES):
            length = 0
            while length < caps[n] and guesses[slot, source, length] != NO_TOKEN:
                own[length] = known[cells[slot, source, length]]
                length += 1
            worth = _worth(own[:length]) * (PREDICTION_FAVOUR if source == PREDICTION else 1.0)
            if length and worth > best:
                best, sources[n] = worth, source
                for at in range(width):
                    tokens[n, at] = guesses[slot, source, at] if at < length else NO_TOKEN
                    chances[n, at] = own[at] if at < length else 0
    return tokens, chances, sources


@compiled
def merge(
    guessed: Any, known: Chances, slots: Any, caps: Any, drafted: Any, sure: Any, copies: Any
) -> None:
    """Put the drafter's tokens in the place of each copy that is worth less. Where the two agree,
    a token has the better of their chances, and a copy carries on where the drafter stopped."""
    guesses, cells = guessed[0], guessed[1]
    tokens, chances, sources = copies
    own = np.empty(tokens.shape[1], dtype=np.float32)
    for n, slot in enumerate(slots):
        length, agree = 0, True
        for at in range(drafted.shape[1]):
            if drafted[n, at] == NO_TOKEN:
                break
            guesses[slot, DRAFTER, at] = drafted[n, at]
            cells[slot, DRAFTER, at] = cell = drafter_cell(sure[n, at], at)
            if at < caps[n]:
                length, own[at] = at + 1, known[cell]
                if agree and drafted[n, at] == tokens[n, at]:
                    own[at] = chances[n, at] = max(own[at], chances[n, at])
                elif agree:
                    agree = False
                    chances[n, at] *= 1 - own[at]
        if length and (not agree and _worth(own[:length]) >= _worth(chances[n])):
            sources[n] = DRAFTER
            for at in range(tokens.shape[1]):
                tokens[n, at] = drafted[n, at] if at < length else NO_TOKEN
                chances[n, at] = own[at] if at < length else 0
