import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import replay, sweeps
from drafting import Plan, Step, Tuner
from drafting.tuner.saved_state import Memory
from tests.unit.simulation import World, compute_bound

LENGTHS = range(8)


def test_k_falls_under_load_and_rises_when_it_goes():
    tuner, world, chosen = Tuner(LENGTHS), World(0.75), []
    for batch in (1, 128, 1):
        chosen.append(world.drive(tuner, batch, 600).most_common(1)[0][0])
        assert world.regret(chosen[-1], batch, LENGTHS) < 0.03
    assert chosen[0] > chosen[1] < chosen[2]
    by_load = [d for d in tuner.explain().decisions if d.reason.startswith("the load changed")]
    assert [(d.batch_size, d.to_k > d.from_k) for d in by_load] == [(128, False), (1, True)]


def test_a_dip_in_cost_is_found():
    tuner = Tuner(LENGTHS)
    World(seconds=lambda k, b: compute_bound(k, b) * (0.8 if k == 3 else 1)).drive(tuner, 8, 2000)
    assert tuner.plan().best(8) == 3


def test_untried_positions_continue_the_tried_ones():
    tuner, world = Tuner(LENGTHS), World(0.9)
    tuner.observe(world.step(2, 64) for _ in range(100))
    assert tuner.explain().acceptance_by_position[6] == pytest.approx(0.9**7, abs=0.08)


def test_positions_count_only_rounds_that_reached_them():
    tuner = Tuner([0, 3])
    tuner.observe([Step(3, 0.01, [1, 3], drafted=[1, 3])] * 200)
    explanation = tuner.explain()
    assert explanation.acceptance_by_position[2] > 0.95
    assert explanation.predictions[1].mean_accepted_length == pytest.approx(3, abs=0.1)


def test_a_batch_size_never_seen_borrows_from_its_neighbours():
    tuner, world = Tuner(LENGTHS), World(0.5, lambda k, batch: 0.01 * (1 + k))
    assert tuner.plan().best(6) > 0
    world.drive(tuner, 4, 500)
    assert tuner.plan().best(6) == 0


@pytest.mark.parametrize(
    "noise",
    [
        [Step(4, 0.5, [3] * 8, prefill_tokens=900)] * 50,
        [Step(4, 0.5, [3] * 8, mixed=True)] * 50,
        [Step(4, 6 * compute_bound(4, 8), [3] * 8)],
        [Step(4, seconds, [3] * 8) for seconds in (0, -1, math.nan, math.inf)],
    ],
)
def test_prefill_and_hiccups_leave_the_cost_alone(noise):
    tuner, world = Tuner(LENGTHS), World()
    tuner.observe(world.step(4, 8) for _ in range(100))
    tuner.observe(noise)
    assert tuner.explain().predictions[4].step_ms == pytest.approx(1000 * compute_bound(4, 8), 0.03)


def test_a_lasting_slowdown_is_believed():
    tuner, world = Tuner([4]), World()
    world.drive(tuner, 8, 200)
    for _ in range(6):
        tuner.observe([Step(4, 3 * compute_bound(4, 8), [3] * 8)])
    assert tuner.explain().predictions[0].step_ms == pytest.approx(3000 * compute_bound(4, 8), 0.1)


def test_collapse_lowers_k_and_warns_until_acceptance_recovers():
    tuner, world = Tuner(LENGTHS), World(0.85)
    world.drive(tuner, 16, 1000)
    assert tuner.warnings() == []
    world.chance = 0.03
    world.drive(tuner, 16, 100)
    assert tuner.plan().best(16) == 0
    assert "collapsed" in tuner.warnings()[0]
    assert "acceptance changed" in tuner.explain().decisions[-1].reason

    assert world.drive(tuner, 16, 1000)[0] > 950
    world.chance = 0.85
    world.drive(tuner, 16, 500)  # only probes from K=0 can show this
    assert world.regret(tuner.plan().best(16), 16, LENGTHS) < 0.05
    assert tuner.warnings() == []


def test_it_probes_less_when_nothing_could_be_gained_and_says_to_remove_the_drafter():
    probes = []
    for price in (0.3, 1.5):  # at 1.5, not even perfect drafts would pay
        tuner, world = Tuner(LENGTHS), World(0.15, lambda k, _, price=price: 0.01 * (1 + price * k))
        world.drive(tuner, 16, 1000)
        probes.append(4000 - world.drive(tuner, 16, 4000)[0])
        assert "Removing the drafter" in tuner.warnings()[-1]
    assert probes[1] < probes[0] / 4
    assert probes[0] < 400


@pytest.mark.parametrize("seed", range(3))
def test_it_does_not_flap_between_equals(seed):
    world = World(0.8, lambda k, _: 0.01 * sum(0.8**i for i in range(k + 1)), seed)
    tuner = Tuner([3, 4])
    world.drive(tuner, 32, 1000)
    most_used = [world.drive(tuner, 32, 25).most_common(1)[0] for _ in range(200)]
    ks, steps = zip(*most_used, strict=True)
    assert sum(before != after for before, after in pairwise(ks)) <= 4
    assert sum(steps) > 0.97 * 200 * 25  # the rest are probes
    assert sum(decision.step > 1000 for decision in tuner.explain().decisions) <= 4


def test_a_limit_on_time_per_token_caps_the_batch():
    tuner, world = Tuner(LENGTHS, max_time_per_token_ms=12), World(0.8)
    for _ in range(40):
        world.drive(tuner, min(200, tuner.plan().max_batch_size or 200), 50)
    meets = [b for b in range(1, 200) if 1000 * b / max(world.rate(k, b) for k in LENGTHS) <= 12]
    assert tuner.plan().max_batch_size == pytest.approx(meets[-1], rel=0.12)
    assert tuner.warnings() == []


def test_a_limit_out_of_reach_is_approached_and_reported():
    tuner = Tuner(LENGTHS, max_time_per_token_ms=0.5)
    for batch in (8, 2, 1):
        World().drive(tuner, batch, 200)
    assert tuner.plan().max_batch_size == 1
    assert "max_time_per_token_ms" in tuner.warnings()[0]


def test_a_replay_is_exact():
    first, second = (World(seed=3).drive(Tuner(LENGTHS), 8, 500) for _ in range(2))
    assert first == second


def test_another_tuner_recalls_what_was_learned():
    tuner, world = Tuner(LENGTHS), World(0.4)
    for batch in (1, 64):
        world.drive(tuner, batch, 1000)
    heir = Tuner([0, 1, 2, 3, 9])
    heir.recall(Memory.model_validate_json(tuner.remember().model_dump_json()))
    assert all(world.regret(heir.plan().best(b), b, heir.lengths) < 0.02 for b in (1, 64))
    assert heir.explain().acceptance_by_position[0] == pytest.approx(0.4, abs=0.05)


@pytest.mark.parametrize(("scenario", "least"), [("steady", 0.95), ("shifting", 0.9)])
def test_published_sweeps(scenario, least):
    for sweep in sweeps.load()[::7]:
        assert replay.replay(Tuner(sweep.lengths), sweep, replay.SCENARIOS[scenario], 1) > least


steps = st.integers(0, 20).flatmap(
    lambda k: st.builds(
        Step,
        k=st.just(k),
        seconds=st.floats(0, 1e4),
        accepted=st.lists(st.integers(0, k), max_size=40),
        context_tokens=st.integers(0, 10**7),
    )
)


@given(st.sets(st.integers(0, 15), min_size=1), st.lists(st.lists(steps, max_size=8), max_size=5))
def test_only_lengths_on_offer_are_ever_chosen(lengths, reports):
    tuner = Tuner(list(lengths), max_time_per_token_ms=20)
    for report in reports:
        tuner.observe(report)
        plan = Plan.from_wire(tuner.plan().to_wire())
        assert {plan.choose(batch) for batch in (0, 1, 7, 300, 5000) * 8} <= lengths
    Tuner(list(lengths)).recall(tuner.remember())


def test_numpy_counts_read_like_lists():
    tuners = Tuner([0, 3]), Tuner([0, 3])
    for tuner, accepted in zip(tuners, ([3, 0, 2], np.array([3, 0, 2])), strict=True):
        tuner.observe([Step(k=3, seconds=0.01, accepted=accepted)])
    assert tuners[0].explain() == tuners[1].explain()


@pytest.mark.parametrize("lengths", [[], [-1], [1.5], [65]])
def test_bad_lengths_are_refused(lengths):
    with pytest.raises(ValueError, match="lengths"):
        Tuner(lengths)
