"""`paceline verify`.

The reference is the target itself. Each answer is sent back as a prompt, and a prefill, in which
nothing is drafted, gives the target's own top choice at every position.
"""

import asyncio
import secrets
import signal
from dataclasses import dataclass
from itertools import islice
from typing import Any

import httpx

from drafting.counts import Tally, Totals
from drafting.errors import PacelineError
from serve.bench.prompts import Messages, Workload, in_turns
from serve.cli.shared.output import say
from serve.http.client import call, client_options, model_name, speculation

_SETTLE_SECONDS = 2.0  # within which a pin holds, and counts have arrived
_ALONE_PROMPTS = 3
_ROUNDS_TO_JUDGE = 10
_ECHO = 8  # of a prompt's last tokens, after which its answer is likely to come again
# A generation_config.json may bring penalties, under which greedy is not the top choice.
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}

_Pair = tuple[list[int], list[int]]
"""A prompt and its answer."""


@dataclass(frozen=True)
class Standard:
    concurrency: int
    max_tokens: int
    tolerance: float
    min_acceptance: float


def verify(url: str, workloads: list[Workload], standard: Standard) -> None:
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    requests = list(islice(in_turns(workloads), standard.concurrency))
    if traced := [request.place for request in requests if request.lengths]:
        raise PacelineError(f"{traced[0]}: this has only lengths; give a file of prompts")
    asyncio.run(_verify(url, [request.messages for request in requests], standard))
    say("Verified: every token is the target's own top choice, or a near tie with it.")


async def _verify(url: str, prompts: list[Messages], standard: Standard) -> None:
    async with httpx.AsyncClient(**client_options(url)) as client:
        status = await speculation(client)
        examiner = _Examiner(client, await model_name(client), standard)
        tokenized = [await examiner.tokenize(messages) for messages in prompts]
        lengths = status.lengths if status.autotuner != "off" else sorted({0, status.max_k})
        try:
            for k in [status.max_k] if status.held else lengths:
                await call(client, "PUT", "/speculation", {"pinned": k})
                await asyncio.sleep(_SETTLE_SECONDS)
                alone = await examiner.examine(
                    k, "alone", [[p] for p in tokenized[:_ALONE_PROMPTS]]
                )
                together = await examiner.examine(k, "concurrent", [tokenized])
                judge_acceptance(status.method, k, alone, together, standard.min_acceptance)
            if status.method and not status.held:
                # Only without a pin may a copy be longer than K.
                await call(client, "PUT", "/speculation", {"pinned": None})
                await asyncio.sleep(_SETTLE_SECONDS)
                await examiner.examine_lookups("alone", tokenized[:1])
                await examiner.examine_lookups("concurrent", tokenized)
        finally:
            await call(client, "PUT", "/speculation", {"pinned": status.pinned})


class _Examiner:
    def __init__(self, client: httpx.AsyncClient, model: str, standard: Standard) -> None:
        self._client, self._model, self._standard = client, model, standard
        self._gaps: dict[tuple[int, ...], list[tuple[float, str]]] = {}

    async def _post(self, path: str, **body: Any) -> Any:
        return await call(self._client, "POST", path, {"model": self._model, **body})

    async def tokenize(self, messages: Messages) -> list[int]:
        try:
            answer = await self._post("/tokenize", messages=messages)
        except PacelineError:  # a base model has no chat template
            answer = await self._post("/tokenize", prompt=messages[-1].get("content"))
        return list(answer["tokens"])

    async def examine(self, k: int, mode: str, batches: list[list[list[int]]]) -> Tally:
        """Generate batch after batch, check every token, and count the drafter's first tokens."""
        before = await speculation(self._client)
        pairs: list[_Pair] = []
        for batch in batches:
            pairs += await self._generate_all(batch)
        checked = await self._check(f"K={k}, {mode}", pairs)
        after = await speculation(self._client)
        tally = (Totals(after.by_k) - Totals(before.by_k)).by_k.get(k, Tally())
        if after.first_drafts and before.first_drafts:  # an older server has only the drafter
            own = after.first_drafts + -before.first_drafts
            tally = Tally(drafted=(own.drafted_tokens,), accepted=(own.accepted_tokens,))
        shares = tally.acceptance_by_position[:1]
        say(checked + "".join(f", {share:.0%} of first drafts accepted" for share in shares))
        return tally

    async def examine_lookups(self, mode: str, prompts: list[list[int]]) -> None:
        """Answer each prompt, and again with that answer in the history, as a prediction with a
        part missing, and in the context."""
        before, salt = await speculation(self._client), secrets.token_hex()
        pairs = await self._generate_all(prompts, cache_salt=salt)
        predicted = await asyncio.gather(*(self._predict(*pair) for pair in pairs))
        echoed = await self._generate_all([[*p, *answer, *p[-_ECHO:]] for p, answer in pairs])
        remembered = await self._generate_all(prompts, cache_salt=salt)
        checked = await self._check(f"Lookups, {mode}", [*predicted, *echoed, *remembered])
        after = (await speculation(self._client)).by_source
        drafted = {
            s: n.drafted_tokens - before.by_source[s].drafted_tokens for s, n in after.items()
        }
        say(f"{checked}; drafted: {', '.join(f'{n} by {s}' for s, n in drafted.items())}")

    async def _predict(self, prompt: list[int], answer: list[int]) -> _Pair:
        half = len(answer) // 2
        text = await self._post("/detokenize", tokens=answer[:half] + answer[half + 2 :])
        prediction = {"type": "content", "content": text["prompt"]}
        (pair,) = await self._generate_all([prompt], prediction=prediction)
        return pair

    async def _check(self, what: str, pairs: list[_Pair]) -> str:
        gaps = await asyncio.gather(*(self._score(prompt, answer) for prompt, answer in pairs))
        for number, answer in enumerate(gaps, 1):
            for position, (gap, choices) in enumerate(answer, 1):
                if not gap <= self._standard.tolerance:  # also when it is not a number
                    raise PacelineError(
                        f"{what}: first divergence at token {position} of answer {number}: "
                        f"{choices}, a log-probability gap of {gap:.2f} (a near tie is at most "
                        f"{self._standard.tolerance:g}). Do not serve this; suspect the attention "
                        "backend or drafter.speculative_args."
                    )
        await asyncio.sleep(_SETTLE_SECONDS / 2)
        every = [gap for answer in gaps for gap, _ in answer]
        return (
            f"{what}: {len(every)} tokens, {sum(gap > 0 for gap in every)} near ties "
            f"(largest gap {max(every, default=0):.2f})"
        )

    async def _generate_all(self, prompts: list[list[int]], **options: Any) -> list[_Pair]:
        """With a new history, unless a salt is given."""
        options.setdefault("cache_salt", secrets.token_hex())
        answers = await asyncio.gather(*(self._generate(prompt, options) for prompt in prompts))
        return list(zip(prompts, answers, strict=True))

    async def _generate(self, prompt: list[int], options: dict[str, Any]) -> list[int]:
        answer = await self._post(
            "/v1/completions",
            prompt=prompt,
            max_tokens=self._standard.max_tokens,
            return_token_ids=True,
            **_GREEDY,
            **options,
        )
        return list(answer["choices"][0]["token_ids"])

    async def _score(self, prompt: list[int], answer: list[int]) -> list[tuple[float, str]]:
        """For each token, how far it is behind the target's top choice, and what the two are."""
        key = (len(prompt), *prompt, *answer)
        if key not in self._gaps:  # most answers are the same at every K
            scored = await self._post(
                "/v1/completions", prompt=prompt + answer, max_tokens=1, prompt_logprobs=1
            )
            positions = scored["choices"][0]["prompt_logprobs"][len(prompt) :]
            self._gaps[key] = [_gap(t, seen) for t, seen in zip(answer, positions, strict=True)]
        return self._gaps[key]


def _gap(token: int, candidates: dict[str, dict[str, Any]]) -> tuple[float, str]:
    served, best = candidates[str(token)], max(candidates.values(), key=lambda c: c["logprob"])
    choices = f"got {served['decoded_token']!r} where the target prefers {best['decoded_token']!r}"
    return best["logprob"] - served["logprob"], choices


def judge_acceptance(
    method: str | None, k: int, alone: Tally, together: Tally, least: float
) -> None:
    """Tokens are right whatever is accepted, so a broken drafter shows only here."""
    if not k or method in ("ngram", "lookup"):  # lookup rightly finds little in some texts
        return
    if not any(alone.drafted) and not any(together.drafted):
        raise PacelineError(f"K={k}: no draft was verified; use prompts with longer answers")
    first = {
        mode: tally.acceptance_by_position[0]
        for mode, tally in (("alone", alone), ("concurrent", together))
        if tally.drafted and tally.drafted[0] >= _ROUNDS_TO_JUDGE
    }
    for mode, share in first.items():
        if share < least:
            raise PacelineError(
                f"K={k}, {mode}: acceptance is unhealthy, {share:.0%} of first drafts against at "
                f"least {least:.0%}. Suspect the drafter's checkpoint or attention backend."
            )
    if least and len(first) == 2 and first["concurrent"] < first["alone"] / 2:
        raise PacelineError(
            f"K={k}: acceptance falls from {first['alone']:.0%} alone to {first['concurrent']:.0%} "
            "in a batch. Try drafter.speculative_args.attention_backend: TRITON_ATTN."
        )
