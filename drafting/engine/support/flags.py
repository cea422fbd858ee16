"""What the flags of `vllm serve` mean."""

import re
from collections.abc import Sequence

SHORT_FLAGS = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "asc": "api_server_count",
    "n": "nnodes",
    "r": "node_rank",
    "q": "quantization",
    "o": "optimization_level",
    "cc": "compilation_config",
    "sc": "speculative_config",
    "ac": "attention_config",
}
"""For where vLLM is not installed, and its parser cannot tell."""

HTTP_OPTIONS = ("host", "port", "root_path", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs")
SECRET_OPTIONS = {"api_key": "VLLM_API_KEY", "hf_token": "HF_TOKEN"}
CPU_VARIABLES = "VLLM_CPU_"
"""What their names start with."""

RAYS_OPTIONS = {
    **dict.fromkeys(
        ("api_server_count", "uds", "grpc", "grpc_port"), "Ray Serve does the listening"
    ),
    "device_ids": "Ray gives each replica its GPUs",
    **dict.fromkeys(
        (
            *("nnodes", "node_rank", "master_addr", "master_port", "data_parallel_backend"),
            *("data_parallel_address", "data_parallel_rpc_port", "data_parallel_size_local"),
            *("data_parallel_rank", "data_parallel_start_rank", "data_parallel_hybrid_lb"),
            *("data_parallel_external_lb", "data_parallel_multi_port_external_lb"),
        ),
        "Ray places replicas and their stages on nodes",
    ),
}
"""Those that lay out vLLM's own processes, each with why it has no use here."""

ONLY_IN = {
    "0.32.0": ("disable_cascade_attn", "log_config_file", "mamba_cache_mode"),
    "0.35.0": (
        *("async_scheduling_depth", "cache_aware_admission_threshold"),
        *("cache_aware_admission_window", "checkpoint_prepare_on_startup"),
        *("data_parallel_coordinator_startup_timeout_seconds", "dbo_schedule", "ec_events_config"),
        *("enable_extensible_kv_cache", "enable_lora_embedding_modules", "encoder_cache_size"),
        *("headless_client_handshake_address", "lora_split_k_reduction", "mamba_prefill_backend"),
        *("masked_token_ids", "max_async_kv_loads_per_step", "max_expert_lora_rank"),
        *("max_num_inflight_kv_loads", "max_tokenize_tokens", "mm_shm_cache_buffer_name"),
        *("mm_tensor_refs_config", "monokernel", "pp_microbatch_min_tokens"),
        *("reasoning_effort_map", "shuffle_safetensors_files", "sleep_mode_backend"),
        "watchdog_config",
    ),
}
"""A config may be written beside one release, for replicas that have the other."""

# vLLM takes the first of these that a drafter's name holds, and else goes by its config.
_NAME_MARKS = {
    "eagle-": "eagle",
    "eagle3": "eagle3",
    "dflash": "dflash",
    "dspark": "dspark",
    "assistant": "mtp",
    "eagle": "eagle",
    "medusa": "medusa",
    "-accelerator": "mlp_speculator",
}
_SCRIPT = re.compile(r"(.*/)?vllm/entrypoints/.*api_server(/entry)?\.py")


def server_arguments(words: Sequence[str]) -> int | None:
    """Where the server's arguments begin, in a command that starts it."""
    for index, (before, word) in enumerate(zip(["", *words], words, strict=False)):
        is_cli = re.search(r"vllm(\.entrypoints\.cli\.main)?$", before)
        is_module = before == "-m" and re.fullmatch(r"vllm\.entrypoints\..*api_server.*", word)
        if (is_cli and word == "serve") or is_module or _SCRIPT.fullmatch(word):
            return index + 1
    return None


def method_by_name(model: str) -> str:
    """That of a drafter whose method was left out."""
    if model.strip("[]") in ("ngram", "ngram_gpu"):
        return "ngram"
    # The checkpoint's own name counts before those of the folders above it.
    names = (model.lower().rstrip("/").rpartition("/")[2], model.lower())
    found = (method for name in names for mark, method in _NAME_MARKS.items() if mark in name)
    return next(found, "draft_model")
