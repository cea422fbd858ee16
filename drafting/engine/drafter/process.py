"""Starts and watches a separate drafter's process. Loads no vLLM.

A process of its own keeps Ray's threads from sharing the interpreter with the drafting loop.
"""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import IO

from drafting.engine.cpu.setup import CpuShare, set_up_cpu
from drafting.engine.drafter.options import drafter_options
from drafting.environment import BOUND_CORES, NO_WORKER_PROCESS, QUIET_ENVIRONMENT
from drafting.remote.load import DrafterLoad
from drafting.remote.protocol import Endpoint
from drafting.spec import DrafterSpec

# Branches that may run ahead at once, over all sequences. On a CPU, each slows the others.
_CPU_BRANCHES, _GPU_BRANCHES = 8, 256


class DrafterProcess:
    def __init__(
        self, spec: DrafterSpec, name: str, host: str, share: CpuShare | None = None
    ) -> None:
        """Return once it is listening."""
        options = drafter_options(spec)
        environ: Mapping[str, str] = QUIET_ENVIRONMENT | os.environ
        if spec.on_cpu:
            options, added = set_up_cpu(options, environ, 1, share or CpuShare())
            environ = {**environ, **added}
        reading, writing = os.pipe()
        job = {
            "options": options,
            "spec": asdict(spec),
            "max_branches": _CPU_BRANCHES if spec.on_cpu else _GPU_BRANCHES,
            "host": host,
            "reports": writing,
        }
        if BOUND_CORES not in environ:
            environ = {**environ, **NO_WORKER_PROCESS}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "drafting.engine", "draft", json.dumps(job)],
            env=environ,
            stdin=subprocess.PIPE,  # carries the secret, and its end stops the process
            pass_fds=[writing],
            text=True,
            process_group=0,  # vLLM may start children, which must end with it
        )
        os.close(writing)
        secret = secrets.token_urlsafe(32)
        print(secret, file=self.process.stdin, flush=True)
        reports = os.fdopen(reading)
        first = json.loads(reports.readline() or '{"error": "its process ended"}')
        if "error" in first:
            self.stop()
            cause = first["error"].replace("target.engine_args", "drafter.engine_args")
            raise RuntimeError(f"the drafter: {cause}")
        self.endpoint = Endpoint(name, host, first["port"], secret)
        self.load = DrafterLoad()
        self.heard_at = time.monotonic()
        threading.Thread(target=self._follow, args=(reports,), daemon=True).start()

    def _follow(self, reports: IO[str]) -> None:
        with reports:
            for line in reports:
                self.load, self.heard_at = DrafterLoad.model_validate_json(line), time.monotonic()

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
