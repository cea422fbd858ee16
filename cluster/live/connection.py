"""Joins a running Ray cluster as a driver."""

import contextlib
import logging
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError

from cluster.ray_internals import dashboard_address, local_gcs_addresses
from drafting.errors import PacelineError

_ON_A_NODE = (
    "run this on one of the cluster's nodes, or there through "
    "`ray job submit --working-dir . -- paceline ... --address auto`"
)


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """`address` is `auto`, the head's HOST:PORT, or the dashboard's URL."""
    gcs = _gcs_address(address.strip())
    try:
        ray.init(gcs, namespace="serve", log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RayError, RuntimeError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise PacelineError(f"--address: cannot join {address} ({cause}); {_ON_A_NODE}") from None
    logging.getLogger("ray.serve").disabled = True
    try:
        yield
    except RayError as error:
        raise PacelineError(f"Ray has failed: {str(error).strip().splitlines()[-1]}") from None
    finally:
        ray.shutdown()


def _gcs_address(address: str) -> str:
    local = local_gcs_addresses()
    if address.lower() == "auto":
        if not local:
            raise PacelineError(f"--address: Ray does not run on this machine; {_ON_A_NODE}")
        return "auto"
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise PacelineError(f"--address is {address!r}; use auto, or the head's HOST:6379")
    try:  # Ray would retry for minutes
        with socket.create_connection((host, port), timeout=5) as probe:
            peer = probe.getpeername()[0]
    except OSError as error:
        raise PacelineError(f"--address: nothing answers at {address} ({error})") from None
    if local and not url.scheme:
        return address
    for gcs in local:
        with contextlib.suppress(RayError):
            if dashboard_address(gcs).endswith(f"{peer}:{port}"):
                return gcs
    raise PacelineError(f"--address: this machine is no node of {address}; {_ON_A_NODE}")
