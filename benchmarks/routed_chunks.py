"""What routing adds to the processor time of a streamed chunk, outside vLLM's engines.

Two servers of two replicas each run side by side and take load in turn. One has Serve's own
routing, and the other Paceline's, with a gateway. Idle time is counted too.
"""

import contextlib
import time
from collections import defaultdict
from unittest.mock import patch

import yaml

import serve.app
from benchmarks.rig import stream_chunks, subfolder, workshop
from drafting.environment import EQUAL_PRIORITY, WITH_HAPROXY
from serve.bench.intervals import estimate
from serve.bench.ports import free_port
from tests.e2e.fleets import by_replica, fleet
from tests.servers import BIN, HAPROXY, ROOT, Server, eventually
from tests.tiny import args_for

STREAMS, TOKENS, ROUNDS = 64, 250, 6
_OTHER_PORTS = {
    "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": "30500",
    "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": "8501",
    "RAY_SERVE_HAPROXY_METRICS_PORT": "9102",
    "RAY_SERVE_HAPROXY_STATS_PORT": "8405",
}


def unrouted(args):
    with patch.multiple(serve.app, router_options=lambda _: {}, routed=lambda target, *_: target):
        return serve.app.build(args)


@contextlib.contextmanager
def running(folder, applications, env):
    port = free_port()
    document = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": applications}
    (folder / "config.yaml").write_text(yaml.safe_dump(document))
    env = EQUAL_PRIORITY | env | {"PYTHONPATH": str(ROOT)}
    server = Server([BIN / "serve", "run", "--address", "local", "config.yaml"], folder, port, env)
    try:
        server.wait_until_ready()
        eventually(lambda: len(by_replica(server.http, "paceline_engine_up", "tiny")) == 2)
        yield server
    finally:
        server.kill()


def microseconds_a_chunk(server, prefix):
    processes = set(server.descendants()) - set(server.engines())

    def spent():
        return sum(sum(process.cpu_times()[:2]) for process in processes if process.is_running())

    before = spent()
    chunks = stream_chunks(server.url + prefix, STREAMS, 1, TOKENS)
    return 1e6 * (spent() - before) / chunks


def main():
    with workshop() as root:
        args = args_for(root, "draft_model", speculate=False)  # one token a chunk
        args["target"]["replicas"] = 2
        peer = {"name": "tiny", "import_path": "benchmarks.routed_chunks:unrouted", "args": args}
        for name, env in (("Python proxy", {}), ("HAProxy", HAPROXY | WITH_HAPROXY)):
            with (
                running(subfolder(root), [peer], env | _OTHER_PORTS) as plain,
                running(subfolder(root), fleet(tiny=args), env) as routed,
            ):
                arms = {
                    "Serve's": (plain, ""),
                    "by cache": (routed, "/tiny"),
                    "by model": (routed, ""),
                }
                time.sleep(10)
                costs = defaultdict(list)
                for turn in range(ROUNDS + 1):  # the first warms up
                    for arm in list(arms)[:: 1 if turn % 2 else -1]:
                        costs[arm].append(microseconds_a_chunk(*arms[arm]))
            peers = costs.pop("Serve's")[1:]
            print(
                f"{name}: {estimate((0, c) for c in peers).text('{:.0f}', ' µs a chunk', 'round')}"
            )
            for arm, own in costs.items():
                ratios = ((0, ours / theirs) for ours, theirs in zip(own[1:], peers, strict=True))
                print(f"  routed {arm}: {estimate(ratios).text()}", flush=True)


if __name__ == "__main__":
    main()
