"""Keeps other tenants' names and counts out of what a tenant reads at `/metrics`."""

import asyncio
from collections.abc import Awaitable, Callable

from prometheus_client.parser import text_string_to_metric_families
from starlette._utils import get_route_path
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from serve.http.tenants import TENANT


def _without_others(metrics: bytes, name: str) -> str:
    def is_shown(line: str) -> bool:
        if not line.startswith("paceline_tenant_"):
            return True
        (family,) = text_string_to_metric_families(line)
        return family.samples[0].labels["tenant"] == name

    return "\n".join(filter(is_shown, metrics.decode().split("\n")))


class OwnMetrics:
    """It answers for every method and all below the path, where vLLM mounts the whole registry."""

    def __init__(self, app: ASGIApp, all_metrics: Callable[[], Awaitable[bytes]]) -> None:
        self._app, self._all_metrics = app, all_metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asks = scope["type"] == "http" and get_route_path(scope).startswith("/metrics")
        if not asks or TENANT not in scope:
            return await self._app(scope, receive, send)
        text = await asyncio.to_thread(_without_others, await self._all_metrics(), scope[TENANT])
        response = Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")
        return await response(scope, receive, send)
