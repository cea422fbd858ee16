"""Under async scheduling, a step's time and passes are those of the K that they are charged to."""

import pytest

from tests.engine.scenario import in_a_process
from tests.engine.timelines import MACHINES, PROBES
from tests.tiny import args_for

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def played(models):
    return in_a_process("timelines", args=args_for(models, "eagle3", max_num_seqs=8))


def periods(probes):
    """Of long runs, by K."""
    return {best: period for (best, _), (period, _) in zip(PROBES, probes, strict=True)}


def check(timed, probe, periods):
    assert [k for k, *_ in timed].count(probe[1]) == 1
    assert {tuple(step) for step in timed} == {(k, periods[k], k) for k in probe}


@pytest.mark.parametrize("machine", MACHINES)
def test_a_probes_step_takes_as_long_as_one_of_a_long_run_at_its_k(played, machine):
    long_runs = periods(played[machine])
    assert long_runs[0] < 0.8 * long_runs[3]
    for probe, (_, timed) in zip(PROBES, played[machine], strict=True):
        check(timed, probe, long_runs)


def test_without_the_devices_clock_a_probe_outlasts_the_launch_of_the_next_step(played):
    long_runs = periods(played["slow host"])
    check(played["no device clock"], PROBES[0], long_runs)
    _, _, (catching_up, _) = MACHINES["slow host"]
    # K=0 would be charged for the drafter of K=3, and for its one pass over what it skipped.
    assert [0, long_runs[3] + catching_up, 0] in played["launch ignored"]


def test_the_devices_clock_reaches_the_scheduler_from_other_processes(models):
    args = args_for(models, "eagle3", max_num_seqs=8)
    args["target"]["tensor_parallel_size"] = 2
    (_, target), (_, token), (_, drafter) = MACHINES["slow device"]
    probes = in_a_process("timelines", args=args)["probes"]
    for probe, timed in zip(PROBES, probes, strict=True):
        assert [k for k, *_ in timed].count(probe[1]) == 1
        for k, seconds, passes in timed:
            assert passes == k
            assert seconds == target + token * (k + 1) + drafter * k
