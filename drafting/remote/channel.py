"""A target's connection to one drafter. Its threads do all that could block."""

import contextlib
import logging
import queue
import socket
import threading
import time

from drafting.remote import protocol
from drafting.remote.protocol import Ask, Drafts, Endpoint, Hello, ProtocolError, Reader

logger = logging.getLogger("vllm.paceline")

Inbox = queue.Queue[tuple["Channel", float, Drafts | None]]
"""Messages with the time at which they arrived. None says that the channel has closed."""

_CONNECT_SECONDS = 5
_MAX_UNSENT = 256


class Channel:
    def __init__(self, endpoint: Endpoint, vocab_size: int, inbox: Inbox) -> None:
        self.endpoint = endpoint
        self.closed = False
        self._inbox = inbox
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._outbox.put(protocol.encode(Hello(protocol.VERSION, endpoint.secret, vocab_size)))
        self._socket: socket.socket | None = None
        threading.Thread(target=self._read, name="drafter-reader", daemon=True).start()

    def send(self, ask: Ask) -> None:
        if self._outbox.qsize() > _MAX_UNSENT:
            self.close("it has stopped reading")
        elif not self.closed:
            self._outbox.put(protocol.encode(ask))

    def close(self, why: object) -> None:
        if self.closed:
            return
        self.closed = True
        logger.warning("Going on without drafter %s: %s", self.endpoint.id, why)
        self._outbox.put(b"")
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        reader = Reader(Drafts, protocol.MAX_DRAFTS_BYTES)
        try:
            address = (self.endpoint.host, self.endpoint.port)
            with socket.create_connection(address, _CONNECT_SECONDS) as connection:
                connection.settimeout(None)
                protocol.tune_socket(connection)
                self._socket = connection
                threading.Thread(target=self._write, args=(connection,), daemon=True).start()
                while not self.closed and (data := connection.recv(1 << 16)):
                    for message in reader.feed(data):
                        self._inbox.put((self, time.perf_counter(), message))
            self.close("it hung up")
        except (OSError, ProtocolError) as error:
            self.close(error)
        self._inbox.put((self, time.perf_counter(), None))

    def _write(self, connection: socket.socket) -> None:
        try:
            while data := self._outbox.get():
                connection.sendall(data)
        except OSError as error:
            self.close(error)
