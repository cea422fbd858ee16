"""An application on real engines and worker nodes, deployed with `paceline rollout`."""

import contextlib

import httpx
import yaml

from cluster.live.inventory import deployed_configs
from cluster.ray_internals import serve_details
from serve.bench.ports import free_port
from tests.clusters import ray_cluster, replicas, stream_text, streaming_load
from tests.servers import HANG_SECONDS, paceline, pin
from tests.tiny import args_for


class Deployed:
    def __init__(self, nodes, models, folder, count, pair="draft_model"):
        self._pair = pair
        self.nodes, self._models, self._count = nodes, models, count
        self._path, self._port = folder / "config.yaml", free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.http = httpx.Client(base_url=self.url, timeout=HANG_SECONDS, trust_env=False)

    def args(self, pair=None, rollout=None, **engine_args):
        args = args_for(self._models, pair or self._pair, **engine_args)
        args["target"]["replicas"] = self._count
        # Engines share this machine's cores, so their latency says nothing about a release.
        return args | {"rollout": {"observe_s": 1, "max_slowdown": 1000} | (rollout or {})}

    def max_model_len(self):
        return self.http.get("/v1/models").json()["data"][0]["max_model_len"]

    def status(self):
        return self.http.get("/speculation").raise_for_status().json()

    def running_args(self):
        return self.args(max_model_len=self.max_model_len())

    def next_args(self, **keys):
        """Those of a new release, whichever runs now."""
        return self.args(max_model_len=self.max_model_len() - 1, **keys)

    def command(self, args, others=(), **keys):
        whole_core = {"name": "Target", "ray_actor_options": {"num_cpus": 1}}
        app = {"name": "chat", "import_path": "serve.app:build", "args": args, **keys}
        document = {
            "http_options": {"host": "127.0.0.1", "port": self._port},
            "proxy_location": "HeadOnly",
            "applications": [app | {"deployments": [whole_core]}, *others],
        }
        self._path.write_text(yaml.safe_dump(document))
        return ["rollout", self._path, "--address", self.nodes.address]

    def rollout(self, args, *flags, others=(), exits=0, **keys):
        """What the command has printed."""
        done = paceline(*self.command(args, others, **keys), *flags)
        print(output := done.stdout + done.stderr)
        assert done.returncode == exits, output
        return output

    @contextlib.contextmanager
    def failing_no_request(self, plain_text):
        """Streams all through the block. Every text must be that of vLLM without speculation."""
        expected = plain_text("abc", 40)
        with streaming_load(self.url) as load:
            yield
        assert (load.failures, set(load.texts)) == ([], {expected})
        assert stream_text(self.http, "abc", 40) == expected

    @contextlib.contextmanager
    def pinned(self, k):
        pin(self.http, k)
        try:
            yield
        finally:
            pin(self.http, None)


@contextlib.contextmanager
def deployed(models, folder, cores, count, others=(), pair="draft_model"):
    """`count` replicas of a core each, on worker nodes with these numbers of `cores`."""
    with ray_cluster() as nodes:
        for number in cores:
            nodes.add(num_cpus=number)
        chat = Deployed(nodes, models, folder, count, pair)
        with chat.http:
            chat.rollout(chat.args(), others=others)
            yield chat


def replica_ids():
    return {replica["replica_id"] for replica in replicas()}


def configs():
    return deployed_configs(serve_details())
