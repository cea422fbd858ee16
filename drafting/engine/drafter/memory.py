"""The KV cache of a drafter that has part of a GPU. Loads no vLLM.

Left to itself, vLLM sizes a cache by the whole device's free memory, and so takes what a neighbour
allocates meanwhile for its own. With a size in bytes it measures nothing.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from drafting.errors import Fault
from drafting.spec import DEFAULT_TOKENS_A_STEP, DrafterSpec, whole_number

if TYPE_CHECKING:  # the checks import this module
    from drafting.checks.checkpoint import Checkpoint

USABLE = 0.9
"""Of a drafter's share. vLLM refuses to start unless that much is free."""
MAX_NUM_SEQS = 1024  # a sequence has several branches

_GIB = 1 << 30
_RUNTIME_BYTES = 2 * _GIB  # the driver's context, kernels' workspaces and graphs
_LEAST_CACHE_BYTES = _GIB // 4
_OWN_SIZES = ("kv_cache_memory_bytes", "enable_extensible_kv_cache")


def needs_a_size(spec: DrafterSpec) -> bool:
    return not spec.on_cpu and spec.gpu_share < 1 and not any(map(spec.engine_args.get, _OWN_SIZES))


def utilization(spec: DrafterSpec) -> float:
    own = spec.engine_args.get("gpu_memory_utilization")
    return own if isinstance(own, int | float) else round(USABLE * spec.gpu_share, 4)


def cache_bytes(spec: DrafterSpec, model: Checkpoint | None, device_bytes: int) -> int:
    """Half of the drafter's memory, if its weights' size is not known."""
    budget = int(utilization(spec) * device_bytes)
    return (
        budget - _other_bytes(model, spec.engine_args) if model and model.tensors else budget // 2
    )


def _other_bytes(model: Checkpoint, options: Mapping[str, Any]) -> int:
    """The weights, and the working memory of the largest step."""
    weights = sum((model.tensors or {}).values())
    weights *= 2 if options.get("dtype") in ("float32", "float") else 1
    hidden = model.number("hidden_size", "n_embd", "d_model") or 0
    inner = model.number("intermediate_size") or 4 * hidden
    tokens = whole_number(options.get("max_num_batched_tokens"), DEFAULT_TOKENS_A_STEP)
    requests = whole_number(options.get("max_num_seqs"), MAX_NUM_SEQS)
    # In float32: one layer's activations, and the sampler's five tables as wide as the vocabulary.
    numbers = tokens * (3 * inner + 8 * hidden) + 5 * requests * (model.number("vocab_size") or 0)
    return weights + 4 * numbers + _RUNTIME_BYTES


def share_faults(spec: DrafterSpec, model: Checkpoint | None, device_bytes: int) -> list[Fault]:
    if not needs_a_size(spec):
        return []
    if (lacking := _LEAST_CACHE_BYTES - cache_bytes(spec, model, device_bytes)) <= 0:
        return []
    has, key = utilization(spec) * device_bytes, _budget_key(spec)
    usable = USABLE if key == "drafter.num_gpus" else 1
    least = math.ceil(100 * (has + lacking) / device_bytes / usable) / 100
    cure = f"raise it to at least {least}, or choose" if least <= 1 else "choose"
    problem = (
        f"it gives the drafter {has / _GIB:.1f} GiB, but {spec.model} needs "
        f"{(has + lacking) / _GIB:.1f} GiB for its weights, its working memory and a small cache"
    )
    return [Fault(key, f"{problem}; {cure} a smaller drafter")]


def context_fault(spec: DrafterSpec, size: int) -> Fault:
    """For when vLLM finds that a cache of the size that we gave it is too small."""
    return Fault(
        _budget_key(spec),
        f"it leaves {size / _GIB:.1f} GiB for the KV cache, too little for one whole context; "
        "raise it, or lower drafter.engine_args.max_model_len",
    )


def _budget_key(spec: DrafterSpec) -> str:
    own = spec.engine_args.get("gpu_memory_utilization")
    return "drafter.engine_args.gpu_memory_utilization" if own else "drafter.num_gpus"
