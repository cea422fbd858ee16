"""What prompts, contexts and catching up cost, and what the tuner does about it."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from benchmarks import full_server, replay, short_runs, sweeps
from drafting import Step, Tuner
from drafting.engine.scheduling.recorder import Recorder
from drafting.tuner.saved_state import Memory
from tests.unit.simulation import World, compute_bound

SPARSE = sweeps.load()[19]  # K=3 loses to 0, and K=7 wins


def with_prompts(step, tokens, token_seconds):
    return replace(step, seconds=step.seconds + token_seconds * tokens, prefill_tokens=tokens)


@pytest.mark.parametrize("token_seconds", [2e-6, 1e-4])
def test_decoding_and_prompts_are_told_apart_when_every_step_has_both(token_seconds):
    tuner, world = Tuner([3]), World()
    for _ in range(12):
        sizes = world.rng.integers(32, 2000, 25).tolist()
        tuner.observe(with_prompts(world.step(3, 64), size, token_seconds) for size in sizes)
    assert tuner.explain().predictions[0].step_ms == pytest.approx(1000 * compute_bound(3, 64), 0.1)
    if token_seconds > 1e-5:
        assert tuner.remember().prompts[-1].token_seconds == pytest.approx(token_seconds, rel=0.1)


def test_a_step_of_prompts_alone_shows_their_price():
    tuner = Tuner([0, 3])
    tuner.observe([Step(0, 0.012, [0])] * 5)
    tuner.observe([Step(0, 0.012 + 3e-4 * 2000, [], prefill_tokens=2000)] * 5)
    assert tuner.remember().prompts[0].token_seconds == pytest.approx(3e-4, rel=0.05)
    assert tuner.explain().steps == 5


@pytest.mark.parametrize("prompts", full_server.PROMPT_COSTS[:2])
def test_a_full_server_finds_the_best_k(prompts):
    sweep = sweeps.load()[4]
    best = max(full_server.serve(k, sweep, prompts, 300, 0) for k in sweep.lengths)
    assert full_server.serve(Tuner(sweep.lengths), sweep, prompts, 1000, 0) > 0.95 * best


def test_the_step_after_a_prompt_is_kept_under_async_scheduling():
    recorder = Recorder(2, iter(range(9)).__next__)
    for _ in range(3):
        recorder.scheduled(2)
    _, after, last = (recorder.finished([1], [2], prompt, 10) for prompt in (300, 0, 0))
    assert (after.mixed, after.measurable, after.timed) == (False, True, False)
    assert (after.late_prefill_tokens, last.late_prefill_tokens) == (300, 0)


def test_the_drafters_late_pass_over_prompts_is_not_charged_to_decoding():
    tuner, world = Tuner([3]), World()
    for _ in range(12):
        steps = []
        for late, tokens in world.rng.integers(0, 1000, (25, 2)).tolist():
            step = with_prompts(world.step(3, 64), tokens, 1e-4)
            seconds = step.seconds + 4e-5 * late
            steps.append(replace(step, seconds=seconds, late_prefill_tokens=late))
        tuner.observe(steps)
    assert tuner.explain().predictions[0].step_ms == pytest.approx(1000 * compute_bound(3, 64), 0.1)


def test_each_context_gets_its_own_k_at_once_and_after_a_restart():
    short, long = (sweeps.Phase(500, 32, context=tokens) for tokens in (1000, 50_000))
    tuner, heir, rng = Tuner(SPARSE.lengths), Tuner(SPARSE.lengths), np.random.default_rng(0)
    replay.replay(tuner, SPARSE, [short, long], 0)
    assert tuner.explain().decisions[-1].reason.startswith("the load changed")
    heir.recall(Memory.model_validate_json(tuner.remember().model_dump_json()))
    for each in (tuner, heir):
        for phase, before, best in ((short, 0, 7), (long, 7, 0)):
            each.observe(SPARSE.step(before, phase, rng) for _ in range(3))
            assert each.plan().best(32) == best
            predicted = each.explain().predictions[SPARSE.lengths.index(best)].step_ms
            assert predicted == pytest.approx(1000 * SPARSE.seconds(best, phase), rel=0.15)


def test_short_cold_runs_on_a_slow_cpu():
    for scores in short_runs.score(short_runs.SLOW, range(3)).values():
        assert fmean(scores) > 0.97


def test_catching_up_is_priced_and_is_no_measure_of_its_k():
    engine = short_runs.Engine(short_runs.SLOW, None, 0)
    engine.serve(1, 2)
    engine.serve(8, 8)
    engine.ks.clear()
    engine.serve(32, 64)
    assert engine.ks[5:120].count(0) >= 110
    assert engine.learned.catch_up_token_seconds == pytest.approx(0.08 * 0.03, rel=0.3)


@pytest.mark.parametrize(("catch_up_seconds", "best"), [(0.0, 3), (20.0, 0)])
def test_a_passing_load_wakes_the_drafter_only_if_that_is_cheap(catch_up_seconds, best):
    def steps(k, batch, count):
        seconds = 0.3 + 0.03 * batch * (k + 1) * (1 + k * (batch > 8))
        return [Step(k, seconds, [k] * batch, context_tokens=100 * batch)] * count

    tuner = Tuner([0, 3])
    tuner.observe(steps(3, 4, 20) + steps(0, 4, 20) + steps(0, 32, 100))
    rise = steps(0, 32, 1)[0]
    rise = replace(rise, seconds=rise.seconds + 8 * catch_up_seconds, mixed=True)
    tuner.observe([rise, *steps(3, 32, 3), *steps(0, 32, 100)])
    assert tuner.plan().best(4) == best
    tuner.observe(steps(0, 4, 300))
    assert tuner.plan().best(4) == 3
