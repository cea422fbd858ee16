"""Processor time for each streamed chunk, outside vLLM's engine, behind each of Ray's proxies."""

import time
from collections import Counter

import psutil

from benchmarks.rig import stream_chunks, subfolder, workshop
from serve.bench.arms import plain_vllm
from serve.config_file import read_config_file
from tests.servers import HAPROXY, serving, write_config
from tests.tiny import args_for

STREAMS, REQUESTS, TOKENS = 64, 2, 250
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
    before, began = spent(), time.perf_counter()
    chunks = stream_chunks(url, STREAMS, REQUESTS, TOKENS)
    rate, used = chunks / (time.perf_counter() - began), spent() - before
    parts = ", ".join(f"{part} {1e6 * s / chunks:.0f}" for part, s in sorted(used.items()))
    each = 1e6 * used.total() / chunks
    print(f"{name}: {each:.0f} µs a chunk ({parts}); {rate:.0f} chunks/s", flush=True)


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
