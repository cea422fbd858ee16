"""At K=0 the drafter rests, and afterwards it drafts as if it never had."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafting.engine.versions import release
from tests.engine.device import LONE_GPU
from tests.engine.scenario import CRAMPED, in_a_process
from tests.engine.test_requests import OPTIONS
from tests.tiny import args_for

CASES = ("in_mid_stream", "from_the_prefix_cache", "under_preemption")
# V2 runs slowly here, so only one drafter plays every case on it.
PLAYS = {
    ("itself", "async"): [*CASES, "from_a_copied_block"],
    ("native_mtp", "async"): [*CASES[:2], "from_a_copied_block"],
}
CACHE_BYTES = 5 << 19  # 14 blocks, or 12 beside hidden states
HAS_V1 = release().has_v1_runner
QUICK = {("itself", "V1"), ("eagle3", "V1")} if HAS_V1 else {("eagle3", "async")}


def on(runner, *pairs):
    if runner == "V1" and not HAS_V1:
        return []
    slow = pytest.mark.extended
    return [pytest.param(p, runner, marks=[slow] * ((p, runner) not in QUICK)) for p in pairs]


CATCHING_UP = [
    *on("V1", "itself", "eagle3", "native_mtp", "dflash"),
    *on("async", "itself", "eagle3", "native_mtp", "hybrid", "windowed_target"),
]
WITH_NOTHING_TO_READ = [*on("V1", "gemma4_mtp"), *on("async", "gemma4_mtp", "dflash", "dspark")]
ITSELF = [*on("V1", "itself"), *on("async", "itself")]


def arguments(models, pair, runner):
    blocks = 32 if pair.startswith(("gemma4", "windowed")) else 12
    options = CRAMPED | {"enable_prefix_caching": True, "num_gpu_blocks_override": blocks}
    if (pair, runner) == ("eagle3", "async"):
        options |= {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": CACHE_BYTES}
    if pair == "windowed_target":
        options["max_model_len"] = 256  # the drafter has larger blocks
    if pair == "hybrid":
        options |= OPTIONS["hybrid"][0] | {"max_model_len": 1024, "max_num_batched_tokens": 128}
    args = args_for(models, pair, **options)
    # On V2 the lookup stands in front of the pause. Without it, all drafts are the drafter's own.
    args["drafter"]["lookup"] = {"enabled": (pair, runner) == ("eagle3", "async")}
    return args


@pytest.fixture(scope="module")
def played(models):
    @cache
    def play(pair, runner):
        cases = PLAYS.get((pair, runner), CASES if runner == "V1" else CASES[:1])
        once = ["long_after"] * ((pair, runner) == ("eagle3", "async"))
        args = arguments(models, pair, runner)
        catches_up = (pair, runner) in [case.values for case in CATCHING_UP]
        return in_a_process(
            "pauses", args=args, runner=runner, cases=cases, once=once, catches_up=catches_up
        )

    return play


def check_that_it_rests_and_then_drafts_the_same(runs):
    paused = runs["paused"]["in_mid_stream"]
    assert paused["passes_at_0"] == 0
    assert paused["counts"][0] > 0
    for case, unbroken in runs["unbroken"].items():
        assert runs["paused"][case]["drafts"] == unbroken["drafts"], case
        assert runs["paused"][case]["counts"] == unbroken["counts"], case


def check_that_its_cache_becomes_that_of_an_unbroken_run(runs):
    assert runs["unbroken"]["in_mid_stream"]["passes_at_0"] >= 40
    for case, unbroken in runs["unbroken"].items():
        if cache := unbroken.get("cache"):
            assert runs["paused"][case]["cache"] == pytest.approx(cache, abs=0.01), case
            assert runs["without_catching_up"][case]["cache"] != pytest.approx(cache, abs=1), case


@pytest.mark.parametrize(("pair", "runner"), CATCHING_UP + WITH_NOTHING_TO_READ)
def test_the_drafter_rests_and_then_drafts_the_same(played, pair, runner):
    check_that_it_rests_and_then_drafts_the_same(played(pair, runner))
    assert played(pair, runner)["paused"]["in_mid_stream"]["passes_at_1"] == 2


@pytest.mark.parametrize(("pair", "runner"), CATCHING_UP)
def test_its_cache_becomes_that_of_an_unbroken_run(played, pair, runner):
    assert played(pair, runner)["unbroken"]["in_mid_stream"]["cache"]
    check_that_its_cache_becomes_that_of_an_unbroken_run(played(pair, runner))


@pytest.mark.parametrize(("pair", "runner"), on("async", "dflash", "dspark"))
def test_a_block_drafter_keeps_its_cache_as_it_rests(played, pair, runner):
    paused, unbroken = (played(pair, runner)[r]["in_mid_stream"] for r in ("paused", "unbroken"))
    assert any(unbroken["cache"])
    assert paused["cache"] == pytest.approx(unbroken["cache"], abs=0.01)


@pytest.mark.parametrize(("pair", "runner"), ITSELF)
def test_a_model_accepts_all_its_own_drafts_after_a_pause(played, pair, runner):
    for case, found in played(pair, runner)["paused"].items():
        accepted, drafted = found["counts"]
        assert accepted == drafted > (40 if case in CASES else 20), case


@pytest.mark.parametrize(("pair", "runner"), ITSELF)
def test_the_traps_were_set(played, pair, runner):
    paused = played(pair, runner)["paused"]
    assert paused["from_the_prefix_cache"]["hits"] == 2 * 64
    assert paused["under_preemption"]["preemptions"] > 0
    for case in ("from_the_prefix_cache", "under_preemption"):
        accepted, drafted = played(pair, runner)["without_catching_up"][case]["counts"]
        assert accepted < drafted


@pytest.mark.parametrize(("pair", "runner"), on("V1", "itself"))
def test_those_drafts_came_from_graphs(played, pair, runner):
    assert played(pair, runner)["graphs"] > 1


@pytest.mark.parametrize(("pair", "runner"), on("async", "eagle3"))
def test_the_host_waits_for_the_device_only_where_there_is_something_to_read(played, pair, runner):
    assert played(pair, runner)["paused"]["long_after"]["waits"] == [1, 0, 0, 0]


@pytest.mark.parametrize(("pair", "runner"), on("async", "eagle3"))
def test_hidden_states_fit_in_the_memory_that_was_given_for_the_cache(played, pair, runner):
    cached, kept = played(pair, runner)["paused"]["long_after"]["memory"]
    assert kept > 0.05 * cached
    assert 0.92 * CACHE_BYTES < cached + kept <= CACHE_BYTES


@pytest.mark.extended
@pytest.mark.gpu
@pytest.mark.skipif(LONE_GPU, reason="it takes two GPUs")
def test_tensor_parallel_ranks_each_keep_a_part_of_the_hidden_states(models):
    args = arguments(models, "eagle3", "async")
    args["target"]["tensor_parallel_size"] = 2
    runs = in_a_process("pauses", args=args, runner="async", cases=CASES[:1], once=["long_after"])
    check_that_it_rests_and_then_drafts_the_same(runs)
    check_that_its_cache_becomes_that_of_an_unbroken_run(runs)


@pytest.mark.extended
@pytest.mark.gpu
def test_a_drafter_with_a_sliding_window_runs_one_pass_since_its_old_blocks_are_gone(played):
    found = played("windowed_drafter", "async")["paused"]["in_mid_stream"]
    assert found["passes_at_0"] == 40
    assert found["counts"][0] == found["counts"][1] > 40


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 90))), st.integers(0, 7))
def test_chunks_hold_every_token_once_and_fit_the_drafters_buffers(gaps, extra):
    from drafting.engine.pause.spans import Span, chunks

    spans = [Span(row, start, start + length) for row, (start, length) in enumerate(gaps)]
    cut = list(chunks(spans, 32, extra))

    def tokens(spans):
        return [(row, position) for row, start, end in spans for position in range(start, end)]

    assert [token for chunk in cut for token in tokens(chunk)] == tokens(spans)
    assert all(0 < len(tokens(chunk)) <= 32 - extra * len(chunk) for chunk in cut)
