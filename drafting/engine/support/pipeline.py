"""Which drafters vLLM can run when the target is split into pipeline stages."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from drafting.engine.versions import release
from drafting.errors import Fault
from drafting.methods import METHODS
from drafting.spec import EngineSpec

if TYPE_CHECKING:  # `paceline plan` reads no model, and the hub's client is slow to load
    from drafting.checks.checkpoint import Checkpoint

_CURE = "use draft_model, ngram or native mtp, or fit the target on one node"
# The model types that pass their inner hidden states from stage to stage, on ROCm.
_PASS_HIDDEN_STATES = (
    *("glm4", "llama", "llama4", "llama4_text", "mistral", "qwen2", "qwen3", "sarvam_mla"),
)


def pipeline_conflicts(spec: EngineSpec) -> Iterator[Fault]:
    """What shows without the models' files."""
    if spec.pipeline_parallel_size > 1 and "pipeline_parallel_size" in spec.engine_args:
        yield Fault("target.engine_args.pipeline_parallel_size", "is given twice; remove it here")
    if spec.spans_nodes:
        for key in spec.engine_args.keys() & {"distributed_executor_backend", "data_parallel_size"}:
            yield Fault(
                f"target.engine_args.{key}",
                "stages run on vLLM's Ray executor, one copy a replica; remove it",
            )
    if spec.stages == 1 or not (drafter := spec.speculation):
        return
    why = "cannot run with target.pipeline_parallel_size"
    if drafter.separate:
        yield Fault("drafter.placement", f"a separate drafter {why}; use colocated")
    elif drafter.method == "mtp" and drafter.model and drafter.model != spec.model:
        yield Fault("drafter.method", f"Gemma 4 MTP shares the embeddings, so it {why}; {_CURE}")
    if drafter.speculative_args.get("enable_adaptive_verification"):
        yield Fault("drafter.speculative_args.enable_adaptive_verification", f"{why}; remove it")


def staged_model_faults(
    spec: EngineSpec, target: "Checkpoint | None", drafter: "Checkpoint | None"
) -> Iterator[Fault]:
    """EAGLE-3, DFlash and DSpark run on the last stage, and read layers of all stages."""
    if spec.stages == 1 or not spec.speculation or spec.speculation.method == "mtp":
        return
    method = METHODS[spec.speculation.method]
    if not method.reads_hidden_states:
        return
    why = f"{method.title} cannot run with target.pipeline_parallel_size"
    passing = sorted((*_PASS_HIDDEN_STATES, *release(spec.on_cpu).own_staged_models))
    if not target:
        kinds = ", ".join(passing)
        yield Fault(
            "drafter.method", f"{why} unless the target's type is one of {kinds}", "warning"
        )
    elif (kind := target.get("model_type")) not in passing:
        yield Fault("drafter.method", f"{why}: {kind} keeps hidden states in their stage; {_CURE}")
    elif drafter and drafter.tensors and not any("embed_tokens" in n for n in drafter.tensors):
        yield Fault("drafter.model", f"{why} unless it has embeddings of its own; {_CURE}")
