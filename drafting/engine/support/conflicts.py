"""Options that vLLM refuses together only in its final config or its worker, which a check never
builds. These hold on every platform."""

from collections.abc import Iterator

from drafting.engine.graphs.unplanned import compilation_settings
from drafting.errors import Fault
from drafting.methods import METHODS
from drafting.spec import EngineSpec

_TARGET, _DRAFTER = "target.engine_args", "drafter.speculative_args"
_NOT_WITH_TRIMMING = ("enable_lora", "enable_return_routed_experts", "return_sampling_mask")


def conflict_faults(spec: EngineSpec) -> Iterator[Fault]:
    args, drafter = spec.engine_args, spec.speculation
    if not drafter:
        if args.get("per_request_spec_decode_metrics") not in (None, "none"):
            key = f"{_TARGET}.per_request_spec_decode_metrics"
            yield Fault(key, "needs a drafter; remove it")
        return
    method, own = METHODS[drafter.method], drafter.speculative_args
    if args.get("kv_sharing_fast_prefill") and method.reads_hidden_states:
        problem = f"skips hidden states of the prompt, which {method.title} reads"
        yield Fault(f"{_TARGET}.kv_sharing_fast_prefill", f"{problem}; remove it")
    if drafter.separate or drafter.method == "lookup":  # vLLM gets none of their own options
        return

    rivals = {
        "enable_adaptive_verification": [
            *(f"{_TARGET}.{name}" for name in _NOT_WITH_TRIMMING if args.get(name)),
            *_why_no_full_graphs(spec),
        ],
        "disable_padded_drafter_batch": (
            [f"{_TARGET}.async_scheduling"] if args.get("async_scheduling") else []
        ),
        "use_local_argmax_reduction": (
            [f"{_DRAFTER}.draft_sample_method"]
            if own.get("draft_sample_method") == "probabilistic" and method.model != "none"
            else []
        ),
    }
    for name, keys in rivals.items():
        if own.get(name) and keys:
            problem = f"vLLM refuses it together with {' and '.join(keys)}"
            yield Fault(f"{_DRAFTER}.{name}", f"{problem}; remove it")


def _why_no_full_graphs(spec: EngineSpec) -> Iterator[str]:
    try:
        settings = {} if spec.on_cpu else compilation_settings(spec)
    except (TypeError, ValueError, AttributeError):  # vLLM's parser reports it
        return
    if settings.get("enforce_eager"):
        yield f"{_TARGET}.enforce_eager"
    elif (mode := str(settings.get("cudagraph_mode") or "").upper()) in ("NONE", "PIECEWISE"):
        yield f"a cudagraph_mode of {mode}"
