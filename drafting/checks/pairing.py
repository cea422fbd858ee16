"""Whether a drafter's checkpoint fits its target."""

import re
from collections.abc import Iterator
from dataclasses import replace

from drafting.checks.checkpoint import Checkpoint
from drafting.checks.lengths import MTP_LAYERS, length_faults
from drafting.checks.origin import origin_faults
from drafting.engine.versions import release
from drafting.errors import Fault
from drafting.methods import METHODS
from drafting.spec import EngineSpec, Speculation

_MODEL = "drafter.model"
_SET_METHOD = "; set method: "


def native_mtp_faults(target: Checkpoint, speculation: Speculation) -> Iterator[Fault]:
    if "gemma4" in str(target.config.get("model_type")):
        yield Fault(
            _MODEL, "is missing; Gemma 4 drafts with its `-assistant` checkpoint, so name it"
        )
        return
    modules, layers = target.number(*MTP_LAYERS), target.number("num_hidden_layers")
    # DeepSeek and its kin keep the MTP module as one more layer.
    is_mtp = re.compile(rf"mtp|nextn|(^model|language_model(\.model)?)\.layers\.{layers}\.").search
    if target.tensors is None:
        yield Fault("drafter.method", "MTP weights: no safetensors headers to read", "skipped")
    elif not any(map(is_mtp, target.tensors)):
        why = "quantising often drops them" if modules else "it was not trained with MTP"
        yield Fault(
            "drafter.method",
            f"{target.name} has no MTP weights ({why}); use another checkpoint or method",
        )
        return
    elif _has_only_dspark_stages(list(filter(is_mtp, target.tensors))):
        cure = f"set method: dspark and model: {target.name}"
        yield Fault("drafter.method", f"this checkpoint has DSpark in the place of MTP; {cure}")
        return
    yield from length_faults(target, speculation)


def _has_only_dspark_stages(names: list[str]) -> bool:
    """DeepSeek stores them under `mtp.`."""
    return any("markov_head" in n for n in names) and not any("enorm" in n for n in names)


def method_fault(
    speculation: Speculation,
    drafter: Checkpoint,
    target: Checkpoint | None,
    verifier: Checkpoint | None,
) -> Fault | None:
    method = METHODS[speculation.method]
    # Without safetensors, some EAGLE-3 heads look like a language model of one layer.
    is_bare = drafter.tensors is None and drafter.number("num_hidden_layers") == 1
    is_target = target and target.name == drafter.name  # Qwen3-Next's config is silent on its MTP
    if (
        drafter.method == method.name
        or (method.name == "mtp" and (is_target or drafter.number(*MTP_LAYERS)))
        or (method.name == "eagle3" and drafter.method == "draft_model" and is_bare)
    ):
        return None
    if not (known := METHODS.get(drafter.method)):
        problem = f"{drafter.name} is for EAGLE-1 or 2, which are not supported"
        return Fault(_MODEL, f"{problem}; name a checkpoint for {method.title}")
    problem = f"{drafter.name} is a checkpoint for {known.title}, not for {method.title}"
    as_known = replace(speculation, method=known.name)
    if target and _has_errors(mismatch_faults(as_known, target, drafter, verifier, False)):
        return Fault(_MODEL, f"{problem}, and does not suit this target; name another checkpoint")
    colocated = " and placement: colocated" * (speculation.separate and not known.can_be_separate)
    return Fault(
        _MODEL, f"{problem}{_SET_METHOD}{known.name}{colocated}, or name another checkpoint"
    )


def offers_method(fault: Fault) -> bool:
    return _SET_METHOD in fault.message


def pairing_faults(
    spec: EngineSpec,
    speculation: Speculation,
    target: Checkpoint,
    drafter: Checkpoint,
    verifier: Checkpoint | None,
) -> Iterator[Fault]:
    can_map = release(spec.on_cpu).maps_vocabularies
    yield from mismatch_faults(speculation, target, drafter, verifier, can_map)
    yield from length_faults(drafter, speculation)


def mismatch_faults(
    speculation: Speculation,
    target: Checkpoint,
    drafter: Checkpoint,
    verifier: Checkpoint | None,
    can_map: bool,
) -> list[Fault]:
    found = list(_vocabulary_faults(target, drafter, speculation, can_map))
    if not METHODS[speculation.method].reads_hidden_states:
        return found
    origin = list(origin_faults(target, drafter, verifier))
    # Another model's head has another vocabulary too, which is the same fault.
    return origin if _has_errors(origin) else found + origin


def _has_errors(faults: list[Fault]) -> bool:
    return any(fault.level == "error" for fault in faults)


def _vocabulary_faults(
    target: Checkpoint, drafter: Checkpoint, speculation: Speculation, can_map: bool
) -> Iterator[Fault]:
    if can_map and speculation.speculative_args.get("use_heterogeneous_vocab"):
        return
    standalone = speculation.method == "draft_model"
    mapped = "set drafter.speculative_args.use_heterogeneous_vocab: true"
    apart = "set drafter.placement: separate"
    cure = "choose a drafter of the target's own family" + (
        f", or {mapped}" if can_map and standalone and not speculation.separate else ""
    )
    compared = target.vocabulary is not None and drafter.vocabulary is not None
    if target.vocabulary is not None and drafter.vocabulary is not None:
        added = target.added_tokens.keys() | drafter.added_tokens.keys()
        differing = {token for token, _ in target.vocabulary.items() ^ drafter.vocabulary.items()}
        if differing := differing - added:
            count = f"{len(differing)} tokens, such as {min(differing)!r}"
            yield Fault(_MODEL, f"its tokenizer differs from the target's in {count}; {cure}")
            return
        if target.added_tokens != drafter.added_tokens:
            note = "its special tokens differ from the target's, which lowers acceptance near them"
            yield Fault(_MODEL, f"{note}; prefer a drafter tuned like the target", "warning")
    elif standalone:
        yield Fault(_MODEL, "tokenizers: there is no tokenizer.json to compare", "skipped")

    ours, theirs = drafter.number("vocab_size"), target.number("vocab_size")
    if not ours or not theirs or ours == theirs:
        return
    sizes = f"{ours} against the target's {theirs}"
    if not compared and abs(ours - theirs) > 0.01 * theirs:
        yield Fault(_MODEL, f"its vocabulary has {sizes}, so the tokenizers differ; {cure}")
    elif speculation.separate:
        return  # ids that only one of them has never cross over
    elif standalone:
        yield Fault(
            _MODEL,
            f"the tokenizers match and the vocabulary is merely padded ({sizes}), but vLLM refuses "
            f"that; {mapped if can_map else apart}, or pad its embedding to {theirs} rows",
        )
    else:
        yield Fault(_MODEL, f"its vocabulary is padded to {sizes}; check its model card", "warning")
