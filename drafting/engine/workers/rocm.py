"""vLLM's worker, with the kernels that suit speculation on AMD Instinct GPUs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker

from drafting.engine.patches.apply import Patch, override
from drafting.engine.rocm import ATTENTION, LOCAL_ARGMAX, ROCM_KEY
from drafting.engine.versions import SUPPORTED

logger = init_logger("vllm.paceline")

PLAIN_HEADS = (
    *("LlamaForCausalLM", "Qwen3ForCausalLM", "Qwen3_5MTP", "DFlashQwen3ForCausalLM"),
    *("Eagle3LlamaForCausalLM", "Eagle3DeepseekV2ForCausalLM"),
)
"""Classes whose `compute_logits` is the head and at most a vocabulary map, as `get_top_tokens`
assumes. Others have that method too: Gemma 4's assistant asserts in it without a masked head."""


class RocmWorker(Worker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        on_rocm = current_platform.is_rocm()
        wanted = self.vllm_config.additional_config.get(ROCM_KEY, ()) if on_rocm else ()
        with backend_order() if ATTENTION in wanted else nullcontext():
            super().load_model(*args, **kwargs)
        if LOCAL_ARGMAX in wanted:
            reduce_argmax_locally(self)


def backend_order() -> AbstractContextManager[None]:
    """In this block vLLM still decides which backends suit a layer, and we only rank them."""
    target = "vllm.platforms.rocm:RocmPlatform.get_valid_backends"  # it loads only on ROCm
    return Patch(target, SUPPORTED, _passing_over_rocm_attn).applied()


def _passing_over_rocm_attn(valid_backends: Any) -> Any:
    """`ROCM_ATTN` runs any query of several tokens as a prefill, with no split of the context."""

    def reordered(device_capability: Any, attn_selector_config: Any, num_heads: Any = None) -> Any:
        from vllm.platforms.rocm import on_mi3xx

        layer = attn_selector_config
        ranked, refused = valid_backends(device_capability, layer, num_heads)
        valid = {backend.name: backend for backend, _ in sorted(ranked, key=lambda pair: pair[1])}
        # The others accept that cache type, but then fail as they quantise the query for it.
        movable = layer.attn_type == "decoder" and layer.kv_cache_dtype != "fp8_e5m2"
        if not (on_mi3xx() and movable and next(iter(valid), None) == "ROCM_ATTN"):
            return ranked, refused
        better = ["ROCM_AITER_UNIFIED_ATTN"] * _aiter_attention_is_on() + ["TRITON_ATTN"]
        order = dict.fromkeys(name for name in (*better, *valid) if name in valid)
        return [(valid[name], rank) for rank, name in enumerate(order)], refused

    return staticmethod(reordered)


def _aiter_attention_is_on() -> bool:
    from vllm._aiter_ops import rocm_aiter_ops

    return bool(rocm_aiter_ops.is_mha_enabled())


def reduce_argmax_locally(worker: Any) -> None:
    """Let ranks exchange their best draft token, and not their logits. Call it before graphs are
    captured. As vLLM's option, it would stop each engine that it does not suit."""
    speculator = getattr(worker.model_runner, "speculator", None)  # V1 has none
    if speculator and _drafts_by_plain_argmax(worker.vllm_config, speculator):
        override(speculator, "use_local_argmax_reduction", lambda _: True)
        logger.info("The drafter uses local argmax reduction")


def _drafts_by_plain_argmax(config: Any, speculator: Any) -> bool:
    speculation, model = config.speculative_config, getattr(speculator, "model", None)
    if (
        speculation.method not in ("draft_model", "mtp", "eagle3", "dflash")
        or speculation.draft_sample_method != "greedy"
        or speculation.enable_adaptive_verification  # it reads the logits
        or getattr(speculation, "use_heterogeneous_vocab", False)
        or speculation.use_multi_module_mtp()
        or config.lora_config  # a shared head is then wrapped
        or not model
        or model.compute_logits.__qualname__.partition(".")[0] not in PLAIN_HEADS
    ):
        return False
    head, processor = model.lm_head, model.logits_processor
    whole_head = head.org_vocab_size == processor.org_vocab_size
    return bool(head.tp_size > 1 and whole_head and processor.scale > 0)
