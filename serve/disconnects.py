"""Stops the generation of a client that has left."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send


class CancelAsDisconnect:
    """Serve cancels the task of an abandoned request; vLLM listens only for `http.disconnect`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        left = asyncio.get_running_loop().create_future()

        async def receive_until_left() -> Message:
            message = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([message, left], return_when=asyncio.FIRST_COMPLETED)
                return message.result() if message.done() else {"type": "http.disconnect"}
            finally:
                message.cancel()

        try:
            return await self._app(scope, receive_until_left, send)
        finally:
            left.set_result(None)
