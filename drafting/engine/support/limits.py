"""Where vLLM cannot change K safely."""

from typing import Any


def why_k_is_held(vllm_config: Any) -> str | None:
    k = vllm_config.num_speculative_tokens
    if not k:
        return None
    if vllm_config.model_config.is_hybrid and vllm_config.device_config.device_type == "cpu":
        return f"K is held at {k}: on a CPU, vLLM gives a hybrid model wrong tokens at any other K."
    if vllm_config.parallel_config.pipeline_parallel_size > 1:
        return (
            f"K is held at {k}: pipeline stages work on several steps at once, so no step's time "
            "tells what its K costs. Choose drafter.num_speculative_tokens with `paceline bench`."
        )
    # vLLM drops the table of K values under data parallelism. That is the surer sign, since each
    # rank of a dense model believes that it is alone.
    if not vllm_config.speculative_config.uses_dynamic_speculative_decoding():
        return (
            f"K is held at {k}: data-parallel ranks deadlock if they choose different K values. "
            "Use target.replicas instead of data_parallel_size to have K tuned."
        )
    return None
