"""Schedulers that choose the drafts themselves, since they see every token before the next step."""

import time
from typing import Any

import numpy as np
from vllm.v1.outputs import DraftTokenIds

from drafting.engine.patches.apply import Patch
from drafting.engine.scheduling.sourced import SourcedScheduler, costing_only_speed
from drafting.engine.versions import SUPPORTED
from drafting.engine.workers.deferred import Drafted
from drafting.sources import NO_TOKEN
from drafting.sources.chooser import Round


def _table(rows: dict[str, list[Any]], names: list[str], width: int, blank: float) -> Any:
    return np.array([(rows.get(name, []) + [blank] * width)[:width] for name in names])


class HostScheduler(SourcedScheduler):
    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        """The workers' own drafts are placeholders."""

    def decoding(self, scheduled: Any) -> list[str]:
        """The requests of a finished step that now want drafts."""
        running = (name for name in scheduled.num_scheduled_tokens if name in self.lookup.slots)
        return [name for name in running if not self.requests[name].is_prefill_chunk]

    def hand_over(
        self,
        names: list[str],
        begun: Round,
        drafted: dict[str, list[int]],
        sure: dict[str, list[float]],
    ) -> None:
        """Give vLLM the best draft of each request, as far as it pays."""
        passes = max(map(len, drafted.values()), default=0)
        if passes:
            tokens = _table(drafted, names, passes, NO_TOKEN)
            self.chooser.offer(begun, tokens, _table(sure, names, passes, np.nan))
        lengths, width = self._lengths(begun, passes)
        drafts = [row[:n].tolist() for row, n in zip(begun.drafts.tokens, lengths, strict=True)]
        super().update_draft_token_ids(DraftTokenIds(names, drafts))
        for name, source in zip(names, begun.drafts.sources.tolist(), strict=True):
            if name in self.lookup.slots:
                request = self.requests[name]
                draft = request.spec_token_ids
                self.offered[name] = source, len(draft)
                if not request.use_structured_output:
                    draft += [self.sourcing.filler] * (width - len(draft))
                elif self.padding:  # a grammar must not be asked about padding
                    draft += [NO_TOKEN] * (width - len(draft))

    def _lengths(self, begun: Round, passes: int) -> tuple[Any, int]:
        """Also the length to pad to, where only drafts of one length have a full graph."""
        whole = (begun.drafts.tokens != NO_TOKEN).sum(axis=1)
        if not self.sourcing.on_v2:
            room = self.max_num_scheduled_tokens - len(self.running)
            return self.chooser.lengths(begun, passes, room) if begun.prices else whole, 0
        if begun.prices:
            width = self.chooser.width(begun, passes, self.sourcing.widths(len(whole)))
        else:
            width = self.k * bool(whole.any())
        return np.minimum(whole, width), width


class ColocatedScheduler(HostScheduler):
    """On the V1 runner, whose drafter waits to be told how far to go."""

    _last: Any = None

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        self._last = scheduler_output
        return super().update_from_output(scheduler_output, model_runner_output)

    def draft(self, executor: Any) -> None:
        """After a step, whose tokens are already on their way to the clients."""
        with costing_only_speed("draft"):
            self.asked, scheduled = (), self._last
            names, drafts = self.decoding(scheduled), scheduled.scheduled_spec_decode_tokens
            tokens = scheduled.total_num_scheduled_tokens - sum(map(len, drafts.values()))
            prompts = tokens > len(scheduled.num_scheduled_tokens)
            speculation = self.vllm_config.speculative_config
            stops = speculation.method != "ngram" and not speculation.parallel_drafting
            slots, plan = self.lookup.batch(names), self.recorder.plan
            begun = self.chooser.begin(slots, self.k, plan, not prompts, stops)
            found: Drafted = 0, {}, {}
            began = time.perf_counter()
            if self.sourcing.has_drafter:
                # It reads a prompt along with the target, whatever is drafted.
                most = max(begun.passes, min(self.k, int(prompts)))
                order = names, most, self.chooser.stop(begun) if stops else None
                found = executor.collective_rpc("paceline_draft", args=order)[0]
            passes, drafted, sure = found
            self.recorder.drafted(passes, time.perf_counter() - began)
            if names:
                self.asked = set(names) if begun.passes else ()
                self.hand_over(names, begun, drafted if begun.passes else {}, sure)


def _drafting_after(vllm_post_step: Any) -> Any:
    def post_step(core: Any, model_executed: bool) -> None:
        if not isinstance(core.scheduler, ColocatedScheduler):
            vllm_post_step(core, model_executed)
        elif model_executed:
            core.scheduler.draft(core.model_executor)

    return post_step


DRAFT_AFTER_STEP = Patch("vllm.v1.engine.core:EngineCore.post_step", SUPPORTED, _drafting_after)
