"""Which values of K a drafter's checkpoint allows."""

from collections.abc import Iterator

from drafting.checks.checkpoint import Checkpoint
from drafting.errors import Fault
from drafting.methods import METHODS, Method
from drafting.spec import Speculation

MTP_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_K = "drafter.num_speculative_tokens"


def _mtp_modules(model: Checkpoint) -> int:
    """Those that vLLM runs. Of MiMo-V2's, that is only the first."""
    return 1 if "MiMoV2" in str(model.get("architectures")) else model.number(*MTP_LAYERS) or 1


def _block(model: Checkpoint) -> int | None:
    return model.number("block_size", "dspark_block_size")


def _trained_k(method: Method, model: Checkpoint) -> int | None:
    block = _block(model)
    largest = method.largest_k(block)
    if block is None or largest is None:
        return None
    # A checkpoint can say itself whether its block's first slot drafts. Speculators' default is no.
    anchor_drafts = model.get("sample_from_anchor")
    if anchor_drafts is not None or "speculators_model_type" in model.config:
        return block if anchor_drafts else block - 1
    return largest


def _drafts_only_whole_blocks(model: Checkpoint) -> bool:
    return "Qwen3OmniDSparkModel" in str(model.get("architectures"))


def fitting_k(method: Method, model: Checkpoint, k: int) -> int:
    """`k`, or the nearest to it that is no error. For MTP that is the next above it, so that every
    length which `k` allows stays on offer."""
    if method.name == "mtp":
        modules = _mtp_modules(model)
        return k if k <= modules else k + -k % modules
    if method.name == "dspark":
        return (_drafts_only_whole_blocks(model) and _block(model)) or k
    return min(k, _trained_k(method, model) or k)


def length_faults(model: Checkpoint, speculation: Speculation) -> Iterator[Fault]:
    method, k = METHODS[speculation.method], speculation.max_k
    fitting, trained = fitting_k(method, model, k), _trained_k(method, model)
    listed = speculation.lengths != method.default_lengths(k)

    def also(largest: int) -> str:
        return ", in autotune.lengths too" * (listed and speculation.lengths[-1] > largest)

    if method.name == "mtp" and fitting != k:
        modules = _mtp_modules(model)
        yield Fault(_K, f"is {k}, which is no multiple of the {modules} MTP modules; use {fitting}")
    elif _drafts_only_whole_blocks(model):
        if fitting != k:
            problem = f"is {k}, but vLLM runs this DSpark model only at its block"
            yield Fault(_K, f"{problem}; use {fitting}{also(fitting)}")
    elif trained and k > trained:
        yield Fault(
            _K,
            f"is {k}, but this {method.title} block of {_block(model)} was trained to draft "
            f"{trained}; use {trained} or less{also(trained)}",
            "warning" if method.name == "dspark" else "error",
        )
