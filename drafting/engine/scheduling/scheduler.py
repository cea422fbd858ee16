"""vLLM's schedulers, extended to record each step and to take K from a plan.

This runs in vLLM's engine process and never waits on anything. The replica calls `exchange` through
vLLM's own utility channel, which the engine serves between steps.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from drafting.engine.patches.apply import override
from drafting.engine.scheduling.canned import CannedRequests
from drafting.engine.scheduling.padding import Padding
from drafting.engine.scheduling.recorder import Recorder
from drafting.engine.scheduling.rounds import Made, Rounds
from drafting.engine.scheduling.wishes import Wishes
from drafting.engine.support.limits import why_k_is_held
from drafting.engine.versions import release
from drafting.plan import Plan
from drafting.remote.protocol import Endpoint
from drafting.sources.history import Answer
from drafting.step import Mix, Step

logger = init_logger("vllm.paceline")


class _PlanLookup:
    """Stands where vLLM keeps its table of K by batch size, which it reads once a step."""

    def __init__(self, scheduler: "PacedScheduler") -> None:
        self._scheduler, self._max_k = scheduler, scheduler.k

    def __getitem__(self, batch_size: int) -> int:
        scheduler, plan = self._scheduler, self._scheduler.recorder.plan
        scheduler.k = min(plan.choose(batch_size) or scheduler.canned.least_k(plan), self._max_k)
        return scheduler.drafts_made(scheduler.k)


def _reported(_scheduled: Any, result: Any) -> dict[str, int]:
    """Verified drafts, without empty slots and those that adaptive verification trimmed."""
    return dict(zip(result.req_ids, result.num_verified_tokens_per_req or (), strict=False))


def _allowed_by_grammar(scheduled: Any, _result: Any) -> dict[str, int]:
    drafts, invalid = scheduled.scheduled_spec_decode_tokens, scheduled.num_invalid_spec_tokens
    return {request: len(drafts[request]) - count for request, count in (invalid or {}).items()}


_verified = _reported if release().counts_verified_drafts else _allowed_by_grammar


def count_only(lengths: Mapping[str, int], scheduled: Any, result: Any) -> None:
    """Have Paceline and vLLM count no more drafts than these for those requests."""
    drafts = scheduled.scheduled_spec_decode_tokens
    real = {
        # Even padding may be accepted.
        name: min(max(lengths[name], len(made) - 1), len(drafts[name]))
        for name, made in zip(result.req_ids, result.sampled_token_ids, strict=False)
        if name in lengths and name in drafts
    }
    if not real:
        return
    if not release().counts_verified_drafts:
        cut = scheduled.num_invalid_spec_tokens or {}
        padded = {name: max(len(drafts[name]) - n, cut.get(name, 0)) for name, n in real.items()}
        scheduled.num_invalid_spec_tokens = cut | padded
        return
    for counts in (result.num_drafted_tokens_per_req, result.num_verified_tokens_per_req):
        counts[:] = (
            min(n, real.get(name, n)) for name, n in zip(result.req_ids, counts, strict=True)
        )


class PacedScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.k: int = self.num_spec_tokens
        """That of the last step scheduled."""
        launches = self.parallel_config.distributed_executor_backend == "uni"
        self.recorder = Recorder(self.k, launches=launches)
        self.wishes: dict[str, Wishes] = {}
        self.canned = CannedRequests()
        self.padding = Padding.of(self.vllm_config)
        self._admission_limit: int = self.max_num_active_reqs
        live = self.k and not why_k_is_held(self.vllm_config)
        # Without any table vLLM pads a prompt of one token to look like a draft, and a hybrid
        # model then starts it from the state that another request left.
        held = [self.k] * (self.max_num_running_reqs + 1) if self.k else None
        override(self, "dynamic_sd_lookup", lambda _: _PlanLookup(self) if live else held)

    def exchange(self, plan: Plan | None, drafters: Sequence[Endpoint] = ()) -> list[Step]:
        """Follow a new plan, and hand over the steps recorded since the last call."""
        if plan:
            self.recorder.follow(plan)
            wanted = plan.max_batch_size or self._admission_limit
            self.max_num_active_reqs: int = min(wanted, self._admission_limit)
        return self.recorder.take()

    def share(self, answers: Sequence[Answer]) -> list[Answer]:
        """It keeps no history."""
        return []

    def add_request(self, request: Any) -> None:
        if wishes := Wishes.take_from(request):
            self.wishes[request.request_id] = wishes
        super().add_request(request)
        self.canned.add(request.request_id)
        self.recorder.canned_plan = self.canned.plan(len(self.requests))

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self.wishes.pop(request.request_id, None)
        freed = super()._free_request(request, *args, **kwargs)
        self.canned.ks.pop(request.request_id, None)
        self.recorder.canned_plan = self.canned.plan(len(self.requests))
        return freed

    def drafts_made(self, k: int) -> int:
        """How many tokens the workers make for each request at this K."""
        return k

    def caps(self) -> dict[str, int]:
        """The longest draft that each request allows, where it is still to be cut to that."""
        return {name: own.max_k for name, own in self.wishes.items() if own.max_k is not None}

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        super().update_draft_token_ids(draft_token_ids)  # it heeds grammars
        if self.padding:
            self.padding.refill(self.requests, draft_token_ids)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        caps = self.caps()
        if self.padding:
            self.padding.narrow(self.running, caps)
        else:
            for name, cap in caps.items():
                self.requests[name].spec_token_ids = self.requests[name].spec_token_ids[:cap]
        output = super().schedule(*args, **kwargs)
        if self.padding:
            output.paceline_real = self.padding.real_lengths(output, self.requests, caps)
        if output.total_num_scheduled_tokens:
            self.recorder.scheduled(self.k)
        if self.canned.ks:
            output.paceline_canned = self.canned.ks.keys() & output.num_scheduled_tokens.keys()
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        self.canned.rounds.clear()
        if scheduler_output.total_num_scheduled_tokens:
            try:
                self.record(scheduler_output, model_runner_output)
            except Exception:
                logger.exception("Paceline could not record a step")
        return super().update_from_output(scheduler_output, model_runner_output)

    def take_result(self, scheduled: Any, result: Any) -> None:
        """Before a step is counted."""
        if real := getattr(result, "real_drafts", None):
            count_only(dict(zip(result.req_ids, real, strict=True)), scheduled, result)

    def make_spec_decoding_stats(self, stats: Any, *args: Any, **kwargs: Any) -> Any:
        """vLLM would count a draft that is all padding as a draft, and those of canned requests."""
        if self.canned.ks and self.canned.owns(kwargs):
            return stats
        padding = (kwargs.get("num_invalid_spec_tokens") or {}).get(kwargs.get("request_id"), 0)
        if kwargs.get("num_draft_tokens") == padding and not kwargs.get("num_accepted_tokens"):
            return stats
        return super().make_spec_decoding_stats(stats, *args, **kwargs)

    def mix(self, scheduled: Any, made: Made, decoding: Sequence[str]) -> Mix | None:
        return None

    def record(self, scheduled: Any, result: Any) -> None:
        if real := getattr(scheduled, "paceline_real", None):
            count_only(real, scheduled, result)
        self.take_result(scheduled, result)
        made = list(zip(result.req_ids, result.sampled_token_ids, strict=False))
        canned, beside = getattr(scheduled, "paceline_canned", ()), []
        if 0 < len(canned) < len(made):
            beside = [row for row in made if row[0] in canned]
            made = [row for row in made if row[0] not in canned]
        verified = _verified(scheduled, result)
        rounds = Rounds.of(scheduled, made, verified, self.requests)
        mix, seconds = self.mix(scheduled, made, rounds.names), getattr(result, "seconds", None)
        counts = rounds.accepted, rounds.drafted, rounds.prefill_tokens, rounds.context_tokens
        step = self.recorder.finished(*counts, mix, seconds, canned=bool(canned) and not beside)
        rounds.tally(step)
        if beside:
            rounds = Rounds.of(scheduled, beside, verified, self.requests)
            mix = self.mix(scheduled, beside, rounds.names)
            self.recorder.also_canned(rounds.accepted, rounds.drafted, mix)
        if canned:
            self.canned.rounds.update(zip(rounds.drafted, rounds.accepted, strict=True))

    def has_requests(self) -> bool:
        busy: bool = super().has_requests()
        if not busy:
            self.recorder.idle()
        return busy


class AsyncPacedScheduler(PacedScheduler, AsyncScheduler):
    pass
