"""Checks that catch a bad target or drafter before it costs GPU time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from drafting.checks.checkpoint import Checkpoint, UnreachableError, read_checkpoint
from drafting.checks.pairing import native_mtp_faults, pairing_faults
from drafting.engine.options import merge_dotted
from drafting.engine.support.pipeline import staged_model_faults
from drafting.errors import Fault, PacelineError, suggest
from drafting.spec import DrafterSpec, EngineSpec

ROCM_ATTENTION_BACKENDS = (
    "TRITON_ATTN",
    "ROCM_ATTN",
    "ROCM_AITER_FA",
    "ROCM_AITER_UNIFIED_ATTN",
    "ROCM_SEGMENTED_ATTN",
    "ROCM_AITER_MLA",
    "ROCM_AITER_MLA_SPARSE",
    "ROCM_AITER_TRITON_MLA",
    "ROCM_FLASHMLA_SPARSE_DSV4",
    "TRITON_ATTN_DIFFKV",
    "TRITON_MLA",
    "TRITON_MSA",
    "MINIMAX_M3_SPARSE",
    "FLEX_ATTENTION",
    "TURBOQUANT",
    "ULTRAQUANT",
    "CUSTOM",
)
_NEEDS_FILES = {
    "target.model": "head counts, and whether the weights fit in memory",
    "drafter": "tokenizers, hidden size, target layers, the checkpoint's method, MTP weights, "
    "block size and context length",
}
_GIB = 1 << 30


@dataclass(frozen=True)
class Hardware:
    name: str
    rocm: bool
    memory_gib: int | None


def setting_faults(spec: EngineSpec, hardware: Hardware) -> Iterator[Fault]:
    """What shows without any model's files."""
    if hardware.rocm:
        yield from _backend_faults(spec)
    if not (drafter := spec.speculation):
        return

    def warning(key: str, message: str) -> Fault:
        return Fault(key, message, "warning")

    yield warning("drafter", "under speculation, vLLM answers 400 to `min_p` and `logit_bias`")
    if drafter.method in ("draft_model", "mtp") and not drafter.separate:
        marks = ("eagle-", "eagle3", "dflash", "dspark")
        if mark := next((m for m in marks if m in (drafter.model or spec.model).lower()), None):
            yield Fault(
                "drafter.model" if drafter.model else "target.model",
                f"vLLM takes {mark!r} in this name to mean that method, whatever drafter.method "
                "says; correct the method, or rename the folder",
            )
    if drafter.method == "dspark" and spec.on_cpu:
        yield warning("drafter.method", "DSpark needs vLLM's V2 model runner, and so a GPU")
    if spec.is_synthetic:
        key = "drafter.speculative_args.rejection_sample_method"
        yield warning(key, "synthetic acceptance returns wrong tokens; never serve users with it")
    if drafter.speculative_args.get("enable_adaptive_verification"):
        key = "drafter.speculative_args.enable_adaptive_verification"
        yield warning(key, "trimmed drafts count as rejected, so the tuner may choose too low a K")
    if spec.whole_number("data_parallel_size", 1) > 1:
        key = "target.engine_args.data_parallel_size"
        yield warning(
            key, f"K will be held at {drafter.max_k}; use target.replicas to have it tuned"
        )
    if not spec.on_cpu and spec.max_num_seqs < len(drafter.lengths):
        yield warning(
            "target.engine_args.max_num_seqs",
            f"vLLM captures graphs for at most {spec.max_num_seqs} of the {len(drafter.lengths)} K "
            "values; raise it, or offer fewer in autotune.lengths",
        )


def _backend_faults(spec: EngineSpec) -> Iterator[Fault]:
    try:
        args = merge_dotted(spec.engine_args)
    except (ValueError, TypeError, AttributeError):
        return  # reported with vLLM's other options
    nested = args.get("attention_config")
    drafter = spec.speculation.speculative_args if spec.speculation else {}
    chosen = {
        "target.engine_args.attention_backend": args.get("attention_backend"),
        "target.engine_args.attention_config": isinstance(nested, dict) and nested.get("backend"),
        "drafter.speculative_args.attention_backend": drafter.get("attention_backend"),
    }
    for key, backend in chosen.items():
        if backend and str(backend).upper() not in (*ROCM_ATTENTION_BACKENDS, "AUTO"):
            foreign = str(backend).upper().startswith(("FLASH", "CUTLASS", "CPU", "XPU"))
            cure = "use TRITON_ATTN" if foreign else suggest(backend, ROCM_ATTENTION_BACKENDS)
            yield Fault(key, f"the attention backend {backend} does not exist on ROCm; {cure}")


def model_faults(
    spec: EngineSpec, hardware: Hardware, offline: bool, separate: DrafterSpec | None
) -> list[Fault]:
    """What shows in the models' configs, tokenizers and tensor headers."""
    drafting = spec.speculation
    if offline:
        keys = ["target.model", *(["drafter"] if drafting and drafting.method != "ngram" else [])]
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
    if drafting and drafter and not separate:
        own = drafting.speculative_args.get("draft_tensor_parallel_size")
        size = own if type(own) is int and own > 0 else spec.tensor_parallel_size
        faults += _head_faults(drafter, size, ", or choose another drafter")
    faults += staged_model_faults(spec, target, drafter)
    if drafting and target:
        faults += _hybrid_faults(spec, target)
        if drafter:
            length = spec.whole_number("max_model_len", 0) or None
            faults += pairing_faults(target, drafter, drafting, length)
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
    each = hardware.memory_gib * setting("gpu_memory_utilization", 0.92)
    each += setting("cpu_offload_gb", 0)
    if weights / _GIB >= gpus * each:
        enough = next(2**n for n in range(64) if 2**n * each > weights / _GIB)
        yield Fault(
            "target.tensor_parallel_size",
            f"the weights take {weights / _GIB:,.0f} GiB and cannot fit the {gpus * each:,.0f} GiB "
            f"of memory usable on {gpus} x {hardware.name}; use {enough} GPUs or a quantised model",
        )


def _hybrid_faults(spec: EngineSpec, target: Checkpoint) -> Iterator[Fault]:
    if not spec.on_cpu or not spec.speculation:
        return
    if "linear_attention" not in str(target.get("layer_types")):
        return
    why = "on a CPU, vLLM gives a hybrid model wrong tokens whenever a draft is shorter than K"
    if spec.speculation.method == "ngram" or spec.speculation.separate:
        yield Fault(
            "drafter", f"{why}, as these drafts often are; use colocated mtp, or no drafter"
        )
    else:
        note = f"{why}, so K will be held at {spec.speculation.max_k}; avoid structured output too"
        yield Fault("drafter", note, "warning")
    if spec.engine_args.get("enable_prefix_caching") is not False:
        key = "target.engine_args.enable_prefix_caching"
        yield Fault(key, "a hybrid model cannot speculate with it on a CPU; set it to false")
