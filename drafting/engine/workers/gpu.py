"""vLLM's GPU worker, made to use the graphs that it captures for each K."""

from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from drafting.engine.workers.base import OutsideDraftWorker

_vllm_init_candidates = CudaGraphManager._init_candidates


class GpuWorker(OutsideDraftWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        CudaGraphManager._init_candidates = init_candidates
        super().load_model(*args, **kwargs)


def init_candidates(manager: Any) -> None:
    """For a batch, vLLM 0.32 considers only the graphs of the next larger token count. With several
    K values those often belong to another K, and the step runs without a full graph. This puts the
    smallest graph of the batch's own K first."""
    _vllm_init_candidates(manager)
    covered: dict[tuple[int, int, int], int] = {}
    graphs = manager._capture_descs.get(CUDAGraphMode.FULL, ())
    for graph in sorted(graphs, key=lambda graph: graph.num_tokens):
        if width := graph.uniform_token_count:
            kind = (width, graph.num_active_loras, graph.num_ubatches)
            for tokens in range(covered.get(kind, 0) + width, graph.num_tokens + 1, width):
                manager._candidates.setdefault((tokens, graph.num_active_loras), []).insert(
                    0, graph
                )
            covered[kind] = graph.num_tokens
