"""Whether a drafter's positions and the KV cache reach as far as the target's context."""

import re
from collections.abc import Iterator
from typing import Any

from drafting.checks.checkpoint import Checkpoint
from drafting.engine.versions import NEWEST, RELEASES, Release, release
from drafting.errors import Fault
from drafting.spec import EngineSpec

_GIB = 1 << 30
_LENGTH = "target.engine_args.max_model_len"
_TOO_SHORT = "its context of"
_STRETCHING_ROPES = ("default", "linear", "llama3", "ntk", "proportional")
"""With these, `max_position_embeddings` only sizes the table, so vLLM can raise it."""
_YARN_ROPES = ("yarn", "deepseek_yarn", "deepseek_llama_scaling")
_MULTIPLYING_ROPES = ("linear", "dynamic", "ntk")
_UNUSUAL_CACHE = re.compile(r"mamba|ssm|linear_attn|hybrid|compress|chunk_size|shared_layers")
_PLAIN_CACHE_BYTES = {"auto": 2, "float16": 2, "bfloat16": 2, "fp8": 1, "fp8_e4m3": 1}


def served_context(spec: EngineSpec, target: Checkpoint) -> int:
    """As vLLM derives it for most models, for when vLLM is not asked."""
    return spec.whole_number("max_model_len", _whole_context(target))


def _whole_context(model: Checkpoint) -> int:
    factors = [rope.get("factor") for kind, rope in _ropes(model) if kind in _MULTIPLYING_ROPES]
    factor = factors[-1] if factors and "gemma3" not in str(model.get("model_type")) else 1
    if isinstance(factor, int | float) and 1 < factor < 1e9:
        return int(_trained_positions(model) * factor)
    return _trained_positions(model)


def _trained_positions(model: Checkpoint) -> int:
    return model.number("max_position_embeddings", "n_positions") or 0


def _ropes(model: Checkpoint) -> list[tuple[str, dict[str, Any]]]:
    """The type and parameters of each kind of layer's rotary embedding."""
    given = model.get("rope_scaling", "rope_parameters")
    given = given if isinstance(given, dict) else {}
    ropes = [rope for rope in given.values() if isinstance(rope, dict)] or [given]
    return [(str(rope.get("rope_type") or rope.get("type") or "default"), rope) for rope in ropes]


def _table_positions(model: Checkpoint) -> int:
    def positions(kind: str, rope: dict[str, Any]) -> int:
        original, factor = rope.get("original_max_position_embeddings"), rope.get("factor")
        is_scaled = isinstance(factor, int | float) and 0 < factor < 1e9
        if kind in _YARN_ROPES and type(original) is int and factor and is_scaled:
            return int(original * factor)
        return _whole_context(model)

    return min(positions(*rope) for rope in _ropes(model))


def position_faults(
    spec: EngineSpec, target: Checkpoint, drafter: Checkpoint, served: int
) -> Iterator[Fault]:
    """`target` is as it is stored, without `hf_overrides`."""
    own, speculation = _table_positions(drafter), spec.speculation
    if not speculation or not 0 < own < served:
        return
    if speculation.separate:
        note = f"it drafts only for the first {own} of the target's {served} tokens of context"
        yield Fault("drafter.model", f"{note}; longer requests go without", "warning")
        return

    def stretches(vllm: Release) -> bool:
        plain = all(kind in _STRETCHING_ROPES for kind, _ in _ropes(drafter))
        return plain and speculation.method in vllm.stretched_drafters

    vllm = release(spec.on_cpu)
    problem = f"{_TOO_SHORT} {own} tokens is shorter than the target's {served}"
    cure = f"set {_LENGTH} to {own}"
    if stretches(vllm):
        note = f"{problem}; longer requests are accepted poorly; {cure}"
        yield Fault("drafter.model", note, "warning")
    elif vllm.shortens_context_to_drafter:
        note = f"{problem}, so vLLM serves only {own}; {cure}, or choose another drafter"
        asked_for_more = spec.whole_number("max_model_len", 0) or served > _whole_context(target)
        yield Fault("drafter.model", note, "error" if asked_for_more else "warning")
    else:
        cure += f", or use vLLM {NEWEST}" * (stretches(RELEASES[NEWEST]) and not spec.on_cpu)
        note = f"{problem}; longer requests lose speculation or stop the engine; {cure}"
        yield Fault("drafter.model", note)


def is_about_positions(fault: Fault) -> bool:
    return fault.message.startswith(_TOO_SHORT)


def cache_faults(
    spec: EngineSpec, target: Checkpoint, served: int, free_bytes: float
) -> Iterator[Fault]:
    """vLLM refuses to start unless one whole context fits. `free_bytes` is on each GPU."""
    if str(spec.engine_args.get("max_model_len")).lower() in ("-1", "auto"):
        return
    room = spec.whole_number("kv_cache_memory_bytes", int(free_bytes))
    each = _least_bytes_a_token(spec, target)
    if served * each > room:
        yield Fault(
            _LENGTH,
            f"a context of {served} tokens takes at least {served * each / _GIB:,.1f} GiB of KV "
            f"cache on each GPU, which has at most {room / _GIB:,.1f} GiB for it; set it well "
            f"below {int(room / each)}, or to auto for as long as fits",
            "warning",  # an estimate, from the config alone
        )


def _least_bytes_a_token(spec: EngineSpec, model: Checkpoint) -> float:
    """On one GPU, in the layers that attend to the whole context. 0 if that is not known."""
    nested = model.config.get("text_config")
    keys = [*model.config, *(nested if isinstance(nested, dict) else ())]
    if any(_UNUSUAL_CACHE.search(key) and model.get(key) for key in keys):
        return 0
    if isinstance(kinds := model.get("layer_types"), list):
        layers = kinds.count("full_attention")
    else:
        windowed = model.get("sliding_window") and model.get("use_sliding_window") is not False
        layers = 0 if windowed else model.number("num_hidden_layers") or 0
    if latent := model.number("kv_lora_rank"):  # MLA, of which every rank keeps a copy
        numbers = latent + (model.number("qk_rope_head_dim") or 0)
    else:
        queries = model.number("num_attention_heads") or 1
        heads = model.number("num_global_key_value_heads", "num_key_value_heads") or queries
        usual_size = (model.number("hidden_size") or 0) // queries
        size = model.number("global_head_dim", "head_dim") or usual_size
        numbers = 2 * size * max(1, heads // spec.tensor_parallel_size)
    width = _PLAIN_CACHE_BYTES.get(str(spec.engine_args.get("kv_cache_dtype") or "auto"), 0)
    shares = spec.stages * spec.whole_number("decode_context_parallel_size", 1)
    return layers * numbers * width / shares
