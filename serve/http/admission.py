"""Keeps from vLLM's app: no key, a closed route, no room, or a body too large or too slow."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from drafting.engine.support.routes import is_for_clients
from serve.http.bodies import beginning_with
from serve.http.errors import error_response
from serve.http.keys import Keys

_STATUSES = {"key": 401, "slow_body": 408, "too_large": 413, "overload": 429, "engine": 503}
_CROWDED_BODY_SECONDS = 2.0
"""The deadline while so many bodies are unfinished that they might fill Serve's own slots."""


@dataclass
class Traffic:
    """One replica's."""

    max_requests: int
    max_body_bytes: int
    max_body_seconds: float = 30.0
    in_flight: int = 0
    arriving: int = 0
    """Requests whose body is unfinished. They are not yet in flight."""
    refused: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(_STATUSES, 0)))


class _RefusedError(Exception):
    def __init__(self, reason: str, message: str, status: int | None = None) -> None:
        self.reason, self.response = reason, error_response(status or _STATUSES[reason], message)


class Admission:
    """The app gets the body of a POST or PUT whole, in its first message."""

    def __init__(
        self, app: ASGIApp, keys: Keys, traffic: Traffic, ailment: Callable[[], str | None]
    ) -> None:
        self._app, self._keys, self._traffic, self._ailment = app, keys, traffic, ailment

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        try:
            self._check_access(scope)
            method = scope.get("method")
            if method == "POST":
                self._check_room()  # so that no body is read in vain
            if method in ("POST", "PUT"):
                receive = beginning_with(await self._body_in_time(scope, receive), receive)
            if method not in ("POST", None):  # probes and scrapes pass a full queue
                return await self._app(scope, receive, send)
            return await self._admit(scope, receive, send)
        except _RefusedError as refusal:
            if refusal.reason in _STATUSES:
                self._traffic.refused[refusal.reason] += 1
            answer = refusal.response if scope["type"] == "http" else WebSocketClose(1008)
            return await answer(scope, receive, send)

    def _check_access(self, scope: Scope) -> None:
        path, headers = get_route_path(scope).rstrip("/"), Headers(scope=scope)
        # A browser sends its preflight without the key, and vLLM's CORS layer answers it alone.
        preflight = "origin" in headers and "access-control-request-method" in headers
        if path != "/health" and not (preflight and scope.get("method") == "OPTIONS"):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            given = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
            pinning = path == "/speculation" and scope.get("method") == "PUT"
            if refusal := self._keys.refusal(given, pinning):
                raise _RefusedError("key", refusal[1], refusal[0])
        if path != "/speculation" and not is_for_clients(path):
            raise _RefusedError("route", "there is no such route; see /docs", 404)

    def _check_room(self) -> None:
        traffic = self._traffic
        if problem := self._ailment():
            raise _RefusedError("engine", f"{problem}, and is being replaced; try again")
        if traffic.in_flight >= traffic.max_requests:
            full = f"this replica has its limit of {traffic.max_requests} requests; try again"
            raise _RefusedError("overload", full)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._check_room()
        self._traffic.in_flight += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._traffic.in_flight -= 1

    async def _body_in_time(self, scope: Scope, receive: Receive) -> Message:
        traffic, reading = self._traffic, asyncio.ensure_future(self._body(scope, receive))
        deadline = time.monotonic() + traffic.max_body_seconds
        traffic.arriving += 1
        try:
            while (seconds := deadline - time.monotonic()) > 0:
                await asyncio.wait([reading], timeout=min(seconds, _CROWDED_BODY_SECONDS))
                if reading.done():
                    return reading.result()
                if traffic.arriving > traffic.max_requests:
                    crowded = "the body is late, and this replica waits for too many; try again"
                    raise _RefusedError("slow_body", crowded)
            limit = f"limits.max_body_s ({traffic.max_body_seconds:g} s)"
            raise _RefusedError("slow_body", f"the body did not arrive within {limit}; try again")
        finally:
            traffic.arriving -= 1
            reading.cancel()

    async def _body(self, scope: Scope, receive: Receive) -> Message:
        limit, declared = self._traffic.max_body_bytes, Headers(scope=scope).get("content-length")
        too_large = f"the body is over limits.max_body_mib ({limit / 2**20:g} MiB); send less"
        if declared and declared.isdecimal() and int(declared) > limit:
            raise _RefusedError("too_large", too_large)
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > limit:
                raise _RefusedError("too_large", too_large)
            if not message.get("more_body"):
                return {"type": "http.request", "body": bytes(body), "more_body": False}
        return message
