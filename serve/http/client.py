"""What the commands that talk to a running endpoint share."""

import asyncio
import os
import time
from typing import Any

import httpx
from pydantic import ValidationError

from drafting.errors import PacelineError
from drafting.fleet.status import Status
from serve.http.keys import ADMIN_KEY, API_KEY, Keys, is_loopback

_TIMEOUT = httpx.Timeout(900, connect=10)
_PIN_SECONDS = 60
"""A pin gets 503 while the Autotuner is late or restarting, and is sent again for this long."""


class RefusedError(PacelineError):
    """The server answered, with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def base_url(url: str) -> str:
    """The server's root, from any form in which people have its address at hand."""
    url = url if "://" in url else f"http://{url}"
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise PacelineError(f"{url!r} is no address; use one such as http://127.0.0.1:8000")
    return url.rstrip("/").removesuffix("/speculation").removesuffix("/v1")


def client_options(url: str) -> dict[str, Any]:
    key = Keys.read(os.environ).to_send()
    return {
        "base_url": base_url(url),
        "headers": {"Authorization": f"Bearer {key}"} if key else {},
        "timeout": _TIMEOUT,
        "limits": httpx.Limits(max_connections=None, keepalive_expiry=2),
        "trust_env": not is_loopback(httpx.URL(base_url(url)).host),  # no proxy for this machine
    }


def answers(url: str) -> bool:
    try:
        return httpx.get(url, timeout=5, trust_env=False).is_success
    except httpx.HTTPError:
        return False


def unreachable(url: object, error: httpx.HTTPError) -> PacelineError:
    return PacelineError(f"no answer from {url} ({error!r}); check the address and the server")


def require_success(response: httpx.Response) -> None:
    if not response.is_success:
        needed = ADMIN_KEY if response.request.method == "PUT" else API_KEY
        cure = f"; set {needed}" if response.status_code in (401, 403) else ""
        told = f"{response.url} answered {response.status_code}: {response.text[:300]}{cure}"
        raise RefusedError(response.status_code, told)


async def call(client: httpx.AsyncClient, method: str, path: str, body: Any = None) -> Any:
    key = Keys.read(os.environ).to_send(pinning=method == "PUT")
    headers = {"Authorization": f"Bearer {key}"} if key else None
    deadline = time.monotonic() + _PIN_SECONDS
    while True:
        try:
            response = await client.request(method, path, json=body, headers=headers)
        except httpx.HTTPError as error:
            raise unreachable(client.base_url, error) from None
        if (method, response.status_code) != ("PUT", 503) or time.monotonic() > deadline:
            break
        await asyncio.sleep(1)
    require_success(response)
    try:
        return response.json()
    except ValueError:
        raise PacelineError(f"{response.url} did not answer in JSON; check the address") from None


async def model_name(client: httpx.AsyncClient) -> str:
    try:
        return str((await call(client, "GET", "/v1/models"))["data"][0]["id"])
    except (LookupError, TypeError):
        raise PacelineError(f"{client.base_url} lists no model; check the address") from None


async def speculation(client: httpx.AsyncClient) -> Status:
    try:
        return Status.model_validate(await call(client, "GET", "/speculation"))
    except ValidationError:
        raise PacelineError(f"{client.base_url} is not a Paceline endpoint") from None
