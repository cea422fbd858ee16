"""The benchmarks are run by hand, so nothing else notices when a change breaks them."""

import importlib
import pkgutil

import pytest

import benchmarks
from benchmarks import overhead
from drafting.engine.scheduling.recorder import Recorder


@pytest.mark.parametrize(
    "name", [found.name for found in pkgutil.iter_modules(benchmarks.__path__)]
)
def test_each_benchmark_imports_and_says_what_it_measures(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_the_overhead_benchmark_times_steps_that_are_really_recorded(monkeypatch):
    recorder = Recorder(3)
    steps, take = [], recorder.take
    monkeypatch.setattr(recorder, "take", lambda: steps.extend(take()))
    monkeypatch.setattr(overhead, "Recorder", lambda _: recorder)
    overhead.microseconds_a_step(repeats=3)
    assert [list(step.accepted) for step in steps] == [[0, 1, 2, 3] * (overhead.BATCH // 4)] * 3
