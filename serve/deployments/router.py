"""The Router deployment: tells its node's HAProxy which of an application's replicas to use."""

from functools import partial

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from cluster.live.local import keep_replica_on_loopback
from cluster.ray_internals.routing import PATH_HEADER, running_behind, tracking_handle
from serve.routing.haproxies import HAProxies
from serve.routing.replicas import Arrival, Replicas


class Router:
    """Whatever goes wrong here, HAProxy still sends the request to some replica."""

    async def __init__(self) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        self._application = serve.get_replica_context().app_name
        targets = tracking_handle("Target", self._application)
        self._replicas = Replicas(partial(running_behind, targets))
        self._haproxy = HAProxies(ray.get_runtime_context().get_node_id())
        await self._haproxy.start()

    async def __call__(self, request: Request) -> Response:
        body, path = await request.body(), request.headers.get(PATH_HEADER, "")
        arrival = Arrival(request.headers, body) if body and self._is_ours(path) else None
        replica = await self._replicas.choose(arrival)
        return JSONResponse({"replica_id": replica}, 200 if replica else 503)

    def _is_ours(self, path: str) -> bool:
        """HAProxy also asks about the requests of applications whose prefixes lie under ours."""
        prefixes = {
            name: prefix.rstrip("/") + "/" for name, prefix in self._haproxy.prefixes.items()
        }
        own = prefixes.get(self._application, "/")
        return not any(
            len(other) > len(own) and path.startswith(other) for other in prefixes.values()
        )
