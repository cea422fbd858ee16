"""Has a V2 runner reject the padding of `scheduling/padding.py`, without waiting for the device."""

from functools import partial
from typing import Any

import numpy as np
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from drafting.engine.patches.apply import override
from drafting.sources import NO_TOKEN
from drafting.step import MAX_K


def reject_padding(runner: Any) -> None:
    """The target embeds whatever token lies there. Verification sees `NO_TOKEN`, at which it takes
    the target's own sample and stops, as at the end of a draft."""
    real: dict[str, int] = {}

    def execute_model(own: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal real
        real = getattr(scheduled, "paceline_real", {})  # vLLM's warm-up has none
        return own(scheduled, *args, **kwargs)

    def sample(own: Any, *args: Any, **kwargs: Any) -> Any:
        if not real:
            return own(*args, **kwargs)
        lengths = np.full(runner.max_num_reqs, MAX_K, np.int32)
        lengths[[runner.req_states.req_id_to_index[name] for name in real]] = [*real.values()]
        cut = partial(_cut, async_tensor_h2d(lengths, device=runner.device))
        undo = override(rejection_sampler, "gather_draft_sampled", lambda own: partial(cut, own))
        try:
            return own(*args, **kwargs)
        finally:
            undo()

    override(runner, "execute_model", lambda own: partial(execute_model, own))
    override(runner, "sample", lambda own: partial(sample, own))


def _cut(lengths: Any, gather: Any, *args: Any) -> tuple[Any, Any]:
    tokens, positions = gather(*args)
    slots, places = args[3:5]  # of each row. A request's first draft is in place 1
    return tokens.masked_fill(places > lengths[slots], NO_TOKEN), positions
