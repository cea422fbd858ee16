"""The graphs that vLLM gives a target where Paceline does not plan them."""

import json
import math
from collections.abc import Callable
from typing import Any

from drafting.engine.graphs.plan import copy_widths, lengths_in_use, tokens_a_step
from drafting.engine.graphs.sizes import PLAIN_TOKENS, plain_sizes
from drafting.engine.options import merge_dotted
from drafting.engine.versions import release
from drafting.spec import EngineSpec


def compilation_settings(spec: EngineSpec) -> dict[str, Any]:
    options = merge_dotted(spec.engine_args)
    nested = options.get("compilation_config") or {}
    return options | (json.loads(nested) if isinstance(nested, str) else dict(nested))


def unplanned_tokens(spec: EngineSpec) -> tuple[list[int], list[int]]:
    """The tokens of each piecewise graph, and of each full one."""
    given, drafter, seqs = compilation_settings(spec), spec.speculation, spec.max_num_seqs
    queries = [k + 1 for k in lengths_in_use(spec, drafter)] if drafter else [1]
    shared = _shared_sizes(given, queries, seqs, tokens_a_step(spec))
    copies = [width + 1 for width in copy_widths(spec)]
    if release().sizes_graphs_by_requests:
        piecewise, batches = _split_sizes(given, shared, queries, seqs, tokens_a_step(spec))
        fullest = (min(batches[-1], tokens_a_step(spec) // q) * q for q in queries)
        most = max(piecewise[-1], *fullest)
        shapes = {(min(n, most // q), q) for q in (*queries, *copies) for n in batches}
    else:
        piecewise, most = shared, shared[-1]
        shapes = {(math.ceil(size / q), q) for q in (*queries, *copies) for size in shared}
    limits = dict.fromkeys(queries, most) | dict.fromkeys(copies, min(most, PLAIN_TOKENS))
    return piecewise, [n * q for n, q in shapes if 0 < n <= seqs and n * q <= limits[q]]


def _shared_sizes(given: dict[str, Any], queries: list[int], seqs: int, room: int) -> list[int]:
    if listed := given.get("cudagraph_capture_sizes"):
        return sorted({size for size in listed if size <= room})
    if most := given.get("max_cudagraph_capture_size"):
        return plain_sizes(min(most, room))
    most, batches = min(2 * seqs * queries[-1], PLAIN_TOKENS, room), [*plain_sizes(seqs), seqs]
    whole = {n * query for n in batches for query in queries if n * query <= most}
    return sorted({*plain_sizes(most), *whole})


def _split_sizes(
    given: dict[str, Any], shared: list[int], queries: list[int], seqs: int, room: int
) -> tuple[list[int], list[int]]:
    """Piecewise graphs' tokens, and full graphs' requests."""
    tokens = given.get("prefill_cudagraph_capture_token_sizes") or shared
    if most := given.get("max_prefill_cudagraph_capture_tokens"):
        tokens = _grid(min(most, room), lambda t: min(t, max(8, t / 4), 0.07 * max(t, 4096)))
    rounded = ((math.ceil(size / q), q) for size in shared for q in queries)
    batches = given.get("decode_cudagraph_capture_request_sizes") or {
        min(n, seqs) for n, q in rounded if n * q <= shared[-1]
    }
    if most := given.get("max_decode_cudagraph_capture_requests"):
        batches = _grid(min(most, seqs), lambda n: 0.65 * n ** (2 / 3))
    return sorted({t for t in tokens if t <= room}), sorted({n for n in batches if n <= seqs})


def _grid(most: int, widest_gap: Callable[[int], float]) -> list[int]:
    sizes = [1]
    while sizes[-1] < most:
        gap = 1 << max(int(widest_gap(sizes[-1])).bit_length() - 1, 0)
        sizes.append(min(sizes[-1] + gap - sizes[-1] % gap, most))
    return sizes
