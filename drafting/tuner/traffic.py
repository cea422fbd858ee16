"""What is being served lately: batch sizes, contexts, and prompt tokens for each token made."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from drafting.plan import BATCH_GRID, band_of
from drafting.step import Step
from drafting.tuner.kalman import Array

_PROMPT_MEMORY_STEPS = 300


class Traffic:
    def __init__(self) -> None:
        self.batch = 1
        self.batches = np.array(BATCH_GRID, dtype=float)
        """The latest size seen in each band."""
        self.context = 0.0
        """Tokens in the cache for each request."""
        self._sums = np.zeros(5)

    def observe(self, steps: Sequence[Step], tokens_made: int) -> None:
        decoding = [step for step in steps if len(step.accepted)]
        for step in decoding:
            self.batch = len(step.accepted)
            self.batches[band_of(self.batch)] = self.batch
        if decoding:
            # Of a few steps, the last tell best. Many are a fleet's, and the last one replica's.
            sample = decoding[-1 - len(decoding) // 2 :] if len(decoding) > 50 else decoding[-3:]
            self.context = fmean([step.context_tokens / len(step.accepted) for step in sample])
        self._sums *= math.exp(-len(steps) / _PROMPT_MEMORY_STEPS)
        self._sums += (
            len(steps),
            sum(step.prefill_tokens > 0 for step in steps),
            sum(step.prefill_tokens for step in steps),
            sum(step.late_prefill_tokens for step in steps),
            tokens_made,
        )

    def prompts_for(self, made: Array) -> tuple[Array, Array, Array]:
        """The prompt tokens that steps bring on average when each makes `made` tokens, the same for
        late ones, and the prompt tokens in a step that has any."""
        steps, with_prompts, prompts, late, tokens = self._sums.tolist()
        if prompts < 1 or not with_prompts:
            return 0 * made, 0 * made, made
        # Answers lag behind their prompts, so at first there seem to be far too few.
        tokens = max(tokens, prompts / 1000, 32 * self.batch)
        # More prompts make steps fuller on a full server, and on a quiet one just more frequent.
        at_once = prompts / with_prompts * (made * steps / tokens) ** (with_prompts / steps)
        return made * prompts / tokens, made * late / tokens, at_once
