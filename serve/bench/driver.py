"""Drives an OpenAI endpoint through one turn."""

import asyncio
import contextlib
import json
import secrets
import time
from collections import Counter
from collections.abc import Coroutine
from dataclasses import replace
from statistics import median
from typing import Any

import httpx

from drafting.errors import PacelineError
from serve.bench.answers import Answer, Call, ask
from serve.bench.bodies import Endpoint, digest, requests
from serve.bench.counters import read_counters
from serve.bench.load import Load
from serve.bench.omissions import has_made_up_text
from serve.bench.results import Phase, Refusals, Spread
from serve.bench.traffic.request import COMPLETIONS, Request
from serve.bench.traffic.synthetic import WORDS
from serve.bench.turn import Turn
from serve.http.client import RefusedError, call, client_options, model_name, speculation

_WARM_UP = "Count from one to twenty in words."
_SAMPLE_K_SECONDS = 3.0
_COUNTS_SETTLE_SECONDS = 1.0
MAX_STREAMS = 4096
_BAD_REQUEST, _OVERLOADED = (400, 404, 413, 422), (429, 503)


async def warm_up(url: str, load: Load) -> Endpoint:
    async with httpx.AsyncClient(**client_options(url)) as client:
        model = await model_name(client)
        cards = (await call(client, "GET", "/v1/models"))["data"]
        names = tuple(str(card.get("id")) for card in cards)
        endpoint = Endpoint(url, model, cards[0].get("owned_by") == "vllm", names)
        if has_made_up_text(load):
            body = {"model": model, "prompt": WORDS, "add_special_tokens": False}
            with contextlib.suppress(PacelineError, LookupError):  # then words stand for tokens
                tokens = (await call(client, "POST", "/tokenize", body))["tokens"]
                endpoint = replace(endpoint, tokens=tuple(tokens))
        request = Request({"messages": [{"role": "user", "content": _WARM_UP}]})
        if load.workloads[0].first.route == COMPLETIONS:  # a base model has no chat template
            request = Request({"prompt": _WARM_UP}, COMPLETIONS)
        turn = Turn(0, 0, 0, "warm-up", 1, [request])
        await ask(client, _calls(endpoint, turn, min(16, load.max_tokens), True)[0], 0)
        return endpoint


def _calls(endpoint: Endpoint, turn: Turn, max_tokens: int, caps: bool) -> list[Call]:
    """Encoded beforehand, so that a long prompt holds up no other request."""
    calls, salt = [], secrets.token_hex(8)
    for request, body in zip(
        turn.requests, requests(endpoint, turn, max_tokens, caps), strict=True
    ):
        headers = {"x-session-id": digest(salt, request.session)} if request.session else {}
        choices = body["n"] if type(body.get("n")) is int and body["n"] > 0 else 1
        calls.append(Call(request.route, json.dumps(body).encode(), headers, choices))
    return calls


class _Sender:
    """Each request in flight has a client of its own. httpx searches a shared pool's connections
    in a time that grows with their square, which at some hundreds would swamp the latency."""

    def __init__(self, url: str, turn: Turn, calls: list[Call]) -> None:
        self._turn, self._calls = turn, calls
        self._options = client_options(url)
        self._options["verify"] = httpx.create_ssl_context()  # slow to make, so shared
        self.idle: list[httpx.AsyncClient] = []
        self._room = asyncio.Semaphore(MAX_STREAMS)
        self.started, self.late_seconds = time.perf_counter(), 0.0
        self.answers: list[Answer] = []
        self.refused: list[tuple[Request, RefusedError]] = []

    def jobs(self) -> list[Coroutine[Any, Any, None]]:
        sessions = self._turn.sessions()
        if isinstance(streams := self._turn.level, str):
            return list(map(self._session, sessions))
        waiting = iter(sessions)

        async def stream() -> None:
            for session in waiting:
                await self._session(session)

        return [stream() for _ in range(streams)]

    async def _session(self, numbers: list[int]) -> None:
        """A turn goes at its own time, or when the one before is answered if that is later."""
        arrivals, free = self._turn.arrivals, self.started
        for number in numbers:
            due = max(free, self.started + arrivals[number]) if arrivals else time.perf_counter()
            await asyncio.sleep(due - time.perf_counter())
            async with self._room:
                self.late_seconds = max(self.late_seconds, time.perf_counter() - due)
                client = self.idle.pop() if self.idle else httpx.AsyncClient(**self._options)
                try:
                    self.answers.append(await ask(client, self._calls[number], due))
                except RefusedError as refusal:
                    # Only an open loop may overload it. Streams beyond its limit would spin.
                    if refusal.status not in _BAD_REQUEST + (_OVERLOADED if arrivals else ()):
                        raise
                    self.refused.append((self._turn.requests[number], refusal))
                finally:
                    self.idle.append(client)
            free = time.perf_counter()

    def refusals(self) -> list[Refusals]:
        counts = Counter(refusal.status for _, refusal in self.refused)
        firsts = {e.status: f"{request.place}: {e}" for request, e in reversed(self.refused)}
        return [Refusals(status=s, count=n, first=firsts[s]) for s, n in counts.items()]


async def measure(endpoint: Endpoint, turn: Turn, load: Load) -> Phase:
    calls = _calls(endpoint, turn, load.max_tokens, load.caps)
    async with httpx.AsyncClient(**client_options(endpoint.url)) as client:
        return await _phase(client, turn, calls)


async def _phase(client: httpx.AsyncClient, turn: Turn, calls: list[Call]) -> Phase:
    await asyncio.sleep(_COUNTS_SETTLE_SECONDS)
    before = await read_counters(client)
    sender, k_over_time = _Sender(str(client.base_url), turn, calls), []

    async def sample_k() -> None:
        while before.is_paceline:
            await asyncio.sleep(_SAMPLE_K_SECONDS)
            with contextlib.suppress(PacelineError):
                k = (await speculation(client)).k
                k_over_time.append((round(time.perf_counter() - sender.started, 1), k))

    sampler = asyncio.create_task(sample_k())
    jobs = list(map(asyncio.create_task, sender.jobs()))
    try:
        await asyncio.gather(*jobs)
        seconds = time.perf_counter() - sender.started
    finally:
        for task in (sampler, *jobs):
            task.cancel()
        await asyncio.gather(sampler, *jobs, return_exceptions=True)
        for idle in sender.idle:
            await idle.aclose()
    if not (answers := sender.answers):
        raise PacelineError(f"every request of a phase was refused. {sender.refusals()[0].first}")

    await asyncio.sleep(_COUNTS_SETTLE_SECONDS)
    after = await read_counters(client)
    counted, rounds = after.totals - before.totals, after.drafter_rounds - before.drafter_rounds
    tokens, overall = sum(answer.tokens for answer in answers), counted.overall
    decoding = sum(answer.decode_seconds for answer in answers)
    return Phase(
        turn=turn.number,
        repeat=turn.repeat,
        workload=turn.workload,
        concurrency=turn.level if isinstance(turn.level, int) else 0,
        pace=turn.level if isinstance(turn.level, str) else None,
        requests=len(answers),
        output_tokens=tokens,
        seconds=seconds,
        request_seconds=sum(answer.ttft_seconds for answer in answers) + decoding,
        output_tokens_per_second=tokens / seconds,
        ttft_ms=1000 * median(answer.ttft_seconds for answer in answers),
        time_per_token_ms=1000 * decoding / max(sum(a.decoded_tokens for a in answers), 1),
        ttfts_ms=Spread.of([1000 * answer.ttft_seconds for answer in answers]),
        times_per_token_ms=Spread.of(
            [1000 * a.decode_seconds / a.decoded_tokens for a in answers if a.decoded_tokens]
        ),
        refused=sender.refusals(),
        late_ms=round(1000 * sender.late_seconds, 1),
        mean_accepted_length=overall.mean_accepted_length if any(overall.drafted) else None,
        acceptance_by_position=overall.acceptance_by_position,
        by_k=counted.by_k,
        accepted_by_source={s: n.accepted_tokens for s, n in counted.by_source.items()},
        k_over_time=k_over_time,
        hit_rate=(after.drafter_hits - before.drafter_hits) / rounds if rounds > 0 else None,
    )
