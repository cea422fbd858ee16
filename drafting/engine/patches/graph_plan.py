"""Makes vLLM capture the graphs of `drafting.engine.graphs.plan`, and find each of them.

Alone it gives every K the same sizes, in the target and in its drafter. And vLLM 0.32 considers
only the graphs of the next larger token count, which often belong to another K.
"""

import copy
from dataclasses import replace
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.spec_decode.dflash.cudagraph import DFlashCudaGraphManager

from drafting.engine.graphs.plan import Graphs
from drafting.engine.graphs.sizes import PLAIN_TOKENS, token_sizes
from drafting.engine.patches.apply import Patch
from drafting.engine.sourcing import Sourcing
from drafting.engine.support.limits import why_k_is_held
from drafting.engine.versions import SUPPORTED

_MANAGER = "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager"


def _for_prompts(compilation: Any, graphs: Graphs) -> Any:
    sizes = token_sizes(min(graphs.prompt_tokens, compilation.max_cudagraph_capture_size))
    fewer = copy.copy(compilation)
    vars(fewer).update(cudagraph_capture_sizes=sizes, prefill_cudagraph_capture_token_sizes=sizes)
    return fewer


def _shapes(manager: Any, graphs: Graphs) -> list[tuple[int, int]]:
    """The requests of each full graph, and the tokens of each request."""
    config, longest = manager.vllm_config, manager.decode_query_len
    if longest == 1 or isinstance(manager, DFlashCudaGraphManager):
        batches = {longest: graphs.drafter_batches()}
    else:
        widest, sourcing = config.num_speculative_tokens, Sourcing.of(config)
        widths = [*graphs.reach, *(sourcing.copy_widths if sourcing else ())]
        if why_k_is_held(config) and not sourcing:
            widths = [widest]
        # Besides its drafts, a request has one token, or two in a draft model's first pass.
        batches = {w + longest - widest: graphs.batches(w) for w in widths if w <= widest}
    tokens = manager.compilation_config.max_cudagraph_capture_size
    fitted = {(min(n, tokens // query), query) for query, sizes in batches.items() for n in sizes}
    return sorted(shape for shape in fitted if shape[0])


def _planned(manager: Any, graphs: Graphs, like: Any) -> list[Any]:
    plain = replace(like, num_ubatches=1)
    whole = [
        replace(plain, num_tokens=n * q, num_reqs=n, uniform_token_count=q, num_active_loras=loras)
        for n, q in _shapes(manager, graphs)
        for loras in manager.lora_capture_cases
    ]
    return [*whole, *filter(None, map(manager._maybe_ubatch_twin, whole))]


def _without_large_copies(manager: Any, uniform: list[Any]) -> list[Any]:
    if not (sourcing := Sourcing.of(manager.vllm_config)):
        return uniform
    copies = manager.vllm_config.num_speculative_tokens - sourcing.max_k
    longest = manager.decode_query_len - copies
    return [g for g in uniform if g.uniform_token_count <= longest or g.num_tokens <= PLAIN_TOKENS]


def _install(manager: Any, uniform: list[Any]) -> None:
    """In place of vLLM's own graphs for batches whose requests are equally long."""
    vars(manager).get("_decode_descs", {}).clear()
    full = manager._capture_descs[CUDAGraphMode.FULL]
    for graphs in (full, *manager._candidates.values()):
        graphs[:] = (graph for graph in graphs if not graph.uniform_token_count)
    full += uniform
    full.sort(key=lambda graph: -graph.num_tokens)  # later graphs reuse the first one's memory
    covered: dict[tuple[int, int, int], int] = {}
    for graph in sorted(uniform, key=lambda graph: graph.num_tokens):
        query, loras = graph.uniform_token_count, graph.num_active_loras
        kind = query, loras, graph.num_ubatches
        for tokens in range(covered.get(kind, 0) + 1, graph.num_tokens + 1):
            manager._candidates.setdefault((tokens, loras), []).insert(0, graph)
        covered[kind] = graph.num_tokens


def _by_the_plan(vllm_init_candidates: Any) -> Any:
    def init_candidates(manager: Any) -> None:
        graphs, compilation = Graphs.of(manager.vllm_config), manager.compilation_config
        if graphs and compilation.max_cudagraph_capture_size:
            manager.compilation_config = _for_prompts(compilation, graphs)
        # vLLM 0.35 stops each K at the batch size that its table lists, which means nothing here.
        if limits := getattr(manager, "decode_max_reqs", None):
            limits.update(dict.fromkeys(limits, manager.max_num_reqs))
        vllm_init_candidates(manager)
        manager.compilation_config = compilation
        full = manager._capture_descs.get(CUDAGraphMode.FULL, ())
        uniform = [graph for graph in full if graph.uniform_token_count]
        if not uniform or not manager.cudagraph_mode.separate_routine():
            return  # the mode or the attention backend has no such graphs
        # Some models bring managers of their own, whose batches we do not know.
        if graphs and type(manager).__module__.startswith("vllm.v1.worker."):
            _install(manager, _planned(manager, graphs, uniform[0]))
        else:
            _install(manager, _without_large_copies(manager, uniform))

    return init_candidates


def _only_within_reach(vllm_capture: Any) -> Any:
    """Just before this, vLLM repeats a drafter's fused passes for every K, at every size."""

    def capture(manager: Any, *args: Any, **kwargs: Any) -> None:
        full = manager._capture_descs.get(CUDAGraphMode.FULL)
        graphs = Graphs.of(manager.vllm_config)
        if graphs and full and hasattr(full[0], "num_speculative_tokens"):
            by_size = {graph.num_reqs: graph for graph in full}
            full[:] = (
                replace(graph, num_speculative_tokens=k)
                for size, graph in by_size.items()
                for k in sorted(graphs.reach, reverse=True)
                if size in graphs.fused_batches(k)
            )
        vllm_capture(manager, *args, **kwargs)

    return capture


GRAPH_PLAN = Patch(f"{_MANAGER}._init_candidates", SUPPORTED, _by_the_plan)
FUSED_PASSES = Patch(f"{_MANAGER}.capture", SUPPORTED, _only_within_reach)
