"""Ports for servers that will listen only once they have started."""

import random
import socket
from contextlib import suppress
from pathlib import Path

from drafting.errors import PacelineError

# Ray's workers take the ports below these, and Serve's replicas those above.
_BESIDE_RAY = range(20_000, 30_000)


def free_port() -> int:
    """Where possible, one that Linux does not hand out by itself. Ray and vLLM open dozens of
    sockets before their server listens, and any of those could be given the port meanwhile."""
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    ports = random.SystemRandom().sample(_BESIDE_RAY, len(_BESIDE_RAY))
    for port in sorted(ports, key=lambda port: low <= port <= high):
        # Serve's proxy binds without SO_REUSEADDR, so a connection that has just closed stops it.
        with suppress(OSError), socket.socket() as trial:
            trial.bind(("127.0.0.1", port))
            return port
    raise PacelineError(f"no port from {min(ports)} to {max(ports)} is free; close one")
