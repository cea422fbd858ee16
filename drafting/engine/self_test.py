"""Short concurrent requests that prove an engine.

A sweep takes K through every value on offer within the same few answers, and the target then scores
those as prompts. That is cheap, and too small a sample to judge by. So one doubtful token in it has
each K tried and judged alone.
"""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from drafting.engine.scheduling.wishes import Wishes
from drafting.engine.sourcing import Sourcing
from drafting.engine.wishing import Wished, wished
from drafting.errors import PacelineError
from drafting.fleet.messages import SelfTest
from drafting.plan import Plan
from drafting.prices import Prices
from drafting.step import Step

Exchange = Callable[[Plan | None], Awaitable[list[Step]]]

PROMPTS = (
    "The three largest cities of Europe, in order, are",
    " one, two, three, one, two, three,",  # it goes on as it is, so even copies are accepted
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return",
    "To boil an egg, first",
)
_MAX_PROMPT_TOKENS = 64
_TOKENS, _VERDICT_TOKENS = 12, 48
_ROUNDS = 4
# Each token verified takes its time there. A round's fault may show only in the next round.
_CPU_PROMPTS, _CPU_ROUNDS = 2, 2
# Batched arithmetic flips near ties, and in a quantised mixture of experts now and then more.
_NEAR_TIE = 0.5
_WRONG_SHARE = 0.05
# A damaged cache moves a token's logprob far more often than it changes the token. So may harmless
# arithmetic, but at every K alike.
_DRIFT = 0.25
_DRIFTED_SHARE, _TIMES_USUAL = 0.1, 5


async def _answer(client: Any, prompt: Any, rounds: int = 0, least: int = 0, **more: Any) -> Any:
    """With `rounds`, it ends after that many, once it has `least` tokens."""
    params = SamplingParams(temperature=0, ignore_eos=True, **more)
    async with aclosing(client.generate(prompt, params, f"self-test-{uuid.uuid4().hex}")) as stream:
        outputs = 0
        async for output in stream:
            outputs += 1
            if 0 < rounds < outputs and len(output.outputs[0].token_ids) >= least:
                break
    return output


def _encode(client: Any, text: str, special: bool) -> list[int]:
    if (tokenizer := client.tokenizer) is None:
        return list(text.encode())
    return list(tokenizer.encode(text, add_special_tokens=special))


def prompt_tokens(client: Any, text: str) -> list[int]:
    context = client.vllm_config.model_config.max_model_len
    return _encode(client, text, special=True)[: min(_MAX_PROMPT_TOKENS, context // 2)]


def prompts_at_once(config: Any) -> tuple[str, ...]:
    """As many of `PROMPTS` as the engine takes together."""
    limits = config.scheduler_config
    at_once = min(limits.max_num_seqs, limits.max_num_queued_reqs or len(PROMPTS))
    if limits.max_num_queued_tokens:
        at_once = min(at_once, max(limits.max_num_queued_tokens // _MAX_PROMPT_TOKENS, 1))
    return PROMPTS[:at_once]


def why_ruled_out(config: Any) -> str | None:
    """The options under which vLLM gives no logprobs for a prompt."""
    if config.model_config.max_logprobs == 0:
        return "max_logprobs is 0, so the target cannot score its answers; raise it to 1"
    if config.cache_config.kv_sharing_fast_prefill:
        return "with kv_sharing_fast_prefill the target cannot score its answers; remove it"
    if validate := getattr(config.lora_config, "validate_prompt_logprobs", None):
        try:
            validate(SamplingParams(prompt_logprobs=1))
        except VLLMValidationError:
            return "with LoRA on lm_head the target cannot score its answers; leave that module out"
    return None


def _why_drafts_may_lack(config: Any) -> str | None:
    """None if a model drafts in the target's own workers."""
    sourcing, speculation = Sourcing.of(config), config.speculative_config
    if sourcing and sourcing.is_separate:
        return "separate drafters connect only after it, and lookups gave no drafts of that length"
    if (sourcing and not sourcing.has_drafter) or (speculation and "ngram" in speculation.method):
        return "lookups gave no drafts of that length"
    return None


@dataclass(frozen=True)
class _Outcome:
    tokens: int
    wrong: int
    drifted_share: float
    lengths: set[int]
    """The longest draft of each step, as the scheduler saw it verified."""

    @property
    def doubtful(self) -> bool:
        return bool(self.wrong or self.drifted_share)

    def judge(self, when: str, usual_drifted_share: float) -> None:
        damaged = self.drifted_share > _DRIFTED_SHARE + _TIMES_USUAL * usual_drifted_share
        if self.wrong > 2 and (damaged or self.wrong > _WRONG_SHARE * self.tokens):
            raise PacelineError(
                f"it failed its self-test: {when}, {self.wrong} of {self.tokens} tokens are not "
                "the target's own. Try another attention backend or drafting method, and prove it "
                "with `paceline verify`."
            )


class _Trials:
    def __init__(self, client: Any, exchange: Exchange) -> None:
        config, self._client, self._exchange = client.vllm_config, client, exchange
        self._predicts = bool(_why_drafts_may_lack(config))
        self._context = config.model_config.max_model_len
        self._prompts = prompts_at_once(config)

    async def run(
        self, plan: Plan, ks: list[int], least: int, prompts: int | None = None
    ) -> _Outcome:
        """Answers of at least that many tokens, and of a round for each of `ks`."""
        await self._exchange(plan)
        most = max(least, 1 + len(ks) + sum(ks))
        texts = self._prompts[:prompts]
        answers = await asyncio.gather(*(self._ask(text, len(ks), least, most) for text in texts))
        steps = await self._exchange(None)
        # In turn, since a prompt's logprobs take memory that vLLM has not set aside.
        errors = [error for answer in answers for error in await self._errors(answer)]
        wrong = sum(not gap <= _NEAR_TIE for gap, _ in errors)  # NaN is wrong too
        drifted = sum(drift > _DRIFT for _, drift in errors)
        lengths = {max(step.drafted) for step in steps if step.drafted}
        return _Outcome(len(errors), wrong, drifted / len(errors), lengths)

    async def prove(self, plan: Plan, ks: list[int], when: str, usual: float) -> _Outcome:
        outcome = await self.run(plan, ks, _TOKENS)
        if outcome.doubtful:  # among twenty small samples, one might fail by chance
            outcome = await self.run(plan, ks, _VERDICT_TOKENS)
            outcome.judge(when, usual)
        return outcome

    async def _ask(self, text: str, rounds: int, least: int, most: int) -> Any:
        prompt = prompt_tokens(self._client, text)
        most = max(min(most, self._context - len(prompt) - 1), 1)
        if self._predicts:  # right or wrong, a prediction gives drafts of any length
            tokens = np.array(_encode(self._client, text, special=False), np.int32)
            repeated = np.resize(tokens, 2 * most)
            wished.set(Wished(Wishes(prediction=repeated.tobytes())))
        given = {"prompt_token_ids": prompt}
        return await _answer(self._client, given, rounds, least, max_tokens=most, logprobs=1)

    async def _errors(self, answer: Any) -> list[tuple[float, float]]:
        """When the target reads an answer as a prompt: how far each token's logprob is from that of
        the first choice, and from its own in the answer."""
        tokens, said = list(answer.outputs[0].token_ids), answer.outputs[0].logprobs
        prompt = {"prompt_token_ids": [*answer.prompt_token_ids, *tokens]}
        scored = await _answer(self._client, prompt, max_tokens=1, prompt_logprobs=1)
        errors = []
        for token, then, now in zip(
            tokens, said, scored.prompt_logprobs[-len(tokens) :], strict=True
        ):
            best = max(choice.logprob for choice in now.values())
            first = max(choice.logprob for choice in then.values())
            errors.append((best - now[token].logprob, abs(first - now[token].logprob)))
        return errors


async def self_test(client: Any, exchange: Exchange, lengths: Iterable[int]) -> SelfTest:
    """Wrong tokens and exceptions fail it. Poor drafts, or none, cost speed alone."""
    config, offered = client.vllm_config, sorted(set(lengths))
    if why := why_ruled_out(config):
        return SelfTest(skipped=why)
    trials, largest, sourcing = _Trials(client, exchange), offered[-1], Sourcing.of(config)
    lean = config.device_config.device_type == "cpu" and len(offered) > 1
    ks = [k for k in offered for _ in range(_CPU_ROUNDS if lean else _ROUNDS)]
    plan = replace(Plan.fixed(largest), probing=ks[::-1])
    sweep = await trials.run(plan, ks, _TOKENS, _CPU_PROMPTS if lean else None)

    verified, lacking = set(sweep.lengths), _why_drafts_may_lack(config)
    longest = (sourcing.copy_tokens if sourcing else 0) if lacking else largest
    usual = 1.0
    for k in reversed(offered):
        if sweep.doubtful or (k not in sweep.lengths and k <= longest):
            alone = await trials.prove(Plan.fixed(k), [k] * _ROUNDS, f"at K={k}", usual)
            verified |= alone.lengths & {k}
            if k == largest:  # the one that vLLM is configured for
                usual = alone.drifted_share
    if sweep.doubtful and len(offered) > 1:
        await trials.prove(plan, ks, "as K changes", usual)
    if sourcing and sourcing.on_v2 and sourcing.copy_widths:
        # With tokens so cheap that the widest graphs run.
        free = replace(Plan.fixed(largest), prices=Prices.flat(), largest_k=largest)
        await trials.prove(free, [0], "with the longest copies", usual)

    if verified >= {*offered}:
        return SelfTest(tuple(offered))
    why = lacking or "the engine verified no drafts of that length"
    return SelfTest(tuple(k for k in offered if k in verified), why)
