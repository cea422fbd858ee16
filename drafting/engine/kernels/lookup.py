"""`drafting/sources/copies.py` in Triton: one program chooses one request's draft.

It only reads the store, so the ranks of a model, which have equal copies, all draft the same.
"""

# mypy: disable-error-code="no-untyped-def,no-untyped-call,untyped-decorator"
# Triton would read annotations as the types of a kernel's arguments.

import numpy as np
import triton
import triton.language as tl

from drafting import sources
from drafting.sources import chances, copies, index, store

TABLES = np.concatenate([index.WEIGHTS, index.ORDERS, chances.MATCH_ROW])

_c = tl.constexpr
_LONGEST, _ORDERS, _PRIME = _c(index.LONGEST_MATCH), _c(len(index.ORDERS)), _c(index.PRIME)
_POSITION, _VOTE, _VOTES = _c(index.POSITION), _c(index.VOTE), _c(index.MOST_VOTES)
_CONTESTED, _BLOCK = _c(index.CONTESTED), _c(store.BLOCK)
_MATCH_ROWS, _COLUMNS = _c(chances.MATCH_ROWS), _c(chances.COLUMNS)
_POSITION_ROW, _POSITIONS = _c(chances.POSITION_ROW), _c(chances.POSITIONS)
_EVIDENCE, _FIELDS, _FLOOR = _c(chances.EVIDENCE), _c(copies.FIELDS), _c(copies.FLOOR)
_KEY, _OWNER, _PREDICTOR = _c(copies.KEY), _c(copies.OWNER), _c(copies.PREDICTION_OWNER)
_OFFSET, _MAX_K = _c(copies.OFFSET), _c(copies.MAX_K)
_LEAST_WORTH, _FAVOUR = _c(copies.LEAST_WORTH), _c(copies.PREDICTION_FAVOUR)
_DRAFTER, _CONTEXT = _c(sources.DRAFTER), _c(sources.CONTEXT)
_HISTORY, _PREDICTION = _c(sources.HISTORY), _c(sources.PREDICTION)


@triton.jit
def _match(tail, source, place, most):
    back = tl.arange(0, _LONGEST)
    before = tl.load(source + place - 1 - back, back < most, other=-3)
    return tl.min(tl.where(before == tail, _LONGEST, back)).to(tl.int64)


@triton.jit
def _find(tail, known, tables, table, slots, key, source, low, high, owners, OWNED: tl.constexpr):
    back = tl.arange(0, _LONGEST)
    terms = (tail.to(tl.int64) + 2) * tl.load(tables + back)
    place, match, evidence = known * 0 - 1, known * 0, known * 0
    for n in tl.static_range(_ORDERS):  # a longer n-gram overrules a shorter
        order = tl.load(tables + _LONGEST + n)
        total = key % _PRIME + _PRIME + tl.sum(tl.where(back < order, terms, 0))
        entry = tl.load(table + (total % _PRIME & (slots - 1))).to(tl.int64)
        at = entry & _POSITION
        usable = (key != 0) & (order <= known) & (at >= low + order) & (at < high)
        if OWNED:
            usable = usable & (tl.load(owners + at // _BLOCK, usable, other=0) == key)
        length = _match(tail, source, at, tl.where(usable, tl.minimum(known, at - low), 0))
        votes = entry // _VOTE & _VOTES
        twice, often = (votes > 1).to(tl.int64), (votes > 3).to(tl.int64)
        seen = twice + tl.where((entry & _CONTESTED) != 0, 3, often)
        place = tl.where(length >= order, at, place)
        match = tl.where(length >= order, length, match)
        evidence = tl.where(length >= order, seen, evidence)
    return place, match, evidence


@triton.jit
def _worth(chance):
    return tl.sum(tl.maximum(tl.cumprod(chance, 0) - _LEAST_WORTH, 0.0))


@triton.jit(do_not_specialize=["drafted_stride", "copy_tokens", "passes"])
def choose_drafts(
    out,  # [request, WIDTH]
    notes,  # [slot, 2 + K]
    all_tokens,  # [slot, context_tokens]
    lengths,  # [slot]
    slot_of,  # [request]
    rows,  # [request, FIELDS]
    drafted,  # [request, passes or more]
    drafted_stride,
    texts,
    owners,
    history_table,
    request_table,
    known_chances,
    tables,
    copy_tokens,
    passes,
    context_tokens: tl.constexpr,
    stored_tokens: tl.constexpr,
    history_slots: tl.constexpr,
    request_slots: tl.constexpr,
    VOCAB: tl.constexpr,
    FILLER: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
):
    request = tl.program_id(0)
    slot, row = tl.load(slot_of + request).to(tl.int64), rows + request * _FIELDS
    text = all_tokens + slot * context_tokens
    end = tl.minimum(tl.load(lengths + slot).to(tl.int64), context_tokens)
    floor = tl.minimum(tl.load(row + _FLOOR), end)
    known, max_k, zero = end - floor, tl.load(row + _MAX_K), end * 0
    back, lane = tl.arange(0, _LONGEST), tl.arange(0, LANES)
    tail = tl.load(text + end - 1 - back, back < known, other=-2)

    tokens, chance = tl.full([LANES], -1, tl.int32), tl.zeros([LANES], tl.float32)
    best, chosen = tl.full([], -1.0, tl.float32), zero + _DRAFTER
    for source in tl.static_range(_CONTEXT, _PREDICTION + 1):
        if source == _CONTEXT:
            key = tl.load(row + _KEY)
            place, match, evidence = _find(
                tail, known, tables, request_table, request_slots, key, text, floor, end, owners, 0
            )
            period = tl.maximum(end - place, 1)
            copy = tl.load(text + place + lane % period, (lane >= 0) & (place >= 0), other=-1)
        else:
            key = tl.load(row + (_OWNER if source == _HISTORY else _PREDICTOR))
            table = history_table if source == _HISTORY else request_table
            slots = zero + (history_slots if source == _HISTORY else request_slots)
            place, match, evidence = _find(
                tail, known, tables, table, slots, key, texts, zero, stored_tokens, owners, 1
            )
            if source == _PREDICTION:
                kept = end + tl.load(row + _OFFSET)
                keeps = (key != 0) & (kept >= 0) & (kept < stored_tokens)
                keeps = keeps & (tl.load(owners + kept // _BLOCK, keeps, other=0) == key)
                keeps = keeps & (tl.load(texts + kept, keeps, other=-1) != -1)
                length = _match(tail, texts, kept, tl.where(keeps, tl.minimum(known, kept), 0))
                keeps = keeps & (length >= match)
                place, match = tl.where(keeps, kept, place), tl.where(keeps, length, match)
                evidence = tl.where(keeps, zero, evidence)
            inside = (place >= 0) & (place + lane < stored_tokens)
            copy = tl.load(texts + place + lane, inside, other=-1)
        ends = (copy < 0) | (copy >= VOCAB) | (lane >= tl.minimum(max_k, copy_tokens))
        live = lane < tl.min(tl.where(ends, lane, LANES))
        cell = tl.load(tables + _LONGEST + _ORDERS + tl.minimum(match + lane, _LONGEST))
        cell = ((source - _CONTEXT) * _MATCH_ROWS + cell) * _COLUMNS + evidence
        own = tl.load(known_chances + cell + tl.where(lane > 0, _EVIDENCE, 0), live, other=0.0)
        worth = _worth(own) * (_FAVOUR if source == _PREDICTION else 1.0)
        better = (tl.sum(live.to(tl.int32)) > 0) & (worth > best)
        best, chosen = tl.where(better, worth, best), tl.where(better, zero + source, chosen)
        tokens = tl.where(better, tl.where(live, copy, -1), tokens)
        chance = tl.where(better, own, chance)

    draft = tl.load(drafted + request * drafted_stride + lane, lane < passes, other=-1).to(tl.int32)
    made = tl.min(tl.where(draft < 0, lane, LANES))
    tl.store(notes + slot * (2 + K) + 2 + lane, tl.where(lane < made, draft, -1), lane < K)
    live = lane < tl.minimum(made, max_k)
    cell = (_POSITION_ROW + tl.minimum(lane, _POSITIONS - 1)) * _COLUMNS
    own = tl.load(known_chances + cell, live, other=0.0)
    parting = tl.min(tl.where(live & (draft != tokens), lane, LANES))
    both = live & (lane < parting)
    own = tl.where(both, tl.maximum(own, chance), own)
    chance = tl.where(both, own, tl.where(lane == parting, chance * (1 - own), chance))
    wins = (parting < LANES) & (_worth(own) >= _worth(chance))
    tokens = tl.where(wins, tl.where(live, draft, -1), tokens)
    tl.store(out + request * WIDTH + lane, tl.where(tokens < 0, FILLER, tokens), lane < WIDTH)
    tl.store(notes + slot * (2 + K), tl.where(wins, zero + _DRAFTER, chosen))
    tl.store(notes + slot * (2 + K) + 1, tl.sum((tokens >= 0).to(tl.int32)))


def constants(shape, k, filler):
    stored, _, history_slots, request_slots = shape.sizes.parts
    return {
        "context_tokens": shape.context_tokens,
        "stored_tokens": stored,
        "history_slots": history_slots,
        "request_slots": request_slots,
        "VOCAB": shape.vocab_size,
        "FILLER": filler,
        "K": k,
        "WIDTH": shape.width,
        "LANES": max(triton.next_power_of_2(shape.width), 2),
    }
