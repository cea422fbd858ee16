"""Drives an OpenAI endpoint with a fixed number of greedy streams."""

import asyncio
import contextlib
import json
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from statistics import median
from typing import Any

import httpx

from drafting.errors import PacelineError
from serve.bench.counters import read_counters
from serve.bench.prompts import Messages, Workload, in_turns
from serve.bench.results import Phase
from serve.http.client import (
    call,
    client_options,
    model_name,
    require_success,
    speculation,
    unreachable,
)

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
    repeats: int = 3

    def phases(self, repeat: int = 0) -> Iterator[tuple[str, int, list[Messages]]]:
        """Each takes prompts that no earlier phase or repeat had, for as long as there are any."""
        sizes = [max(self.requests, self.rounds * level) for level in self.levels]
        for group in [[w] for w in self.workloads] if self.shift else [self.workloads]:
            name = "mixed" if len(group) > 1 else group[0].name
            prompts = islice(in_turns(group), repeat * sum(sizes), None)
            for level, size in zip(self.levels, sizes, strict=True):
                yield name, level, list(islice(prompts, size))

    def turns(self, group: int = 0) -> list["Turn"]:
        """Every phase of every repeat, for one group of arms."""
        turns = []
        for repeat in range(group * self.repeats, (group + 1) * self.repeats):
            phases = list(self.phases(repeat))
            for place, phase in enumerate(phases):
                turns.append(Turn(repeat * len(phases) + place, repeat, place, *phase))
        return turns


@dataclass(frozen=True)
class Turn:
    """One phase of one repeat. Each arm that takes it gets the same prompts."""

    number: int
    repeat: int
    place: int
    """Among the phases of its repeat."""
    workload: str
    level: int
    prompts: list[Messages]


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    takes_salt: bool
    """Whether it is vLLM. Other servers may refuse a request with `cache_salt`."""


@dataclass(frozen=True)
class _Answer:
    tokens: int
    ttft_seconds: float
    decode_seconds: float


async def warm_up(url: str, max_tokens: int) -> Endpoint:
    async with httpx.AsyncClient(**client_options(url)) as client:
        model = await model_name(client)
        owner = (await call(client, "GET", "/v1/models"))["data"][0].get("owned_by")
        endpoint = Endpoint(url, model, takes_salt=owner == "vllm")
        turn = Turn(0, 0, 0, "warm-up", 1, [_WARM_UP])
        await _ask(client, *requests(endpoint, turn, min(16, max_tokens)))
        return endpoint


def requests(endpoint: Endpoint, turn: Turn, max_tokens: int) -> list[dict[str, Any]]:
    """A salt keeps a prompt that comes round again, in this turn or another, from the prefix cache.

    Different prompts of one turn have the same salt, so they still share a system prompt.
    """
    bodies, seen, salt = [], Counter[str](), secrets.token_hex(8)
    for messages in turn.prompts:
        body = {"model": endpoint.model, "messages": messages, "max_tokens": max_tokens}
        seen[text := json.dumps(messages)] += 1
        bodies.append(body | ({"cache_salt": f"{salt}{seen[text]}"} if endpoint.takes_salt else {}))
    return bodies


async def measure(endpoint: Endpoint, turn: Turn, max_tokens: int) -> Phase:
    async with httpx.AsyncClient(**client_options(endpoint.url)) as client:
        return await _phase(client, turn, requests(endpoint, turn, max_tokens))


async def _phase(client: httpx.AsyncClient, turn: Turn, bodies: list[dict[str, Any]]) -> Phase:
    await asyncio.sleep(_COUNTS_SETTLE_SECONDS)
    before = await read_counters(client)
    waiting, answers, k_over_time = iter(bodies), [], []
    started = time.perf_counter()

    async def stream() -> None:
        for body in waiting:
            answers.append(await _ask(client, body))

    async def sample_k() -> None:
        while before.is_paceline:
            await asyncio.sleep(_SAMPLE_K_SECONDS)
            with contextlib.suppress(PacelineError):
                k = (await speculation(client)).k
                k_over_time.append((round(time.perf_counter() - started, 1), k))

    sampler = asyncio.create_task(sample_k())
    streams = [asyncio.create_task(stream()) for _ in range(turn.level)]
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
        turn=turn.number,
        repeat=turn.repeat,
        workload=turn.workload,
        concurrency=turn.level,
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


async def _ask(client: httpx.AsyncClient, request: dict[str, Any]) -> _Answer:
    """Tokens are counted from `usage`: under speculation, one chunk holds several."""
    body = request | {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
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
