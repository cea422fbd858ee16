"""Adds what a request asked to have counted to the `usage` of its response."""

import asyncio
import json
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from drafting.engine.wishing import Wished


class AddToUsage:
    """Stands in for `send`. vLLM sends a whole response, or one event of a stream, at a time."""

    def __init__(self, send: Send, wished: Wished, predicted: bool) -> None:
        self._send, self._wished, self._predicted = send, wished, predicted
        self._start: Message | None = None

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if message["status"] == 200 and "content-length" in MutableHeaders(scope=message):
                self._start = message
                return
        elif start := self._start:
            self._start, body = None, await self._counted(message["body"], is_whole=True)
            MutableHeaders(scope=start)["content-length"] = str(len(body))
            await self._send(start)
            message = {**message, "body": body}
        elif b'"usage":{' in (event := message.get("body", b"")):
            name, mark, data = event.partition(b"data: ")
            data = await self._counted(data, is_whole=b'"choices":[]' in data)
            message = {**message, "body": name + mark + data + b"\n\n"}
        await self._send(message)

    async def _counted(self, body: bytes, is_whole: bool) -> bytes:
        answer: dict[str, Any] = json.loads(body)
        usage = answer.get("response", answer).get("usage") or {}  # Responses' events nest it
        if usage and self._wished.tallied:
            drafted, accepted = self._wished.draft_counts()
            usage["speculation"] = {"drafted_tokens": drafted, "accepted_tokens": accepted}
        if self._predicted and is_whole and "completion_tokens" in usage:
            accepted, rejected = await asyncio.to_thread(self._wished.prediction_counts)
            usage["completion_tokens_details"] = (usage.get("completion_tokens_details") or {}) | {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            }
        return json.dumps(answer, separators=(",", ":")).encode()
