"""Lets a middleware read a request's body and still pass it on."""

from starlette.types import Message, Receive


def beginning_with(message: Message, receive: Receive) -> Receive:
    first = [message]

    async def replay() -> Message:
        return first.pop() if first else await receive()

    return replay
