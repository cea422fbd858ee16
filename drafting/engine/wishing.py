"""Passes an HTTP request's wishes to the engine, and counts what came of its drafts."""

import hashlib
import json
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from drafting.engine.generations import follow, sender
from drafting.engine.patches.apply import override
from drafting.engine.scheduling.wishes import Wishes
from drafting.errors import PacelineError
from drafting.sources.prediction import tokens_that_appeared


@dataclass
class Wished:
    wishes: Wishes
    choices: list[Any] = field(default_factory=list)
    """vLLM's state of each."""
    tallied: bool = False
    """Whether the engine is to count its drafts."""
    token_by_token: bool = False
    """Whether its stream passes through a tool parser."""

    def draft_counts(self) -> tuple[int, int]:
        """The tokens drafted and accepted so far, of all choices."""
        tallies = [choice.paceline.speculation for choice in self.choices]
        return sum(tally.drafted for tally in tallies), sum(tally.accepted for tally in tallies)

    def prediction_counts(self) -> tuple[int, int]:
        """Its tokens that appeared in the answers, and those that did not."""
        predicted = np.frombuffer(self.wishes.prediction, dtype=np.int32).tolist()
        answers = [
            choice.detokenizer.output_token_ids for choice in self.choices if choice.detokenizer
        ]
        appeared = sum(tokens_that_appeared(predicted, answer) for answer in answers)
        return appeared, len(predicted) * len(answers) - appeared


wished: ContextVar[Wished | None] = ContextVar("wished", default=None)
"""It holds for the generations that are started in its context."""


def pass_on_wishes(client: Any) -> None:
    """Counts come back only after `follow_generations`."""
    processor = client.output_processor

    def wishing(add_request: Any) -> Any:
        def add(request: Any, *args: Any, **kwargs: Any) -> None:
            add_request(request, *args, **kwargs)
            if current := wished.get():  # vLLM sends the request to the engine next
                current.wishes.send_with(request)
                current.choices.append(processor.request_states[request.request_id])
                if current.tallied:
                    follow(request, current.choices[-1])

        return add

    override(processor, "add_request", wishing)


TakeTurn = Callable[[str, Callable[[], bool]], int]
"""From a sender's name, and what tells whether its generation still waits, to a priority."""


def salt_for(tenant: str, given: str | None) -> str | None:
    """Other clients' salts are digested too, or they could send a tenant's as their own."""
    if not tenant and not given:
        return None
    return hashlib.sha256(json.dumps([tenant, given or ""]).encode()).hexdigest()


def keep_senders_apart(client: Any, take_turn: TakeTurn | None) -> None:
    """Every route passes here, and the salt decides both the prefix cache and the history."""
    processor = client.output_processor

    def separating(add_request: Any) -> Any:
        def add(request: Any, *args: Any, **kwargs: Any) -> None:
            add_request(request, *args, **kwargs)
            if not (current := sender.get()):
                return
            request.cache_salt = salt_for(current.name, request.cache_salt)
            request_id = request.request_id

            def is_waiting() -> bool:
                state = processor.request_states.get(request_id)
                return bool(state and state.is_prefilling)

            if take_turn:
                request.priority = take_turn(current.name, is_waiting)

        return add

    override(processor, "add_request", separating)


async def tokenize_prediction(client: Any, text: str) -> bytes:
    from vllm.exceptions import VLLMValidationError
    from vllm.renderers import TokenizeParams

    limit = client.model_config.max_model_len
    how = TokenizeParams(max_total_tokens=limit, add_special_tokens=False)
    try:  # a text that cannot fit is refused unread
        (prompt,) = await client.renderer.tokenize_prompts_async([{"prompt": text}], how)
    except VLLMValidationError:
        raise PacelineError(
            f"prediction.content is longer than this model's context of {limit} tokens; "
            "send only the part that the answer should repeat"
        ) from None
    return np.array(prompt["prompt_token_ids"], dtype=np.int32).tobytes()
