"""vLLM captures a K's graphs only up to the largest batch that its table lists with that K. The
table has one K for each batch size, while the tuner may choose any K at any size."""

from typing import Any

from drafting.engine.options import SCHEDULER
from drafting.engine.patches.apply import Patch
from drafting.engine.sourcing import most_graph_tokens


def _up_to_max_num_seqs(vllm_query_lens: Any) -> Any:
    def query_lens(config: Any, *args: Any, **kwargs: Any) -> Any:
        most_requests = vllm_query_lens(config, *args, **kwargs)  # by K + 1
        if config.scheduler_config.scheduler_cls != SCHEDULER:
            return most_requests
        seqs, longest = config.scheduler_config.max_num_seqs, max(most_requests)
        return {n: min(seqs, most_graph_tokens(config, n, longest) // n) for n in most_requests}

    return query_lens


GRAPH_BATCH_SIZES = Patch(
    "vllm.config:VllmConfig.get_decode_cudagraph_query_lens", ("0.35.0",), _up_to_max_num_seqs
)
