"""Drives an OpenAI endpoint with a fixed number of greedy streams."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import median

import httpx

from drafting.faults import PacelineError
from serve.bench.counters import read_counters
from serve.bench.prompts import Messages, Workload, in_turns
from serve.bench.results import Phase
from serve.client import client_options, model_name, require_success, speculation, unreachable

_WARM_UP = [{"role": "user", "content": "Count from one to twenty in words."}]
_SAMPLE_K_SECONDS = 3.0
_COUNTS_SETTLE_SECONDS = 1.0


@dataclass(frozen=True)
class Load:
    workloads: list[Workload]
    levels: list[int]
    shift: bool = False
    max_tokens: int = 128
    requests: int = 8
    rounds: int = 1

    def phases(self) -> Iterator[tuple[str, int, list[Messages]]]:
        """The same for every arm. Each takes fresh prompts, for as long as there are any."""
        for group in [[w] for w in self.workloads] if self.shift else [self.workloads]:
            name, prompts = "mixed" if len(group) > 1 else group[0].name, in_turns(group)
            for level in self.levels:
                yield name, level, list(islice(prompts, max(self.requests, self.rounds * level)))


@dataclass(frozen=True)
class _Answer:
    tokens: int
    ttft_seconds: float
    decode_seconds: float


async def measure(url: str, load: Load, done: Callable[[Phase], None]) -> tuple[str, list[Phase]]:
    """The model's name, and the figures of each phase."""
    async with httpx.AsyncClient(**client_options(url)) as client:
        model = await model_name(client)
        await _ask(client, model, _WARM_UP, min(16, load.max_tokens))
        phases = []
        for workload, level, prompts in load.phases():
            phases.append(await _phase(client, model, workload, level, prompts, load.max_tokens))
            done(phases[-1])
        return model, phases


async def _phase(
    client: httpx.AsyncClient,
    model: str,
    workload: str,
    level: int,
    prompts: list[Messages],
    max_tokens: int,
) -> Phase:
    await asyncio.sleep(_COUNTS_SETTLE_SECONDS)
    before = await read_counters(client)
    waiting, answers, k_over_time = iter(prompts), [], []
    started = time.perf_counter()

    async def stream() -> None:
        for messages in waiting:
            answers.append(await _ask(client, model, messages, max_tokens))

    async def sample_k() -> None:
        while before.is_paceline:
            await asyncio.sleep(_SAMPLE_K_SECONDS)
            with contextlib.suppress(PacelineError):
                k = (await speculation(client)).k
                k_over_time.append((round(time.perf_counter() - started, 1), k))

    sampler = asyncio.create_task(sample_k())
    streams = [asyncio.create_task(stream()) for _ in range(level)]
    try:
        await asyncio.gather(*streams)
        seconds = time.perf_counter() - started
    finally:
        for task in (sampler, *streams):
            task.cancel()
        await asyncio.gather(sampler, *streams, return_exceptions=True)

    await asyncio.sleep(_COUNTS_SETTLE_SECONDS)
    after = await read_counters(client)
    counted, rounds = after.totals - before.totals, after.drafter_rounds - before.drafter_rounds
    tokens = sum(answer.tokens for answer in answers)
    decoding = sum(answer.decode_seconds for answer in answers)
    overall = counted.overall
    return Phase(
        workload=workload,
        concurrency=level,
        requests=len(answers),
        output_tokens=tokens,
        seconds=seconds,
        output_tokens_per_second=tokens / seconds,
        ttft_ms=1000 * median(answer.ttft_seconds for answer in answers),
        time_per_token_ms=1000 * decoding / max(tokens - len(answers), 1),
        mean_accepted_length=overall.mean_accepted_length if any(overall.drafted) else None,
        acceptance_by_position=overall.acceptance_by_position,
        by_k=counted.by_k,
        k_over_time=k_over_time,
        hit_rate=(after.drafter_hits - before.drafter_hits) / rounds if rounds > 0 else None,
    )


async def _ask(client: httpx.AsyncClient, model: str, messages: Messages, limit: int) -> _Answer:
    """Tokens are counted from `usage`: under speculation, one chunk holds several."""
    body = {
        "model": model,
        "messages": messages,
        "max_tokens": limit,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started, first, tokens = time.perf_counter(), None, 0
    try:
        async with client.stream("POST", "/v1/chat/completions", json=body) as response:
            if not response.is_success:
                await response.aread()
                require_success(response)
            async for line in response.aiter_lines():
                if not line.startswith("data:") or line.endswith("[DONE]"):
                    continue
                chunk = json.loads(line.removeprefix("data:"))
                if "error" in chunk:
                    raise PacelineError(f"{response.url} failed in mid-stream: {chunk['error']}")
                if first is None and any(map(_has_output, chunk.get("choices", ()))):
                    first = time.perf_counter()
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    except httpx.HTTPError as error:
        raise unreachable(client.base_url, error) from None
    except ValueError:
        raise PacelineError(f"{client.base_url} does not stream OpenAI's chunks") from None
    if not tokens:
        raise PacelineError(f"{client.base_url} sent no `usage`, so its tokens cannot be counted")
    ended = time.perf_counter()
    return _Answer(tokens, (first or ended) - started, ended - (first or ended))


def _has_output(choice: dict[str, dict[str, object]]) -> bool:
    return any(value for key, value in choice.get("delta", {}).items() if key != "role")
