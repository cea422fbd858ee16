"""The graphs that vLLM's own planner makes of Paceline's plans."""

import pkgutil
from dataclasses import replace
from functools import cache

import pytest
from vllm.config import CUDAGraphMode

from drafting.engine.graphs.census import graph_faults, take_census
from drafting.engine.graphs.plan import Graphs, plan_graphs
from drafting.engine.options import paceline_options
from drafting.engine.versions import release
from drafting.engine.workers.gpu import GpuWorker
from serve.cli.init import list_recipes
from serve.config import Config
from serve.config.file import read_config_file
from tests.engine.graph_planner import Captured, graphs_of, with_tiny_models

FULL = CUDAGraphMode.FULL
SPECS = {
    name: spec
    for name, path in list_recipes().items()
    if not (spec := read_config_file(path).apps[0].config.engine_spec()).on_cpu
}
SPECS |= {
    f"{name} at 1024": replace(spec, engine_args=spec.engine_args | {"max_num_seqs": 1024})
    for name, spec in SPECS.items()
    if spec.max_num_seqs != 1024
}
QUICK = "qwen3.5-27b-mtp", "gemma-4-31b-dflash", "llama-3.3-70b-separate"
RECIPES = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.extended) for name in SPECS
]


@pytest.fixture(scope="module")
def recipe(models):
    return cache(lambda name: Captured(with_tiny_models(SPECS[name], models)))


def spec_of(models, method, max_k=5, lengths=None, **engine_args):
    args = {"target": {"model": "m", "accelerator": "MI355X", "engine_args": engine_args}}
    if method:
        model = {} if method in ("lookup", "ngram", "mtp") else {"model": "d"}
        args["drafter"] = {"method": method, "num_speculative_tokens": max_k, **model}
        args["autotune"] = {"lengths": lengths}
    return with_tiny_models(Config.model_validate(args).engine_spec(), models)


def assert_whole_and_nothing_more(captured, seqs):
    """Dispatch every shape that may be chosen: each has a full graph, and each graph a shape."""
    graphs, used = Graphs.of(captured.config), set()
    first, passes, block = map(captured.drafter.get, ("prefill", "decode", "query"))
    more = captured.config.speculative_config.method == "draft_model"

    def replay(manager, batch, query, k=None):
        graph = manager.dispatch(batch, batch * query, query, 0)
        graph = manager.specialize_spec_tokens(graph, k) if k else graph
        assert graph.cg_mode == FULL, (batch, query, k)
        used.add((manager, graph))
        return graph.num_reqs

    for batch in range(1, seqs + 1):
        for width in captured.widths(batch):
            padded = replay(captured.target, batch, width + 1)
            assert padded <= max(batch + 8, (1.3 if width in graphs.reach else 1.5) * batch)
            if first:  # it reads the target's padded metadata, unless it is a draft model
                assert replay(first, batch, width + 1 + more) == padded
            if passes and width in graphs.reach and width > 1:
                replay(passes, batch, 1, width)
            if block and width in graphs.reach and width:
                replay(block, batch, block.decode_query_len)
    for manager in (captured.target, *captured.drafter.values()):
        full = [g for g in graphs_of(manager) if g.cg_mode == FULL and not g.num_active_loras]
        assert [graph for graph in full if (manager, graph) not in used] == []


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_has_the_printed_count_and_at_most_twice_plain_vllms(recipe, models, name):
    census, ours = take_census(SPECS[name]), recipe(name).counts
    plain = Captured(with_tiny_models(SPECS[name], models), plain=True).counts
    print(f"{name}: {ours} against {plain}")
    assert ours == (census.target, len(census.drafter))
    assert ours[0] <= 2 * plain[0]
    assert sum(ours) <= 2 * sum(plain)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_captures_all_that_can_be_chosen_and_nothing_else(recipe, name):
    spec, captured = SPECS[name], recipe(name)
    assert_whole_and_nothing_more(captured, spec.max_num_seqs)
    assert {*spec.speculation.lengths, 15, 31} <= {*captured.widths(1)}
    assert captured.widths(spec.max_num_seqs)[0] == 0 < captured.widths(spec.max_num_seqs)[-1]
    worker = paceline_options(spec)["worker_cls"]
    assert issubclass(pkgutil.resolve_name(worker), GpuWorker)


@pytest.mark.parametrize(
    ("method", "max_k", "settings"),
    [
        ("draft_model", 5, {"max_num_batched_tokens": 1000, "max_num_seqs": 203}),
        *(
            pytest.param(*case, marks=pytest.mark.extended)
            for case in (
                ("eagle3", 7, {"max_num_seqs": 3}),
                ("eagle3", 5, {"max_num_seqs": 32, "enable_lora": True}),
                ("eagle3", 5, {"max_num_seqs": 1024, "lengths": [0, 3]}),
                ("dflash", 15, {"max_num_seqs": 1024}),
                ("mtp", 1, {}),
                ("lookup", 31, {}),
                ("ngram", 7, {}),
            )
        ),
    ],
)
def test_other_settings(models, method, max_k, settings):
    spec = spec_of(models, method, max_k, **settings)
    captured, census = Captured(spec), take_census(spec)
    assert_whole_and_nothing_more(captured, spec.max_num_seqs)
    assert captured.counts == (census.target, len(census.drafter))
    if spec.max_num_seqs > 3:  # plain vLLM then has fewer graphs than there are K values and copies
        assert sum(captured.counts) <= 2 * sum(Captured(spec, plain=True).counts)


def test_unfused_passes_have_one_graph_for_every_k(models):
    spec = spec_of(models, "eagle3")
    passes = Captured(spec, fused=False).drafter["decode"]
    assert [g.num_reqs for g in graphs_of(passes)][::-1] == plan_graphs(spec).drafter_batches()


def test_a_step_with_a_prompt_is_padded_by_a_quarter_at_most(recipe):
    target = recipe(QUICK[0]).target
    for tokens in range(1, 2000):
        graph = target.dispatch(1, tokens, None, 0)
        assert (graph.cg_mode == CUDAGraphMode.PIECEWISE) == (tokens <= 512)
        assert graph.num_tokens <= max(tokens + 7, 1.25 * tokens)


SPLIT = pytest.mark.skipif(not release().sizes_graphs_by_requests, reason="newer options")


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        (None, {"max_num_seqs": 100}),
        ("eagle3", {"max_cudagraph_capture_size": 2048}),
        pytest.param(
            "eagle3",
            {"compilation_config": {"cudagraph_capture_sizes": [1, 7, 60, 900]}},
            marks=pytest.mark.extended,
        ),
        pytest.param(
            "eagle3",
            {
                "compilation_config.max_decode_cudagraph_capture_requests": 256,
                "compilation_config.max_prefill_cudagraph_capture_tokens": 8192,
            },
            marks=SPLIT,
        ),
    ],
)
def test_the_count_is_vllms_where_it_plans(models, method, settings):
    spec = spec_of(models, method, **settings)
    captured = Captured(spec)
    assert plan_graphs(spec) is None
    assert take_census(spec).target == captured.counts[0]
    for graph in graphs_of(captured.target):
        if query := graph.uniform_token_count:
            fewer = max(graph.num_reqs - 1, 1)
            assert captured.target.dispatch(fewer, fewer * query, query, 0).cg_mode == FULL


def test_vllm_alone_gives_every_k_every_size_and_so_breaks_the_bound(models):
    spec = with_tiny_models(SPECS[QUICK[0]], models)
    assert Captured(spec, patched=False).counts[0] > 2 * Captured(spec, plain=True).counts[0]


def test_a_model_that_takes_no_long_copies_has_fewer_than_the_printed_count(models):
    spec = spec_of(models, "eagle3")
    captured, census = Captured(spec, mla=True), take_census(spec)
    assert_whole_and_nothing_more(captured, spec.max_num_seqs)
    copies = sum(map(len, map(plan_graphs(spec).batches, (7, 15, 31))))
    assert captured.counts == (census.target - copies, len(census.drafter) - copies)


def test_a_draft_model_has_graphs_where_check_does_not_warn(models):
    spec = spec_of(models, "draft_model")
    assert bool(Captured(spec).counts[1]) != bool([*graph_faults(spec)])


def test_a_fixed_k_has_graphs_for_every_batch():
    spec = SPECS[QUICK[0]]
    assert plan_graphs(spec).reach[5] < spec.max_num_seqs
    fixed = replace(spec, speculation=replace(spec.speculation, offered=(5,)))
    assert plan_graphs(fixed).reach[5] == spec.max_num_seqs
