"""Makes a GPU capture a decode graph for every K on offer, at every batch size."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from drafting.engine.versions import release
from drafting.spec import EngineSpec, Speculation

COPY_WIDTHS = (7, 15)
"""With the longest copy, the lengths beyond K to which a GPU pads drafts."""
WIDE_STEP_TOKENS = 512
"""Those have graphs up to this size. In a larger step, few tokens are worth verifying."""


def k_table(lengths: Sequence[int], max_num_seqs: int) -> list[tuple[int, int, int]]:
    """A `num_speculative_tokens_per_batch_size` that names every K. The scheduler never reads it.

    vLLM captures graphs only for the K values in this table, and may size each K's graphs for the
    largest batch listed with it, so all sit at the top.
    """
    largest, *others = sorted(lengths, reverse=True)[:max_num_seqs]
    shared = max_num_seqs - len(others)
    return [(1, shared, largest), *((shared + n, shared + n, k) for n, k in enumerate(others, 1))]


def capture_sizes(
    lengths: Sequence[int], max_num_seqs: int, max_tokens: int, copy_tokens: int = 0
) -> list[int]:
    """Graph sizes in tokens. vLLM's own stop at 512, which is a batch of 32 at K=15.

    vLLM rounds each size up to whole requests, for each K. Sizes an eighth apart keep both the
    padding and the number of graphs small, and each K's fullest batch gets a size of its own.
    """
    fullest = {min(max_num_seqs, max_tokens // (k + 1)) * (k + 1) for k in lengths} - {0}
    if copy_tokens > max(lengths):
        wide = min(max_tokens, WIDE_STEP_TOKENS)
        widths = [width for width in (*COPY_WIDTHS, copy_tokens) if width <= copy_tokens]
        fullest |= {min(max_num_seqs, wide // (width + 1)) * (width + 1) for width in widths} - {0}
    sizes, size = {1, 2, 4}, 8
    while size < max(fullest):
        sizes.add(size)
        size += max(8, size // 64 * 8)
    return sorted(size for size in sizes | fullest if size <= max(fullest))


def add_graph_options(options: dict[str, Any], spec: EngineSpec, drafter: Speculation) -> None:
    # The largest K is in use even when not on offer: block drafters always draft it.
    lengths = sorted({*drafter.lengths, drafter.max_k})
    if drafter.copy_tokens and len(drafter.lengths) > 1 and lengths[0]:
        lengths.insert(0, 0)  # a drafter may rest, and leave nothing to verify
    table = k_table(lengths, spec.max_num_seqs)
    options["speculative_config"]["num_speculative_tokens_per_batch_size"] = table
    if not spec.on_cpu:
        _capture_every_k(options, spec, lengths)


def _capture_every_k(options: dict[str, Any], spec: EngineSpec, lengths: list[int]) -> None:
    if "cudagraph_capture_" in json.dumps(options):
        return  # the user chose the sizes, in one of vLLM's several spellings
    max_tokens = spec.whole_number("max_num_batched_tokens", sys.maxsize)
    copy_tokens = spec.speculation.copy_tokens if spec.speculation else 0
    sizes = capture_sizes(lengths, spec.max_num_seqs, max_tokens, copy_tokens)
    if release().sizes_graphs_by_requests:
        options["compilation_config.max_decode_cudagraph_capture_requests"] = spec.max_num_seqs
        # Drafts of unequal lengths run as prefill.
        options["compilation_config.max_prefill_cudagraph_capture_tokens"] = sizes[-1]
    else:
        options["cudagraph_capture_sizes"] = sizes
