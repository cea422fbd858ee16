"""Which steps are timed, and what is counted, where a device runs ahead of its scheduler."""

import itertools
from dataclasses import replace

import pytest

from drafting import Plan, Step, Tuner
from drafting.engine import options, versions
from drafting.engine.scheduling.recorder import DeviceSeconds, Recorder
from drafting.spec import EngineSpec, Speculation
from drafting.step import Mix, Score
from drafting.tuner.cost.pricing import Pricing


def recorded(drafting, launches=False, on_device=None):
    """Each result is collected after the next step has been scheduled."""
    recorder = Recorder(drafting[0], itertools.count().__next__, launches)
    recorder.scheduled(drafting[0])
    for k in drafting[1:]:
        recorder.scheduled(k)
        recorder.finished([0], [recorder.drafted_k], 0, 10, on_device=on_device)
    return recorder


def timed(recorder):
    return [step.k for step in recorder.take() if step.timed]


def test_the_hosts_clock_cannot_time_two_steps_at_a_k_if_it_holds_the_next_launch():
    assert 0 in timed(recorded([3, 3, 0, 0, 3, 3, 3]))
    assert 0 not in timed(recorded([3, 3, 0, 0, 3, 3, 3], launches=True))
    recorder = recorded([3, 3, 0, 0, 0, 3, 3], launches=True)
    assert timed(recorder).count(0) == 1
    recorder.follow(Plan.fixed(3))
    assert recorder.plan.probe_steps == 3


def test_the_devices_clock_times_the_second_of_two_and_keeps_probes_short():
    recorder = recorded([3, 3, 0, 0, 3, 3, 3], launches=True, on_device=DeviceSeconds(0.5, 0.2))
    steps = [(step.k, step.seconds) if step.timed else None for step in recorder.take()]
    assert steps == [(3, 0.2), (3, 0.5), (3, 0.5), None, (0, 0.5), None]
    recorder.follow(Plan.fixed(3))
    assert recorder.plan.probe_steps == 2


@pytest.mark.parametrize(("missed", "collapses"), [(0, False), (4, True)])
def test_misses_are_no_collapse_unless_they_are_counted_as_drafts(missed, collapses):
    tuner = Tuner([0, 4])
    for _ in range(20):
        tuner.observe([Step(4, 0.01, [3] + [0] * 31, [4] + [missed] * 31)] * 25)
    assert tuner.explain().collapsed == collapses


def test_a_miss_that_is_padded_costs_as_much_as_a_draft():
    mix = Mix(bytes(8), slots=32, passes=4, score=Score(bytes(8), bytes(8)), padded=True)
    padded = Step(4, 0.01, bytes(8), bytes(8), mix=mix)
    ragged = replace(padded, mix=replace(mix, padded=False))
    regular = Pricing().as_regular([padded, ragged])
    assert regular[0].seconds == 0.01 > regular[1].seconds


@pytest.mark.parametrize(
    ("vllm", "on_cpu", "engine_args", "runner", "method"),
    [
        ("0.32.0", False, {}, "1", "ngram_gpu"),
        ("0.32.0", False, {}, "0", "ngram"),
        ("0.32.0", False, {"enable_dbo": True}, "", "ngram"),
        ("0.32.0", True, {}, "", "ngram"),
        ("0.35.0", False, {}, "", "ngram"),
    ],
)
def test_ngram_gets_the_name_under_which_v2_schedules_it_asynchronously(
    monkeypatch, vllm, on_cpu, engine_args, runner, method
):
    monkeypatch.setattr(versions, "installed_vllm", lambda: vllm)
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", runner)
    spec = EngineSpec("model", on_cpu, 1, engine_args, Speculation("ngram", None, 4, (0, 4)))
    for chosen in (options.paceline_options(spec), options.plain_options(spec, 4)):
        assert chosen["speculative_config"]["method"] == method
