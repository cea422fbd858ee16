"""vLLM's LoRA layers know the adapter of each token in the target's step. Given other tokens they
use the wrong adapters, and on a CPU they end the engine."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.lora.layers.base import BaseLayerWithLoRA

from drafting.engine.patches.apply import Patch, override


def _only_with_an_adapter(vllm_expand: Any) -> Any:
    """On a CPU, a token without one has index -1, and so would get the last that was loaded."""

    def expand(inputs: Any, weights: Any, out: Any, slots: Any, *args: Any, **kwargs: Any) -> None:
        vllm_expand(inputs.masked_fill(slots[:, None] < 0, 0), weights, out, slots, *args, **kwargs)

    return expand


_OPS, _CPU = "vllm.lora.ops.torch_ops.lora_ops", "vllm.lora.punica_wrapper.punica_cpu"
LAYERS = Patch(f"{_OPS}:bgmv_expand_slice", ("0.32.0",), _only_with_an_adapter)
EMBEDDING = Patch(f"{_OPS}:bgmv_expand", ("0.32.0",), _only_with_an_adapter)
HEAD = Patch(f"{_CPU}:bgmv_expand", ("0.32.0",), _only_with_an_adapter)


def draft_without_adapters(drafter: Any) -> None:
    """A drafter's model may share the target's embedding and head."""
    for module in list(drafter.modules()):
        for name, child in module.named_children():
            if isinstance(child, BaseLayerWithLoRA):
                setattr(module, name, child.base_layer)


def map_adapters_to_logits(runner: Any, on_v1: bool) -> None:
    """The head is told of one row for each request. It also gets the rows of a prompt, for
    `prompt_logprobs` and `echo`, and on the V2 runner those of drafts."""
    activate, step = runner._set_active_loras, SimpleNamespace(rows=None)

    def note_and_activate(by_row: Any, by_token: Any, loaded: Any, *args: Any) -> None:
        rows, step.rows, step.by_token, step.loaded = step.rows, None, by_token, loaded
        activate(
            by_row if rows is None else tuple(np.repeat(by_row, rows)), by_token, loaded, *args
        )

    def prompt_logits(compute_logits: Any, hidden_states: Any, part: Any) -> Any:
        first = (part.storage_offset() - hidden_states.storage_offset()) // part.stride(0)
        adapters = step.by_token[first : first + len(part)]  # `part` is a slice of the step's
        activate(adapters, adapters, step.loaded)
        return compute_logits(part)

    def scoring_on_v1(score: Any, hidden_states: Any, *args: Any) -> Any:
        model = runner.model
        undo = override(model, "compute_logits", lambda f: partial(prompt_logits, f, hidden_states))
        try:
            return score(hidden_states, *args)
        finally:
            undo()

    def scoring_on_v2(score: Any, compute_logits: Any, hidden_states: Any, *args: Any) -> Any:
        return score(partial(prompt_logits, compute_logits, hidden_states), hidden_states, *args)

    def counting_rows(prepare: Any, *args: Any, **kwargs: Any) -> Any:
        batch = prepare(*args, **kwargs)
        step.rows = np.diff(batch.cu_num_logits_np)
        return batch

    override(runner, "_set_active_loras", lambda _: note_and_activate)
    if on_v1:
        override(runner, "_get_prompt_logprobs_dict", lambda f: partial(scoring_on_v1, f))
        return
    override(runner, "prepare_inputs", lambda f: partial(counting_rows, f))
    if scorer := runner.prompt_logprobs_worker:  # only the last stage has one
        for name in ("compute_prompt_logprobs", "compute_prompt_token_id_logprobs"):
            override(scorer, name, lambda f: partial(scoring_on_v2, f))
