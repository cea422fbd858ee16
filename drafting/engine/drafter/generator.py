"""vLLM's engine core as a `Generator`.

A job runs in a vLLM request. Opening one takes time in proportion to its context, so a request
outlives its job: it is parked, with its KV cache, and rewound for its sequence's next job.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm import SamplingParams
from vllm.logger import init_logger
from vllm.v1.request import Request, RequestStatus

from drafting.engine.drafter.rewinding import Rewinder, why_not_rewindable
from drafting.engine.patches.apply import override
from drafting.remote.lookahead import SIDE_BRANCHES, Guesses, Sequence

logger = init_logger("vllm.paceline")

_GUESSES = 3


@dataclass(eq=False)
class _Open:
    """A request that vLLM has."""

    request: Any
    sequence: Sequence
    settled: int
    """This many of its tokens are known to be committed, so they are never compared again."""
    job: int

    def agreeing(self, ahead: list[int]) -> int:
        """How many of its tokens begin the committed ones followed by `ahead`."""
        committed, own = self.sequence.committed, self.request.all_token_ids[self.settled :]
        text = committed[self.settled : self.settled + len(own)] + ahead
        differing = (n for n, (a, b) in enumerate(zip(own, text, strict=False)) if a != b)
        same = self.settled + next(differing, min(len(own), len(text)))
        self.settled = min(same, len(committed))
        return same


class VllmGenerator:
    def __init__(self, engine: Any, overlap: bool) -> None:
        self._engine, core = engine, engine.engine_core.engine_core  # the core ends with it
        self.max_length: int = core.vllm_config.model_config.max_model_len
        self.vocab_size: int = core.vllm_config.model_config.get_vocab_size()
        self._core, self._scheduler = core, core.scheduler
        self._params = SamplingParams(
            temperature=0,
            max_tokens=self.max_length,
            ignore_eos=True,
            detokenize=False,
            logprobs=_GUESSES if overlap else 0,  # beside the drafted token
        )
        if why := why_not_rewindable(core):
            logger.info("Each of this drafter's branches reads its whole context, since %s", why)
        self._rewinder = None if why else Rewinder(core)
        self._names = map(str, itertools.count())
        self._open: dict[str, _Open] = {}
        self._of: dict[Sequence, list[_Open]] = {}
        self._jobs: dict[int, _Open] = {}
        self._parked: dict[_Open, None] = {}  # the longest idle first
        override(self._scheduler.kv_cache_manager, "allocate_slots", self._evicting)

    def start(self, job: int, sequence: Sequence, ahead: list[int]) -> None:
        committed, length = sequence.committed, len(sequence.committed) + len(ahead)
        same = {held: held.agreeing(ahead) for held in self._of.setdefault(sequence, [])}
        # The last token is always computed, for its logits.
        known = {h: min(n, h.request.num_computed_tokens, length - 1) for h, n in same.items()}
        idle = max(filter(self._parked.__contains__, known), key=known.__getitem__, default=None)
        if not idle or not self._rewinder:
            self._jobs[job] = self._open_request(job, sequence, ahead, same)
            return
        donor, kept = max([idle, *known], key=known.__getitem__), same[idle]
        ending = committed[kept:] + ahead[max(kept - len(committed), 0) :]
        self._rewinder.rewind(idle.request, kept, ending, donor.request, known[donor])
        idle.settled, idle.job, self._jobs[job] = len(committed), job, idle
        self._resume(idle)

    def _open_request(
        self, job: int, sequence: Sequence, ahead: list[int], same: dict[_Open, int]
    ) -> _Open:
        """It finds its context in vLLM's prefix cache."""
        request = Request(next(self._names), sequence.committed + ahead, self._params, None)
        if sibling := max(same, key=same.__getitem__, default=None):
            blocks = same[sibling] // self._scheduler.hash_block_size
            request.block_hashes += sibling.request.block_hashes[:blocks]
        override(request, "_block_hasher", lambda _: self._core.request_block_hasher)
        request.update_block_hashes()
        self._core.add_request(request)
        held = self._open[request.request_id] = _Open(
            request, sequence, len(sequence.committed), job
        )
        self._of[sequence].append(held)
        return held

    def _resume(self, held: _Open) -> None:
        del self._parked[held]
        request, running = held.request, self._scheduler.running
        # vLLM serves the list in order, and a long prompt takes all of a step's tokens.
        brief = request.num_tokens - request.num_computed_tokens <= self._scheduler.block_size
        running.insert(0 if brief else len(running), request)
        # Or V1 is sent a copy of its tokens, which only async scheduling reads.
        getattr(self._scheduler, "prev_step_scheduled_req_ids", set()).add(request.request_id)

    def stop(self, job: int) -> None:
        held = self._jobs.pop(job)
        if self._rewinder and held.request.status == RequestStatus.RUNNING:
            self._scheduler.running.remove(held.request)
            self._parked[held] = None
        else:
            self._close(held)

    def forget(self, sequence: Sequence) -> None:
        for held in list(self._of.get(sequence, ())):
            self._close(held)
        self._of.pop(sequence, None)

    def _close(self, held: _Open) -> None:
        """Its full blocks stay in the prefix cache, until they are needed for others."""
        self._core.abort_requests([held.request.request_id])
        self._parked.pop(held, None)
        self._of[held.sequence].remove(held)
        del self._open[held.request.request_id]

    def _evicting(self, allocate: Any) -> Any:
        """vLLM preempts a running request when blocks run out. Parked ones must go first."""

        def allocate_slots(*args: Any, **kwargs: Any) -> Any:
            while (blocks := allocate(*args, **kwargs)) is None and self._parked:
                self._close(next(iter(self._parked)))
            return blocks

        return allocate_slots

    def step(self) -> Iterator[tuple[int, Guesses]]:
        if self._rewinder:
            self._rewinder.flush()
        # A parked request keeps its row in the runner, which the scheduler takes to be free.
        while self._parked and len(self._open) > self._scheduler.max_num_running_reqs:
            self._close(next(iter(self._parked)))
        results, executed = self._core.step_fn()
        self._core.post_step(executed)
        for output in (output for some in (results or {}).values() for output in some.outputs):
            for index, token in enumerate(output.new_token_ids):
                seen = output.new_logprobs
                ids, logprobs = seen.logprob_token_ids[index], seen.logprobs[index]
                chances = dict(zip(ids.tolist(), map(math.exp, logprobs.tolist()), strict=True))
                if held := self._open.get(output.request_id):
                    yield held.job, [(token, chances.pop(token)), *chances.items()]

    def warm_up(self) -> None:
        """The first step of each size may record a graph or compile a kernel."""
        sequence = Sequence(0, [], [0] * 4)
        for batch in range(1, SIDE_BRANCHES + 2):
            for job in range(batch):
                self.start(job, sequence, [job])
            for _ in range(2):
                list(self.step())
            for job in range(batch):
                self.stop(job)
            sequence.committed.append(0)  # only job 0 has it, so the next ones copy a block
        self.forget(sequence)
