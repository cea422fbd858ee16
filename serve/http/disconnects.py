"""Stops the generation of a client that has left."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

LEFT = "paceline.client_left"
"""Set in the scope."""
_GRACE_SECONDS = 0.5


class StopWhenLeft:
    """Ray's Python proxy cancels an abandoned request's task, and HAProxy closes its connection.
    Before it answers, vLLM heeds only `http.disconnect`, and a cancellation would leave it
    generating. While it streams, it heeds only a cancellation. So either sign becomes both."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        body, left, answered = [await receive()], asyncio.Event(), False

        async def receive_until_left() -> Message:
            if body:
                return body.pop()
            await left.wait()
            return {"type": "http.disconnect"}

        async def send_until_left(message: Message) -> None:
            nonlocal answered
            if not left.is_set():
                answered = message["type"] == "http.response.body" and not message.get("more_body")
                await send(message)

        if body[0]["type"] == "http.disconnect":
            scope[LEFT] = True
            return None
        work = asyncio.ensure_future(self._app(scope, receive_until_left, send_until_left))
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            if not work.done():
                scope[LEFT] = not answered
                left.set()
                asyncio.get_running_loop().call_later(_GRACE_SECONDS, work.cancel)
                await asyncio.wait([work])
        return None if work.cancelled() else work.result()
