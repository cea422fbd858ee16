"""What vLLM cannot do under speculation, and where it cannot change K safely."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from drafting.engine.versions import release
from drafting.errors import Fault
from drafting.spec import EngineSpec

if TYPE_CHECKING:
    from drafting.checks.checkpoint import Checkpoint


def speculation_faults(spec: EngineSpec) -> Iterator[Fault]:
    """What shows without any model's files."""
    if not (drafter := spec.speculation):
        return

    def warning(key: str, message: str) -> Fault:
        return Fault(key, message, "warning")

    vllm = release(spec.on_cpu)
    if spec.engine_args.get("worker_cls"):
        refused = ", vLLM refuses `min_p` and `logit_bias`" * vllm.refuses_min_p_and_logit_bias
        trims = drafter.speculative_args.get("enable_adaptive_verification")
        pads = drafter.method == "ngram" and not spec.on_cpu
        if pads or (trims and not vllm.counts_verified_drafts):
            refused += ", drafts that are padded or trimmed count as rejected"
        yield warning(
            "target.engine_args.worker_cls",
            f"with your own worker a seed's text depends on K{refused}, and some requests can end "
            "the engine; see docs/api.md",
        )
    if (least := spec.least_tokens_a_step) > spec.whole_number("max_num_batched_tokens", least):
        yield Fault(
            "target.engine_args.max_num_batched_tokens",
            f"with LoRA and a drafter, vLLM needs max_num_seqs x (K+1) = {spec.max_num_seqs} x "
            f"{drafter.max_k + 1}; raise it to {least}, or lower max_num_seqs or "
            "drafter.num_speculative_tokens",
        )
    if spec.on_cpu and drafter.speculative_args.get("draft_sample_method", "greedy") != "greedy":
        key = "drafter.speculative_args.draft_sample_method"
        yield warning(
            key, "on a CPU, fewer sampled drafts are accepted than greedy ones; remove it"
        )
    if (
        vllm.name_overrides_method
        and drafter.method in ("draft_model", "mtp")
        and not drafter.separate
    ):
        marks = ("eagle-", "eagle3", "dflash", "dspark")
        if mark := next((m for m in marks if m in (drafter.model or spec.model).lower()), None):
            yield Fault(
                "drafter.model" if drafter.model else "target.model",
                f"vLLM takes {mark!r} in this name to mean that method, whatever drafter.method "
                "says; correct the method, or rename the folder",
            )
    ranks = drafter.speculative_args.get("draft_tensor_parallel_size")
    is_on_v1 = spec.on_cpu and vllm.has_v1_runner
    if drafter.method == "draft_model" and is_on_v1 and ranks == 1 != spec.tensor_parallel_size:
        yield Fault(
            "drafter.speculative_args.draft_tensor_parallel_size",
            "on a CPU, vLLM runs a draft model only on all of the target's ranks; remove it",
        )
    if drafter.method == "dspark" and is_on_v1:
        yield warning("drafter.method", "DSpark needs vLLM's V2 model runner, and so a GPU")
    if spec.is_synthetic:
        key = "drafter.speculative_args.rejection_sample_method"
        yield warning(key, "synthetic acceptance returns wrong tokens; never serve users with it")
    if not drafter.separate and (why := spec.why_vllm_drafts_alone):
        if drafter.method == "lookup":
            yield Fault(why, "rules out `method: lookup`; remove it, or choose another method")
        elif drafter.copy_tokens:
            yield warning(why, "with this, nothing is drafted by lookup")
    if spec.engine_args.get("monokernel"):
        yield warning(
            "target.engine_args.monokernel",
            "for some models, such as Kimi K3 on AMD GPUs, vLLM refuses it when K can change; "
            "then remove it, or the drafter",
        )
    if spec.whole_number("data_parallel_size", 1) > 1:
        key = "target.engine_args.data_parallel_size"
        held = f"K will be held at {drafter.max_k}"
        held += "" if vllm.holds_k_on_dense_ranks else " for a mixture of experts"
        yield warning(key, f"{held}; use target.replicas to have it tuned")


def hybrid_faults(spec: EngineSpec, target: "Checkpoint") -> Iterator[Fault]:
    if not spec.on_cpu or not spec.speculation:
        return
    if "linear_attention" not in str(target.get("layer_types")):
        return
    why = "on a CPU, vLLM's kernel for a hybrid model takes no draft that is shorter than K"
    if spec.speculation.method in ("ngram", "lookup") or spec.speculation.separate:
        yield Fault(
            "drafter", f"{why}, as these drafts often are; use colocated mtp, or no drafter"
        )
    else:
        yield Fault("drafter", f"{why}, so K will be held at {spec.speculation.max_k}", "warning")
    if spec.engine_args.get("enable_prefix_caching") is not False:
        key = "target.engine_args.enable_prefix_caching"
        yield Fault(key, "a hybrid model cannot speculate with it on a CPU; set it to false")


def needs_whole_drafts(vllm_config: Any) -> bool:
    on_cpu = vllm_config.device_config.device_type == "cpu"
    return bool(vllm_config.model_config.is_hybrid and on_cpu)


def why_k_is_held(vllm_config: Any) -> str | None:
    k = vllm_config.num_speculative_tokens
    if not k:
        return None
    if needs_whole_drafts(vllm_config):
        return f"K is held at {k}: on a CPU, vLLM's kernel for a hybrid model takes no other K."
    if vllm_config.parallel_config.pipeline_parallel_size > 1:
        return (
            f"K is held at {k}: pipeline stages work on several steps at once, so no step's time "
            "tells what its K costs. Choose drafter.num_speculative_tokens with `paceline bench`."
        )
    # vLLM drops the table of K values where data parallelism needs it. That is the surer sign,
    # since each rank of a dense model believes that it is alone.
    if not vllm_config.speculative_config.uses_dynamic_speculative_decoding():
        return (
            f"K is held at {k}: data-parallel ranks deadlock if they choose different K values. "
            "Use target.replicas instead of data_parallel_size to have K tuned."
        )
    return None
