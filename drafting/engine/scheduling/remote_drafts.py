"""The scheduler of a target whose drafts come from separate drafters."""

import time
from collections.abc import Sequence
from typing import Any

from drafting.engine.scheduling.canned import is_tuned
from drafting.engine.scheduling.host_drafts import HostScheduler
from drafting.engine.scheduling.sourced import costing_only_speed
from drafting.plan import Plan
from drafting.remote.client import RemoteDrafts
from drafting.remote.protocol import Endpoint
from drafting.sources.chooser import Round
from drafting.step import Step


class SeparateScheduler(HostScheduler):
    fixed_k_wait_seconds = 0.1
    """Whoever fixes K wants drafts, even from a drafter that is not worth the target's wait."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.remote = RemoteDrafts(self.vllm_config.model_config.get_vocab_size())
        self._begun: tuple[list[str], Round] | None = None
        self._passes, self._waited = 0, 0.0

    def exchange(self, plan: Plan | None, drafters: Sequence[Endpoint] = ()) -> list[Step]:
        steps = super().exchange(plan)
        self._set_wait()
        self.remote.connect(drafters)
        return steps

    def _set_wait(self) -> None:
        self.remote.wait_at_least(0 if is_tuned(self.recorder.plan) else self.fixed_k_wait_seconds)

    def drafter_work(self) -> tuple[int, float | None]:
        return self._passes, self._waited

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        drafts, begun, self._begun = {}, self._begun, None
        with costing_only_speed("collect drafts"):
            self._set_wait()  # canned requests have a plan of their own
            self.remote.release(self.finished_req_ids | self.reset_preempted_req_ids)
            began, stalls = time.perf_counter(), self.remote.stalls
            drafts = self.remote.collect()
            self._waited = time.perf_counter() - began
            self.recorder.waited_for_drafters(self._waited, self.remote.stalls - stalls)
            if begun and begun[1].passes:
                self.recorder.wanted_drafts(self.remote.delivery(drafts), self.remote.borrowed)
        with costing_only_speed("choose drafts"):
            if begun:
                self.hand_over(*begun, drafts, self.remote.confidences)
            if drafts:
                self._passes = max(map(len, drafts.values()))
        output = super().schedule(*args, **kwargs)
        with costing_only_speed("pass prompts to its drafters"):
            self.remote.release(output.preempted_req_ids or ())
            names = [request.req_id for request in output.scheduled_new_reqs]
            self.remote.prime(self.k, {name: self.requests[name].all_token_ids for name in names})
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if scheduler_output.total_num_scheduled_tokens:
            with costing_only_speed("ask for drafts"):
                self._ask(self.decoding(scheduler_output))
        return outputs

    def _ask(self, names: list[str]) -> None:
        begun = self.chooser.begin(self.lookup.batch(names), self.k, self.recorder.plan, True)
        self._begun = (names, begun) if names else None
        texts, stop = {n: self.requests[n].all_token_ids for n in names}, self.chooser.stop(begun)
        asked = self.remote.ask(begun.passes, texts, stop.least_chance if stop else 0.0)
        self._passes, self.asked = begun.passes * asked, set(names) if asked else ()
        if not asked and (begun.passes or not names):
            self.recorder.drafted_nothing()
