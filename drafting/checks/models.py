"""Checks that catch a bad target or drafter before it costs GPU time."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from drafting.checks.checkpoint import Checkpoint, UnreachableError, read_checkpoint, read_config
from drafting.checks.context import position_faults, served_context
from drafting.checks.origin import head_as_target
from drafting.checks.pairing import (
    method_fault,
    mismatch_faults,
    native_mtp_faults,
    offers_method,
    pairing_faults,
)
from drafting.checks.sizing import Hardware, sizing_faults
from drafting.engine.drafter.memory import share_faults
from drafting.engine.graphs.census import all_reduce_faults, graph_faults
from drafting.engine.options import hf_overrides
from drafting.engine.support.backends import rocm_backend_faults
from drafting.engine.support.conflicts import conflict_faults
from drafting.engine.support.limits import hybrid_faults, speculation_faults
from drafting.engine.support.pipeline import staged_model_faults
from drafting.errors import Fault, PacelineError
from drafting.methods import METHODS
from drafting.spec import DrafterSpec, EngineSpec

__all__ = ["Hardware", "Models", "model_faults", "read_models", "setting_faults"]

_NEEDS_FILES = {
    "target.model": "its architecture, context and head counts, and whether it fits in memory",
    "drafter": "tokenizers, hidden size, target layers, the checkpoint's method, MTP weights, "
    "block size and context length",
}
_GIB = 1 << 30


@dataclass(frozen=True)
class Models:
    """An engine's checkpoints, as far as they could be read."""

    target: Checkpoint | None
    drafter: Checkpoint | None
    verifier: Checkpoint | None
    """The target that the drafter names as its own."""
    faults: list[Fault]
    context: int | None = None
    """The target's, if vLLM has been asked."""


def setting_faults(spec: EngineSpec, hardware: Hardware) -> Iterator[Fault]:
    """What shows without any model's files."""
    if hardware.rocm:
        yield from rocm_backend_faults(spec)
    yield from speculation_faults(spec)
    yield from conflict_faults(spec)
    yield from graph_faults(spec)


def read_models(spec: EngineSpec, separate: DrafterSpec | None) -> Models:
    faults: list[Fault] = []

    def read(key: str, name: str, revision: Any) -> Checkpoint | None:
        try:
            return read_checkpoint(name, str(revision) if revision else None)
        except PacelineError as error:
            faults.append(Fault(key, str(error)))
        except UnreachableError as error:
            faults.append(Fault(key, f"its files were not checked: {error}", "skipped"))
        return None

    target = read("target.model", spec.model, spec.engine_args.get("revision"))
    if target and (fault := head_as_target(target)):
        return Models(None, None, None, [fault])
    drafter = verifier = None
    drafting = spec.speculation
    if drafting and drafting.model and METHODS[drafting.method].model != "none":
        own_args = separate.engine_args if separate else drafting.speculative_args
        drafter = read("drafter.model", drafting.model, own_args.get("revision"))
    if target and drafter and (name := drafter.verifier.get("name_or_path")):
        with suppress(PacelineError, UnreachableError):  # it may be a folder of the trainer's
            verifier = target if name == spec.model else read_config(str(name))
    return Models(target, drafter, verifier, faults)


def model_faults(
    spec: EngineSpec,
    hardware: Hardware,
    offline: bool,
    separate: DrafterSpec | None,
    models: Models | None = None,
) -> list[Fault]:
    """What shows in the models' configs, tokenizers and tensor headers."""
    drafting = spec.speculation
    if offline:
        has_weights = drafting and drafting.method not in ("ngram", "lookup")
        keys = ["target.model", *(["drafter"] if has_weights else [])]
        skipped = (Fault(k, f"offline, so not checked: {_NEEDS_FILES[k]}", "skipped") for k in keys)
        return [*skipped, *staged_model_faults(spec, None, None)]
    models = models or read_models(spec, separate)
    faults, stored, drafter = list(models.faults), models.target, models.drafter
    target = stored and stored.overridden(hf_overrides(spec.engine_args))
    context = models.context or (served_context(spec, target) if target else 0)
    if drafting and drafter and (fault := method_fault(drafting, drafter, target, models.verifier)):
        faults.append(fault)
        if stored and offers_method(fault):  # or that cure would lead to the next refusal
            apart = drafting.separate and METHODS[drafter.method].can_be_separate
            cured = replace(drafting, method=drafter.method, separate=apart)
            found = position_faults(replace(spec, speculation=cured), stored, drafter, context)
            faults += (each for each in found if each.level == "error")
        drafter = None
    if separate and drafter and hardware.drafter_memory_gib:
        faults += share_faults(separate, drafter, hardware.drafter_memory_gib * _GIB)
    if not stored or not target:
        return [*faults, *staged_model_faults(spec, None, drafter)]

    faults += sizing_faults(spec, hardware, target, None if separate else drafter, context)
    faults += staged_model_faults(spec, target, drafter)
    faults += all_reduce_faults(spec, target, drafter)
    faults += hybrid_faults(spec, target)
    own = drafter if drafting and drafting.model else stored  # vLLM overrides only the target
    if drafting and drafting.method == "mtp" and own and (own is stored or own.method != "mtp"):
        faults += native_mtp_faults(own, drafting)
        if own.name != stored.name:
            faults += mismatch_faults(drafting, target, own, None, False)
    elif drafting and drafter:
        faults += pairing_faults(spec, drafting, target, drafter, models.verifier)
        faults += position_faults(spec, stored, drafter, context)
    return faults
