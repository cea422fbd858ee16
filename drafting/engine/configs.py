"""Builds vLLM's configs of a target, its ranks and its drafter, which takes no weights."""

import argparse
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext

from drafting.engine.cpu.preload import INSPECT_MODELS_HERE
from drafting.engine.patches.apply import Patch, override
from drafting.engine.support.refusals import NO_DSPARK, NO_HIDDEN_STATES, NO_MTP
from drafting.engine.versions import SUPPORTED
from drafting.spec import DEFAULT_TOKENS_A_STEP

_SERVER = UsageContext.OPENAI_API_SERVER


def _on_a_gpu(batch_defaults: Any) -> Any:
    """The CPU's default for the tokens of a step is too small for a GPU's batches."""
    return lambda world_size: ({_SERVER: DEFAULT_TOKENS_A_STEP}, batch_defaults(world_size)[1])


# Putting the parts together would fit them to this machine's platform, and not the replica's.
PARTS_ONLY = Patch("vllm.engine.arg_utils:VllmConfig", SUPPORTED, lambda _: SimpleNamespace)
NO_RETRIES = Patch(
    "vllm.transformers_utils.config:with_retry", SUPPORTED, lambda _: lambda call, *_, **__: call()
)
# It would load the tokenizer and the processors, only to choose among attention backends.
NO_PROCESSORS = Patch(
    "vllm.config.model:ModelConfig._supports_multimodal_for_mm_prefix",
    SUPPORTED,
    lambda _: lambda _: True,
)


def build_configs(args: argparse.Namespace, on_gpu: bool) -> int:
    """The target's context. Raises what vLLM raises, also what it would only as the models load."""
    engine_args = EngineArgs.from_cli_args(args)
    if on_gpu:
        override(engine_args, "get_batch_defaults", _on_a_gpu)
    with ExitStack() as stack:
        for patch in (INSPECT_MODELS_HERE, PARTS_ONLY, NO_RETRIES, NO_PROCESSORS):
            stack.enter_context(patch.applied())
        parts: Any = engine_args.create_engine_config(_SERVER)
        target, speculative = parts.model_config, parts.speculative_config
        model_class = target.registry.resolve_model_cls(target.architectures, target)[0]
        # Such a model has a class for each platform, and this is not the replica's.
        is_foreign = on_gpu and model_class.__module__.startswith("vllm.models.")
        try:
            target.verify_with_parallel_config(parts.parallel_config)
        except NotImplementedError:
            if not is_foreign:
                raise
    if speculative:
        _verify_together(parts)
    method, kind = speculative and speculative.method, target.architectures[0]
    if method == "dspark" and _is_mistaken_for_deepseeks(speculative):
        raise ValueError(NO_DSPARK)
    if method == "mtp" and speculative.draft_model_config.architectures == target.architectures:
        raise ValueError(f"{NO_MTP}: {kind}")
    gives_layers = is_foreign or getattr(model_class, "supports_eagle3", False)
    if method in ("eagle3", "dflash", "dspark") and not gives_layers and _reads_layers(speculative):
        raise ValueError(f"{NO_HIDDEN_STATES}: {kind}")
    return int(target.max_model_len)


def _verify_together(parts: Any) -> None:
    """Those of the whole config's rules for speculation that do not ask about the platform."""
    whole = object.__new__(VllmConfig)
    vars(whole).update(vars(parts))
    whole._check_supports_watermarking()
    whole._set_max_num_scheduled_tokens()


def _is_mistaken_for_deepseeks(speculative: Any) -> bool:
    """vLLM takes any DSpark checkpoint that it does not know for DeepSeek V4's."""
    draft, target = speculative.draft_model_config, speculative.target_model_config
    families = type(draft.hf_config).model_type + target.hf_config.model_type
    return "DSparkDraftModel" in draft.architectures and "deepseek" not in families


def _reads_layers(speculative: Any) -> bool:
    """A few heads read only the last hidden state."""
    config = speculative.draft_model_config.hf_config
    sections = (getattr(config, name, None) or {} for name in ("eagle_config", "dflash_config"))
    return all(section.get("use_aux_hidden_state", True) for section in sections)
