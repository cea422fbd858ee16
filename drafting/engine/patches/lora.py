"""vLLM's LoRA layers know the adapter of each token in the target's step. Given other tokens they
use the wrong adapters, and on a CPU they end the engine."""

from typing import Any

import numpy as np
from vllm.lora.layers.base import BaseLayerWithLoRA

from drafting.engine.patches.apply import Patch, override
from drafting.engine.versions import SUPPORTED


def _only_with_an_adapter(vllm_expand: Any) -> Any:
    """On a CPU, a token without one has index -1, and so would get the last that was loaded."""

    def expand(inputs: Any, weights: Any, out: Any, slots: Any, *args: Any, **kwargs: Any) -> None:
        vllm_expand(inputs.masked_fill(slots[:, None] < 0, 0), weights, out, slots, *args, **kwargs)

    return expand


_OPS, _CPU = "vllm.lora.ops.torch_ops.lora_ops", "vllm.lora.punica_wrapper.punica_cpu"
LAYERS = Patch(f"{_OPS}:bgmv_expand_slice", SUPPORTED, _only_with_an_adapter)
EMBEDDING = Patch(f"{_OPS}:bgmv_expand", SUPPORTED, _only_with_an_adapter)
HEAD = Patch(f"{_CPU}:bgmv_expand", SUPPORTED, _only_with_an_adapter)


def draft_without_adapters(drafter: Any) -> None:
    """A drafter's model may share the target's embedding and head."""
    for module in list(drafter.modules()):
        for name, child in module.named_children():
            if isinstance(child, BaseLayerWithLoRA):
                setattr(module, name, child.base_layer)


def score_prompts_with_adapters(runner: Any) -> None:
    """For `prompt_logprobs` and `echo`, the V1 runner passes each prompt through the head."""
    vllm_score = runner._get_prompt_logprobs_dict

    def score(hidden_states: Any, scheduled: Any) -> Any:
        batch, compute_logits = runner.input_batch, runner.model.compute_logits

        def prompt_logits(part: Any) -> Any:  # a slice of the step's hidden states
            first = (part.storage_offset() - hidden_states.storage_offset()) // part.stride(0)
            index = np.searchsorted(runner.query_start_loc.np[: batch.num_reqs], first)
            adapters = (batch.request_lora_mapping[index],) * len(part)
            loaded = set(batch.lora_id_to_lora_request.values())
            runner._set_active_loras(adapters, adapters, loaded)
            return compute_logits(part)

        undo = override(runner.model, "compute_logits", lambda _: prompt_logits)
        try:
            return vllm_score(hidden_states, scheduled)
        finally:
            undo()

    override(runner, "_get_prompt_logprobs_dict", lambda _: score)
