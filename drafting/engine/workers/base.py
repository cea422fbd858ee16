"""Makes vLLM's workers verify drafts that the scheduler got from elsewhere.

vLLM is configured for n-gram drafting, which loads no model, and its lookup is switched off.
"""

from typing import Any

import torch
from vllm.v1.worker.gpu_worker import Worker

from drafting.engine.options import OUTSIDE_DRAFTS
from drafting.engine.patches.min_tokens import mend_min_tokens


class OutsideDraftWorker(Worker):
    _outside = False

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        mend_min_tokens()
        super().load_model(*args, **kwargs)
        self._outside = bool(self.vllm_config.additional_config.get(OUTSIDE_DRAFTS))
        if not self._outside:
            return
        if speculator := getattr(self.model_runner, "speculator", None):
            blank = speculator.drafts
            speculator.propose = lambda input_batch, *_, **__: blank[: input_batch.num_reqs].zero_()
        elif drafter := getattr(self.model_runner, "drafter", None):
            drafter.propose = lambda _k, sampled, *_, **__: [[] for _ in sampled]

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._outside and self.use_v2_model_runner:
            self._copy_drafts(scheduler_output.scheduled_spec_decode_tokens)
        return super().execute_model(scheduler_output)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _copy_drafts(self, drafts: dict[str, list[int]]) -> None:
        """V1 takes drafts from the scheduler. V2 takes only their lengths."""
        states = self.model_runner.req_states
        width = states.draft_tokens.shape[1]
        rows = [
            [states.req_id_to_index[name], *tokens, *[0] * (width - len(tokens))]
            for name, tokens in drafts.items()
            if name in states.req_id_to_index
        ]
        if rows:
            table = torch.tensor(rows).to(states.draft_tokens.device, non_blocking=True)
            states.draft_tokens[table[:, 0]] = table[:, 1:].to(states.draft_tokens.dtype)
