"""Keeps from vLLM's app: no key, a closed route, no room, or a body too large or too slow."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from drafting.engine.generations import sender
from drafting.engine.support.routes import is_for_clients
from serve.http.bodies import beginning_with
from serve.http.credentials import credential
from serve.http.errors import body_too_large, body_too_late, error_response
from serve.http.keys import Keys
from serve.http.keys_file import Tenant
from serve.http.tenants import TENANT, Tenants
from serve.http.traffic import STATUSES, Account, Traffic
from serve.routing.seats import Answer, Claim, Seats

_CROWDED_BODY_SECONDS = 2.0
"""The deadline while so many bodies are unfinished that they might fill Serve's own slots."""


class _RefusedError(Exception):
    def __init__(self, reason: str, message: str, status: int | None = None) -> None:
        self.reason, self.response = reason, error_response(status or STATUSES[reason], message)


class Admission:
    """The app gets the body of a POST or PUT whole, in its first message."""

    def __init__(
        self,
        app: ASGIApp,
        keys: Keys,
        traffic: Traffic,
        ailment: Callable[[], str | None],
        tenants: Tenants | None = None,
    ) -> None:
        self._app, self._keys, self._traffic, self._ailment = app, keys, traffic, ailment
        self._tenants = tenants

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        given = credential(scope)
        if tenant := self._tenants.holding(given) if self._tenants else None:
            scope[TENANT] = tenant.name
        account = self._traffic.account(tenant.name if tenant else "")
        try:
            self._check_access(scope, given, tenant)
            method = scope.get("method")
            if method == "POST":
                self._check_slot(account, tenant, self._traffic)  # so that no body is read in vain
            if method in ("POST", "PUT"):
                receive = beginning_with(await self._body_in_time(scope, receive, account), receive)
            if method not in ("POST", None):  # probes and scrapes pass a full queue
                return await self._app(scope, receive, send)
            self._check_slot(account, tenant, self._traffic)
            return await self._admit(scope, receive, send, account)
        except _RefusedError as refusal:
            if refusal.reason in STATUSES:
                self._traffic.refused[refusal.reason] += 1
                account.refused[refusal.reason] += 1
            answer = refusal.response if scope["type"] == "http" else WebSocketClose(1008)
            return await answer(scope, receive, send)

    def seat(self, claim: Claim, key: str, seats: Seats) -> Answer:
        """Hold a seat if the request would be admitted after all those that have one."""
        tenant = self._tenants.holding(key) if self._tenants else None
        if self._keys.refusal(key, pinning=False, is_tenants=tenant is not None):
            return Answer.UNKNOWN_KEY
        claim = replace(claim, tenant=tenant.name if tenant else "")
        waiting = [other.tenant for other in seats.waiting()]
        traffic, account = self._traffic, self._traffic.account(claim.tenant)
        refusal = Answer.FULL
        try:
            self._check_slot(account, tenant, traffic)
            refusal = Answer.CONTESTED
            self._check_slot(
                replace(account, in_flight=account.in_flight + waiting.count(claim.tenant)),
                tenant,
                replace(traffic, in_flight=traffic.in_flight + len(waiting)),
            )
        except _RefusedError:
            return refusal
        seats.hold(claim)
        return Answer.SEATED

    def _check_access(self, scope: Scope, given: str, tenant: Tenant | None) -> None:
        path, headers = get_route_path(scope).rstrip("/"), Headers(scope=scope)
        # A browser sends its preflight without the key, and vLLM's CORS layer answers it alone.
        preflight = "origin" in headers and "access-control-request-method" in headers
        if path != "/health" and not (preflight and scope.get("method") == "OPTIONS"):
            pinning = path == "/speculation" and scope.get("method") == "PUT"
            if refusal := self._keys.refusal(given, pinning, is_tenants=tenant is not None):
                raise _RefusedError("key", refusal[1], refusal[0])
        if path != "/speculation" and not is_for_clients(path):
            raise _RefusedError("route", "there is no such route; see /docs", 404)

    def _check_slot(self, account: Account, tenant: Tenant | None, traffic: Traffic) -> None:
        limit = tenant.max_concurrent_requests if tenant else None
        if limit and account.in_flight >= limit:
            reached = f"this tenant has its limit of {limit} concurrent requests; try again"
            raise _RefusedError("tenant_limit", reached)
        self._check_room(traffic)
        if self._is_shared() and traffic.has_its_share(account):
            kept = "this replica keeps its last slots for other tenants; try again"
            raise _RefusedError("tenant_share", kept)

    def _check_room(self, traffic: Traffic) -> None:
        if problem := self._ailment():
            raise _RefusedError("engine", f"{problem}, and is being replaced; try again")
        if traffic.in_flight >= traffic.max_requests:
            full = f"this replica has its limit of {traffic.max_requests} requests; try again"
            raise _RefusedError("overload", full)

    def _is_shared(self) -> bool:
        """Whether there is anyone to keep room for."""
        others = bool(self._keys.api or self._keys.vllm)
        return self._tenants is not None and len(self._tenants.listed) + others > 1

    async def _admit(self, scope: Scope, receive: Receive, send: Send, account: Account) -> None:
        self._traffic.in_flight += 1
        account.in_flight += 1
        account.admitted += 1
        earlier = sender.set(account)
        try:
            await self._app(scope, receive, send)
        finally:
            self._traffic.in_flight -= 1
            account.in_flight -= 1
            sender.reset(earlier)

    async def _body_in_time(self, scope: Scope, receive: Receive, account: Account) -> Message:
        traffic = self._traffic
        if self._is_shared() and account.arriving >= traffic.max_requests:
            many = f"{account.arriving} of this tenant's bodies are unfinished; try again"
            raise _RefusedError("tenant_share", many)
        reading = asyncio.ensure_future(self._body(scope, receive))
        deadline = time.monotonic() + traffic.max_body_seconds
        traffic.arriving += 1
        account.arriving += 1
        try:
            while (seconds := deadline - time.monotonic()) > 0:
                await asyncio.wait([reading], timeout=min(seconds, _CROWDED_BODY_SECONDS))
                if reading.done():
                    return reading.result()
                if traffic.is_crowded_by(account):
                    crowded = "the body is late, and this replica waits for too many; try again"
                    raise _RefusedError("slow_body", crowded)
            raise _RefusedError("slow_body", body_too_late(traffic.max_body_seconds))
        finally:
            traffic.arriving -= 1
            account.arriving -= 1
            reading.cancel()

    async def _body(self, scope: Scope, receive: Receive) -> Message:
        limit, declared = self._traffic.max_body_bytes, Headers(scope=scope).get("content-length")
        too_large = body_too_large(limit)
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
