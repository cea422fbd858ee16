"""At K=0 the drafter rests, and afterwards it drafts as if it never had."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.scenario import CRAMPED, in_a_process
from tests.tiny import args_for

SLOW = [pytest.param(pair, marks=pytest.mark.extended) for pair in ("native_mtp", "dflash")]
WITH_A_CACHE = ["itself", "eagle3", *SLOW]


@pytest.fixture(scope="module")
def played(models):
    @cache
    def play(pair):
        blocks = 32 if pair == "gemma4_mtp" else 12
        options = CRAMPED | {"enable_prefix_caching": True, "num_gpu_blocks_override": blocks}
        return in_a_process("pauses", args=args_for(models, pair, **options))

    return play


@pytest.mark.parametrize(
    "pair", [*WITH_A_CACHE, pytest.param("gemma4_mtp", marks=pytest.mark.extended)]
)
def test_the_drafter_rests_and_then_drafts_the_same(played, pair):
    paused, unbroken = (played(pair)[run]["in_mid_stream"] for run in ("paused", "unbroken"))
    assert (paused["passes_at_0"], unbroken["passes_at_0"]) == (0, 40)
    assert paused["drafts"] == unbroken["drafts"]
    assert paused["counts"][0] > 0


@pytest.mark.parametrize("pair", WITH_A_CACHE)
def test_its_cache_becomes_that_of_an_unbroken_run(played, pair):
    runs = ("paused", "unbroken", "without_catching_up")
    caches = {run: played(pair)[run]["in_mid_stream"]["cache"] for run in runs}
    assert caches["paused"] == pytest.approx(caches["unbroken"], abs=0.01)
    assert caches["without_catching_up"] != pytest.approx(caches["unbroken"], abs=1)


@pytest.mark.parametrize("case", ["in_mid_stream", "from_the_prefix_cache", "under_preemption"])
def test_a_model_accepts_all_its_own_drafts_after_a_pause(played, case):
    accepted, drafted = played("itself")["paused"][case]["counts"]
    assert accepted == drafted > 40


def test_those_drafts_came_from_graphs(played):
    assert played("itself")["graphs"] > 1


def test_the_traps_were_set(played):
    paused = played("itself")["paused"]
    assert paused["from_the_prefix_cache"]["hits"] == 2 * 64
    assert paused["under_preemption"]["preemptions"] > 0
    for case in ("from_the_prefix_cache", "under_preemption"):
        accepted, drafted = played("itself")["without_catching_up"][case]["counts"]
        assert accepted < drafted


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 90))), st.integers(0, 7))
def test_chunks_hold_every_token_once_and_fit_the_drafters_buffers(gaps, extra):
    from drafting.engine.workers.pause import Span, chunks

    spans = [Span(row, start, start + length) for row, (start, length) in enumerate(gaps)]
    cut = list(chunks(spans, 32, extra))

    def tokens(spans):
        return [(row, position) for row, start, end in spans for position in range(start, end)]

    assert [token for chunk in cut for token in tokens(chunk)] == tokens(spans)
    assert all(0 < len(tokens(chunk)) <= 32 - extra * len(chunk) for chunk in cut)
