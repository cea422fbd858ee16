"""Mends two faults in how vLLM 0.32 verifies sampled drafts on a CPU."""

from typing import Any

import torch
from vllm.v1.sample import rejection_sampler

_vllm_top_k_top_p = rejection_sampler.apply_top_k_top_p


def mend_rejection_sampler() -> None:
    rejection_sampler.expand_batch_to_tokens = _expand_batch_to_tokens
    rejection_sampler.apply_top_k_top_p = _top_k_top_p


def _expand_batch_to_tokens(
    values: Any, ends: Any, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> Any:
    """Repeat each request's temperature, top_k or top_p for its drafts. vLLM's CPU kernel writes
    into an integer copy of its output, which leaves all three as uninitialised memory."""
    counts = torch.diff(ends, prepend=ends.new_zeros(1))
    values = values.masked_fill(values == replace_from, replace_to)
    return values.repeat_interleave(counts, output_size=num_tokens)


def _top_k_top_p(logits: Any, top_k: Any, top_p: Any) -> Any:
    """In a step without drafts, a request with top_k would stop the engine."""
    return _vllm_top_k_top_p(logits, top_k, top_p) if len(logits) else logits
