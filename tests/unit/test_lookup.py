"""What lookups find, and what they must never find."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafting.sources import CONTEXT, HISTORY, PREDICTION
from drafting.sources.history import MESSAGE_BYTES, Answer, AnswerLog
from drafting.sources.lookup import INDEXED_A_STEP, Lookup, Shape, lead_in
from drafting.sources.prediction import tokens_that_appeared
from drafting.sources.store import Sizes, owner_of

PROMPT, TEXT = [900, 901, 902, 903], list(range(100, 200))
OURS, THEIRS = owner_of("ours"), owner_of("theirs")


def new_lookup(context=400, history=4096, slots=1 << 16):
    return Lookup(Shape(2, context, 10**6, 31, Sizes(history, 1024, slots, slots)))


def draft(lookup, *made, name="a"):
    """The source and the tokens of the copy that follows these new tokens."""
    lookup.index()
    slots = lookup.batch([name])
    lookup.advance(slots, [made])
    tokens, _, sources = lookup.copies(slots, lookup.caps(slots, 31))
    return sources[0], [token for token in tokens[0].tolist() if token >= 0]


def test_the_longest_match_in_the_context_is_copied():
    lookup = new_lookup()
    lookup.add("a", [*TEXT, 7, 102, 8, 9])
    assert draft(lookup, 100, 101, 102) == (CONTEXT, TEXT[3:34])


def test_what_followed_most_often_beats_what_followed_last():
    lookup = new_lookup()
    lookup.add("a", [1, 5, 6, 2, 5, 6, 3, 5, 6, 4, 5, 7, 8])
    assert draft(lookup, 5)[1][0] == 6


def test_a_copy_that_reaches_the_present_repeats_itself():
    lookup = new_lookup()
    lookup.add("a", [1, 2, 3, 1])
    assert draft(lookup, 2)[1] == ([3, 1, 2] * 11)[:31]


def test_a_copy_stops_at_a_token_that_the_model_could_not_read():
    lookup = new_lookup()
    lookup.add("a", [1, 2, 3, 10**6, 4])
    assert draft(lookup, 1)[1] == [2, 3]


def test_a_long_prompt_is_indexed_a_piece_a_step_from_its_end():
    prompt = list(range(20 * INDEXED_A_STEP))
    lookup = new_lookup(context=len(prompt) + 99, slots=1 << 20)
    lookup.add("a", prompt)
    assert draft(lookup, *prompt[-60:-50])[1] == prompt[-50:-19]
    assert draft(lookup, *prompt[:10])[1] == []
    for _ in range(40):
        lookup.index()
    assert draft(lookup, *prompt[1000:1010])[1] == prompt[1010:1041]


def test_a_past_answer_is_found_from_its_start_and_ends_where_it_ended():
    lookup = new_lookup()
    lookup.store.add(OURS, lead_in(PROMPT) + TEXT[:12])
    lookup.store.add(OURS, lead_in([7]) + TEXT[50:])
    lookup.add("a", PROMPT, owner=OURS)
    assert draft(lookup, 100) == (HISTORY, TEXT[1:12])


def test_the_history_forgets_its_oldest_answers():
    lookup = new_lookup(history=256)
    for start in range(0, 1000, 50):
        lookup.store.add(OURS, lead_in(PROMPT) + list(range(start, start + 50)))
    lookup.add("a", [5000], owner=OURS)
    assert draft(lookup, 10, 11)[1] == []
    assert draft(lookup, 960, 961)[1] == list(range(962, 993))


@given(st.data())
def test_nothing_is_drafted_from_another_owner_or_an_earlier_request(data):
    """Everybody's texts share the tokens 0 to 2, in tables so small that all entries collide."""
    lookup = new_lookup(history=128, slots=data.draw(st.sampled_from([2, 16])))

    def text(secret):
        return data.draw(st.lists(st.sampled_from([0, 1, 2, secret]), min_size=5, max_size=60))

    for owner in data.draw(st.lists(st.sampled_from([OURS, THEIRS, 0]), min_size=2, max_size=8)):
        secret = {OURS: 10, THEIRS: 11, 0: 12}[owner]
        prompt = text(secret)
        lookup.add("a", prompt, owner=owner, prediction=text(secret))
        answer = text(secret)
        for token in answer[:12]:
            assert set(draft(lookup, token)[1]) <= {0, 1, 2, secret}
        if owner:
            lookup.store.add(owner, lead_in(prompt) + answer)


@pytest.mark.parametrize("edit", [[7], [7, 8, 9, 120], []], ids=["replaced", "inserted", "dropped"])
def test_a_prediction_finds_its_place_again_after_an_edit(edit):
    lookup = new_lookup()
    lookup.add("a", PROMPT, prediction=TEXT)
    assert draft(lookup, 100) == (PREDICTION, TEXT[1:32])
    draft(lookup, *TEXT[1:20], *edit)
    assert draft(lookup, 121) == (PREDICTION, TEXT[22:53])


def test_a_prediction_keeps_its_place_in_a_passage_that_it_has_twice():
    lookup = new_lookup()
    lookup.add("a", PROMPT, prediction=[*TEXT[:40], 1, 2, *TEXT[:40], 3, 4])
    assert draft(lookup, *TEXT[:38])[1][:4] == [138, 139, 1, 2]


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_chances_come_to_match_how_often_copies_are_right(share):
    lookup, rng, told = new_lookup(), np.random.default_rng(0), []
    for right in rng.random(400) < share:
        lookup.add("a", [1, 2, 3, 4])
        draft(lookup, 1, 2)
        slots = lookup.batch(["a"])
        told.append(lookup.copies(slots, lookup.caps(slots, 1)).chances[0, 0])
        draft(lookup, 3 if right else 9)
    assert np.mean(told[50:]) == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize(
    ("answer", "appeared"),
    [
        (TEXT, 100),
        (TEXT[:2], 2),
        ([1, *TEXT[:30], 2, 3, *TEXT[40:]], 90),
        (TEXT[50:] + TEXT[:50] + TEXT, 100),
        ([1, 150, 2, 160], 0),
    ],
)
def test_the_tokens_of_a_prediction_that_appeared(answer, appeared):
    assert tokens_that_appeared(TEXT, answer) == appeared


def test_a_late_reader_gets_the_latest_answers_of_the_others_once_in_small_messages():
    log, answers = AnswerLog(200_000), [Answer(OURS, bytes([n]) * 10_000) for n in range(30)]
    log.write("old", answers)
    messages = list(iter(lambda: log.read("new"), []))
    assert [answer for message in messages for answer in message] == answers[-19:]
    assert max(sum(answer.size for answer in message) for message in messages) <= MESSAGE_BYTES
    assert log.read("old") == []
    assert repr(answers[0]) == "Answer()"
