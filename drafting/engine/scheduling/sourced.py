"""What all schedulers that choose among draft sources do: follow the requests' texts."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from vllm.logger import init_logger

from drafting.engine.patches.apply import override
from drafting.engine.scheduling.rounds import Made
from drafting.engine.scheduling.scheduler import PacedScheduler, count_only
from drafting.engine.scheduling.wishes import OWN_REQUESTS, Wishes
from drafting.engine.sourcing import Sourcing
from drafting.sources import DRAFTER
from drafting.sources.chooser import Chooser
from drafting.sources.history import LONGEST_ANSWER, Answer, AnswerLog
from drafting.sources.lookup import INDEXED_A_STEP, Lookup, lead_in
from drafting.sources.store import LEAD_IN, owner_of
from drafting.step import MAX_K, Mix, Score

logger = init_logger("vllm.paceline")

_OUTBOX_BYTES = 1 << 20


@contextmanager
def costing_only_speed(task: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.exception("Paceline could not %s", task)


class SourcedScheduler(PacedScheduler):
    def __init__(self, *args: Any, sourcing: Sourcing, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sourcing = sourcing
        override(self, "num_spec_tokens", lambda _: sourcing.width)
        override(self.structured_output_manager, "vllm_config", lambda _: sourcing.wide_config)
        self.lookup = Lookup(sourcing.shape, mirrored=sourcing.on_device)
        self.chooser = Chooser(self.lookup, sourcing.copy_tokens, sourcing.has_drafter)
        self.offered: dict[str, tuple[int, int]] = {}
        """The source of each request's next draft, and its length without padding."""
        self.asked: Collection[str] = ()
        """The requests that the drafter was asked about."""
        self._outbox, self._inbox = AnswerLog(_OUTBOX_BYTES), AnswerLog()

    def _owner(self, request: Any) -> int:
        """Of the history that a request reads and joins. A salt always keeps it apart."""
        history, salt = self.sourcing.history, request.cache_salt
        if history == "none" or not self.sourcing.max_tokens:
            return 0
        if request.request_id.startswith(OWN_REQUESTS) or not (salt or history == "shared"):
            return 0
        return owner_of(salt or "")

    def caps(self) -> dict[str, int]:
        """Drafts are capped as they are chosen."""
        return {}

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        output = super().schedule(*args, **kwargs)
        with costing_only_speed("index prompts"):
            for new in output.scheduled_new_reqs:  # a streaming input comes again, longer
                self._forget(new.req_id)
            for name in output.num_scheduled_tokens:
                if name not in self.lookup.slots:
                    self._follow(self.requests[name])
            self._index(INDEXED_A_STEP + len(output.num_scheduled_tokens))
        return output

    def _index(self, budget: int) -> None:
        if self.lookup.store.is_indexed:
            for answer in self._inbox.read("engine"):
                self.lookup.store.add(answer.owner, np.frombuffer(answer.tokens, dtype=np.int32))
        self.lookup.index(budget)

    def _follow(self, request: Any) -> None:
        wishes = self.wishes.get(request.request_id, Wishes())
        self.lookup.add(
            request.request_id,
            request.all_token_ids,
            owner=self._owner(request),
            prediction=np.frombuffer(wishes.prediction, dtype=np.int32),
            prompt_tokens=request.num_prompt_tokens,
            max_k=MAX_K if wishes.max_k is None else wishes.max_k,
            last=min(request.num_prompt_tokens + request.max_tokens, self.max_model_len),
            copied=bool(self.sourcing.max_tokens),
        )

    def _preempt_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._forget(request.request_id)
        return super()._preempt_request(request, *args, **kwargs)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._forget(request.request_id)
        with costing_only_speed("remember an answer"):
            if (owner := self._owner(request)) and request.num_output_tokens > 1:
                start = request.num_prompt_tokens
                before = lead_in(request.all_token_ids[max(start - LEAD_IN, 0) : start])
                text = np.array([*before, *request.all_token_ids[start:]], dtype=np.int32)
                self.lookup.store.add(owner, text)
                starts = range(0, len(text) - LEAD_IN, LONGEST_ANSWER - LEAD_IN)
                pieces = (text[at : at + LONGEST_ANSWER].tobytes() for at in starts)
                self._outbox.write("engine", (Answer(owner, piece) for piece in pieces))
        return super()._free_request(request, *args, **kwargs)

    def _forget(self, name: str) -> None:
        self.lookup.remove(name)
        self.offered.pop(name, None)

    def share(self, answers: Sequence[Answer]) -> list[Answer]:
        """Take in other replicas' answers, and hand over some of this one's."""
        self._inbox.write("replica", answers)
        # No stream waits for an idle engine. But only a step carries changes to a device.
        if not self.running and not self.sourcing.on_device:
            self._index(2 * LONGEST_ANSWER)
        return self._outbox.read("replica")

    def drafter_work(self) -> tuple[int, float | None]:
        """The drafter's passes in the time of the step that has just ended, and their seconds."""
        return 0, None

    def take_result(self, scheduled: Any, result: Any) -> None:
        if self.sourcing.on_v2:
            count_only({name: n for name, (_, n) in self.offered.items()}, scheduled, result)

    def mix(self, scheduled: Any, made: Made, decoding: Sequence[str]) -> Mix:
        score = Score()
        with costing_only_speed("look up"):
            score = self._advance(made)
        drafts = scheduled.scheduled_spec_decode_tokens
        sources = bytes(self.offered.get(name, (DRAFTER,))[0] for name in decoding)
        positions = sum(len(drafts.get(name, ())) for name in decoding)
        return Mix(sources, positions, *self.drafter_work(), score, self.sourcing.on_device)

    def _advance(self, results: Made) -> Score:
        made = {name: tokens for name, tokens in results if tokens and name in self.lookup.slots}
        asked = np.fromiter((name in self.asked for name in made), bool, len(made))
        slots, k = self.lookup.batch(list(made)), self.recorder.drafted_k
        return self.chooser.score(slots, list(made.values()), k, asked)
