"""While it verifies drafts, the V2 runner ignores `logprob_token_ids`. Such a request then gets the
wrong logprobs, or none, and beside one with `logprobs` it ends the engine."""

from typing import Any

from drafting.engine.patches.apply import Patch, override

_VERIFIER = "vllm.v1.worker.gpu.spec_decode.rejection_sampler"


def _with_named_tokens(vllm_verify: Any) -> Any:
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler

    def verify(self: Any, logits: Any, batch: Any, *args: Any) -> Any:
        most, named = self.sampler.get_logprobs_dims(batch.idx_mapping_np) or (0, 0)
        if not named:
            return vllm_verify(self, logits, batch, *args)
        slots, vllm_scores = batch.expanded_idx_mapping, rejection_sampler.compute_topk_scores

        def scores(chunk: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal slots
            own, slots = slots[: len(chunk)], slots[len(chunk) :]
            return vllm_scores(
                chunk, *args, self.sampler.logprob_token_ids_state, own, named, **kwargs
            )

        undo = override(rejection_sampler, "compute_topk_scores", lambda _: scores)
        try:
            return vllm_verify(self, logits, batch, *args[:4], most, *args[5:])
        finally:
            undo()

    return verify


def _counting_named_tokens(vllm_dims: Any) -> Any:
    """For ranks that each sample a part of the batch."""
    return lambda self, slots, include_token_ids=True: vllm_dims(self, slots)


NAMED_LOGPROBS = Patch(
    f"{_VERIFIER}:RejectionSampler._verify_in_chunks", ("0.32.0",), _with_named_tokens
)
NAMED_LOGPROBS_WIDTH = Patch(
    "vllm.v1.worker.gpu.sample.sampler:Sampler.get_logprobs_dims",
    ("0.32.0",),
    _counting_named_tokens,
)
