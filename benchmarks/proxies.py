"""Processor time for each streamed chunk, outside vLLM's engine, behind each of Ray's proxies."""

import time
from collections import Counter

import psutil

from benchmarks.rig import stream_chunks, subfolder, workshop
from serve.bench.arms import plain_vllm
from serve.config.file import read_config_file
from tests.servers import HAPROXY, serving, write_config
from tests.tiny import args_for

STREAMS, REQUESTS, TOKENS = 64, 2, 250
IDLE_SECONDS = 10
_PARTS = {"ServeReplica": "API", "drafting.engine": "API", "proxy": "proxy", "Proxy": "proxy"}


def spent() -> Counter[str]:
    seconds = Counter[str]()
    for process in psutil.Process().children(recursive=True):
        title = " ".join(process.cmdline()[:4])
        if not title.startswith("VLLM::"):
            part = next((part for mark, part in _PARTS.items() if mark in title), "other")
            seconds[part] += sum(process.cpu_times()[:2])
    return seconds


def measure(name: str, url: str) -> None:
    stream_chunks(url, STREAMS, 1, 20)
    before = spent()
    time.sleep(IDLE_SECONDS)
    idle, before, began = spent() - before, spent(), time.perf_counter()
    chunks = stream_chunks(url, STREAMS, REQUESTS, TOKENS)
    seconds, used = time.perf_counter() - began, spent() - before
    added = {part: used[part] - idle[part] * seconds / IDLE_SECONDS for part in sorted(used)}
    parts = ", ".join(f"{part} {1e6 * cost / chunks:.0f}" for part, cost in added.items())
    print(
        f"{name}: {1e6 * sum(added.values()) / chunks:.0f} µs a chunk ({parts}), or "
        f"{1e6 * used.total() / chunks:.0f} with the {idle.total() / IDLE_SECONDS:.0%} of a core "
        f"that it takes when idle; {chunks / seconds:.0f} chunks/s",
        flush=True,
    )


def main() -> None:
    with workshop() as root:
        args = args_for(root, "draft_model", speculate=False)  # one token a chunk
        with plain_vllm(read_config_file(write_config(root, args)).apps[0], k=0) as url:
            measure("vLLM's own server", url)
        for name, env in (("Python proxy", {}), ("HAProxy", HAPROXY)):
            with serving(subfolder(root), args, env=env) as server:
                measure(name, server.url)


if __name__ == "__main__":
    main()
