"""Whether a target's heads divide among its GPUs, and its weights fit on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from drafting.checks.checkpoint import Checkpoint
from drafting.checks.context import cache_faults
from drafting.engine.versions import release
from drafting.errors import Fault
from drafting.spec import EngineSpec

_KEY = "target.tensor_parallel_size"
_GIB = 1 << 30
_GPUS_A_NODE = 8
_VOCABULARY_PADDING = 64


@dataclass(frozen=True)
class Hardware:
    name: str
    rocm: bool
    memory_gib: int | None
    drafter_memory_gib: int | None = None


def _undivided(size: int, model: Checkpoint) -> str | None:
    """What so many ranks cannot share."""
    heads = model.number("num_attention_heads", "n_head") or 0
    kv_heads = model.number("num_key_value_heads") or heads
    # Key and value heads are divided among the ranks, or else copied to them evenly.
    if heads and (heads % size or (kv_heads % size and size % kv_heads)):
        return f"the {heads} attention heads and {kv_heads} key/value heads"
    vocabulary = model.number("vocab_size") or 0
    padded = vocabulary + -vocabulary % _VOCABULARY_PADDING
    return f"the padded vocabulary of {padded:,}" if padded % size else None


def _suits(size: int, model: Checkpoint) -> bool:
    """An MLP that does not divide is no error, since some are padded or spread by expert."""
    inner = model.number("moe_intermediate_size", "intermediate_size") or 0
    return not _undivided(size, model) and not inner % size


def sizing_faults(
    spec: EngineSpec,
    hardware: Hardware,
    target: Checkpoint,
    drafter: Checkpoint | None,
    context: int,
) -> Iterator[Fault]:
    """`drafter` is one that shares the target's GPUs."""
    size, split = spec.tensor_parallel_size, [target]
    own_args = spec.speculation.speculative_args if spec.speculation else {}
    if drafter and own_args.get("draft_tensor_parallel_size") in (None, size):
        split.append(drafter)
    usable_gib, weights_gib = _usable_gib(spec, hardware), _weights_gib(spec, target, drafter)
    gpus = spec.devices
    if not spec.engine_args.get("enable_expert_parallel"):
        gpus //= spec.whole_number("data_parallel_size", 1)
    sizes = [n for n in range(1, _GPUS_A_NODE + 1) if all(_suits(n, model) for model in split)]
    roomy = [n for n in sizes if not usable_gib or weights_gib < n * gpus // size * usable_gib]

    if model := next((model for model in split if _undivided(size, model)), None):
        yield Fault(
            _KEY,
            f"{size} cannot divide {_undivided(size, model)} of {model.name}; "
            f"use {' or '.join(map(str, roomy)) or _stages(sizes)}"
            + ", or choose another drafter"
            * (model is not target),
        )
    elif spec.on_cpu:
        return
    elif not usable_gib or not target.tensors:
        unknown = "the weights' size" if usable_gib else f"the memory of {hardware.name}"
        yield Fault("target.model", f"whether the weights fit: {unknown} is not known", "skipped")
    elif weights_gib >= gpus * usable_gib:
        more = f"{roomy[0]} GPUs" if roomy else _stages(sizes)
        yield Fault(
            _KEY,
            f"the weights take {weights_gib:,.0f} GiB and cannot fit the {gpus * usable_gib:,.0f} "
            f"GiB of memory usable on {gpus} x {hardware.name}; use {more} or a quantised model",
        )
    else:
        yield from cache_faults(spec, target, context, (usable_gib - weights_gib / gpus) * _GIB)


def _stages(sizes: Sequence[int]) -> str:
    return f"{sizes[-1]} with a larger target.pipeline_parallel_size"


def _usable_gib(spec: EngineSpec, hardware: Hardware) -> float | None:
    def setting(key: str, default: float) -> float:
        value = spec.engine_args.get(key)
        return value if isinstance(value, int | float) and value > 0 else default

    if spec.on_cpu or not hardware.memory_gib:
        return None
    share = setting("gpu_memory_utilization", release().gpu_memory_utilization)
    return hardware.memory_gib * share + setting("cpu_offload_gb", 0)


def _weights_gib(spec: EngineSpec, target: Checkpoint, drafter: Checkpoint | None) -> float:
    weights = float(sum((target.tensors or {}).values()))
    if spec.engine_args.get("quantization") and not target.get("quantization_config"):
        weights /= 4  # quantised as it loads, at best to four bits
    if drafter and drafter.name != target.name:
        weights += sum((drafter.tensors or {}).values())
    return weights / _GIB
