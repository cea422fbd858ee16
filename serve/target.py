"""The Target deployment: one vLLM engine behind vLLM's own OpenAI app."""

import os
import socket

from fastapi import FastAPI
from ray import serve

from cluster.local import keep_replica_on_loopback
from drafting.engine.cpu import cpu_environment, cpu_options, usable_cores
from drafting.engine.limits import installed_vllm, version_faults
from drafting.engine.options import paceline_options
from drafting.engine.process import QUIET_ENVIRONMENT
from drafting.faults import raise_errors
from drafting.fleet import Replica
from serve.config import Config
from serve.disconnects import CancelAsDisconnect
from serve.health import StallDetector
from serve.link import Link
from serve.routes import add_routes

START_FAILED = "Paceline's engine did not start: "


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
        context, spec = serve.get_replica_context(), config.engine_spec()
        options = paceline_options(spec)
        os.environ.update(QUIET_ENVIRONMENT | os.environ)
        if spec.on_cpu:
            options = cpu_options(options, os.environ)
            slot, slots = config.cpu_share(context.rank.local_rank, context.world_size)
            os.environ.update(
                cpu_environment(options, os.environ, usable_cores(), spec.devices, slot, slots)
            )

        from drafting.engine.server import Engine  # vLLM reads the environment as it loads

        self._engine = await Engine.start(options)
        await self._engine.warm_up()
        hardware = self._engine.device_name
        replica = Replica(context.replica_tag, socket.gethostname(), hardware, self._engine.held)
        self._stalls = StallDetector()
        self._link = Link(self._engine, replica, config.fleet_settings())
        await self._link.start()
        add_routes(self._engine.app, self._link, self._ailment)
        self._engine.wrap(CancelAsDisconnect)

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
