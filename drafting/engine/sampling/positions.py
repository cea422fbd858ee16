"""For the V1 runner: a batch with drafts, seen as one without, in which each position is a request.

All of vLLM's sampling parameters then work as they do without drafts, in the same order.
"""

import copy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from vllm.utils.torch_utils import PIN_MEMORY, async_tensor_h2d
from vllm.v1.sample.logits_processor import (
    BatchUpdate,
    LogitBiasLogitsProcessor,
    LogitsProcessors,
    MinPLogitsProcessor,
    MinTokensLogitsProcessor,
)

_PROCESSORS = {
    "min_tokens": MinTokensLogitsProcessor,
    "logit_bias": LogitBiasLogitsProcessor,
    "min_p": MinPLogitsProcessor,
}
_BY_REQUEST = ("temperature", "top_p", "top_k", "allowed_token_ids_mask", "prompt_token_ids")
_PENALTIES = ("frequency_penalties", "presence_penalties", "repetition_penalties")


class Position(NamedTuple):
    index: int  # type: ignore[assignment]
    """The request's place in the batch."""
    request: Any
    drafts: int
    """How many come before it."""

    @property
    def length(self) -> int:
        """Of the text before it."""
        return int(self.request.num_tokens + self.drafts)


def by_position(sampling: Any, positions: list[Position], device: Any, speculates: bool) -> Any:
    """vLLM's `SamplingMetadata`, with a row for each position. Only an engine that does not
    speculate has all of vLLM's logits processors, and may have the user's."""

    def spread(by_request: dict[int, Any] | None) -> dict[int, Any]:
        given = by_request or {}
        return {row: given[p.index] for row, p in enumerate(positions) if given.get(p.index)}

    own = sampling.logitsprocs
    names = _BY_REQUEST + _PENALTIES * (not sampling.no_penalties)
    tensors = {name: found for name in names if (found := getattr(sampling, name)) is not None}
    if tensors:
        rows = async_tensor_h2d([position.index for position in positions], device=device)
        tensors = {name: tensor[rows] for name, tensor in tensors.items()}
    outputs = (
        sampling.output_token_ids
        and [  # it is empty unless a request needs it
            sampling.output_token_ids[p.index] + sampling.spec_token_ids[p.index][: p.drafts]
            for p in positions
        ]
    )
    return replace(
        sampling,
        **tensors,
        output_token_ids=outputs,
        spec_token_ids=None,
        bad_words_token_ids=spread(sampling.bad_words_token_ids),
        logprob_token_ids=spread(sampling.logprob_token_ids),
        logitsprocs=_processors(own, positions, device) if speculates else own,
        thinking_budget_state_holder=_budgets(
            sampling.thinking_budget_state_holder, positions, outputs
        ),
    )


def _processors(own: Any, positions: list[Position], device: Any) -> Any:
    """New ones, in vLLM's order, for the parameters that some request has."""
    config = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=len(positions)))
    processors = []
    for name, kind in _PROCESSORS.items():
        added = [
            (row, request.sampling_params, None, range(len(request.output_token_ids) + drafts))
            for row, (_, request, drafts) in enumerate(positions)
            if getattr(request.sampling_params, name)
        ]
        if not added:
            continue
        if kind is MinTokensLogitsProcessor:  # making one would wait for a GPU
            (processor,) = map(copy.copy, own.all)
            processor.min_toks = {}
        else:
            processor = kind(config, device, PIN_MEMORY)
        processor.update_state(BatchUpdate(len(positions), [], added, []))
        processors.append(processor)
    return LogitsProcessors(processors)


def _budgets(holder: Any, positions: list[Position], outputs: list[list[int]]) -> Any:
    """A thinking budget is a state that moves on with each token. A request keeps the states of
    all its positions, and the next step takes up the one that the text has reached. vLLM keeps
    them by place in the batch, where a finished request's may pass to another."""
    if not holder or not holder.has_tracked_requests():
        return None
    ahead, spread = copy.copy(holder), copy.copy(holder)
    ahead.in_spec_mode = spread.in_spec_mode = False
    spread._state, spread._mask_capacity = {}, len(positions)
    for row, position in enumerate(positions):
        request = position.request
        if (budget := request.sampling_params.thinking_token_budget) is None:
            continue
        kept = vars(request).setdefault("paceline_budgets", {})
        state = kept.get(position.length) or holder._init_state_entry(
            request.prompt_token_ids, budget
        )
        if not position.drafts:
            kept.clear()
        spread._state[row], ahead._state = dict(state), {0: dict(state)}
        ahead.update_state([outputs[row]], None)
        kept |= {position.length: state, position.length + 1: ahead._state[0]}
    return spread
