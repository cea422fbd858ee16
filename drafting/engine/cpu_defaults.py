"""The engine options that Paceline picks for a model on this CPU. Loads no vLLM."""

from collections.abc import Mapping
from typing import Any

from drafting.checkpoint import Checkpoint, UnreachableError, read_checkpoint
from drafting.engine import cpu, precision
from drafting.engine.host_memory import memory_bytes
from drafting.engine.precision import Precision
from drafting.faults import PacelineError
from drafting.spec import whole_number

_GIB = 1 << 30
# Larger steps are no faster on a CPU, and every stream waits for them.
_TOKENS_A_STEP = 512
# vLLM's 128 leaves a quarter of the cache empty when requests are short.
_BLOCK_SIZE = 32


def wants_compiling(options: Mapping[str, Any]) -> bool:
    if options.get("enforce_eager") is not None:
        return not options["enforce_eager"]
    return any(key.startswith(("compilation_config", "optimization_level")) for key in options)


def cpu_options(
    options: Mapping[str, Any], environ: Mapping[str, str], slots: int = 1
) -> tuple[dict[str, Any], Precision]:
    """`options` with defaults for one of `slots` engines on this machine. The user's stay."""
    chosen, (available, total) = dict(options), memory_bytes()
    chosen.setdefault("enforce_eager", not (wants_compiling(options) and cpu.can_compile()))
    if "VLLM_CPU_KVCACHE_SPACE" not in environ and "gpu_memory_utilization" not in chosen:
        # vLLM's own default takes nearly all the machine's memory.
        chosen.setdefault("kv_cache_memory_bytes", min(3 * _GIB, max(_GIB, total // 6)))

    if not (models := _dense_text_models(options)):
        picked = Precision("auto", "Paceline chooses only for a dense text model in safetensors")
    else:
        if options.get("enable_chunked_prefill") is not False:
            seqs = whole_number(options.get("max_num_seqs"), 1)
            chosen.setdefault("max_num_batched_tokens", max(_TOKENS_A_STEP, 4 * seqs))
        if "num_gpu_blocks_override" not in options:
            chosen.setdefault("block_size", _BLOCK_SIZE)
        picked = _precision(models, chosen, environ, min(available, total // slots))
    if "dtype" in options:
        picked = Precision(str(options["dtype"]), "the config says so")
    return {"dtype": picked.dtype} | chosen, picked


def _dense_text_models(options: Mapping[str, Any]) -> list[Checkpoint]:
    """The engine's target and any drafter, or nothing if they are not all of that kind."""
    sections = [options, options.get("speculative_config", {})]
    named = [(s["model"], s.get("revision")) for s in sections if s.get("model")]
    try:
        models = [read_checkpoint(name, revision and str(revision)) for name, revision in named]
    except (PacelineError, UnreachableError):  # vLLM may yet find it, or else says why not
        return []
    ordinary = precision.is_dense_text_model(models[0], options) and models[0].tensors
    return models if ordinary and not any(map(precision.is_unusual, models[1:])) else []


def _precision(
    models: list[Checkpoint], options: Mapping[str, Any], environ: Mapping[str, str], free: int
) -> Precision:
    target = models[0]
    longest = target.number("max_position_embeddings", "n_positions") or 2048
    written = options.get("max_model_len")
    tokens = 0 if str(written) in ("-1", "auto") else whole_number(written, longest)
    context = precision.float32_context_bytes(models, tokens + 2 * _BLOCK_SIZE)
    cache = _GIB * whole_number(environ.get("VLLM_CPU_KVCACHE_SPACE"), 0) or whole_number(
        options.get("kv_cache_memory_bytes"), context
    )
    return precision.choose(
        precision.default_dtype(target),
        cpu.has_bf16(environ),
        precision.Room(context, cache),
        precision.Room(
            precision.float32_peak_bytes(models, cache, bool(options["enforce_eager"])),
            free,
        ),
    )
