import contextlib
import socket

import pytest

from drafting.errors import PacelineError
from serve.bench import ports


def test_a_port_stays_free_while_others_ask_for_any():
    chosen = {ports.free_port() for _ in range(200)}
    for _ in range(20):
        with contextlib.ExitStack() as stack:
            others = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(99)
            ]
            assert chosen.isdisjoint(other.getsockname()[1] for other in others)


def test_a_port_that_serve_could_not_bind_is_passed_over(monkeypatch):
    port = ports.free_port()
    monkeypatch.setattr(ports, "_BESIDE_RAY", [port])
    address = "127.0.0.1", port
    with socket.create_server(address) as server, socket.create_connection(address):
        server.accept()[0].close()  # the side that closes first keeps its port for a minute
    with pytest.raises(PacelineError, match=f"no port from {port}"):
        ports.free_port()
