"""Whether a drafter's checkpoint fits its target."""

import re
from collections.abc import Iterator

from drafting.checks.checkpoint import Checkpoint
from drafting.checks.context import position_faults
from drafting.engine.versions import release
from drafting.errors import Fault
from drafting.methods import METHODS
from drafting.spec import EngineSpec, Speculation

_MODEL, _K = "drafter.model", "drafter.num_speculative_tokens"
_MTP_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def native_mtp_faults(target: Checkpoint, speculation: Speculation) -> Iterator[Fault]:
    if "gemma4" in str(target.config.get("model_type")):
        yield Fault(
            _MODEL, "is missing; Gemma 4 drafts with its `-assistant` checkpoint, so name it"
        )
        return
    modules, layers = target.number(*_MTP_LAYERS), target.number("num_hidden_layers")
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
    if modules and speculation.max_k > modules and speculation.max_k % modules:
        yield Fault(_K, f"is {speculation.max_k}; use a multiple of the {modules} MTP modules")


def pairing_faults(
    spec: EngineSpec, speculation: Speculation, target: Checkpoint, drafter: Checkpoint
) -> Iterator[Fault]:
    method = METHODS[speculation.method]
    if drafter.method != method.name:
        if method.name == "mtp" and drafter.number(*_MTP_LAYERS):
            yield from native_mtp_faults(drafter, speculation)
        elif known := METHODS.get(drafter.method):
            yield Fault(
                _MODEL,
                f"{drafter.name} is a checkpoint for {known.title}, not for {method.title}; "
                f"set method: {known.name}, or name another checkpoint",
            )
        else:
            yield Fault(_MODEL, f"{drafter.name} is for EAGLE-1 or 2; name one for {method.title}")
        return
    can_map = release(spec.on_cpu).maps_vocabularies
    yield from _vocabulary_faults(target, drafter, speculation, can_map)
    if method.reads_hidden_states:
        yield from _hidden_state_faults(target, drafter)
    yield from _block_faults(drafter, speculation)
    yield from position_faults(spec, target, drafter)


def _vocabulary_faults(
    target: Checkpoint, drafter: Checkpoint, speculation: Speculation, can_map: bool
) -> Iterator[Fault]:
    if can_map and speculation.speculative_args.get("use_heterogeneous_vocab"):
        return
    standalone = speculation.method == "draft_model"
    mapped = "set drafter.speculative_args.use_heterogeneous_vocab: true"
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
            f"that; {mapped}, or pad the drafter's embedding to {theirs} rows",
        )
    else:
        yield Fault(_MODEL, f"its vocabulary is padded to {sizes}; check its model card", "warning")


def _hidden_state_faults(target: Checkpoint, drafter: Checkpoint) -> Iterator[Fault]:
    cure = f"name the drafter that was trained for {target.name}"
    reads = drafter.number("target_hidden_size", "backbone_hidden_size", "hidden_size")
    gives = target.number("hidden_size")
    if reads and gives and reads != gives:
        yield Fault(
            _MODEL, f"it reads a hidden size of {reads}, but the target's is {gives}; {cure}"
        )

    layers = target.number("num_hidden_layers")
    # One spelling counts the embedding as layer 0, and the other does not.
    spellings = (
        (("target_layer_ids", "dspark_target_layer_ids"), 0),
        (("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids"), 1),
    )
    for keys, embedding in spellings:
        taps = drafter.get(*keys)
        deepest = max((n for n in taps if type(n) is int), default=0) if type(taps) is list else 0
        if layers and deepest >= layers + embedding:
            yield Fault(_MODEL, f"it reads target layer {deepest}, but there are {layers}; {cure}")
            return


def _block_faults(drafter: Checkpoint, speculation: Speculation) -> Iterator[Fault]:
    method, k = METHODS[speculation.method], speculation.max_k
    block = drafter.number("block_size", "dspark_block_size")
    largest = method.largest_k(block)
    if block is None or largest is None:
        return
    # A checkpoint can say itself whether its block's first slot drafts. Speculators' default is no.
    anchor_drafts = drafter.get("sample_from_anchor")
    if anchor_drafts is not None or "speculators_model_type" in drafter.config:
        largest = block if anchor_drafts else block - 1
    if "Qwen3OmniDSparkModel" in str(drafter.get("architectures")):
        if k != block:
            yield Fault(
                _K, f"is {k}, but vLLM runs this DSpark model only at its block; use {block}"
            )
    elif k > largest:
        yield Fault(
            _K,
            f"is {k}, but this {method.title} block of {block} was trained to draft {largest}; "
            f"use {largest} or less",
            "warning" if method.name == "dspark" else "error",
        )
