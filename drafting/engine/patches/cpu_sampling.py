"""Two faults in how vLLM's V1 model runner verifies sampled drafts on a CPU."""

from typing import Any

import torch

from drafting.engine.patches.apply import Patch

_SAMPLER = "vllm.v1.sample.rejection_sampler"


def _expand_batch_to_tokens(
    values: Any, ends: Any, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> Any:
    """Repeat each request's temperature, top_k or top_p for its drafts. vLLM's CPU kernel writes
    into an integer copy of its output, which leaves all three as uninitialised memory."""
    counts = torch.diff(ends, prepend=ends.new_zeros(1))
    values = values.masked_fill(values == replace_from, replace_to)
    return values.repeat_interleave(counts, output_size=num_tokens)


def _unless_empty(top_k_top_p: Any) -> Any:
    """In a step without drafts, a request with top_k would stop the engine."""
    return lambda logits, *limits: top_k_top_p(logits, *limits) if len(logits) else logits


EXPAND_SAMPLING = Patch(
    f"{_SAMPLER}:expand_batch_to_tokens", ("0.32.0",), lambda _: _expand_batch_to_tokens
)
TOP_K_WITHOUT_DRAFTS = Patch(f"{_SAMPLER}:apply_top_k_top_p", ("0.32.0",), _unless_empty)
