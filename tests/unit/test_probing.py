"""Which K values get tried, and when, however plans reach the engine."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import replay, sweeps
from drafting import Plan, Tuner
from drafting.engine.scheduling.recorder import Recorder
from drafting.tuner.probing import within_catch_up_budget
from tests.unit.simulation import World

LENGTHS = (0, 3, 7, 11, 15)


def run(tuner, world, steps, steps_a_plan, replicas=1, resume=False):
    """The K of every step. The first step at a K is marked as mixed."""
    ks, engines, last = [], [Recorder(0) for _ in range(replicas)], [None] * replicas
    for _ in range(steps // steps_a_plan):
        wire, made = tuner.plan().to_wire(), []
        for n, engine in enumerate(engines):
            plan = Plan.from_wire(wire)
            if resume:
                engine.follow(plan)
            for _ in range(steps_a_plan):
                k = plan.choose(8)
                made.append(replace(world.step(k, 8), mixed=last[n] not in (None, k)))
                last[n] = k
        tuner.observe(made)
        ks += [step.k for step in made]
    return ks


def test_zero_is_found_where_every_k_loses_and_a_larger_k_loses_less():
    sweep = sweeps.load()[14].losing()
    assert replay.replay(Tuner(sweep.lengths), sweep, replay.SCENARIOS["steady"], 0) > 0.96


def test_a_long_k_is_found_behind_a_short_one_that_loses():
    sweep = sweeps.load()[19]
    assert replay.replay(Tuner(sweep.lengths), sweep, [sweeps.Phase(1000, 32)], 19) > 0.96


def test_every_k_is_timed_however_bad_it_looks():
    tuner = Tuner(LENGTHS)
    run(tuner, World(0.6, lambda k, _: 0.01 * (1 + 0.2 * k)), 4000, 25)
    assert {cost.k for cost in tuner.remember().costs} == set(LENGTHS)


@pytest.mark.parametrize(("steps_a_plan", "resume"), [(1, True), (1, False), (25, False)])
def test_slow_steps_start_with_a_short_comparison_that_includes_zero(steps_a_plan, resume):
    tuner, world = Tuner(LENGTHS), World(0.7, lambda k, _: 3 + 0.7 * k if k else 0.8)
    ks = run(tuner, world, 100, steps_a_plan, resume=resume)
    assert 0 in ks[:6]
    assert 100 - ks.count(0) <= max(10, steps_a_plan)
    assert {d.reason.split(":")[0] for d in tuner.explain().decisions} == {"new measurements"}


def test_many_replicas_probe_no_larger_a_share_than_one():
    world = World(0.15, lambda k, _: 0.01 * (1 + 0.3 * k))
    ks = run(Tuner(LENGTHS), world, 600, 25, replicas=16, resume=True)
    assert Counter(ks[-4800:])[0] > 0.96 * 4800


def test_a_first_look_at_acceptance_is_not_called_a_change():
    tuner, world = Tuner(LENGTHS), World(0.9, lambda k, _: 0.01 * (1 + 0.05 * k))
    tuner.observe(world.step(k, 64) for k in (0, 3) for _ in range(50))
    tuner.plan()
    for _ in range(8):  # later positions turn out poor, and the first stands still
        steps = [world.step(15, 64) for _ in range(10)]
        tuner.observe(replace(s, accepted=[min(n, 3) for n in s.accepted]) for s in steps)
        tuner.plan()
    causes = {decision.reason.split(":")[0] for decision in tuner.explain().decisions}
    assert causes == {"new measurements"}


def test_probes_that_leave_zero_share_one_budget_for_catching_up():
    shares = np.array([[0.06, 0.02], [0.06, 0.02], [0.001, 0.002]])
    kept = within_catch_up_budget(shares, catch_up_price=np.array([2.0, 0.0, 2.0]))
    assert kept == pytest.approx(np.array([[0.00375, 0.00125], *shares[1:]]))
