"""Replays a trace of prefix blocks through the routing policy, on simulated replicas.

    python -m benchmarks.routing mooncake_conversations.jsonl

Requests are made into text, and go through the real hashing, ranking and seats, by turns through
several routers. Only the engines are simulated: an LRU cache of blocks, and a time for each token.
"""

import heapq
import json
import random
import statistics
import sys
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path

from serve.routing.policy import Holdings, rank
from serve.routing.prompts import Prompt, read_prompt
from serve.routing.replicas import NEWS_SECONDS_A_REPLICA
from serve.routing.seats import Claim, Seats

REPLICAS, ROUTERS, MAX_NUM_SEQS, SEEDS = 8, 2, 256, 20
BLOCK_TOKENS, BYTES_A_TOKEN = 512, 4
PREFILL_SECONDS, DECODE_SECONDS = 1 / 10_000, 1 / 50
NEWS_SECONDS = NEWS_SECONDS_A_REPLICA * REPLICAS


@dataclass
class Cache:
    blocks: int
    held: OrderedDict = field(default_factory=OrderedDict)

    def read(self, request: dict) -> int:
        """How many of the prompt's tokens it held."""
        ids = request["hash_ids"]
        hits = next((n for n, block in enumerate(ids) if block not in self.held), len(ids))
        for block in reversed(ids):  # as in vLLM, a prompt's end is evicted first
            self.held[block] = self.held.pop(block, None)
        while len(self.held) > self.blocks:
            self.held.popitem(last=False)
        return min(hits * BLOCK_TOKENS, request["input_length"])


@dataclass
class Outcome:
    hits: float
    """As a share of those of one cache as large as all together."""
    peaks: dict[str, float]
    """The busiest replica over the mean, by each measure of load."""


def prompt_of(request: dict) -> Prompt:
    size = BLOCK_TOKENS * BYTES_A_TOKEN
    text = "".join(f"{block:8}" * (size // 8) for block in request["hash_ids"])
    body = {"model": "m", "prompt": text[: request["input_length"] * BYTES_A_TOKEN]}
    return read_prompt(json.dumps(body).encode())


def by_load(replicas, _prompt):
    return sorted(replicas, key=lambda replica: (replica.active, random.random()))


def replay(trace, prompts, policy=rank, cache_tokens=2_000_000) -> Outcome:
    now, ends, in_flight = 0.0, [], [0] * REPLICAS
    seats = [Seats(lambda n=n: in_flight[n], lambda: now) for n in range(REPLICAS)]
    views = [[Holdings(MAX_NUM_SEQS) for _ in seats] for _ in range(ROUTERS)]
    cursors, asked_at = [[0] * REPLICAS for _ in views], [-1.0] * ROUTERS
    caches = [Cache(cache_tokens // BLOCK_TOKENS) for _ in seats]
    pooled = Cache(REPLICAS * cache_tokens // BLOCK_TOKENS)
    loads = {name: [0.0] * REPLICAS for name in ("requests", "busy time", "tokens computed")}
    hits = pooled_hits = 0
    for request, prompt in zip(trace, prompts, strict=True):
        now, router = request["timestamp"] / 1000, random.randrange(ROUTERS)
        while ends and ends[0][0] <= now:
            in_flight[heapq.heappop(ends)[1]] -= 1
        view = views[router]
        if now - asked_at[router] > NEWS_SECONDS:
            asked_at[router] = now
            for n, holdings in enumerate(view):
                news = seats[n].news(str(router), cursors[router][n])
                holdings.load, cursors[router][n] = news.load, news.cursor
                for other in news.prompts:
                    holdings.add(other)

        n = view.index(policy(view, prompt)[0])
        in_flight[n] += 1
        seats[n].hold(Claim(str(router), "", prompt))
        seats[n].take("")
        view[n].load = seats[n].load()
        view[n].add(prompt)

        cached = caches[n].read(request)
        hits, pooled_hits = hits + cached, pooled_hits + pooled.read(request)
        computed, written = request["input_length"] - cached, request["output_length"]
        seconds = computed * PREFILL_SECONDS + written * DECODE_SECONDS
        heapq.heappush(ends, (now + seconds, n))
        for load, amount in zip(loads.values(), (1, seconds, computed + written), strict=True):
            load[n] += amount
    peaks = {name: max(load) / statistics.mean(load) for name, load in loads.items()}
    return Outcome(hits / pooled_hits, peaks)


def spread(values) -> str:
    values = sorted(values)
    return f"{statistics.median(values):.3f} ({values[0]:.3f} to {values[-1]:.3f})"


def main(path: str) -> None:
    trace = [json.loads(line) for line in Path(path).read_text().splitlines() if line.strip()]
    prompts = [prompt_of(request) for request in trace]
    print(f"{len(trace)} requests, {REPLICAS} replicas; median and range of {SEEDS} seeds")
    for name, policy in (("Paceline", rank), ("least loaded", by_load)):
        for cache_tokens in (500_000, 2_000_000):
            outcomes = []
            for seed in range(SEEDS):
                random.seed(seed)
                outcomes.append(replay(trace, prompts, policy, cache_tokens))
            print(f"{name}, {cache_tokens:,} tokens of cache each")
            print(f"  hits over a pooled cache's: {spread(o.hits for o in outcomes)}")
            for measure in outcomes[0].peaks:
                print(
                    f"  busiest over mean, {measure}: {spread(o.peaks[measure] for o in outcomes)}"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
