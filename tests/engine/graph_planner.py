"""vLLM's own graph planner and speculators, with the options that a GPU would get."""

from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm import EngineArgs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu import cudagraph_utils, model_runner
from vllm.v1.worker.gpu.lora_utils import get_lora_capture_cases

from drafting.engine.arguments import Arguments
from drafting.engine.cpu.preload import INSPECT_MODELS_HERE
from drafting.engine.options import paceline_options, plain_options
from drafting.engine.patches.graph_plan import FUSED_PASSES, GRAPH_PLAN
from drafting.engine.sourcing import Sourcing
from drafting.engine.versions import release
from drafting.engine.workers.widening import widening
from tests.tiny import PAIRS

CPU = torch.device("cpu")
TOKENS_A_STEP = 16384
"""vLLM's default on an MI300X or MI355X."""
_SIZING = "max_num_seqs", "max_num_batched_tokens", "cudagraph", "compilation", "lora"


def with_tiny_models(spec, models):
    """All of a spec that bears on its graphs. The tiny targets take copies, as dense ones do."""
    kept = {k: v for k, v in spec.engine_args.items() if any(word in k for word in _SIZING)}
    drafter = spec.speculation
    method = drafter.method if drafter else "ngram"
    target, _, folder = PAIRS["native_mtp" if method == "mtp" else method]
    model = folder and str(models / folder)
    return replace(
        spec,
        model=str(models / target),
        tensor_parallel_size=1,
        engine_args=kept | {"dtype": "float32", "max_model_len": 2048},
        speculation=drafter and replace(drafter, model=model, speculative_args={}),
    )


def gpu_config(options):
    """Undo what the CPU platform does, and let vLLM size the graphs as it would on a GPU."""
    options = {"max_num_batched_tokens": TOKENS_A_STEP} | options
    arguments = Arguments()
    # vLLM 0.32 would choose its V1 runner for this CPU, and then refuse DSpark.
    as_v2 = patch.object(VllmConfig, "_validate_v1_model_runner", lambda _: None, create=True)
    with INSPECT_MODELS_HERE.applied(), as_v2:
        eager = arguments.parse(options | {"enforce_eager": True})
        config = EngineArgs.from_cli_args(eager).create_engine_config()
    parsed = arguments.parse(options)
    config.model_config.enforce_eager = False
    compilation = config.compilation_config = parsed.compilation_config
    compilation.cudagraph_mode = compilation.cudagraph_mode or CUDAGraphMode.FULL_AND_PIECEWISE
    for name in ("cudagraph_capture_sizes", "max_cudagraph_capture_size"):
        setattr(compilation, name, getattr(parsed, name) or getattr(compilation, name))
    config._set_cudagraph_sizes()
    return config


class NoGpuError(Exception):
    pass


class Captured:
    """The managers of a target and of its drafter, as they are when they begin to capture."""

    def __init__(self, spec, plain=False, fused=True, patched=True, mla=False):
        k = spec.speculation.max_k if spec.speculation else 0
        if plain and k and spec.speculation.method == "lookup":
            spec = replace(spec, speculation=replace(spec.speculation, method="ngram"))
        options = plain_options(spec, k) if plain else paceline_options(spec)
        with ExitStack() as stack:
            rank = SimpleNamespace(is_first_rank=True, is_last_rank=True)
            for change in (
                patch.object(cudagraph_utils, "get_pp_group", lambda: rank),
                patch.object(cudagraph_utils, "graph_capture", side_effect=NoGpuError),
                patch.object(type(current_platform), "get_global_graph_pool", lambda _: None),
                patch.object(Sourcing, "on_v2", True),
                *((GRAPH_PLAN.applied(), FUSED_PASSES.applied()) if patched and not plain else ()),
            ):
                stack.enter_context(change)
            config = gpu_config(options)
            if mla:
                stack.enter_context(patch.object(type(config.model_config), "use_mla", True))
            self._plan(config, fused and not plain)

    def _plan(self, config, fused):
        sourcing = self.sourcing = Sourcing.of(config)
        self.config, self.widths = config, sourcing and sourcing.widths
        wide = sourcing.wide_config if sourcing else config
        mode, query = config.compilation_config.cudagraph_mode, wide.num_speculative_tokens + 1
        if release().sizes_graphs_by_requests:
            query = wide.get_decode_cudagraph_query_lens(query)
        cases = get_lora_capture_cases(config.lora_config, config.compilation_config)
        self.target = cudagraph_utils.ModelCudaGraphManager(wide, CPU, mode, query, cases)
        self.drafter = {}
        method = getattr(config.speculative_config, "method", None)
        if method in ("draft_model", "eagle3", "mtp", "dflash", "dspark"):
            with widening(sourcing) if wide is not config else nullcontext():
                self._plan_drafter(wide, mode, fused)
        for manager in (self.target, *self.drafter.values()):
            manager._graphs_captured = True

    def _plan_drafter(self, config, mode, fused):
        speculator = model_runner.init_speculator(config, CPU, None)
        speculator.attn_cg_support = SimpleNamespace(min_cg_support=AttentionCGSupport.ALWAYS)
        speculator.init_cudagraph_manager(mode)
        self.drafter = {
            name.removesuffix("_cudagraph_manager"): value
            for name, value in vars(speculator).items()
            if isinstance(value, cudagraph_utils.CudaGraphManager)
        }
        if passes := self.drafter.get("decode"):
            with suppress(NoGpuError):
                passes.capture(*[None] * 6, specialize_spec_tokens=fused)
            passes.graphs = dict.fromkeys(graphs_of(passes))

    @property
    def counts(self):
        own = sum(len(graphs_of(manager)) for manager in self.drafter.values())
        return len(graphs_of(self.target)), own


def graphs_of(manager):
    return [graph for graphs in manager._capture_descs.values() for graph in graphs]
