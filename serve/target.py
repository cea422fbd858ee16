"""The Target deployment: one vLLM engine behind vLLM's own OpenAI app."""

import os
import socket
from dataclasses import replace
from typing import Any

from fastapi import FastAPI
from ray import serve

from cluster.local import keep_replica_on_loopback
from drafting.engine.cpu import cpu_environment, cpu_options, usable_cores
from drafting.engine.limits import installed_vllm, version_faults
from drafting.engine.options import paceline_options
from drafting.engine.process import QUIET_ENVIRONMENT
from drafting.faults import START_FAILED, PacelineError, raise_errors
from drafting.reports import Replica
from serve.config import Config
from serve.cpu_slots import claim_cpu_share
from serve.disconnects import CancelAsDisconnect
from serve.health import StallDetector
from serve.link import Link
from serve.overrides import with_user_config
from serve.routes import add_routes


def start_failure(error: Exception) -> RuntimeError:
    """Only builtin exceptions may leave a replica, or the controller imports vLLM to read them."""
    print(message := f"{START_FAILED}{error}", flush=True)
    return RuntimeError(message)


@serve.ingress()
class Target:
    async def __init__(self, config: Config, *_drafter: object) -> None:  # type: ignore[misc]
        try:
            await self._start(config)
        except Exception as error:
            raise start_failure(error) from None

    async def _start(self, config: Config) -> None:
        keep_replica_on_loopback()
        raise_errors(version_faults(installed_vllm()))
        context = serve.get_replica_context()
        # Serve calls `reconfigure` only later, and the K values decide which graphs are captured.
        self._args, user_config = config, context._deployment_config.user_config
        config = self._configured(user_config)
        spec = config.engine_spec()
        if spec.speculation:
            lengths = tuple(sorted({*config.lengths, *self._args.lengths}))
            spec = replace(spec, speculation=replace(spec.speculation, lengths=lengths))
        options = paceline_options(spec)
        os.environ.update(QUIET_ENVIRONMENT | os.environ)
        if spec.on_cpu:
            options = cpu_options(options, os.environ)
            slot, slots = claim_cpu_share(config)
            os.environ.update(
                cpu_environment(options, os.environ, usable_cores(), spec.devices, slot, slots)
            )

        from drafting.engine.server import Engine  # vLLM reads the environment as it loads

        self._engine = await Engine.start(options, staged=spec.spans_nodes)
        # A benchmark may ask for made-up acceptance. What is rolled out never may.
        await self._engine.warm_up(prove=not spec.is_synthetic or user_config is not None)
        release, hardware = (context.code_version or "")[:12], self._engine.device_name
        host = socket.gethostname()
        replica = Replica(context.replica_tag, host, hardware, self._engine.held, release)
        self._stalls = StallDetector()
        self._link = Link(self._engine, replica, config.fleet_settings())
        await self._link.start()
        add_routes(self._engine.app, self._link, self._ailment)
        self._engine.wrap(CancelAsDisconnect)

    def _configured(self, user_config: Any) -> Config:
        config, faults = with_user_config(self._args, user_config)
        raise_errors(replace(f, key=f"user_config.{f.key}".rstrip(".")) for f in faults)
        return config

    async def reconfigure(self, user_config: Any) -> None:
        try:
            self._link.configure(self._configured(user_config).fleet_settings())
        except PacelineError as error:
            raise ValueError(str(error)) from None

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._engine.app

    def _ailment(self) -> str | None:
        if self._engine.dead:
            return "the engine has died"
        if self._stalls.stalled(self._link.unanswered_seconds):
            return "the engine has stopped answering"
        return None

    async def check_health(self) -> None:
        if problem := self._ailment():
            raise RuntimeError(problem)

    async def __del__(self) -> None:
        if hasattr(self, "_link"):
            await self._link.stop()
        if hasattr(self, "_engine"):
            await self._engine.close()
