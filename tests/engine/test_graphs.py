"""vLLM's own graph planner, with the options that a GPU would get."""

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.worker.gpu import cudagraph_utils, model_runner

from drafting.engine.arguments import Arguments
from drafting.engine.options import paceline_options
from drafting.engine.patches.graph_batch_sizes import GRAPH_BATCH_SIZES
from drafting.engine.patches.graph_dispatch import GRAPH_DISPATCH
from drafting.engine.sourcing import Sourcing
from drafting.engine.versions import release, vllm_release
from drafting.engine.workers.gpu import GpuWorker
from drafting.engine.workers.widening import widening
from tests.engine.test_gpu_path import _on_v2, gpu_config  # noqa: F401

GRAPH_PATCHES = (GRAPH_DISPATCH, GRAPH_BATCH_SIZES)


@pytest.fixture
def planner(models, monkeypatch):
    """Runs vLLM's graph planner, and lists each K and batch size that gets no full graph."""

    class OnlyRank:
        is_first_rank = is_last_rank = True

    monkeypatch.setattr(cudagraph_utils, "get_pp_group", OnlyRank)
    monkeypatch.setattr(type(current_platform), "get_global_graph_pool", lambda _: None)

    def missed(pair, max_k, without=None, **engine_args):
        spec, parsed, config = gpu_config(models, pair, max_k, **engine_args)
        assert parsed.worker_cls == f"{GpuWorker.__module__}.{GpuWorker.__name__}"
        GRAPH_DISPATCH.apply()  # as that worker does; vLLM's plugins have brought the other
        if without:
            without.undo()
        manager, sourcing = plan_graphs(config, paceline_options(spec))
        assert sourcing.widths(1)[-2:] == [15, 31]
        found = []
        for k in sourcing.widths(1):
            fullest = min(spec.max_num_seqs, engine_args["max_num_batched_tokens"] // (k + 1))
            if k > max_k:
                fullest = max(n for n in range(1, fullest + 1) if k in sourcing.widths(n))
                graphs = manager._capture_descs[CUDAGraphMode.FULL]
                sizes = [g.num_tokens for g in graphs if g.uniform_token_count == k + 1]
                assert without or max(sizes) == 512
            for batch in range(1, fullest + 1):
                graph = manager.dispatch(batch, batch * (k + 1), k + 1, 0)
                if graph.cg_mode != CUDAGraphMode.FULL:
                    found.append((k, batch))
                else:
                    assert graph.num_reqs <= max(batch + 8, 1.15 * batch)
        return found

    yield missed
    GRAPH_DISPATCH.undo()
    GRAPH_BATCH_SIZES.apply()


def plan_graphs(config, options):
    """Undo what the CPU platform did, and let vLLM size the graphs as it would on a GPU."""
    config.model_config.enforce_eager = False
    mode, parsed = CUDAGraphMode.FULL_AND_PIECEWISE, Arguments().parse(options)
    config.compilation_config = parsed.compilation_config
    config.compilation_config.cudagraph_mode = mode
    config.compilation_config.cudagraph_capture_sizes = parsed.cudagraph_capture_sizes
    config._set_cudagraph_sizes()
    sourcing = Sourcing.of(config)
    config, widths = sourcing.wide_config, sourcing.width + 1
    if release().sizes_graphs_by_requests:
        assert parsed.cudagraph_capture_sizes is None  # which is deprecated
        widths = config.get_decode_cudagraph_query_lens(widths)
    manager = cudagraph_utils.CudaGraphManager(config, torch.device("cpu"), mode, widths)
    manager._graphs_captured = True
    return manager, sourcing


@pytest.mark.parametrize(
    ("pair", "max_k", "engine_args"),
    [
        ("eagle3", 5, {"max_num_batched_tokens": 8192}),
        pytest.param("dflash", 15, {"max_num_batched_tokens": 16384}, marks=pytest.mark.extended),
        pytest.param(
            "native_mtp",
            7,
            {"max_num_batched_tokens": 1000, "max_num_seqs": 203},
            marks=pytest.mark.extended,
        ),
    ],
)
def test_every_k_has_a_full_graph_at_every_batch_size(planner, pair, max_k, engine_args):
    assert planner(pair, max_k, **engine_args) == []


@pytest.mark.parametrize("patch", GRAPH_PATCHES, ids=["dispatch", "batch sizes"])
def test_graphs_are_missed_without_a_patch_on_just_the_releases_that_it_names(planner, patch):
    missed = planner("eagle3", 5, without=patch, max_num_batched_tokens=8192)
    assert bool(missed) == (vllm_release() in patch.versions)


@pytest.mark.parametrize("pair", ["eagle3", "draft_model"])
def test_a_drafters_first_pass_has_a_full_graph_after_every_step(planner, models, pair):
    GRAPH_DISPATCH.apply()
    spec, _, config = gpu_config(models, pair, 5, max_num_batched_tokens=8192)
    sourcing = plan_graphs(config, paceline_options(spec))[1]
    with widening(sourcing):
        speculator = model_runner.init_speculator(sourcing.wide_config, torch.device("cpu"), None)
    speculator.init_cudagraph_manager(CUDAGraphMode.FULL_AND_PIECEWISE)
    assert speculator.num_speculative_steps == 5
    if pair == "draft_model" and not release().graphs_draft_models:
        assert not hasattr(speculator, "prefill_cudagraph_manager")
        return
    first_pass = speculator.prefill_cudagraph_manager
    first_pass._graphs_captured = True
    for batch in (1, 7, 15, 100, 200):
        for width in sourcing.widths(batch):
            query = width + 1 + (pair == "draft_model")
            assert first_pass.dispatch(batch, batch * query, query, 0).cg_mode == CUDAGraphMode.FULL
