"""vLLM's V1 model runner forbids a stop in the token after the drafts whenever it is forbidden
before them, so a request whose block reaches `min_tokens` runs on past its end."""

import copy
from typing import Any

from drafting.engine.patches.apply import Patch, override


def _counting_drafts(vllm_forward: Any) -> Any:
    from vllm.v1.sample.logits_processor import MinTokensLogitsProcessor

    def forward(self: Any, metadata: Any, draft_probs: Any, logits: Any, sampling: Any) -> Any:
        processors = sampling.logitsprocs.non_argmax_invariant
        found = next((p for p in processors if isinstance(p, MinTokensLogitsProcessor)), None)
        if not found or not found.min_toks:
            return vllm_forward(self, metadata, draft_probs, logits, sampling)
        drafts, after_drafts = metadata.num_draft_tokens, copy.copy(found)
        after_drafts.min_toks = {
            row: (least - drafts[row], *rest) for row, (least, *rest) in found.min_toks.items()
        }

        def apply(last: Any) -> Any:
            return after_drafts.apply_with_spec_decode(last, [1] * len(drafts))

        undo = override(found, "apply", lambda _: apply)
        try:
            return vllm_forward(self, metadata, draft_probs, logits, sampling)
        finally:
            undo()

    return forward


MIN_TOKENS = Patch(
    "vllm.v1.sample.rejection_sampler:RejectionSampler.forward", ("0.32.0",), _counting_drafts
)
