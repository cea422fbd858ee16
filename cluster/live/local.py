"""A private, one-node Ray that listens on loopback and contacts nobody."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address becomes 127.0.0.1
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
    "RAY_DASHBOARD_AGENT_CHECK_PARENT_INTERVAL_S": "2",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
"""Ray reads these as it is imported, so they must be set before."""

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
    from unittest.mock import DEFAULT, patch

    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("Ray was imported before LOCAL_ENVIRONMENT was set")
    # Even with include_dashboard=False, Ray 2.61 starts a dashboard process that asks the clouds'
    # metadata addresses where it is. Serve needs neither it nor the autoscaler.
    unneeded = ["start_api_server", "start_monitor", *([] if show_logs else ["start_log_monitor"])]
    with patch.multiple(Node, **dict.fromkeys(unneeded, DEFAULT)):
        context: Any = ray.init(
            address="local",
            namespace="serve",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _system_config=_LEISURELY,
            log_to_driver=show_logs,
            logging_level=logging.INFO if show_logs else logging.ERROR,
        )
    try:
        yield Path(context["session_dir"], "logs")
    finally:
        ray.shutdown()


def keep_replica_on_loopback() -> None:
    """Call in a replica's constructor. Serve then opens a gRPC port for it on every interface,
    even when the node's own address is loopback."""
    from unittest.mock import patch

    import ray
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    def listen(server: Any, _address: str) -> Any:
        return add_port_to_grpc_server(server, "127.0.0.1:0")

    if ray.util.get_node_ip_address() == "127.0.0.1":
        patch.object(replica, "add_port_to_grpc_server", listen).start()
