"""A private, one-node Ray that listens on loopback and contacts nobody."""

import logging
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from drafting.environment import EQUAL_PRIORITY, KEEP_ENVIRONMENT, OWNER, WATCH_PROXIES

_OBJECT_STORE_BYTES = 256 << 20  # only small messages pass through it
# One node has nobody to keep up to date, and on a CPU each wake-up of Ray's stalls the model.
_LEISURELY = {
    "raylet_report_resources_period_milliseconds": 2000,
    "gcs_pull_resource_loads_period_milliseconds": 10_000,
    "task_events_report_interval_ms": 0,
    "event_stats": False,
    "num_workers_soft_limit": 0,  # no idle workers
    "memory_monitor_refresh_ms": 2000,
    "kill_idle_workers_interval_ms": 2000,
}


@contextmanager
def local_ray(show_logs: bool) -> Iterator[Path]:
    """Run Ray for the length of the block, and yield the folder of its logs."""
    import ray

    from cluster.ray_internals import init_bare, is_single_machine

    if not is_single_machine():
        raise RuntimeError("Ray was imported before LOCAL_ENVIRONMENT was set")
    os.environ.update(EQUAL_PRIORITY | WATCH_PROXIES | os.environ)
    with leaving_no_process():
        session = init_bare(
            _LEISURELY,
            log_to_driver=show_logs,
            namespace="serve",
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.INFO if show_logs else logging.ERROR,
        )
        try:
            yield session / "logs"
        finally:
            ray.shutdown()


@contextmanager
def leaving_no_process() -> Iterator[None]:
    """Nothing started in this block, however indirectly, outlives it, even if this one is killed.

    Ray's agents outlive a killed raylet, and an engine its replica. Such orphans share no parent
    or process group, so they are known by a variable that they all inherit.
    """
    owner = secrets.token_hex(8)
    command = [sys.executable, "-P", "-m", "cluster.reaper", OWNER, owner]
    # In its own session, since a terminal or a supervisor signals the whole process group.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        os.environ.update(KEEP_ENVIRONMENT | {OWNER: owner})
        try:
            yield
        finally:
            del os.environ[OWNER]


def keep_replica_on_loopback() -> None:
    """Call in a replica's constructor, after which Serve opens the replica's gRPC port."""
    import ray

    from cluster.ray_internals import REPLICA_ON_LOOPBACK

    if ray.util.get_node_ip_address() == "127.0.0.1":
        REPLICA_ON_LOOPBACK.apply()
