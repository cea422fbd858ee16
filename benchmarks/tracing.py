"""Throughput with every request traced, over that of a twin server with tracing off."""

import statistics
import time

from benchmarks.rig import stream_chunks, subfolder, workshop
from tests.collector import collecting
from tests.servers import serving
from tests.tiny import args_for

PAIRS, STREAMS, REQUESTS, TOKENS = 30, 16, 1, 128


def seconds(url: str) -> float:
    began = time.perf_counter()
    stream_chunks(url, STREAMS, REQUESTS, TOKENS)
    return time.perf_counter() - began


def main() -> None:
    with workshop() as root, collecting() as collector:
        args = args_for(root, "draft_model", max_k=3) | {"autotune": {"enabled": False}}
        # Exported at once, so that the cost falls in the traced server's own turn.
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.grpc, "OTEL_BSP_SCHEDULE_DELAY": "500"}
        with serving(subfolder(root), args) as off, serving(subfolder(root), args, env=env) as on:
            ratios = []
            for pair in range(-2, PAIRS):  # the first two warm up
                took = {server: seconds(server.url) for server in (off, on)[:: (-1) ** (pair % 2)]}
                ratios += [took[off] / took[on]] * (pair >= 0)
    error = statistics.stdev(ratios) / PAIRS**0.5
    print(f"Traced over untraced: {statistics.geometric_mean(ratios):.3f} +- {error:.3f}")
    print(f"{STREAMS * REQUESTS * TOKENS / took[off]:.0f} tokens/s, {len(collector.spans)} spans")


if __name__ == "__main__":
    main()
