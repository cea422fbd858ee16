"""Routing inside Ray's Python proxy. An answer's chunks then take no further hop."""

import asyncio
import contextlib
from collections import deque
from typing import Any
from urllib.parse import quote

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.ray_internals.routing import Routes, proxy_middleware, request_router, running_behind
from serve.http.errors import body_too_large, body_too_late, error_response
from serve.routing.models import Models, is_about_all, not_running
from serve.routing.replicas import Arrival, Replicas
from serve.routing.request_router import CHOSEN

_BODY_SECONDS = 2.0
"""Where only the cache is at stake, a later body is left to the replica and its limits."""

_LARGE_BYTES = 1 << 20
_large_bodies = asyncio.Semaphore(32)
"""No key has been checked yet, so only this many are read at once."""

_replicas: dict[str, Replicas] = {}
_behind_gateway: dict[str, list[str]] = {}


class _Body:
    """Reads ahead of the proxy, which is then given all that was read."""

    def __init__(self, receive: Receive) -> None:
        self._receive, self._read = receive, deque[Message]()
        self.late = self.too_large = False

    async def read(self, max_bytes: int, seconds: float) -> bytes:
        """All of it, or what has come by then."""
        size, more, is_large = 0, True, False
        try:
            async with asyncio.timeout(seconds), contextlib.AsyncExitStack() as held:
                while more and not self.too_large:
                    if size > _LARGE_BYTES and not is_large:
                        is_large = True
                        await held.enter_async_context(_large_bodies)
                    self._read.append(message := await self._receive())
                    size, more = (
                        size + len(message.get("body", b"")),
                        message.get("more_body", False),
                    )
                    self.too_large = size > max_bytes
        except TimeoutError:
            self.late = True
        return b"".join(message.get("body", b"") for message in self._read)

    async def __call__(self) -> Message:
        return self._read.popleft() if self._read else await self._receive()


async def _route(
    proxy: ASGIApp, routes: Routes, scope: Scope, receive: Receive, send: Send
) -> None:
    answer, body = proxy, _Body(receive)
    path = get_route_path(scope) if scope["type"] == "http" else "/-/"
    if not path.startswith("/-/") and (matched := routes.match(path)):
        prefix, handle = matched
        role = getattr(request_router(handle), "paceline_role", None)
        if role == "gateway":
            path = path.removeprefix(prefix.rstrip("/"))
            answer = await _by_model(routes, handle, path, scope, body) or proxy
        elif role == "target" and scope["method"] == "POST":
            await _by_cache(_replicas_of(routes, handle.app_name), scope, body)
    await answer(scope, body, send)


def _replicas_of(routes: Routes, application: str) -> Replicas:
    if application not in _replicas:
        _replicas[application] = Replicas(lambda: running_behind(routes.of(application)[1]))
    return _replicas[application]


def _declared_bytes(headers: Headers) -> int:
    declared = headers.get("content-length", "")
    return int(declared) if declared.isdecimal() else 0


async def _by_cache(replicas: Replicas, scope: Scope, body: _Body) -> None:
    if len(replicas) > 1:
        headers, limit = Headers(scope=scope), replicas.offers()[0].max_body_bytes
        if _declared_bytes(headers) <= limit:
            text = await body.read(limit, _BODY_SECONDS)
            if not body.too_large:
                scope[CHOSEN] = await replicas.choose(Arrival(headers, text))


async def _by_model(
    routes: Routes, gateway: Any, path: str, scope: Scope, body: _Body
) -> Response | None:
    """Points the scope at a model's application, or leaves it to the Gateway, or refuses it."""
    if running := running_behind(gateway):
        _behind_gateway[gateway.app_name] = running[-1].metadata["applications"]
    method, names = scope["method"], _behind_gateway.get(gateway.app_name)
    if not names or is_about_all(method, path):
        return None
    models, arrival = Models({name: _replicas_of(routes, name) for name in names}), None
    if method == "POST":
        read = await _arrival(models, Headers(scope=scope), body)
        if isinstance(read, Response):
            return read
        arrival = read
    name = models.application_for(method, arrival.model if arrival else None)
    if isinstance(name, Response):
        return name
    prefix, handle = routes.of(name)
    if not handle:
        return not_running([name])
    scope[CHOSEN] = await models.applications[name].choose(arrival)
    scope["path"] = scope.get("root_path", "") + prefix.rstrip("/") + path
    scope["raw_path"] = quote(scope["path"]).encode()
    return None


async def _arrival(models: Models, headers: Headers, body: _Body) -> Arrival | Response:
    offers = [offer for replicas in models.applications.values() for offer in replicas.offers()]
    if not offers:
        return not_running(models.down())
    limit, seconds = max(o.max_body_bytes for o in offers), max(o.max_body_seconds for o in offers)
    text = b"" if _declared_bytes(headers) > limit else await body.read(limit, seconds)
    if body.too_large or _declared_bytes(headers) > limit:
        return error_response(413, body_too_large(limit))
    if body.late:
        return error_response(408, body_too_late(seconds))
    return Arrival(headers, text)


ROUTING = proxy_middleware(_route)
