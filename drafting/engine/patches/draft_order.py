"""MLA runs as decodes only a batch's leading requests of one length, and the rest as prefill.

vLLM puts first those with the configured K. At any other K the shortest draft leads, such as one
that `max_model_len` has cut, and at K=0 a prompt's chunk of K+1 tokens does.
"""

from typing import Any

from drafting.engine.patches.apply import Patch
from drafting.engine.versions import SUPPORTED


def _longest_drafts_first(vllm_sort: Any) -> Any:
    def sort(tokens: dict[str, int], drafts: dict[str, list[int]], _configured: int) -> Any:
        return vllm_sort(tokens, drafts, 1 + max(map(len, drafts.values()), default=0))

    return sort


DRAFT_ORDER = Patch(
    "vllm.v1.worker.gpu.model_runner:sort_batch_req_ids", SUPPORTED, _longest_drafts_first
)
