"""Serve's private ways to route: inside its Python proxy, and by deployments that HAProxy asks."""

import os
import string
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ray import serve
from ray.serve._private import constants
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.ray_internals import VERSIONS, serve_actors
from drafting.engine.patches.apply import Patch
from drafting.errors import PacelineError

PATH_HEADER = constants.SERVE_INGRESS_ROUTER_REQUEST_PATH_HEADER
METHOD_HEADER = constants.SERVE_ROUTER_APPLICATION_ORIGINAL_METHOD_HEADER
DIRECT_RESPONSE_HEADER = constants.SERVE_ROUTER_APPLICATION_DIRECT_RESPONSE_HEADER
SESSION_HEADER = constants.SERVE_SESSION_ID

# Replicas


@dataclass(frozen=True)
class Running:
    id: str
    actor: Any
    metadata: dict[str, Any]


def tracking_handle(deployment: str, application: str) -> Any:
    """It follows the replicas from now on, even if the application is yet to be deployed."""
    handle: Any = serve.get_deployment_handle(deployment, application, _check_exists=False)
    if not handle.is_initialized:
        handle._init()
    return handle


def request_router(handle: Any) -> Any:
    """None until the controller has sent the deployment's config."""
    return handle._router._asyncio_router._request_router


def running_behind(handle: Any) -> list[Running]:
    router = handle and request_router(handle)
    return [
        Running(r.replica_id.to_full_id_str(), r._actor_handle, r.replica_metadata)
        for r in (router._replicas_list if router else ())
    ]


# The Python proxy


@dataclass(frozen=True)
class Routes:
    """A Python proxy's table."""

    _table: Any

    def match(self, path: str) -> tuple[str, Any] | None:
        """The prefix and handle of the application that a path belongs to."""
        matched = self._table.match_route(path)
        return matched and matched[:2]  # type: ignore[no-any-return]

    def of(self, application: str) -> tuple[str, Any]:
        for prefix, ingress in self._table.route_info.items():
            if ingress.app_name == application:
                return prefix, self._table.handles[ingress]
        return "", None


def proxy_middleware(
    middleware: Callable[[ASGIApp, Routes, Scope, Receive, Send], Awaitable[None]],
) -> Patch:
    """Serve takes middleware only as its proxy starts, and gives a request router no body."""

    def wrap(call: Any) -> Any:
        async def wrapped(proxy: Any, scope: Scope, receive: Receive, send: Send) -> None:
            await middleware(call.__get__(proxy), Routes(proxy.proxy_router), scope, receive, send)

        return wrapped

    return Patch("ray.serve._private.proxy:HTTPProxy.__call__", VERSIONS, wrap)


# HAProxy


def uses_haproxy() -> bool:
    return bool(constants.RAY_SERVE_ENABLE_HA_PROXY)


def with_router(ingress: serve.Application, router: serve.Application) -> serve.Application:
    """HAProxy then asks its node's replica of `router` where each request should go."""
    return ingress._with_ingress_request_router(router)


def as_router_application(deployment: type) -> type:
    """HAProxy then asks it for an application and a replica, and sends it no request."""
    return serve._router_application(type(deployment.__name__, (deployment,), {}))


_ANY_REPLICA = 'server_name = "any"'
_AUTHORIZATION = '.. header_line("Authorization", first_header(hdrs, "authorization"))'
LUA_EDITS = {
    'return fail(txn, "unknown_replica_id")': _ANY_REPLICA,
    'return fail(txn, "replica_unavailable")': _ANY_REPLICA,
    _AUTHORIZATION: _AUTHORIZATION
    + ' .. header_line("X-Api-Key", first_header(hdrs, "x-api-key"))',
}


def _edited(load: Any) -> Any:
    def edited(*names: str) -> string.Template:
        text = load(*names).template
        for old, new in LUA_EDITS.items() if "router_application.lua.tmpl" in names else ():
            if old not in text:
                raise PacelineError(f"Paceline edits {old!r}, which this Ray's Lua script lacks")
            text = text.replace(old, new)
        return string.Template(text)

    return edited


def _default(name: str, value: object) -> Patch:
    target = f"ray.serve._private.haproxy:{name}"
    return Patch(target, VERSIONS, lambda given: given if name in os.environ else value)


FORWARDED_BODIES = _default("RAY_SERVE_INGRESS_REQUEST_ROUTER_FORWARD_BODY", True)
"""A router sees no prompt unless a variable was set before Serve started."""
PATIENT_ROUTING = _default("RAY_SERVE_HAPROXY_INGRESS_REQUEST_ROUTER_TIMEOUT_S", 30)
"""The wait for a router is also that for a body, which would get a 408 after 5 s."""
LENIENT_PINS = Patch("ray.serve._private.haproxy:_load_lua_template", VERSIONS, _edited)
"""A router application that names a replica before HAProxy has reloaded fails the request, as it
does in every rollout. Nor is it shown the key of Anthropic's clients."""


def prepare_haproxy(manager: Any) -> dict[str, str]:
    """Runs in the actor that manages an HAProxy. Returns each application's route prefix."""
    if not hasattr(manager, "paceline_prepared"):
        for patch in (FORWARDED_BODIES, PATIENT_ROUTING, LENIENT_PINS):
            patch.apply()
        manager.paceline_prepared = True
        if manager._received_target_groups_broadcast:
            manager._schedule_haproxy_update()
    return {group.app_name: group.route_prefix for group in manager.get_target_groups()}


def haproxy_names(node: str = "") -> list[str]:
    """Of the actors that manage them, on one node or on all."""
    names = serve_actors(f"{constants.SERVE_PROXY_NAME}-{node}")
    return [name for name in names if "fallback" not in name]
