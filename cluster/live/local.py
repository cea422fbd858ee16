"""A private, one-node Ray that listens on loopback and contacts nobody."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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


def keep_replica_on_loopback() -> None:
    """Call in a replica's constructor, after which Serve opens the replica's gRPC port."""
    import ray

    from cluster.ray_internals import REPLICA_ON_LOOPBACK

    if ray.util.get_node_ip_address() == "127.0.0.1":
        REPLICA_ON_LOOPBACK.apply()
