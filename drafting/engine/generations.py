"""Tells an HTTP request what vLLM did for it. Only times and counts pass, never text."""

import logging
import time
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from drafting.engine.options import TALLY_HEADER
from drafting.engine.patches.apply import override
from drafting.engine.scheduling.request_tally import RequestTally

logger = logging.getLogger("ray.serve")


@dataclass
class Generation:
    """One of a request's choices."""

    state: Any
    began: float
    tally: str = ""
    finish_reason: str | None = None

    def marks(self) -> tuple[float, float, float, float]:
        """When it was queued and scheduled, and its first and last tokens came, by
        `time.monotonic`. 0 for what has not happened."""
        if not (stats := self.state.stats):
            return self.began, 0, 0, 0
        return self.began, stats.scheduled_ts, stats.first_token_ts, stats.last_token_ts

    @property
    def speculation(self) -> RequestTally:
        return RequestTally.from_text(self.tally)

    @property
    def facts(self) -> dict[str, Any]:
        """Under the names of OpenTelemetry's GenAI conventions."""
        state = self.state
        facts = {
            "response.id": state.external_req_id,
            "request.max_tokens": state.max_tokens_param,
            "request.temperature": state.temperature,
            "request.top_p": state.top_p,
            "usage.input_tokens": state.prompt_len,
            "usage.output_tokens": state.detokenizer and state.detokenizer.num_output_tokens(),
        }
        return {f"gen_ai.{name}": value for name, value in facts.items() if value is not None}


generations: ContextVar[list[Generation] | None] = ContextVar("generations", default=None)
"""Set it to a list, and the generations that are started in that context are added to it."""


@dataclass
class Sender:
    """A tenant, or with an empty name all other clients."""

    name: str
    tokens: Counter[str] = field(default_factory=Counter)
    """The `prompt`, `cached` and `completion` tokens of its generations that have ended."""

    def count(self, state: Any) -> None:
        made = state.detokenizer.num_output_tokens() if state.detokenizer else 0
        self.tokens["completion"] += made
        # As in `usage`, the choices of one prompt count it once.
        if state.request_index == 0 and (made or not state.is_prefilling):
            self.tokens["prompt"] += state.prompt_len
            self.tokens["cached"] += state.num_cached_tokens


sender: ContextVar[Sender | None] = ContextVar("sender", default=None)
"""Whose the generations are that are started in its context."""


def count_senders_tokens(client: Any) -> None:
    """Once, as a generation finishes or is aborted, even if that is after its HTTP request."""
    processor = client.output_processor
    unfinished: dict[str, tuple[Sender, Any]] = {}

    def settle(request_id: str) -> None:
        if entry := unfinished.pop(request_id, None):
            try:
                entry[0].count(entry[1])
            except Exception:
                logger.exception("Paceline could not count a tenant's tokens")

    def adding(add_request: Any) -> Any:
        def add(request: Any, *args: Any, **kwargs: Any) -> None:
            add_request(request, *args, **kwargs)
            state = processor.request_states.get(request.request_id)
            if state and (current := sender.get()):
                unfinished[request.request_id] = current, state

        return add

    def finishing(finish_request: Any) -> Any:
        def finish(state: Any) -> None:
            finish_request(state)
            settle(state.request_id)

        return finish

    def aborting(abort_requests: Any) -> Any:
        def abort(*args: Any, **kwargs: Any) -> Any:
            for request_id in (aborted := abort_requests(*args, **kwargs)):
                settle(request_id)
            return aborted

        return abort

    override(processor, "add_request", adding)
    override(processor, "_finish_request", finishing)
    override(processor, "abort_requests", aborting)


def follow(request: Any, state: Any) -> Generation:
    """Before vLLM sends the request to the engine. Its headers come back with every output."""
    request.trace_headers = {**(request.trace_headers or {}), TALLY_HEADER: ""}
    generation: Generation = vars(state).setdefault("paceline", Generation(state, time.monotonic()))
    return generation


def follow_generations(client: Any) -> None:
    # vLLM's own tracing is indeed off, but the request is traced.
    logging.getLogger("vllm.tracing.utils").addFilter(lambda r: "is disabled" not in str(r.msg))
    processor = client.output_processor
    add_request, process_outputs = processor.add_request, processor.process_outputs

    def add_and_follow(request: Any, *args: Any, **kwargs: Any) -> None:
        add_request(request, *args, **kwargs)
        if (followed := generations.get()) is not None:
            followed.append(follow(request, processor.request_states[request.request_id]))

    def process_and_note(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        states = processor.request_states
        traced = [(o, states.get(o.request_id)) for o in outputs if o.trace_headers]
        processed = process_outputs(outputs, *args, **kwargs)
        for output, state in traced:
            if generation := getattr(state, "paceline", None):
                generation.tally = output.trace_headers.get(TALLY_HEADER, "")
                if output.request_id not in states:  # the engine does not see stop strings
                    reason = output.finish_reason
                    generation.finish_reason = "stop" if reason is None else str(reason)
        return processed

    processor.add_request, processor.process_outputs = add_and_follow, process_and_note
