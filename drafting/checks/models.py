"""Checks that catch a bad target or drafter before it costs GPU time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from drafting.checks.checkpoint import Checkpoint, UnreachableError, read_checkpoint
from drafting.checks.context import cache_faults
from drafting.checks.pairing import native_mtp_faults, pairing_faults
from drafting.engine.drafter.memory import share_faults
from drafting.engine.graphs.census import all_reduce_faults, graph_faults
from drafting.engine.support.backends import rocm_backend_faults
from drafting.engine.support.limits import hybrid_faults, speculation_faults
from drafting.engine.support.pipeline import staged_model_faults
from drafting.engine.versions import release
from drafting.errors import Fault, PacelineError
from drafting.spec import DrafterSpec, EngineSpec

_NEEDS_FILES = {
    "target.model": "head counts, and whether the weights and a context fit in memory",
    "drafter": "tokenizers, hidden size, target layers, the checkpoint's method, MTP weights, "
    "block size and context length",
}
_GIB = 1 << 30


@dataclass(frozen=True)
class Hardware:
    name: str
    rocm: bool
    memory_gib: int | None
    drafter_memory_gib: int | None = None


def setting_faults(spec: EngineSpec, hardware: Hardware) -> Iterator[Fault]:
    """What shows without any model's files."""
    if hardware.rocm:
        yield from rocm_backend_faults(spec)
    yield from speculation_faults(spec)
    yield from graph_faults(spec)


def model_faults(
    spec: EngineSpec, hardware: Hardware, offline: bool, separate: DrafterSpec | None
) -> list[Fault]:
    """What shows in the models' configs, tokenizers and tensor headers."""
    drafting = spec.speculation
    if offline:
        has_weights = drafting and drafting.method not in ("ngram", "lookup")
        keys = ["target.model", *(["drafter"] if has_weights else [])]
        skipped = (Fault(k, f"offline, so not checked: {_NEEDS_FILES[k]}", "skipped") for k in keys)
        return [*skipped, *staged_model_faults(spec, None, None)]
    faults: list[Fault] = []

    def read(key: str, name: str, revision: Any) -> Checkpoint | None:
        try:
            return read_checkpoint(name, str(revision) if revision else None)
        except PacelineError as error:
            faults.append(Fault(key, str(error)))
        except UnreachableError as error:
            faults.append(Fault(key, f"its files were not checked: {error}", "skipped"))
        return None

    target, drafter = read("target.model", spec.model, spec.engine_args.get("revision")), None
    if drafting and drafting.model:
        own_args = separate.engine_args if separate else drafting.speculative_args
        drafter = read("drafter.model", drafting.model, own_args.get("revision"))
    if target:
        faults += _head_faults(target, spec.tensor_parallel_size, "")
        faults += _memory_faults(spec, hardware, target, None if separate else drafter)
    if separate and drafter and hardware.drafter_memory_gib:
        faults += share_faults(separate, drafter, hardware.drafter_memory_gib * _GIB)
    if drafting and drafter and not separate:
        own = drafting.speculative_args.get("draft_tensor_parallel_size")
        size = own if type(own) is int and own > 0 else spec.tensor_parallel_size
        faults += _head_faults(drafter, size, ", or choose another drafter")
    faults += staged_model_faults(spec, target, drafter)
    faults += all_reduce_faults(spec, target, drafter) if target else ()
    if drafting and target:
        faults += hybrid_faults(spec, target)
        if drafter:
            faults += pairing_faults(spec, drafting, target, drafter)
        elif drafting.method == "mtp" and not drafting.model:
            faults += native_mtp_faults(target, drafting)
    return faults


def _head_faults(model: Checkpoint, size: int, other_cure: str) -> Iterator[Fault]:
    heads = model.number("num_attention_heads", "n_head")
    if not heads:
        return
    kv_heads = model.number("num_key_value_heads") or heads
    # Key and value heads are divided among the ranks, or else copied to them evenly.
    sizes = [
        n for n in range(1, heads + 1) if not heads % n and not (kv_heads % n and n % kv_heads)
    ]
    if size not in sizes:
        yield Fault(
            "target.tensor_parallel_size",
            f"{size} cannot divide the {heads} attention heads and {kv_heads} key/value heads of "
            f"{model.name}; use {' or '.join(map(str, sizes[:5]))}{other_cure}",
        )


def _memory_faults(
    spec: EngineSpec, hardware: Hardware, target: Checkpoint, drafter: Checkpoint | None
) -> Iterator[Fault]:
    if spec.on_cpu:
        return
    if not hardware.memory_gib or not target.tensors:
        unknown = "the weights' size" if hardware.memory_gib else f"the memory of {hardware.name}"
        yield Fault("target.model", f"whether the weights fit: {unknown} is not known", "skipped")
        return

    def setting(key: str, default: float) -> float:
        value = spec.engine_args.get(key)
        return value if isinstance(value, int | float) and value > 0 else default

    weights = float(sum(target.tensors.values()))
    if spec.engine_args.get("quantization") and not target.get("quantization_config"):
        weights /= 4  # quantised as it loads, at best to four bits
    if drafter and drafter.name != target.name:
        weights += sum((drafter.tensors or {}).values())
    gpus = spec.devices
    if not spec.engine_args.get("enable_expert_parallel"):
        gpus //= spec.whole_number("data_parallel_size", 1)
    each = hardware.memory_gib * setting("gpu_memory_utilization", release().gpu_memory_utilization)
    each += setting("cpu_offload_gb", 0)
    if weights / _GIB >= gpus * each:
        enough = next(2**n for n in range(64) if 2**n * each > weights / _GIB)
        yield Fault(
            "target.tensor_parallel_size",
            f"the weights take {weights / _GIB:,.0f} GiB and cannot fit the {gpus * each:,.0f} GiB "
            f"of memory usable on {gpus} x {hardware.name}; use {enough} GPUs or a quantised model",
        )
    else:
        yield from cache_faults(spec, target, each * _GIB - weights / gpus)
