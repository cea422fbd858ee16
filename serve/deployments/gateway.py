"""The Gateway deployment: several models behind one address.

It answers what concerns them all. A request for one model never passes through it: HAProxy asks it
where to send that, and the Python proxy decides for itself (`serve/routing/python_proxy.py`).
"""

import asyncio
from functools import partial
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from cluster.live.local import keep_replica_on_loopback
from cluster.ray_internals.routing import (
    DIRECT_RESPONSE_HEADER,
    METHOD_HEADER,
    PATH_HEADER,
    running_behind,
    tracking_handle,
    uses_haproxy,
)
from serve.http.errors import error_response
from serve.routing.haproxies import HAProxies
from serve.routing.models import Models, is_about_all, not_running
from serve.routing.replicas import Arrival, Replicas

_WAIT_SECONDS = 20.0
"""For a Target. HAProxy gives up on an answer after 30."""
_TOO_LARGE = (
    "HAProxy holds too little of this body to find its model; put `model` first in it, "
    "or send it to the model's own route prefix"
)
_PER_MODEL = "each model has its own /speculation, under its route prefix; /-/routes lists them"


class Gateway:
    async def __init__(self, applications: list[str]) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        self._targets = {name: tracking_handle("Target", name) for name in applications}
        self._models = Models(
            {name: Replicas(partial(running_behind, t)) for name, t in self._targets.items()}
        )
        if uses_haproxy():
            self._haproxies = HAProxies()
            await self._haproxies.start()

    def record_replica_metadata(self) -> dict[str, Any]:
        return {"applications": list(self._targets)}

    async def check_health(self) -> None:
        self._models.cards()  # so that a model is still known while it is down

    async def __call__(self, request: Request) -> Response:
        headers = request.headers
        if not uses_haproxy():
            return await self._answer(request.method, get_route_path(request.scope), headers)
        method, path = headers.get(METHOD_HEADER, ""), headers.get(PATH_HEADER, "").split("?")[0]
        if not is_about_all(method, path):
            return await self._direct(method, headers, await request.body())
        answer = await self._answer(method, path, headers)
        answer.headers[DIRECT_RESPONSE_HEADER] = "1"
        return answer

    async def _direct(self, method: str, headers: Headers, body: bytes) -> Response:
        """HAProxy passes a refusal on to the client."""
        arrival = Arrival(headers, body) if method == "POST" else None
        model = arrival.model if arrival else None
        if model is None and "x-body-truncated" in headers:
            return error_response(413, _TOO_LARGE)
        name = self._models.application_for(method, model)
        if isinstance(name, Response):
            return name
        # Waiting is no use: the HAProxy process that holds this request learns of no new replica.
        if not (replica := await self._models.applications[name].choose(arrival)):
            return not_running([name])
        return JSONResponse({"application": name, "replica_id": replica})

    async def _answer(self, method: str, path: str, headers: Headers) -> Response:
        if not is_about_all(method, path):
            return error_response(503, "this node's proxy is starting; try again")
        path, down = path.rstrip("/"), self._models.down()
        if path == "/speculation":
            return error_response(404, _PER_MODEL)
        if down and (path == "/health" or len(down) == len(self._targets)):
            return not_running(down)
        return Response() if path == "/health" else await self._from_a_target(path, headers)

    async def _from_a_target(self, path: str, headers: Headers) -> Response:
        """It checks the key, and adds the headers that a browser needs."""
        name = self._models.any_running()
        sent = [(k, v) for k, v in headers.raw if k in (b"authorization", b"x-api-key", b"origin")]
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                call = self._targets[name].get.remote(path, sent, list(self._targets))
                status, answered, body = await call
        except (RayError, RayServeException, TimeoutError):
            return not_running([name])
        answered.pop("content-length", None)
        if status == 200 and path == "/v1/models":
            return JSONResponse({"object": "list", "data": self._models.cards()}, status, answered)
        return Response(body, status, answered)
