"""On the V2 runner, whose noise is already keyed by seed and position.

Only a batch with a seeded, sampled request leaves vLLM's own kernels: no other could tell.
"""

from typing import Any

import numpy as np
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from drafting.engine.patches.apply import Patch, override
from drafting.engine.sampling.matching import keep_while, position_table
from drafting.engine.versions import SUPPORTED
from drafting.sources import NO_TOKEN


def sample_and_match(
    logits: Any,  # [row, vocabulary], processed
    _draft_logits: Any,
    inputs: Any,  # [row]: a request's last token, and then its drafts
    bounds: Any,  # [request + 1]
    positions: Any,
    _slots: Any,
    slots_by_row: Any,
    _local_positions: Any,
    temperatures: Any,
    seeds: Any,
    longest_draft: int,
    *_: Any,
    use_fp64: bool,
    **__: Any,
) -> tuple[Any, Any]:
    """Stands in for `rejection_sample`: each request's tokens, and how many they are."""
    noise = slots_by_row, temperatures, seeds, positions
    samples = gumbel_sample(
        logits, *noise, apply_temperature=False, is_drafting=False, use_fp64=use_fp64
    )
    table = position_table(bounds[1:], longest_draft + 1)
    samples = samples[table]
    tokens = keep_while(samples[:, :-1] == inputs[table[:, 1:]], samples, table)
    return tokens, (tokens != NO_TOKEN).sum(dim=1, dtype=bounds.dtype)


def _matching_for_seeds(vllm_verify: Any) -> Any:
    def verify(self: Any, *args: Any) -> Any:
        states, slots = self.sampler.sampling_states, args[6]
        seeded = np.any(states.seeds_set[slots] & (states.temperature.np[slots] != 0))
        # These two draw their tokens in another way.
        special = self.watermark_key is not None or self.synthetic_conditional_rates is not None
        if special or not seeded:
            return vllm_verify(self, *args)
        undo = override(rejection_sampler, "rejection_sample", lambda _: sample_and_match)
        try:
            return vllm_verify(self, *args)
        finally:
            undo()

    return verify


SEEDED_VERIFICATION = Patch(
    f"{rejection_sampler.__name__}:RejectionSampler._verify", SUPPORTED, _matching_for_seeds
)
