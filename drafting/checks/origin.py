"""What a head's checkpoint tells of the target that it was trained for."""

import re
from collections.abc import Iterator
from typing import Any

from drafting.checks.checkpoint import Checkpoint
from drafting.checks.names import is_of_one_family, name_of_another_series, name_of_another_size
from drafting.errors import Fault
from drafting.methods import METHODS

_MODEL = "drafter.model"
_USUAL_TAPS = 5


def head_as_target(model: Checkpoint) -> Fault | None:
    """A head cannot answer by itself. Given one of `speculators`, vLLM would serve its verifier."""
    layers = model.number("num_hidden_layers") or 0
    is_head = (
        "speculators_config" in model.config
        or model.number("backbone_hidden_size")
        or (model.method in ("eagle", "eagle3") and 0 < layers <= 2)
        or (model.method in ("dflash", "dspark") and 0 < layers <= max(model.taps, default=0))
    )
    if not is_head:
        return None
    target = model.verifier.get("name_or_path") or "the model that it was trained for"
    cure = f"set target.model to {target}"
    if model.method in METHODS and METHODS[model.method].reads_hidden_states:
        cure += f", and write `drafter: {{method: {model.method}, model: {model.name}}}`"
    return Fault("target.model", f"{model.name} is a drafter's checkpoint; {cure}")


def origin_faults(
    target: Checkpoint, drafter: Checkpoint, verifier: Checkpoint | None
) -> Iterator[Fault]:
    """`verifier` is the model that the drafter names as its own target, if that can be read."""
    cure = f"name the drafter that was trained for {target.name}"
    if problem := next(_mismatches(target, drafter, verifier), None):
        yield Fault(_MODEL, f"{problem}; {cure}")
    elif doubt := next(_doubts(target, drafter, verifier), None):
        yield Fault(_MODEL, f"{doubt}; unless its model card names this target, {cure}", "warning")


def _mismatches(
    target: Checkpoint, drafter: Checkpoint, verifier: Checkpoint | None
) -> Iterator[str]:
    reads = drafter.number("target_hidden_size", "backbone_hidden_size", "hidden_size")
    gives = target.number("hidden_size")
    if reads and gives and reads != gives:
        yield f"it reads a hidden size of {reads}, but the target's is {gives}"

    depth = _depth(drafter) or (verifier and verifier.number("num_hidden_layers"))
    if layers := target.number("num_hidden_layers"):
        if (deepest := max(drafter.taps, default=0)) >= layers:
            written = deepest + (not drafter.get("target_layer_ids", "dspark_target_layer_ids"))
            yield f"it reads target layer {written}, but there are {layers}"
        if depth and depth != layers:
            yield f"it was trained for {depth} target layers, and the target has {layers}"

    ours, theirs = _compared_kinds(target, drafter, verifier)
    if ours and theirs and not _lineages(ours) & _lineages(theirs):
        yield f"it was trained for a {theirs[0]}, and the target is a {ours[0]}"

    named = name_of_another_size(target, drafter)
    if named and not depth and is_of_one_family(target, named):
        yield f"it is for another size of this model, as the name {named} tells"
    if named := name_of_another_series(target, drafter):
        yield f"it is for another series of models, as the name {named} tells"


def _depth(drafter: Checkpoint) -> int | None:
    """Some trainers write the target's depth as `num_target_layers`, and others how many layers
    the head reads."""
    if depth := drafter.number("target_num_hidden_layers"):
        return depth
    count = drafter.number("num_target_layers") or 0
    return count if count > (len(drafter.taps) or _USUAL_TAPS) else None


def _names(value: Any) -> list[str]:
    listed = value if isinstance(value, list) else [value]
    return [name for name in listed if name and isinstance(name, str)]


def _kinds(model: Checkpoint) -> list[str]:
    """A multimodal model is also of its language model's kind."""
    keys = ("architectures", "model_type")
    return [n for key in keys for at in (model.config, model) for n in _names(at.get(key))]


def _families(kinds: list[str]) -> set[str]:
    bare = (re.sub(r"For[A-Z].*|_text$", "", kind) for kind in kinds)
    return {kind.lower().replace("_", "") for kind in bare}


def _lineages(kinds: list[str]) -> set[str]:
    """A model that was trained on from another may take its head: Qwen3-VL, or DeepSeek V3.2."""
    return {re.sub(r"vl|omni|(?<=\d)\d", "", family) for family in _families(kinds)}


def _compared_kinds(
    target: Checkpoint, drafter: Checkpoint, verifier: Checkpoint | None
) -> tuple[list[str], list[str]]:
    """The target's, and those that the drafter was trained for."""
    ours = _kinds(target)
    return ours, _kinds(verifier) if verifier else _stated_kinds(drafter, _families(ours))


def _stated_kinds(drafter: Checkpoint, target_families: set[str]) -> list[str]:
    if str(drafter.config.get("model_type")).endswith("_assistant") and drafter.method == "mtp":
        family = str(drafter.config["model_type"]).partition("_")[0]
        return [] if any(name.startswith(family) for name in target_families) else [family]
    kinds = _names(drafter.verifier.get("architectures"))
    if kinds == ["LlamaForCausalLM"]:  # early training scripts wrote this for every verifier
        is_llama = "llama" in str(drafter.verifier.get("name_or_path")).lower()
        return kinds if is_llama and "llama4" not in target_families else []
    return kinds


def _doubts(target: Checkpoint, drafter: Checkpoint, verifier: Checkpoint | None) -> Iterator[str]:
    ours, theirs = _compared_kinds(target, drafter, verifier)
    if ours and theirs and not _families(ours) & _families(theirs):
        yield f"it was trained for a {theirs[0]}, and the target is a {ours[0]}"
    if verifier:
        return
    if named := name_of_another_size(target, drafter):
        yield f"it seems to be for {named}, whose name gives another size"
    # EAGLE-3 is trained on a layer near each end and on the middle one, unless told otherwise.
    layers = target.number("num_hidden_layers")
    match [tap + 1 for tap in drafter.taps]:
        case [1 | 2, middle, last] if layers and 0 <= 2 * middle - last <= 3 and last + 6 < layers:
            depth = min(last + 3, 2 * middle + 2)
            yield f"the layers that it reads suit a target of {depth}, and this has {layers}"
