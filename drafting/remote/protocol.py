"""What a target and a drafter say to each other: MessagePack, each message after its length."""

import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from drafting.step import MAX_K

VERSION = 1
MAX_HELLO_BYTES = 1024
MAX_ASK_BYTES = 32 << 20
MAX_DRAFTS_BYTES = 4 << 20

Natural = Annotated[int, msgspec.Meta(ge=0)]
_LENGTH = struct.Struct("!I")
_Message = TypeVar("_Message")


class ProtocolError(Exception):
    pass


@dataclass(frozen=True)
class Endpoint:
    """A drafter's address and secret. Targets learn it only through their own Autotuner."""

    id: str
    host: str
    port: int
    secret: str = field(repr=False)
    borrowed: bool = False
    """It belongs to another release, and serves this one while that has none of its own."""


class Hello(msgspec.Struct):
    version: int
    secret: str
    vocab_size: Natural


class Commit(msgspec.Struct, array_like=True):
    """The tokens that the target has committed to a sequence since `start`."""

    sequence: Natural
    start: Natural
    tokens: Annotated[list[Natural], msgspec.Meta(min_length=1)]
    prime: bool = False
    """Only read them into the cache, and answer with an empty draft."""


class Ask(msgspec.Struct, array_like=True):
    round: Natural
    k: Annotated[int, msgspec.Meta(ge=0, le=MAX_K)]
    commits: list[Commit]
    released: list[Natural]
    waited: Annotated[list[float], msgspec.Meta(max_length=16)]
    """Seconds that the target waited for this drafter in each round since its last message."""
    least_chance: float = 0.0
    """A draft ends once it is less likely than this to be accepted whole."""


class Draft(msgspec.Struct, array_like=True):
    sequence: Natural
    round: Natural
    tokens: Annotated[list[Natural], msgspec.Meta(max_length=MAX_K)]
    confidences: Annotated[list[float], msgspec.Meta(max_length=MAX_K)] = []


class Drafts(msgspec.Struct, array_like=True):
    drafts: list[Draft]
    round: Natural = 0
    eta: float = 0.0
    """Seconds until the next of that round's other drafts, so that nobody waits in vain."""


def encode(message: Any) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Reader(Generic[_Message]):
    """Cuts a stream of bytes into messages of one type, refusing one over the limit unread."""

    def __init__(self, kind: type[_Message], max_bytes: int, buffer: bytes = b"") -> None:
        self._decoder = msgspec.msgpack.Decoder(kind)
        self._max_bytes = max_bytes
        self.buffer = bytearray(buffer)

    def feed(self, data: bytes) -> Iterator[_Message]:
        self.buffer += data
        while len(self.buffer) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(self.buffer)
            if length > self._max_bytes:
                raise ProtocolError(f"a message of {length} bytes is over {self._max_bytes}")
            end = _LENGTH.size + length
            if len(self.buffer) < end:
                return
            body = self.buffer[_LENGTH.size : end]
            del self.buffer[:end]
            try:
                message = self._decoder.decode(body)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                raise ProtocolError(str(error)) from None
            yield message


def tune_socket(connection: socket.socket) -> None:
    """Send at once, and notice within half a minute that the peer's machine is gone."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 10),
        (socket.TCP_KEEPINTVL, 5),
        (socket.TCP_USER_TIMEOUT, 30_000),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
