"""The Drafter deployment: a draft model on hardware of its own. Tokens do not pass through Ray."""

import asyncio
import contextlib
import socket
import time

import ray
from ray import serve

from cluster.autoscaling import LOAD
from drafting.engine.drafter.process import DrafterProcess
from drafting.fleet.status import DrafterStatus
from serve.config import Config
from serve.deployments.autotuner_client import AutotunerClient, AutotunerUnreachableError
from serve.deployments.cpu_slots import claim_cpu_share
from serve.deployments.health import StallDetector
from serve.deployments.startup import starting

_REPORT_SECONDS = 0.7
_LEND_SECONDS = 2.0
_DIALLING_SECONDS = 3.0
_FROZEN_SECONDS = 30.0


class Drafter:
    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        context, spec = serve.get_replica_context(), config.drafter_spec()
        assert spec
        with starting():
            share = claim_cpu_share(config, is_drafter=True) if spec.on_cpu else None
            host = ray.util.get_node_ip_address()
            name = context.replica_tag
            self._drafter = await asyncio.to_thread(DrafterProcess, spec, name, host, share)
        self._stalls = StallDetector(config.limits.max_step_s, frozen_s=_FROZEN_SECONDS)
        self._identity = config.fleet_settings().identity
        self._tasks = [asyncio.create_task(self._report()), asyncio.create_task(self._lend())]
        if await self._offer():  # Serve stops an old drafter as soon as this one has started
            await asyncio.sleep(_DIALLING_SECONDS)

    @property
    def _answers(self) -> bool:
        return time.monotonic() - self._drafter.heard_at < 5 * _REPORT_SECONDS

    async def _offer(self) -> bool:
        """Drafters turn over sooner than targets, so they serve the other release's as well."""
        offer = self._drafter.endpoint, self._identity
        return any(await AutotunerClient().call_other_releases("borrow", *offer))

    async def _lend(self) -> None:
        while self._drafter.process.poll() is None:
            await asyncio.sleep(_LEND_SECONDS)
            if self._answers:
                await self._offer()

    async def _report(self) -> None:
        autotuner, drafter = AutotunerClient(), self._drafter
        while drafter.process.poll() is None:
            status = DrafterStatus(
                id=drafter.endpoint.id, node=socket.gethostname(), **drafter.load.model_dump()
            )
            if self._answers:
                with contextlib.suppress(AutotunerUnreachableError):
                    await autotuner.call("register", drafter.endpoint, status)
            await asyncio.sleep(_REPORT_SECONDS)

    def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD: self._drafter.load.load}

    async def check_health(self) -> None:
        if self._drafter.process.poll() is not None:
            raise RuntimeError("the drafter's engine has died")
        if self._stalls.stalled(time.monotonic() - self._drafter.heard_at):
            raise RuntimeError("the drafter's engine has stopped answering")

    def __del__(self) -> None:
        if hasattr(self, "_drafter"):
            self._drafter.stop()
