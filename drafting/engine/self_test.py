"""Short concurrent requests that prove an engine, and that measure one which has no traffic."""

import asyncio
import logging
import uuid
from typing import Any

from vllm import SamplingParams

from drafting.errors import PacelineError

logger = logging.getLogger("ray.serve")

_PROMPTS = (
    "The three largest cities of Europe, in order, are",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return",
    "One, two, three, one, two, three, one, two,",
    "To boil an egg, first",
)
_TOKENS = 12
# Batched arithmetic flips near ties, and in a quantised mixture of experts now and then more.
_NEAR_TIE = 0.5
_WRONG_SHARE = 0.05


async def _answer(client: Any, prompt: Any, **sampling: Any) -> Any:
    params = SamplingParams(temperature=0, ignore_eos=True, **sampling)
    outputs = [o async for o in client.generate(prompt, params, f"self-test-{uuid.uuid4().hex}")]
    return outputs[-1]


async def exercise(client: Any, tokens: int = 4 * _TOKENS) -> list[Any]:
    return await asyncio.gather(*(_answer(client, text, max_tokens=tokens) for text in _PROMPTS))


async def _gaps(client: Any, answer: Any) -> list[float]:
    """How far each token is from the target's first choice, when it reads them as a prompt."""
    tokens = list(answer.outputs[0].token_ids)
    prompt = {"prompt_token_ids": [*answer.prompt_token_ids, *tokens]}
    scored = await _answer(client, prompt, max_tokens=1, prompt_logprobs=1)
    return [
        max(choice.logprob for choice in choices.values()) - choices[token].logprob
        for token, choices in zip(tokens, scored.prompt_logprobs[-len(tokens) :], strict=True)
    ]


async def self_test(client: Any) -> None:
    """Only wrong tokens fail it. Poor drafts, or none, cost speed alone."""
    try:
        answers = await exercise(client, _TOKENS)
        scored = await asyncio.gather(*(_gaps(client, answer) for answer in answers))
    except Exception as error:
        if client.errored:
            raise
        logger.warning("This engine's options rule out the self-test: %s", error)
        return
    gaps = [gap for answer in scored for gap in answer]
    wrong = sum(not gap <= _NEAR_TIE for gap in gaps)  # NaN is wrong too
    if wrong > _WRONG_SHARE * len(gaps):
        raise PacelineError(
            f"it failed its self-test: {wrong} of {len(gaps)} tokens are not the target's own. "
            "Try another attention backend or drafting method, and prove it with `paceline verify`."
        )
