"""Options that earlier releases of vLLM had, and what became of them."""

from collections.abc import Callable
from typing import Any

from drafting.errors import PacelineError

_SPECULATIVE, _PASSES = "speculative_config", "compilation_config.pass_config"

MOVED: dict[str, str] = {
    "speculative_model": f"{_SPECULATIVE}.model",
    "speculative_method": f"{_SPECULATIVE}.method",
    "num_speculative_tokens": f"{_SPECULATIVE}.num_speculative_tokens",
    "spec_draft_tp": f"{_SPECULATIVE}.draft_tensor_parallel_size",
    "speculative_draft_tensor_parallel_size": f"{_SPECULATIVE}.draft_tensor_parallel_size",
    "speculative_max_model_len": f"{_SPECULATIVE}.max_model_len",
    "speculative_model_quantization": f"{_SPECULATIVE}.quantization",
    "ngram_prompt_lookup_max": f"{_SPECULATIVE}.prompt_lookup_max",
    "ngram_prompt_lookup_min": f"{_SPECULATIVE}.prompt_lookup_min",
    f"{_SPECULATIVE}.ngram_prompt_lookup_max": f"{_SPECULATIVE}.prompt_lookup_max",
    f"{_SPECULATIVE}.ngram_prompt_lookup_min": f"{_SPECULATIVE}.prompt_lookup_min",
    "rope_scaling": "hf_overrides.rope_parameters",
    "rope_theta": "hf_overrides.rope_parameters.rope_theta",
    "guided_decoding_backend": "structured_outputs_config.backend",
    "guided_decoding_disable_any_whitespace": "structured_outputs_config.disable_any_whitespace",
    "override_pooler_config": "pooler_config",
    "cuda_graph_sizes": "cudagraph_capture_sizes",
    "num_redundant_experts": "eplb_config.num_redundant_experts",
    "eplb_window_size": "eplb_config.window_size",
    "eplb_step_interval": "eplb_config.step_interval",
    "eplb_log_balancedness": "eplb_config.log_balancedness",
    "compilation_config.level": "compilation_config.mode",
    f"{_PASSES}.enable_noop": f"{_PASSES}.eliminate_noops",
    f"{_PASSES}.enable_fusion": f"{_PASSES}.fuse_norm_quant",
    f"{_PASSES}.enable_attn_fusion": f"{_PASSES}.fuse_attn_quant",
    f"{_PASSES}.enable_fi_allreduce_fusion": f"{_PASSES}.fuse_allreduce_rms",
}
"""The value stays as it is."""

_POOLING_TASKS = {"embed": "embed", "embedding": "embed", "classify": "classify"}


def _task(task: Any) -> dict[str, Any]:
    if task in ("auto", "generate", "transcription"):
        return {}
    return {"runner": "pooling", "convert": _POOLING_TASKS.get(str(task), "auto")}


def _switch(key: str, value: Any) -> Callable[[Any], dict[str, Any]]:
    return lambda on: {key: value} if on and on != "False" else {}  # a dotted one stays text


_REWRITTEN: dict[str, Callable[[Any], dict[str, Any]]] = {
    "task": _task,
    "disable_mm_preprocessor_cache": _switch("mm_processor_cache_gb", 0),
    "enable_multimodal_encoder_data_parallel": _switch("mm_encoder_tp_mode", "data"),
    "compilation_config.full_cuda_graph": _switch("compilation_config.cudagraph_mode", "FULL"),
    "attention_config.use_fp4_indexer_cache": _switch("attention_config.indexer_kv_dtype", "mxfp4"),
}

_GONE_SPECULATIVE_SWITCHES = (
    "speculative_disable_mqa_scorer",
    "disable_logprobs_during_spec_decoding",
)
GONE_SPECULATIVE = (
    *_GONE_SPECULATIVE_SWITCHES,
    *("speculative_disable_by_batch_size", "spec_decoding_acceptance_method"),
    *(f"typical_acceptance_sampler_posterior_{key}" for key in ("threshold", "alpha")),
    "num_lookahead_slots",
)
_GONE_SWITCHES = (
    *("disable_log_requests", "enable_reasoning", "use_v2_block_manager", "calculate_kv_scales"),
    *("disable_frontend_multiprocessing", "disable_async_output_proc", "worker_use_ray"),
    *("engine_use_ray", "multi_step_stream_outputs", "guided_decoding_disable_fallback"),
    *("enable_lora_bias", "enable_prompt_adapter"),
)
_GONE = (
    *_GONE_SWITCHES,
    *GONE_SPECULATIVE,
    *("device", "swap_space", "max_seq_len_to_capture", "max_context_len_to_capture"),
    *("num_scheduler_steps", "scheduler_delay_factor", "preemption_mode"),
    *("max_num_partial_prefills", "max_long_partial_prefills", "quantization_param_path"),
    *("tokenizer_pool_size", "tokenizer_pool_type", "tokenizer_pool_extra_config"),
    *("lora_extra_vocab_size", "long_lora_scaling_factors", "logits_processor_pattern"),
    *("max_prompt_adapters", "max_prompt_adapter_token"),
    *(f"{_SPECULATIVE}.disable_{key}" for key in ("by_batch_size", "logprobs", "mqa_scorer")),
    *(f"{_SPECULATIVE}.posterior_{key}" for key in ("threshold", "alpha")),
    *(f"{_SPECULATIVE}.{key}" for key in ("acceptance_method", "speculative_token_tree")),
    *(f"compilation_config.use_{key}" for key in ("inductor", "cudagraph")),
)

OLD_OPTIONS = tuple(key for key in (*MOVED, *_REWRITTEN, *_GONE) if "." not in key)
OLD_SWITCHES = (
    *_GONE_SWITCHES,
    *_GONE_SPECULATIVE_SWITCHES,
    *("disable_mm_preprocessor_cache", "enable_multimodal_encoder_data_parallel"),
    *("guided_decoding_disable_any_whitespace", "eplb_log_balancedness"),
)
"""Those among them that take no value."""


def modern_words(words: list[str]) -> list[str]:
    """With the short flags that today's parser would misread spelt out."""
    modern = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith(("-O.", "-O{", "-O={")):
            word = "-cc" + ("" if word[2] in ".=" else "=") + word[2:]
        elif word == "-O" and following.startswith("{"):
            word = "-cc"
        elif word == "-spec-draft-tp":
            word = f"-{word}"
        modern.append(word)
    return modern


def modernise(options: dict[str, Any]) -> list[str]:
    """Rewrite old options in place, and return a note for each."""
    _modernise_values(options)
    notes = []
    for old in (*MOVED, *_REWRITTEN, *_GONE):
        holder, leaf = _holder(options, old, create=False)
        if leaf not in holder:
            continue
        value = holder.pop(leaf)
        new = {MOVED[old]: value} if old in MOVED else _REWRITTEN.get(old, lambda _: {})(value)
        for key, item in new.items():
            holder, leaf = _holder(options, key, create=True)
            if holder.setdefault(leaf, item) != item:
                raise PacelineError(f"{old} is an old form of {key}, which is given too; keep one")
        if not new:
            notes.append(f"{old} is left out, since vLLM no longer has it")
        elif not any(key.startswith(_SPECULATIVE) for key in new):  # those become the drafter
            notes.append(f"vLLM no longer has {old}; it became {' and '.join(new)}")
    return notes


def _modernise_values(options: dict[str, Any]) -> None:
    if type(level := options.get("compilation_config")) is int:
        options["compilation_config"] = {"mode": level}
    if type(options.get("cuda_graph_sizes")) is int:  # one number was the largest size
        options.setdefault("max_cudagraph_capture_size", options.pop("cuda_graph_sizes"))
    if isinstance(limits := options.get("limit_mm_per_prompt"), str):  # image=2,video=1
        pairs = [[part.strip() for part in pair.split("=")] for pair in limits.split(",")]
        if all(len(pair) == 2 and pair[1].isdecimal() for pair in pairs):
            options["limit_mm_per_prompt"] = {kind: int(count) for kind, count in pairs}


def _holder(options: dict[str, Any], key: str, create: bool) -> tuple[dict[str, Any], str]:
    *parents, leaf = key.split(".")
    for parent in parents:
        options = options.setdefault(parent, {}) if create else options.get(parent, {})
        if not isinstance(options, dict):
            if create:
                raise PacelineError(f"{parent} is not a JSON object; check it")
            return {}, leaf
    return options, leaf
