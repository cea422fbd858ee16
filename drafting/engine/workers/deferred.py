"""Holds back the drafter of vLLM's V1 runner until the scheduler has looked up the new tokens, and
stops it when it is unsure."""

from typing import Any

import numpy as np
import torch

from drafting.engine.patches.apply import override
from drafting.sources.choice import Stop

Drafted = tuple[int, dict[str, list[int]], dict[str, list[float]]]
"""The passes made, each request's tokens, and their confidences."""


class _UnsureError(Exception):
    """Leaves vLLM's loop of passes, after which it would only stack their tokens."""


class DeferredDrafter:
    def __init__(self, runner: Any) -> None:
        self._runner, drafter = runner, runner.drafter
        self._step: dict[str, Any] | None = None
        self._stop: Stop | None = None
        self._rows: list[int] = []
        self._logits: Any = None
        self._made: list[tuple[Any, Any]] = []
        self._propose, self._sample = drafter.propose, drafter._sample_draft_tokens
        self._compute_logits = drafter.model.compute_logits
        override(drafter, "propose", lambda _: self._hold)
        override(drafter, "_sample_draft_tokens", lambda _: self._sample_and_judge)
        override(drafter.model, "compute_logits", lambda _: self._keep_logits)

    def _hold(self, num_speculative_tokens: int, **step: Any) -> Any:
        self._step = step
        return torch.empty(step["common_attn_metadata"].num_reqs, 0, dtype=torch.int64)

    def _keep_logits(self, *args: Any, **kwargs: Any) -> Any:
        self._logits = self._compute_logits(*args, **kwargs)
        return self._logits

    def _sample_and_judge(self, *args: Any, **kwargs: Any) -> Any:
        self._logits = None
        tokens, _ = sampled = self._sample(*args, **kwargs)
        sure = torch.full(tokens.shape, torch.nan)  # some drafters find the best without logits
        if self._logits is not None:
            sure = self._logits.softmax(dim=-1, dtype=torch.float32).amax(dim=-1)
        batch = self._runner.input_batch.num_reqs
        made = tuple(values.view(batch, -1).numpy()[self._rows] for values in (tokens, sure))
        self._made.append((made[0], made[1]))
        if self._stop and self._stop.after(made[0][:, 0], made[1][:, 0]):
            raise _UnsureError
        return sampled

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def draft(self, names: list[str], passes: int, stop: Stop | None) -> Drafted:
        step, self._step = self._step, None
        self._made, self._stop = [], stop
        self._rows = [self._runner.input_batch.req_id_to_index[name] for name in names]
        try:
            if step:
                self._propose(passes, **step)
        except _UnsureError:
            pass
        if not self._made:
            return 0, {}, {}
        tokens, sure = (np.hstack(parts) for parts in zip(*self._made, strict=True))
        by_name = (dict(zip(names, table.tolist(), strict=True)) for table in (tokens, sure))
        return tokens.shape[1], next(by_name), next(by_name)
