"""The precision in which a CPU serves a model fastest, within its memory. Loads no vLLM."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from drafting.checks.checkpoint import Checkpoint

_GIB = 1 << 30
_PROCESS_BYTES = 3 * _GIB // 2
_DENSE_FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "smollm3", "phi", "phi3", "granite", "olmo2", "glm4"),
    *("gemma", "gemma2", "gemma3_text", "gemma4_text", "gpt2", "gpt_neox", "opt", "starcoder2"),
)
_UNUSUAL_OPTIONS = ("quantization", "kv_cache_dtype", "enable_lora", "runner", "convert")


@dataclass(frozen=True)
class Precision:
    dtype: str
    reason: str

    def __str__(self) -> str:
        return f"{self.dtype}, because {self.reason}"


class Room(NamedTuple):
    needed_bytes: int
    given_bytes: int


def is_unusual(model: Checkpoint) -> bool:
    """Whether vLLM's kernels for it on a CPU may need the defaults that vLLM gives it."""
    return bool(model.get("quantization_config", "num_experts"))


def is_dense_text_model(model: Checkpoint, options: Mapping[str, Any]) -> bool:
    architectures = str(model.get("architectures"))
    return (
        model.config.get("model_type") in _DENSE_FAMILIES
        and ("ForCausalLM" in architectures or "LMHeadModel" in architectures)
        and not is_unusual(model)
        and not any(map(options.get, _UNUSUAL_OPTIONS))
    )


def longest_context(model: Checkpoint) -> int:
    """At least what vLLM takes when `max_model_len` is not given."""
    scaling = model.get("rope_scaling", "rope_parameters")
    factor = scaling.get("factor") if isinstance(scaling, dict) else None
    return int((model.number("max_position_embeddings", "n_positions") or 2048) * (factor or 1))


def stored_dtype(model: Checkpoint) -> str:
    return str(model.get("dtype", "torch_dtype") or "float32")


def default_dtype(model: Checkpoint) -> str:
    """What vLLM picks on a CPU."""
    return "float16" if stored_dtype(model) == "float16" else "bfloat16"


def float32_context_bytes(models: Iterable[Checkpoint], tokens: int) -> int:
    """The KV cache that one request of this length takes."""
    total = 0
    for model in models:
        heads = model.number("num_attention_heads", "n_head") or 1
        width = model.number("head_dim") or (model.number("hidden_size", "n_embd") or 0) // heads
        layers = model.number("num_hidden_layers", "n_layer") or 1
        total += 2 * layers * (model.number("num_key_value_heads") or heads) * width * 4
    return total * tokens


def float32_peak_bytes(models: list[Checkpoint], cache_bytes: int, eager: bool) -> int:
    """Weights are loaded whole. If they go back to 16 bits, they do before the cache is made."""
    halves = sum(sum((model.tensors or {}).values()) for model in models)
    if eager and all(stored_dtype(model) != "float32" for model in models):
        return max(2 * halves, halves * 5 // 4 + cache_bytes) + _PROCESS_BYTES
    return 2 * halves + cache_bytes + _PROCESS_BYTES


def choose(default: str, has_bf16: bool, cache: Room, memory: Room) -> Precision:
    """`cache` and `memory` are for float32."""
    if has_bf16:
        return Precision(default, "this CPU has BF16 instructions")
    rooms = {"the KV cache (kv_cache_memory_bytes)": cache, "free memory": memory}
    for name, (needed, given) in rooms.items():
        if needed > given:
            return Precision(
                default,
                f"{name} is {given / _GIB:.1f} GiB, and float32, which suits a CPU without BF16 "
                f"instructions, needs {needed / _GIB:.1f}",
            )
    return Precision("float32", "this CPU has no BF16 instructions, and float32 fits its memory")
