"""The attention backends that vLLM has on ROCm."""

from collections.abc import Iterator

from drafting.engine.options import merge_dotted
from drafting.engine.versions import release
from drafting.errors import Fault, suggest
from drafting.spec import EngineSpec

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
    *release().own_rocm_backends,
)


def rocm_backend_faults(spec: EngineSpec) -> Iterator[Fault]:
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
