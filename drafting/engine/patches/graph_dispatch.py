"""For a batch, vLLM considers only the graphs of the next larger token count. With several K values
those often belong to another K, and the step runs without a full graph."""

from typing import Any

from vllm.config import CUDAGraphMode

from drafting.engine.patches.apply import Patch
from drafting.engine.sourcing import most_graph_tokens


def _drop_large_wide_graphs(manager: Any) -> None:
    def wanted(graph: Any) -> bool:
        queries = graph.uniform_token_count or 1, manager.decode_query_len
        return bool(graph.num_tokens <= most_graph_tokens(manager.vllm_config, *queries))

    for graphs in (*manager._capture_descs.values(), *manager._candidates.values()):
        graphs[:] = filter(wanted, graphs)


def _own_k_first(vllm_init_candidates: Any) -> Any:
    def init_candidates(manager: Any) -> None:
        vllm_init_candidates(manager)
        _drop_large_wide_graphs(manager)
        covered: dict[tuple[int, int, int], int] = {}
        graphs = manager._capture_descs.get(CUDAGraphMode.FULL, ())
        for graph in sorted(graphs, key=lambda graph: graph.num_tokens):
            if width := graph.uniform_token_count:
                kind = (width, graph.num_active_loras, graph.num_ubatches)
                for tokens in range(covered.get(kind, 0) + width, graph.num_tokens + 1, width):
                    key = tokens, graph.num_active_loras
                    manager._candidates.setdefault(key, []).insert(0, graph)
                covered[kind] = graph.num_tokens

    return init_candidates


GRAPH_DISPATCH = Patch(
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager._init_candidates",
    ("0.32.0",),
    _own_k_first,
)
