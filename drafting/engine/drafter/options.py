"""From a `DrafterSpec` to the options of its engine. Loads no vLLM."""

from typing import Any

from drafting.engine.drafter.memory import MAX_NUM_SEQS, utilization
from drafting.engine.options import CPU_WORKER, INT8_DRAFTS, IS_DRAFTER
from drafting.engine.rocm import rocm_options
from drafting.spec import DrafterSpec


def drafter_options(spec: DrafterSpec) -> dict[str, Any]:
    options: dict[str, Any] = {
        "model": spec.model,
        "max_model_len": -1,  # as long as fits
        "enable_prefix_caching": True,
        "async_scheduling": False,  # it would add a step to every reply
        "disable_log_stats": True,
    }
    if spec.on_cpu:
        # The smallest block, since each branch copies its last block.
        options |= {"block_size": 32, "kv_cache_memory_bytes": 1 << 30, "worker_cls": CPU_WORKER}
        options["max_num_batched_tokens"] = 256  # a long prompt must not hold up others' drafts
        options[f"additional_config.{IS_DRAFTER}"] = 1
        options |= {f"additional_config.{INT8_DRAFTS}": 1} if spec.int8 else {}
    else:
        options["gpu_memory_utilization"] = utilization(spec)
        options["max_num_seqs"] = MAX_NUM_SEQS
    if spec.on_amd:
        options |= rocm_options(spec.engine_args, {})
    return options | {key: value for key, value in spec.engine_args.items() if value is not None}
