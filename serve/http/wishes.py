"""A request's own `speculation` and `prediction`, which vLLM would ignore."""

import json
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

import msgspec
from starlette._utils import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send

from drafting.engine.scheduling.wishes import Wishes
from drafting.engine.wishing import Wished, wished
from drafting.errors import PacelineError
from drafting.step import MAX_K
from serve.http.bodies import beginning_with
from serve.http.errors import error_response
from serve.http.usage import AddToUsage

_ROUTES = (
    *("/v1/chat/completions", "/v1/chat/completions/batch", "/v1/completions"),
    *("/v1/responses", "/v1/messages", "/invocations", "/inference/v1/generate"),
)
_CURES = {
    "speculation": 'send {"max_k": N} with a whole N from 0, or {"include_usage": true}, or both',
    "prediction": 'send {"type": "content", "content": …} with a text or a list of text parts',
}


class _Speculation(msgspec.Struct, forbid_unknown_fields=True):
    max_k: Annotated[int, msgspec.Meta(ge=0)] | None = None
    include_usage: bool = False


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Prediction(msgspec.Struct):
    type: Literal["content"]
    content: str | list[_Part]


class _Body(msgspec.Struct):
    speculation: _Speculation | None = None
    prediction: _Prediction | None = None
    tools: msgspec.Raw = msgspec.Raw()


def _read(body: bytes) -> _Body:
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=_Body)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        if cure := next((cure for key, cure in _CURES.items() if place.startswith(key)), None):
            raise PacelineError(f"{place.rstrip('`')}: {problem}; {cure}") from None
    except (ValueError, RecursionError):
        pass
    return _Body()  # vLLM says what is wrong with it


def _ending_in_usage(body: bytes) -> bytes:
    """A stream of Chat or Completions has no `usage` unless it is asked for."""
    request: dict[str, Any] = json.loads(body)
    options = request.get("stream_options") or {}
    if request.get("stream") is not True or not isinstance(options, dict):
        return body
    return json.dumps(request | {"stream_options": options | {"include_usage": True}}).encode()


class HeedWishes:
    """It needs a POST's body whole, in the first message."""

    def __init__(
        self,
        app: ASGIApp,
        tokenize: Callable[[str], Awaitable[bytes]],
        looks_up: Callable[[], bool],
    ) -> None:
        self._app, self._tokenize, self._looks_up = app, tokenize, looks_up

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or (path := get_route_path(scope)) not in _ROUTES:
            return await self._app(scope, receive, send)
        first = await receive()
        try:
            body = _read(first.get("body", b""))
            current = Wished(await self._wishes(body)) if body != _Body() else None
        except PacelineError as refusal:
            return await error_response(400, str(refusal))(scope, receive, send)
        if current:
            current.token_by_token = bytes(body.tools) not in (b"", b"null", b"[]")
            current.tallied = bool(body.speculation and body.speculation.include_usage)
            if current.tallied and path.endswith("completions"):
                first = {**first, "body": _ending_in_usage(first["body"])}
            if current.tallied or body.prediction:
                send = AddToUsage(send, current, predicted=bool(body.prediction))
        earlier = wished.set(current)
        try:
            return await self._app(scope, beginning_with(first, receive), send)
        finally:
            wished.reset(earlier)

    async def _wishes(self, body: _Body) -> Wishes:
        max_k = body.speculation.max_k if body.speculation else None
        content = body.prediction.content if body.prediction else ""
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        tokens = await self._tokenize(text) if text else b""
        used = max_k != 0 and self._looks_up()
        return Wishes(max_k and min(max_k, MAX_K), tokens if used else b"")
