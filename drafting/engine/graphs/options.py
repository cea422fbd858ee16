"""The options of `vllm serve` that carry a plan of graphs."""

from collections.abc import Sequence
from typing import Any

import msgspec

from drafting.engine.graphs.plan import GRAPHS_KEY, lengths_in_use, plan_graphs, tokens_a_step
from drafting.engine.graphs.sizes import token_sizes
from drafting.engine.versions import release
from drafting.spec import EngineSpec, Speculation


def k_table(lengths: Sequence[int], max_num_seqs: int) -> list[tuple[int, int, int]]:
    """A `num_speculative_tokens_per_batch_size` that names every K. The scheduler never reads it.

    vLLM captures graphs only for the K values in this table, and may size each K's graphs for the
    largest batch listed with it, so all sit at the top.
    """
    largest, *others = sorted(lengths, reverse=True)[:max_num_seqs]
    shared = max_num_seqs - len(others)
    return [(1, shared, largest), *((shared + n, shared + n, k) for n, k in enumerate(others, 1))]


def add_graph_options(options: dict[str, Any], spec: EngineSpec, drafter: Speculation) -> None:
    table = k_table(lengths_in_use(spec, drafter), spec.max_num_seqs)
    options["speculative_config"]["num_speculative_tokens_per_batch_size"] = table
    if not (graphs := plan_graphs(spec)):
        return
    options[f"additional_config.{GRAPHS_KEY}"] = msgspec.to_builtins(graphs, str_keys=True)
    # Not all of these are captured. vLLM sizes its buffers for the largest.
    sizes = token_sizes(min(graphs.most_tokens(), tokens_a_step(spec)))
    if release().sizes_graphs_by_requests:
        options["compilation_config.prefill_cudagraph_capture_token_sizes"] = sizes
    else:
        options["cudagraph_capture_sizes"] = sizes
