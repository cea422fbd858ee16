"""A drafter's server: one thread that reads its targets, steps its engine and replies."""

import hmac
import logging
import selectors
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

from drafting.remote import protocol
from drafting.remote.load import DrafterLoad
from drafting.remote.lookahead import Lookahead, Sequence
from drafting.remote.protocol import Ask, Draft, Drafts, Hello, ProtocolError, Reader

logger = logging.getLogger("vllm.paceline")

_REPORT_SECONDS = 0.5
_HELLO_SECONDS = 5.0
_MAX_STRANGERS = 64


@dataclass(eq=False)
class _Target:
    socket: socket.socket
    connected_at: float
    hello: Reader[Hello] = field(default_factory=lambda: Reader(Hello, protocol.MAX_HELLO_BYTES))
    asks: Reader[Ask] | None = None
    """None until it has shown the secret."""
    vocab_size: int = 0
    round: int = 0
    just_asked: bool = False
    sequences: dict[int, Sequence] = field(default_factory=dict)
    replies: list[Draft] = field(default_factory=list)
    unsent: bytearray = field(default_factory=bytearray)


class Service:
    def __init__(self, listener: socket.socket, secret: str, lookahead: Lookahead) -> None:
        self._listener, self._secret, self._lookahead = listener, secret.encode(), lookahead
        self._targets: list[_Target] = []
        self._received = memoryview(bytearray(1 << 20))
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._waits = self._waited_seconds = self._step_seconds = 0.0

    def serve_forever(self, report: Callable[[DrafterLoad], None]) -> None:
        while True:
            began, busy = time.monotonic(), 0.0
            while (now := time.monotonic()) < began + _REPORT_SECONDS:
                busy += self.serve_once(began + _REPORT_SECONDS - now)
            for target in self._strangers():
                if now - target.connected_at > _HELLO_SECONDS:
                    self._hang_up(target, "it did not introduce itself")
            report(self._load(busy / (now - began)))

    def serve_once(self, most_idle_seconds: float) -> float:
        """Read, reply, and take a step if there is work. Returns that step's seconds."""
        self._poll(most_idle_seconds)
        self._reply()
        if not self._lookahead.busy:
            return 0.0
        seconds = self._step()
        self._reply()
        return seconds

    def _step(self) -> float:
        urgent, began = self._lookahead.urgent, time.monotonic()
        self._lookahead.step()
        seconds = time.monotonic() - began
        if urgent:  # a prompt in the same step is no guide to the next, so rises are slow
            known = self._step_seconds or seconds
            self._step_seconds = known + 0.1 * (min(seconds, 1.5 * known) - known)
        return seconds

    def _load(self, busy_share: float) -> DrafterLoad:
        asks, hits = self._lookahead.asks, self._lookahead.hits
        return DrafterLoad(
            load=busy_share,
            targets=len(self._targets) - len(self._strangers()),
            sequences=len(self._lookahead.sequences),
            rounds=asks,
            hits=hits,
            hit_rate=hits / max(asks, 1),
            wait_ms=1000 * self._waited_seconds / max(self._waits, 1e-9),
        )

    def _strangers(self) -> list[_Target]:
        return [target for target in self._targets if target.asks is None]

    def _poll(self, seconds: float) -> None:
        if self._lookahead.busy:
            seconds = 0
        elif any(target.unsent for target in self._targets):
            seconds = 0.002
        for key, _ in self._selector.select(seconds):
            if key.data is None:
                self._accept()
            elif key.data in self._targets:
                try:
                    self._read(key.data)
                except (OSError, ProtocolError) as error:
                    self._hang_up(key.data, error)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return
        connection.setblocking(False)
        protocol.tune_socket(connection)
        self._targets.append(target := _Target(connection, time.monotonic()))
        self._selector.register(connection, selectors.EVENT_READ, target)
        if len(strangers := self._strangers()) > _MAX_STRANGERS:
            self._hang_up(strangers[0], "too many have not introduced themselves")

    def _read(self, target: _Target) -> None:
        if not (data := bytes(self._received[: target.socket.recv_into(self._received)])):
            raise ProtocolError("it hung up")
        if target.asks is None:
            if not (hello := next(target.hello.feed(data), None)):
                return
            if not hmac.compare_digest(hello.secret.encode(), self._secret):
                raise ProtocolError("it is no target of this application")
            if hello.version != protocol.VERSION:
                raise ProtocolError(f"it speaks version {hello.version}, not {protocol.VERSION}")
            target.vocab_size, data = hello.vocab_size, b""
            target.asks = Reader(Ask, protocol.MAX_ASK_BYTES, bytes(target.hello.buffer))
        for ask in target.asks.feed(data):
            target.round = ask.round
            target.just_asked |= any(commit.start and not commit.prime for commit in ask.commits)
            for number in ask.released:
                if released := target.sequences.pop(number, None):
                    self._lookahead.release(released)
            for commit in ask.commits:
                fresh = Sequence(commit.sequence, target.replies)
                sequence = target.sequences.setdefault(commit.sequence, fresh)
                self._lookahead.commit(sequence, commit, ask.k, ask.round, ask.least_chance)
            for seconds in ask.waited:  # a mean over about the last hundred rounds
                self._waits = 0.99 * self._waits + 1
                self._waited_seconds = 0.99 * self._waited_seconds + seconds

    def _reply(self) -> None:
        for target in list(self._targets):
            if target.replies or target.just_asked:
                for draft in target.replies:  # the drafter's vocabulary may be padded further
                    draft.tokens = list(takewhile(target.vocab_size.__gt__, draft.tokens))
                eta = self._step_seconds * self._lookahead.steps_to_go(target.sequences.values())
                target.unsent += protocol.encode(Drafts(target.replies, target.round, eta))
                target.just_asked = False
                target.replies.clear()
            try:
                if target.unsent:
                    del target.unsent[: target.socket.send(target.unsent)]
            except BlockingIOError:
                if len(target.unsent) > protocol.MAX_DRAFTS_BYTES:
                    self._hang_up(target, "it has stopped reading")
            except OSError as error:
                self._hang_up(target, error)

    def _hang_up(self, target: _Target, why: object) -> None:
        logger.info("Closing a connection: %s", why)
        for sequence in target.sequences.values():
            self._lookahead.release(sequence)
        self._targets.remove(target)
        self._selector.unregister(target.socket)
        target.socket.close()
