"""What vLLM says as it refuses a model or a speculative config, in Paceline's words."""

import re
from collections.abc import Mapping
from typing import Any

from drafting.engine.options import hf_overrides
from drafting.engine.versions import installed_vllm
from drafting.errors import Fault

NO_HIDDEN_STATES = "Model does not support EAGLE3 interface"
NO_MTP = "Unsupported speculative method: 'mtp'"
NO_DSPARK = "Unsupported DSpark architecture"
_UNKNOWN = "vLLM {version} has no"
_SPECULATIVE = "drafter.speculative_args"
_GIVES_NONE = "gives no hidden states to EAGLE-3, DFlash or DSpark"
_NO_HEAD = "use draft_model with a smaller model of its family, or lookup with no model"
_INSIST = ', or risk nonsense past it with VLLM_ALLOW_LONG_MAX_MODEL_LEN: "1" in env_vars'
_STRETCH = ", or raise max_position_embeddings in hf_overrides along with the rope's scaling"
_OTHER_VLLM = "name another checkpoint, or check with the vLLM that the replicas have"

# A pattern, our key and our words. Both may use its groups, and the names that `in_our_words` adds.
_KNOWN = (
    (
        r"max_model_len \((\d+)\) is greater than the derived max_model_len \(\w+=(\d+)",
        "{args}.max_model_len",
        "is {0}, beyond the {role}'s context of {1} tokens; use {1} or less{or_insist}",
    ),
    (
        r"speculative_max_model_len=(\d+) cannot be larger than \w+=(\d+)",
        f"{_SPECULATIVE}.max_model_len",
        "is {0}, beyond the context of {1} tokens; use {1} or less",
    ),
    (
        r"speculative_draft_tensor_parallel_size=(\d+) cannot",
        f"{_SPECULATIVE}.draft_tensor_parallel_size",
        "is {0}, but vLLM allows only 1 or the target's {ranks}; remove it",
    ),
    (
        r"prompt_lookup_min=(\d+) must be <= prompt_lookup_max=(\d+)",
        f"{_SPECULATIVE}.prompt_lookup_min",
        "is {0}, above prompt_lookup_max ({1}); swap them",
    ),
    (
        r"num_speculative_tokens:(\d+) must be divisible by n_predict=(\d+)",
        "drafter.num_speculative_tokens",
        "is {0}, which is no multiple of the {1} MTP modules; use {1} or a multiple of it",
    ),
    (
        r"attention heads \((\d+)\) must be divisible by tensor parallel size \((\d+)\)",
        "target.tensor_parallel_size",
        "{1} cannot divide the {role}'s {0} attention heads; use a number that does",
    ),
    (
        r"Pipeline parallelism is not supported for this model",
        "target.pipeline_parallel_size",
        "vLLM cannot split this model into stages; remove it",
    ),
    (
        r"trust_remote_code",
        "{role}.model",
        "it has code of its own; if you trust it, set target.engine_args.trust_remote_code: true",
    ),
    (
        r"Model architectures \['([^']+)'.* are not supported",
        "{role}.model",
        f"{_UNKNOWN} architecture {{0}}; {_OTHER_VLLM}",
    ),
    (
        r"Model architecture (\w+) (?:was|is not) supported",
        "{role}.model",
        f"{_UNKNOWN} architecture {{0}} any more; {_OTHER_VLLM}",
    ),
    (
        r"has model type `([^`]+)` but Transformers does not recognize",
        "{role}.model",
        f"{_UNKNOWN} architecture for the model type {{0}}; {_OTHER_VLLM}",
    ),
    (
        NO_HIDDEN_STATES + r": (\w+)",
        "drafter.method",
        f"vLLM's {{0}} {_GIVES_NONE}; {_NO_HEAD}",
    ),
    (
        r"Target model vocab_size=(\d+)\. Draft model vocab_size=(\d+)",
        "drafter.model",
        "its vocabulary has {1} against the target's {0}, which vLLM refuses; choose another "
        "drafter, or pad its embedding if the tokenizers match",
    ),
    (
        r"not have enough slots.* max_num_batched_tokens=(\d+)",
        "target.engine_args.max_num_batched_tokens",
        "is {0}, which leaves a step no room for drafts; remove it",
    ),
    (NO_DSPARK, "drafter.model", f"{_UNKNOWN} DSpark of this architecture; {_OTHER_VLLM}"),
    (NO_MTP, "drafter.method", f"vLLM {{version}} has no MTP for this architecture; {_NO_HEAD}"),
)

_PLATFORM = re.compile(r"platform|cuda|rocm|triton|capabilit|\b(?:[cgxt]pus?|devices?)\b", re.I)
_FILES = re.compile(
    r"to be inspected|no module named|install|offline|repository|failed to load"
    r"|not found|no such file",
    re.I,
)


def in_our_words(message: str, role: str, options: Mapping[str, Any]) -> Fault | None:
    """`role` is `target` or `drafter`: the one whose config was being built."""
    # Past its positions, a drafter's checkpoint would be refused in its turn.
    has_checkpoint = role == "drafter" or "model" in options.get("speculative_config", {})
    scales_rope = "rope_" in str(hf_overrides(options))
    names = {
        "or_insist": "" if has_checkpoint else _STRETCH if scales_rope else _INSIST,
        "role": role,
        "args": _SPECULATIVE if role == "drafter" else "target.engine_args",
        "ranks": options.get("tensor_parallel_size", 1),
        "version": str(installed_vllm()).partition("+")[0],
    }
    for pattern, key, words in _KNOWN:
        if found := re.search(pattern, message):
            return Fault(key.format(**names), words.format(*found.groups(), **names))
    return None


def rules_out_heads(fault: Fault) -> bool:
    return _GIVES_NONE in fault.message


def is_about_this_machine(message: str, on_gpu: bool) -> bool:
    """As opposed to the config: about its platform, or a file or a package that it lacks."""
    return bool(_FILES.search(message) or (on_gpu and _PLATFORM.search(message)))
