"""Mends how vLLM 0.32's V1 model runner applies `min_tokens` under speculation."""

import copy
from typing import Any

from vllm.v1.sample.logits_processor import MinTokensLogitsProcessor
from vllm.v1.sample.rejection_sampler import RejectionSampler

_vllm_forward = RejectionSampler.forward


def mend_min_tokens() -> None:
    RejectionSampler.forward = _forward


def _forward(self: Any, metadata: Any, draft_probs: Any, logits: Any, sampling: Any) -> Any:
    """vLLM forbids a stop in the token after the drafts whenever it is forbidden before them, so a
    request whose block reaches `min_tokens` runs on past its end."""
    processors = sampling.logitsprocs.non_argmax_invariant
    found = next((p for p in processors if isinstance(p, MinTokensLogitsProcessor)), None)
    if not found or not found.min_toks:
        return _vllm_forward(self, metadata, draft_probs, logits, sampling)
    drafts, after_drafts = metadata.num_draft_tokens, copy.copy(found)
    after_drafts.min_toks = {
        row: (least - drafts[row], *rest) for row, (least, *rest) in found.min_toks.items()
    }
    found.apply = lambda last: after_drafts.apply_with_spec_decode(last, [1] * len(drafts))
    try:
        return _vllm_forward(self, metadata, draft_probs, logits, sampling)
    finally:
        del found.apply
