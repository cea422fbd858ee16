"""Real servers for tests, each in a process session of its own."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import httpx
import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from drafting.environment import EQUAL_PRIORITY
from serve.bench.ports import free_port
from serve.http.client import answers

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parent.parent
HAPROXY = {"RAY_SERVE_ENABLE_HA_PROXY": "1", "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2"}
HANG_SECONDS = 900
"""The limit of every wait whose length is not the promise under test. Only a hang reaches it."""
FROZEN_ENGINE_SECONDS = 30
"""In which a frozen engine must be noticed. That takes a timer's 10 s on any machine."""


def samples(http):
    text = http.get("/metrics").raise_for_status().text
    found = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    series = Counter((sample.name, frozenset(sample.labels.items())) for sample in found)
    assert [name for (name, _), times in series.items() if times > 1] == []
    return found


def eventually(condition, seconds=HANG_SECONDS, every=0.2):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(every)
    return outcome


def pin(http, k, headers=None):
    """The replica that answers has the pin, and the Autotuner its steps so far."""

    def answered():
        response = http.put("/speculation", json={"pinned": k}, headers=headers)
        return response.status_code != 503 and response

    return eventually(answered).raise_for_status().json()


def write_config(folder, args, port=8000, **app):
    application = {"name": "chat", "import_path": "serve.app:build", "args": args, **app}
    document = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(document, sort_keys=False))
    return path


def paceline(*words, **options):
    command = [BIN / "paceline", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS, **options)


def polling_threads(process):
    """How many of a process's threads poll Gloo's sockets."""
    names = [path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/comm")]
    return names.count("gloo_tcp_loop\n")


class Server:
    def __init__(self, command, folder, port, env=None):
        self.url = f"http://127.0.0.1:{port}"
        self._key = (env or {}).get("PACELINE_API_KEY", "none").strip()
        self._admin = {"Authorization": f"Bearer {(env or {}).get('PACELINE_ADMIN_KEY')}"}
        headers = {"Authorization": f"Bearer {self._key}"}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=HANG_SECONDS, trust_env=False
        )
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self._key, max_retries=0, timeout=HANG_SECONDS
        )
        self._log = folder / "server.log"
        self._seen = set()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **(env or {})},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text()

    def descendants(self):
        """Every live process that this server was ever seen to have started."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        alive = []
        for process in self._seen:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def named(self, title):
        found = []
        for process in self.descendants():
            with contextlib.suppress(psutil.Error):
                if title in " ".join(process.cmdline()[:1]):
                    found.append(process)
        return found

    def engines(self):
        """Found by their log lines, since setproctitle can silently fail to name a process."""
        pids = set(map(int, re.findall(r"\(EngineCore pid=(\d+)\)", self.ray_logs())))
        return [process for process in self.descendants() if process.pid in pids]

    def wait_until_ready(self):
        deadline = time.monotonic() + HANG_SECONDS
        while not answers(f"{self.url}/health"):
            failed = self.process.poll() is not None or "did not start" in self.log
            assert not failed, self.log[-6000:]
            assert time.monotonic() < deadline, self.log[-6000:]
            time.sleep(1)

    def status(self):
        """The Autotuner's. While that is late, a replica answers with its own view."""

        def answered():
            status = self.http.get("/speculation").raise_for_status().json()
            return status["autotuner"] != "unreachable" and status

        return eventually(answered)

    def replicas(self):
        """A replica that has been silent for a few seconds is left out until it reports again."""
        return eventually(lambda: self.status()["replicas"])

    def pin(self, k):
        return pin(self.http, k, self._admin)

    def samples(self):
        return samples(self.http)

    def metric(self, name):
        return sum(sample.value for sample in self.samples() if sample.name == name)

    def ray_logs(self):
        raylet = self.named("raylet/raylet")[0]
        (folder,) = (w.partition("=")[2] for w in raylet.cmdline() if w.startswith("--log_dir="))
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        return "".join(path.read_text(errors="replace") for path in files)

    def open_request(self, headers=None, **body):
        """A long completion on a socket, to be closed at any moment."""
        data = json.dumps({"prompt": "a", "max_tokens": 2000, "ignore_eos": True, **body})
        client = socket.create_connection(("127.0.0.1", self.http.base_url.port), HANG_SECONDS)
        extra = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {self._key}\r\n"
            f"{extra}Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n".encode()
        )
        time.sleep(0.02)  # a body that comes after its headers is HAProxy's hard case
        client.sendall(data.encode())
        return client

    def leave_twenty_times(self, kind, max_num_seqs):
        """Four at a time. A generation that ran on would be counted as finished by its length."""

        def held(count):
            names = ("vllm:num_requests_running", "vllm:num_requests_waiting")
            eventually(lambda: sum(s.value for s in self.samples() if s.name in names) == count)

        self.pin(0)
        held(0)
        before = self.metric("vllm:request_success_total")
        ahead = max_num_seqs if kind == "queued" else 0
        for _ in range(5):
            with contextlib.ExitStack() as blockers:
                if ahead:
                    blockers.enter_context(self.open_request(n=ahead, stream=True))
                    held(ahead)
                clients = [self.open_request(stream=kind == "streaming") for _ in range(4)]
                held(ahead + 4)
                for client in clients:
                    client.close()
                held(ahead)
            held(0)
        assert self.metric("vllm:request_success_total") == before

    def complete(self, prompt, max_tokens, **options):
        options = {"temperature": 0, "extra_body": {"ignore_eos": True}} | options
        return self.openai.completions.create(
            model="tiny", prompt=prompt, max_tokens=max_tokens, **options
        )

    def press_ctrl_c(self):
        """As a terminal does: to the whole process group."""
        self.descendants()
        os.killpg(self.process.pid, signal.SIGINT)

    def kill(self):
        for process in self.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def serving(folder, args, launcher="paceline", env=None, wait=True, **app):
    """`paceline run` or plain `serve run`, on a config with these args."""
    port = free_port()
    config = write_config(folder, args, port, **app)
    # Otherwise `serve run` joins whichever cluster is running on this machine.
    own_cluster = ["--address", "local"] if launcher == "serve" else []
    env = EQUAL_PRIORITY | (env or {}) if own_cluster else env  # `paceline run` sets it itself
    server = Server([BIN / launcher, "run", *own_cluster, config], folder, port, env)
    try:
        if wait:
            server.wait_until_ready()
        yield server
    finally:
        server.kill()


def on_the_v2_runner(folder):
    """A `runtime_env` under which every engine process uses Triton's interpreter."""
    hook = "from tests.engine.interpreter import interpret_triton\ninterpret_triton()"
    (folder / "sitecustomize.py").write_text(hook)
    return {"env_vars": {"PYTHONPATH": f"{folder}:{ROOT}"}}
