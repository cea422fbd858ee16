"""Keeps HAProxy's managers prepared for Paceline's routers. Serve may start one at any time."""

import asyncio
import contextlib

from ray.exceptions import RayError

from cluster.ray_internals import call_in_actor, serve_actor
from cluster.ray_internals.routing import haproxy_names, prepare_haproxy

_EVERY_SECONDS, _CALL_SECONDS = 2.0, 10.0


class HAProxies:
    def __init__(self, node: str = "") -> None:
        """Without a node, those of all."""
        self._node = node
        self.prefixes: dict[str, str] = {}
        """Each application's route prefix."""

    async def start(self) -> None:
        await self._prepare_all()
        self._task = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_SECONDS)
            await self._prepare_all()

    async def _prepare_all(self) -> None:
        with contextlib.suppress(RayError, TimeoutError):
            async with asyncio.timeout(_CALL_SECONDS):
                names = await asyncio.to_thread(haproxy_names, self._node)
                await asyncio.gather(*map(self._prepare, names))

    async def _prepare(self, name: str) -> None:
        with contextlib.suppress(RayError, ValueError):
            manager = await asyncio.to_thread(serve_actor, name)
            self.prefixes = await call_in_actor(manager, prepare_haproxy)
