"""The scheduler of a target whose drafts come from separate drafters."""

import time
from collections.abc import Sequence
from typing import Any

from vllm.logger import init_logger
from vllm.v1.outputs import DraftTokenIds

from drafting.engine.scheduling.scheduler import PacedScheduler
from drafting.plan import Plan
from drafting.remote.client import RemoteDrafts
from drafting.remote.protocol import Endpoint
from drafting.step import Step

logger = init_logger("vllm.paceline")

# Whoever fixes K wants drafts, even where the target is so quick that they are not worth a wait.
_FIXED_K_WAIT_SECONDS = 0.1


class SeparateScheduler(PacedScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.remote = RemoteDrafts(self.vllm_config.model_config.get_vocab_size())

    def exchange(self, plan: Plan | None, drafters: Sequence[Endpoint] = ()) -> list[Step]:
        if plan:
            tuned = any(band.probes for band in plan.bands)
            self.remote.wait_at_least(0 if tuned else _FIXED_K_WAIT_SECONDS)
        self.remote.connect(drafters)
        return super().exchange(plan)

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        """The workers' own drafts are placeholders."""

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self.remote.release(self.finished_req_ids | self.reset_preempted_req_ids)
            began, stalls = time.perf_counter(), self.remote.stalls
            drafts = self.remote.collect()
            stalls = self.remote.stalls - stalls
            self.recorder.waited_for_drafters(time.perf_counter() - began, stalls)
        except Exception:
            logger.exception("Paceline could not collect drafts")
            drafts = {}
        if drafts:  # vLLM cuts each where a grammar forbids it
            super().update_draft_token_ids(DraftTokenIds(list(drafts), list(drafts.values())))
        output = super().schedule(*args, **kwargs)
        try:
            self.remote.release(output.preempted_req_ids or ())
            names = [request.req_id for request in output.scheduled_new_reqs]
            prompts = {name: self.requests[name].all_token_ids for name in names}
            self.remote.prime(output.num_spec_tokens_to_schedule, prompts)
        except Exception:
            logger.exception("Paceline could not pass prompts to its drafters")
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if not scheduler_output.total_num_scheduled_tokens:
            return outputs
        try:
            requests = map(self.requests.get, scheduler_output.num_scheduled_tokens)
            committed = {
                request.request_id: request.all_token_ids
                for request in requests
                if request and not request.is_prefill_chunk and not request.is_finished()
            }
            if not self.remote.ask(scheduler_output.num_spec_tokens_to_schedule, committed):
                self.recorder.drafted_nothing()
        except Exception:
            logger.exception("Paceline could not ask for drafts")
        return outputs
