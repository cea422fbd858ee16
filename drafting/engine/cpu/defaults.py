"""The engine options that Paceline picks for a model on this CPU. Loads no vLLM."""

from collections.abc import Mapping
from typing import Any

from drafting.checks.checkpoint import Checkpoint, UnreachableError, read_checkpoint
from drafting.engine.cpu import environment as cpu
from drafting.engine.cpu import precision
from drafting.engine.cpu.memory import memory_bytes
from drafting.engine.cpu.precision import Precision
from drafting.errors import PacelineError
from drafting.spec import whole_number

_GIB = 1 << 30
# Larger steps are no faster on a CPU, and every stream waits for them.
_TOKENS_A_STEP = 512
# vLLM's 128 leaves a quarter of the cache empty when requests are short.
_BLOCK_SIZE = 32


def _switch(options: Mapping[str, Any], name: str) -> Any:
    """vLLM also takes `no_NAME: true`."""
    return False if options.get(f"no_{name}") else options.get(name)


def wants_compiling(options: Mapping[str, Any]) -> bool:
    if (eager := _switch(options, "enforce_eager")) is not None:
        return not eager
    return any(key.startswith(("compilation_config", "optimization_level")) for key in options)


def cpu_options(
    options: Mapping[str, Any], environ: Mapping[str, str], slots: int = 1
) -> tuple[dict[str, Any], Precision]:
    """`options` with defaults for one of `slots` engines on this machine. The user's stay."""
    chosen, (available, total) = dict(options), memory_bytes()
    eager = _switch(options, "enforce_eager")
    compiles = wants_compiling(options) and cpu.can_compile()
    chosen["enforce_eager"] = not compiles if eager is None else eager
    if "VLLM_CPU_KVCACHE_SPACE" not in environ and "gpu_memory_utilization" not in chosen:
        # vLLM's own default takes nearly all the machine's memory.
        chosen.setdefault("kv_cache_memory_bytes", min(3 * _GIB, max(_GIB, total // 6)))

    if not (models := _dense_text_models(options)):
        picked = Precision("auto", "Paceline chooses only for the dense text models that it knows")
    else:
        if _switch(options, "enable_chunked_prefill") is not False:
            seqs = whole_number(options.get("max_num_seqs"), 1)
            chosen.setdefault("max_num_batched_tokens", max(_TOKENS_A_STEP, 4 * seqs))
        if "num_gpu_blocks_override" not in options:
            chosen.setdefault("block_size", _BLOCK_SIZE)
        picked = _precision(models, chosen, environ, min(available, total // slots), total)
    if "dtype" in options:
        picked = Precision(str(options["dtype"]), "the config says so")
    # vLLM finds the 16-bit type by itself, and knows the models that float16 would break.
    return {"dtype": "float32" if picked.dtype == "float32" else "auto"} | chosen, picked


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
    models: list[Checkpoint],
    options: Mapping[str, Any],
    environ: Mapping[str, str],
    free: int,
    total: int,
) -> Precision:
    tokens = whole_number(options.get("max_model_len"), precision.longest_context(models[0]))
    context = precision.float32_context_bytes(models, tokens + 2 * _BLOCK_SIZE)
    share = options.get("gpu_memory_utilization")  # on a CPU, of the machine's memory
    rest = int(share * total) if isinstance(share, int | float) else 0
    rest = max(0, rest - precision.float32_peak_bytes(models, 0, eager=False))
    cache = _GIB * whole_number(environ.get("VLLM_CPU_KVCACHE_SPACE"), 0) or whole_number(
        options.get("kv_cache_memory_bytes"), rest
    )
    peak = precision.float32_peak_bytes(models, cache, bool(options["enforce_eager"]))
    return precision.choose(
        precision.default_dtype(models[0]),
        cpu.has_bf16(environ),
        cache=precision.Room(context, cache),
        memory=precision.Room(peak, free),
    )
