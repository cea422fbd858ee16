"""What follows from a GPU's few graphs: for the tuner, for `/speculation` and for `check`."""

import json
import shutil
from statistics import fmean

import pytest

from benchmarks.graphs import arms, with_recipes
from benchmarks.sweeps import Phase, load
from drafting import Tuner
from drafting.engine import versions
from drafting.engine.graphs.census import take_census
from drafting.fleet import Fleet, Replica
from drafting.fleet.replica_state import ReplicaState
from serve.cli.check import print_graphs
from serve.cli.init import list_recipes
from serve.config.file import read_config_file
from serve.config.validation import read_args
from tests.unit.simulation import World
from tests.unit.test_checks import edit, faults, on_gpu
from tests.unit.test_fleet import SETTINGS, Clock, Member


def cheap(k, batch):
    return 0.01 * (1 + 0.01 * k)


@pytest.mark.parametrize(("batch", "best"), [(9, 7), (10, 4), (313, 4), (314, 2)])
def test_the_tuner_neither_chooses_nor_probes_a_k_without_a_graph(batch, best):
    tuner, reach = Tuner(range(8)), {1: 9, 3: 9, 4: 313, 5: 9, 6: 9, 7: 9}
    tuner.keep_within(reach)
    used = World(0.95, cheap).drive(tuner, batch, 500)
    assert used.most_common(1)[0][0] == best
    assert all(batch <= reach.get(k, batch) for k in used)


def test_a_tuner_at_zero_finds_a_recovered_drafter_with_a_k_that_has_a_graph():
    tuner, world = Tuner(range(4)), World(0.0, lambda k, batch: 0.01 * (1 + 0.2 * k))
    tuner.keep_within({1: 9, 3: 9})
    used = world.drive(tuner, 32, 500)
    assert tuner.plan().best(32) == 0
    world.chance = 0.9
    used += world.drive(tuner, 32, 1500)
    assert (tuner.plan().best(32), set(used)) == (2, {0, 2})


def test_where_no_k_has_a_graph_the_tuner_still_tries_drafting():
    tuner = Tuner([0, 3])
    tuner.keep_within({3: 9})
    assert World(0.95, cheap).drive(tuner, 32, 300).most_common(1)[0][0] == 3


def test_at_each_loads_best_k_the_recipes_graphs_lose_under_one_percent_of_the_sweeps():
    phases = [Phase(1, int(2 ** (n / 7.3))) for n in range(73)]

    def best(sweep, phase):
        return max(sweep.rate(k, phase) for k in sweep.lengths)

    shares = []
    for pair in with_recipes(sweeps := load()):
        ours, dense = (arms(*pair)[name][1] for name in ("planned", "graphs for every K"))
        shares.append(fmean(best(ours, phase) / best(dense, phase) for phase in phases))
    assert len(shares) == len(sweeps)
    assert fmean(shares) > 0.99


def member(name, reach):
    found = Member(name, 0.95)
    found.state = ReplicaState(Replica(name, "node", "MI355X", reach=reach), SETTINGS, lambda: 0.0)
    found.world = World(0.95, cheap)
    return found


def test_a_fleet_keeps_within_the_graphs_of_all_its_replicas():
    fleet = Fleet(SETTINGS, clock := Clock())
    wide, narrow = member("wide", ()), member("narrow", ((4, 4),))
    assert wide.work(fleet, clock).best(8) == 4
    assert narrow.report(fleet).best(8) == wide.report(fleet).best(8) == 2
    assert wide.report(fleet).best(4) == 4


@pytest.mark.parametrize(("k", "warned"), [(None, False), (2, False), (4, True)])
def test_a_pin_beyond_its_graphs_is_warned_of(k, warned):
    fleet, replica = Fleet(SETTINGS, clock := Clock()), member("narrow", ((4, 4),))
    fleet.pin(k)
    replica.work(fleet, clock, reports=3)
    assert (
        "K=4 has full graphs only for batches of up to 4" in json.dumps(fleet.status().warnings)
    ) == warned


def test_check_prints_the_count_for_a_gpu_alone(capsys):
    recipes = list_recipes()
    print_graphs(read_config_file(recipes["cpu-small"]))
    assert capsys.readouterr().out == ""
    print_graphs(file := read_config_file(recipes["qwen3.5-27b-mtp"]))
    census, said = take_census(file.apps[0].config.engine_spec()), capsys.readouterr().out
    counts = f"{census.target} for the target and {len(census.drafter)} for its drafter"
    assert counts in " ".join(said.split())


@pytest.mark.parametrize(
    ("ranks", "settings", "cure"),
    [
        (2, {}, None),
        (2, {"max_cudagraph_capture_size": 2048}, "shorten the graph capture sizes"),
        (2, {"enable_lora": True, "specialize_active_lora": True, "max_loras": 8}, "specialize"),
        (2, {"max_cudagraph_capture_size": 2048, "disable_custom_all_reduce": True}, None),
        (1, {"max_cudagraph_capture_size": 2048}, None),
    ],
)
def test_graphs_that_overflow_custom_all_reduce_are_refused(
    models, tmp_path, ranks, settings, cure
):
    shelf = shutil.copytree(models, tmp_path / "models")
    edit(shelf / "target", num_hidden_layers=80)
    args = on_gpu(shelf, "ngram", max_k=7, enforce_eager=False, **settings)
    args["target"]["tensor_parallel_size"] = ranks
    found = faults(args)
    assert [cure in fault and "holds 65,536" in fault for fault in found] == [True] * bool(cure)


@pytest.mark.parametrize(
    "settings",
    [
        {"compilation_config": "{"},
        {"compilation_config": 3},
        {"cudagraph_capture_sizes": ["a"]},
        {"cudagraph_capture_sizes": [10**9]},
        {"max_cudagraph_capture_size": "big"},
        {"max_num_batched_tokens": 1},
        {"max_num_seqs": 1},
    ],
)
def test_odd_settings_end_in_no_traceback(models, settings):
    args = on_gpu(models, "dflash", enforce_eager=False, **settings)
    args["target"]["tensor_parallel_size"] = 2
    assert not [fault for fault in faults(args) if "all-reduce" in fault]
    census = take_census(read_args(args)[0].engine_spec())
    assert census is None or census.target > 0


@pytest.mark.parametrize(
    ("version", "pair", "warned"),
    [
        ("0.32.0", "draft_model", True),
        ("0.35.0", "draft_model", False),
        ("0.32.0", "separate", False),
    ],
)
def test_a_draft_model_without_graphs_is_warned_of(models, monkeypatch, version, pair, warned):
    monkeypatch.setattr(versions, "installed_vllm", lambda: version)
    found = faults(on_gpu(models, pair, enforce_eager=False), "warning")
    assert ["without graphs" in f and "install vLLM 0.35.0" in f for f in found] == [True] * warned
