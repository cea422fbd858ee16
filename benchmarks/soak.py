"""Steady load with bursts of ten times capacity, clients that leave, and the tuner and a drafter
killed. It fails if an answer is wrong, a refusal is unclear, or memory grows."""

import asyncio
import random
import statistics
import sys
import time
from collections import Counter

import httpx
import psutil

from benchmarks.rig import client, completion, subfolder, text_of, workshop
from serve.bench.arms import plain_vllm
from serve.config.file import read_config_file
from tests.collector import collecting
from tests.servers import Server, serving, write_config
from tests.tiny import args_for

SECONDS, RUNNING, QUEUED = 900, 8, 8
ASKS = [(prompt, n) for prompt in ("Hi", "Tell me a story.", "abc" * 60) for n in (20, 80, 250)]
SOUND = {"right", "refused", "left"}
MAX_GROWTH_MIB = 50


class Soak:
    def __init__(self, server: Server, http: httpx.AsyncClient, expected: dict) -> None:
        self.server, self.http, self.expected = server, http, expected
        self.outcomes, self.kills = Counter[str](), Counter[str]()
        self.memory: list[float] = []
        self._random, self._until = random.Random(7), time.monotonic() + SECONDS

    async def ask(self) -> None:
        self.outcomes[await self._outcome()] += 1

    async def _outcome(self) -> str:
        ask, chance = self._random.choice(ASKS), self._random.random
        patience = chance() if chance() < 0.15 else None
        try:
            async with asyncio.timeout(patience):
                body = completion(*ask, stream=chance() < 0.5)
                response = await self.http.post("/v1/completions", json=body)
            if response.is_success:
                return "right" if text_of(response) == self.expected[ask] else "WRONG"
            clear = response.headers["Retry-After"] and response.json()["error"]["message"]
            return "refused" if clear and response.status_code == 429 else str(response.status_code)
        except TimeoutError:
            return "left"
        except Exception as error:
            return repr(error)

    async def burst(self) -> None:
        await asyncio.gather(*(self.ask() for _ in range(10 * (RUNNING + QUEUED))))

    async def kill(self) -> None:
        drafters = [p for p in self.server.descendants() if "draft" in p.cmdline()]
        victims = {"tuner": self.server.named("ray::Autotuner"), "drafter": drafters}
        kind = min(victims, key=self.kills.__getitem__)
        victims[kind][0].kill()
        self.kills[kind] += 1

    async def weigh(self) -> None:
        """The processes that live through it all."""
        titles = (
            "ServeReplica:chat:Target",
            "ProxyActor",
            "ServeController",
            "gcs_server",
            "raylet",
        )
        lasting = [process for title in titles for process in self.server.named(title)]
        lasting += [p for p in lasting[0].children() if p.status() != psutil.STATUS_ZOMBIE]
        self.memory.append(sum(process.memory_info().rss for process in lasting) / 2**20)

    async def every(self, seconds: float, action) -> None:
        while time.monotonic() + seconds < self._until:
            await asyncio.sleep(seconds)
            await action()


async def soak(server: Server, expected: dict) -> Soak:
    async with client(server.url) as http:
        run = Soak(server, http, expected)
        steady = [run.every(0.05, run.ask) for _ in range(RUNNING // 2)]
        faults = run.every(30, run.burst), run.every(130, run.kill), run.every(10, run.weigh)
        await asyncio.gather(*steady, *faults)
    return run


def main() -> None:
    with workshop() as root, collecting() as collector:
        args = args_for(root, "separate", max_num_seqs=RUNNING)
        args["limits"] = {"max_queued_requests": QUEUED}
        # On a model this small the tuner would stop drafting, and leave the drafter idle.
        args |= {"tracing": {"endpoint": collector.grpc}, "autotune": {"lengths": [2, 4]}}
        with (
            plain_vllm(read_config_file(write_config(root, args)).apps[0], k=0) as url,
            httpx.Client(base_url=url, timeout=120, trust_env=False) as plain,
        ):
            bodies = {ask: completion(*ask, stream=False) for ask in ASKS}
            expected = {
                a: text_of(plain.post("/v1/completions", json=b)) for a, b in bodies.items()
            }
        with serving(subfolder(root), args) as server:
            replicas = [replica["id"] for replica in server.status()["replicas"]]
            run = asyncio.run(soak(server, expected))
            status = server.status()
    fifth = len(run.memory) // 5
    fifths = [statistics.median(run.memory[i * fifth : (i + 1) * fifth]) for i in range(5)]
    restarted = replicas != [replica["id"] for replica in status["replicas"]]
    print(f"Requests: {dict(run.outcomes)}. Killed: {dict(run.kills)}. Restarted: {restarted}.")
    print(f"Drafts accepted: {status['accepted_tokens']}. Tuner: {status['autotuner']}.")
    print(f"MiB in each fifth of the run: {', '.join(f'{mib:.0f}' for mib in fifths)}")
    sys.exit(run.outcomes.keys() != SOUND or restarted or fifths[-1] - fifths[1] > MAX_GROWTH_MIB)


if __name__ == "__main__":
    main()
