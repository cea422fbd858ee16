"""Starts and stops the servers that a comparison measures."""

import contextlib
import copy
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from drafting.engine.cpu import cpu_environment, usable_cores
from drafting.engine.cpu_defaults import cpu_options
from drafting.engine.options import plain_options
from drafting.engine.process import plain_vllm_command
from drafting.faults import PacelineError
from serve.client import answers
from serve.config_file import App, ConfigFile

_START_SECONDS = 3600
_STOP_SECONDS = 60


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def paceline(path: Path, app: App) -> contextlib.AbstractContextManager[str]:
    port = free_port()
    command = [sys.executable, "-P", "-m", "serve.cli", "run", str(path), "--port", str(port)]
    return _serving(command, {}, f"http://127.0.0.1:{port}{app.route_prefix.rstrip('/')}")


@contextlib.contextmanager
def variant(file: ConfigFile, app: App, section: str, **keys: Any) -> Iterator[str]:
    """Paceline on the same config, with some keys of one section changed or, for None, removed."""
    args = app.config.model_dump(exclude_defaults=True)
    args[section] = {k: v for k, v in (args.get(section, {}) | keys).items() if v is not None}
    document = copy.deepcopy(file.document)
    document["applications"][app.index] |= {"args": args, "deployments": []}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.yaml")
        path.write_text(yaml.safe_dump(document), encoding="utf-8")
        with paceline(path, app) as url:
            yield url


def plain_vllm(app: App, k: int) -> contextlib.AbstractContextManager[str]:
    """The same target, drafter and options, with the cores and settings of Paceline's target."""
    spec, port, env = app.config.engine_spec(), free_port(), dict(app.env_vars)
    options = plain_options(spec, k) | {"host": "127.0.0.1", "port": port}
    if spec.on_cpu:
        environ = os.environ | env
        options, _ = cpu_options(options, environ)
        env |= cpu_environment(
            options, environ, usable_cores(), spec.devices, *app.config.cpu_share(0)
        )
    return _serving(plain_vllm_command(options), env, f"http://127.0.0.1:{port}")


@contextlib.contextmanager
def _serving(command: list[str], env: Mapping[str, str], url: str) -> Iterator[str]:
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            command, env={**os.environ, **env}, stdout=log, stderr=log, start_new_session=True
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not answers(f"{url}/health"):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    tail = "\n".join(log.read().decode(errors="replace").splitlines()[-15:])
                    raise PacelineError(f"the server did not start. Its last words:\n{tail}")
                time.sleep(1)
            yield url
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_SECONDS)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
