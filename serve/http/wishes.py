"""A request's own `speculation` and `prediction`, which vLLM would ignore."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

import msgspec
from starlette._utils import get_route_path
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from drafting.engine.scheduling.wishes import Wishes
from drafting.engine.wishing import Wished, wished
from drafting.errors import PacelineError
from drafting.step import MAX_K
from serve.http.errors import error_response

_ROUTES = (
    *("/v1/chat/completions", "/v1/chat/completions/batch", "/v1/completions"),
    *("/v1/responses", "/v1/messages", "/invocations", "/inference/v1/generate"),
)
_CURES = {
    "speculation": 'send {"max_k": N} with a whole N from 0',
    "prediction": 'send {"type": "content", "content": …} with a text or a list of text parts',
}


class _Speculation(msgspec.Struct, forbid_unknown_fields=True):
    max_k: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Prediction(msgspec.Struct):
    type: Literal["content"]
    content: str | list[_Part]


class _Body(msgspec.Struct):
    speculation: _Speculation | None = None
    prediction: _Prediction | None = None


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
        if scope.get("method") != "POST" or get_route_path(scope) not in _ROUTES:
            return await self._app(scope, receive, send)
        first = [await receive()]

        async def replay() -> Message:
            return first.pop() if first else await receive()

        try:
            body = _read(first[0].get("body", b""))
            current = Wished(await self._wishes(body)) if body != _Body() else None
        except PacelineError as refusal:
            return await error_response(400, str(refusal))(scope, receive, send)
        if current and body.prediction:
            send = _Counting(send, current)
        earlier = wished.set(current)
        try:
            return await self._app(scope, replay, send)
        finally:
            wished.reset(earlier)

    async def _wishes(self, body: _Body) -> Wishes:
        max_k = body.speculation.max_k if body.speculation else None
        content = body.prediction.content if body.prediction else ""
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        tokens = await self._tokenize(text) if text else b""
        used = max_k != 0 and self._looks_up()
        return Wishes(max_k and min(max_k, MAX_K), tokens if used else b"")


class _Counting:
    """Adds the prediction's counts to the `usage` of a response, or of a stream's last chunk."""

    def __init__(self, send: Send, current: Wished) -> None:
        self._send, self._wished = send, current
        self._start: Message | None = None

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if message["status"] == 200 and "content-length" in MutableHeaders(scope=message):
                self._start = message
                return
        elif start := self._start:
            self._start, body = None, await self._counted(message["body"])
            MutableHeaders(scope=start)["content-length"] = str(len(body))
            await self._send(start)
            message = {**message, "body": body}
        elif b'"choices":[]' in (event := message.get("body", b"")):
            data = await self._counted(event.removeprefix(b"data: "))
            message = {**message, "body": b"data: " + data + b"\n\n"}
        await self._send(message)

    async def _counted(self, body: bytes) -> bytes:
        answer: dict[str, Any] = json.loads(body)
        if "completion_tokens" in (usage := answer.get("usage") or {}):
            accepted, rejected = await asyncio.to_thread(self._wished.prediction_counts)
            usage["completion_tokens_details"] = (usage.get("completion_tokens_details") or {}) | {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            }
        return json.dumps(answer, separators=(",", ":")).encode()
