"""From vLLM's options of speculation to a config's `drafter`."""

from typing import Any

from drafting.checks.checkpoint import Checkpoint, UnreachableError, read_checkpoint, read_config
from drafting.checks.lengths import MTP_LAYERS
from drafting.engine.support.command_line import option_name, refuse_quoted_variable
from drafting.engine.support.flags import method_by_name
from drafting.errors import PacelineError

_OWN_FLAGS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
_SAME_METHOD = {"[ngram]": "ngram", "ngram_gpu": "ngram"}
_SPECULATORS = {"peagle": "eagle3", "dflash2": "dflash", "dspine": "dflash"}


def take_drafter(options: dict[str, Any], notes: list[str]) -> dict[str, Any] | None:
    """Remove the options of speculation. If the model is itself a drafter, replace it."""
    given = options.pop("speculative_config", None) or {}
    if not isinstance(given, dict):
        refuse_quoted_variable(str(given))
        raise PacelineError("--speculative-config is not a JSON object; check its quotes")
    given = {option_name(key): value for key, value in given.items() if value is not None}
    given |= {name: options.pop(key) for key, name in _OWN_FLAGS.items() if key in options}
    for value in given.values():
        refuse_quoted_variable(str(value))
    served = None
    if given.get("model", options["model"]) == options["model"]:
        served = checkpoint_of(options["model"], options.get("revision"))
        given = _with_speculator(served, options, given, notes)
    if given.pop("num_speculative_tokens_per_batch_size", None):
        notes.append("num_speculative_tokens_per_batch_size is left out, since the tuner sets K")
    if not given:
        return None

    model, written = given.pop("model", None), given.pop("method", None)
    if not model and not written:
        raise PacelineError(
            f"{', '.join(given)} is given without a drafter; name its `method` or `model` in "
            "--speculative-config, or remove it"
        )
    if not written and model == options["model"] and (not served or served.number(*MTP_LAYERS)):
        model, written = None, "mtp"  # as vLLM reads it, and no second copy of the target
    method = str(written or _method_of(str(model), given.get("revision")))
    method = "mtp" if method.endswith("_mtp") else _SAME_METHOD.get(method, method)
    k = given.pop("num_speculative_tokens", None)
    if method == "suffix":
        notes.append("suffix decoding became `lookup`, which also copies from past answers")
        notes += (f"{key} is left out, since `lookup` tunes itself" for key in given)
        method, given = "lookup", {}
    elif method == "dspark":  # without a model, vLLM takes the drafter from the target's checkpoint
        model = model or options["model"]
    drafter = {
        "method": method,
        "model": None if method in ("ngram", "lookup") else model,
        "num_speculative_tokens": int(k) if isinstance(k, str) and k.isdecimal() else k,
        "speculative_args": given or None,
    }
    return {key: value for key, value in drafter.items() if value is not None}


def checkpoint_of(model: str, revision: Any, whole: bool = False) -> Checkpoint | None:
    """None if it cannot be read from here. `paceline check` tells why."""
    try:
        return (read_checkpoint if whole else read_config)(model, revision and str(revision))
    except (UnreachableError, PacelineError, OSError):
        return None


def _method_of(model: str, revision: Any) -> str:
    by_name = method_by_name(model)
    checkpoint = None if by_name == "ngram" else checkpoint_of(model, revision, whole=True)
    return checkpoint.method if checkpoint and checkpoint.method != "draft_model" else by_name


def _with_speculator(
    checkpoint: Checkpoint | None, options: dict[str, Any], given: dict[str, Any], notes: list[str]
) -> dict[str, Any]:
    """vLLM serves a speculators checkpoint as the drafter of the verifier that it names."""
    model = options["model"]
    if not checkpoint:
        if "speculator" in model.lower().rstrip("/").rpartition("/")[2]:
            raise PacelineError(
                f"{model} is named as a speculators checkpoint, and its config.json, which names "
                "the target, cannot be read from here; serve that target, and give it as the "
                "`model` of --speculative-config"
            )
        if "method" not in given:
            notes.append(
                f"{model} cannot be read from here, and is taken for the target. If it is a "
                "speculators checkpoint, make it the drafter of its verifier"
            )
        return given
    match checkpoint.config:
        case {
            "speculators_model_type": str(kind),
            "speculators_config": {
                "verifier": {"name_or_path": str(verifier)},
                "proposal_methods": [{"speculative_tokens": k}, *_],
            },
        }:
            notes.append(f"{model} is a drafter; its verifier {verifier} is the target, as in vLLM")
            options["model"] = verifier
            options.setdefault("served_model_name", model)  # the name that clients use
            options.pop("tokenizer", None)
            own = {"num_speculative_tokens": k, "revision": options.pop("revision", None)}
            own["parallel_drafting"] = kind == "peagle"
            own = {key: value for key, value in own.items() if value}
            return own | given | {"method": _SPECULATORS.get(kind, kind), "model": model}
        case {"speculators_config": dict()}:
            raise PacelineError(
                f"{model} is a speculators checkpoint that does not name its verifier and K; "
                "serve its target, and give it as the `model` of --speculative-config"
            )
    return given
