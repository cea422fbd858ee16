"""All that Paceline uses of Ray beyond its public API. A new Ray is checked against this."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray._private import ray_constants, services, state
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.exceptions import ActorDiedError, RayError
from ray.experimental import internal_kv
from ray.serve._private.common import DeploymentID, ReplicaState
from ray.serve._private.constants import SERVE_NAMESPACE
from ray.serve._private.deploy_utils import get_app_code_version
from ray.serve._private.utils import get_deployment_actor_name
from ray.serve.context import _get_global_client
from ray.serve.schema import (
    DeploymentStatusOverview,
    ProxyStatus,
    ServeApplicationSchema,
    ServeDeploySchema,
)

from drafting.engine.patches.apply import Patch

AUTOTUNER = "Autotuner"
_KV_NAMESPACE = b"paceline"
_PROXY_CHECK_SECONDS = 1.0

logger = logging.getLogger("ray.serve")

# Patches

VERSIONS = ("2.61.0",)


def _skipped(_start: Any) -> Any:
    return lambda *_args, **_kwargs: None


def _on_loopback(listen: Any) -> Any:
    return lambda server, _address: listen(server, "127.0.0.1:0")


def _sparing_ray(disable: Any) -> Any:
    return lambda names, *rest: disable([n for n in names if n.split(".")[0] != "ray"], *rest)


def _watched(init: Any) -> Any:
    def watched(state: Any, *args: Any, **kwargs: Any) -> None:
        init(state, *args, **kwargs)
        state.paceline_watch = asyncio.create_task(_replace_when_dead(state))

    return watched


NO_DASHBOARD = Patch("ray._private.node:Node.start_api_server", VERSIONS, _skipped)
"""It starts even with include_dashboard=False, and asks the clouds' metadata addresses."""
NO_AUTOSCALER = Patch("ray._private.node:Node.start_monitor", VERSIONS, _skipped)
NO_LOG_MONITOR = Patch("ray._private.node:Node.start_log_monitor", VERSIONS, _skipped)
"""`ray.init` has no option that leaves either of these two processes out."""
REPLICA_ON_LOOPBACK = Patch(
    "ray.serve._private.replica:add_port_to_grpc_server", VERSIONS, _on_loopback
)
"""A replica opens a gRPC port on every interface, even when its node's address is loopback."""
KEEP_LOG_HANDLERS = Patch("logging.config:_clearExistingHandlers", VERSIONS, _skipped)
"""Any library's `dictConfig`, such as vLLM's, closes every handler in the process. A replica's log
file then stays empty, and a restarted controller, which asks for its name, replaces the replica."""
KEEP_LOGGERS = Patch("logging.config:_handle_existing_loggers", VERSIONS, _sparing_ray)
"""By default it also disables the loggers that it does not name, as a user's own config may."""
WATCHED_PROXIES = Patch("ray.serve._private.proxy_state:ProxyState.__init__", VERSIONS, _watched)
"""Serve counts a dead proxy's failed checks as it does a busy one's. Checking more often would
replace both sooner."""

# Proxies


def watch_proxies() -> None:
    """Serve's controller calls this each time it starts, if its environment has WATCH_PROXIES."""
    from cluster.ray_internals.scheduling import place_replicas

    WATCHED_PROXIES.apply()
    place_replicas()


async def _replace_when_dead(state: Any) -> None:
    """A proxy that is only slow to answer is left to Serve's own checks."""
    while not state._shutting_down:
        serves = state.status in (ProxyStatus.HEALTHY, ProxyStatus.DRAINING)
        if serves and await _has_died(state.actor_handle) and not state._shutting_down:
            logger.warning("The proxy %s has died.", state.actor_name)
            state._set_status(ProxyStatus.UNHEALTHY)
            return
        await asyncio.sleep(_PROXY_CHECK_SECONDS)


async def _has_died(actor: Any) -> bool:
    def haproxy_has_exited(proxy: Any) -> bool:  # nested, so that a proxy need not import Paceline
        process = getattr(getattr(proxy, "_haproxy", None), "_proc", None)
        # In a reload, the old process may exit before the new one has taken its place here.
        return bool(process and process.returncode is not None and not proxy._reload_lock.locked())

    try:
        return bool(await call_in_actor(actor, haproxy_has_exited))
    except RayError as error:
        return isinstance(error, ActorDiedError)


# The cluster


def is_single_machine() -> bool:
    """Whether Ray was imported with its multi-node support switched off."""
    return not ray_constants.ENABLE_RAY_CLUSTER


def init_bare(system_config: dict[str, Any], log_to_driver: bool, **options: Any) -> Path:
    """Start Ray without the processes that Serve does not need, and return its session's folder."""
    with ExitStack() as stack:
        for patch in (NO_DASHBOARD, NO_AUTOSCALER, *([] if log_to_driver else [NO_LOG_MONITOR])):
            stack.enter_context(patch.applied())
        context: Any = ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=log_to_driver,
            _system_config=system_config,
            **options,
        )
    return Path(context["session_dir"])


def local_gcs_addresses() -> list[str]:
    """Those of the clusters that this machine is a node of."""
    return list(services.find_gcs_addresses())


def dashboard_address(gcs_address: str) -> str:
    stored = GcsClient(address=gcs_address).internal_kv_get(b"webui:url", b"dashboard", 5)
    return (stored or b"").decode()


def free_resources() -> dict[str, dict[str, float]]:
    """By node id."""
    return dict(state.available_resources_per_node())


def job_is_alive(job_id: str) -> bool:
    return any(job["JobID"] == job_id and not job["IsDead"] for job in state.jobs())


def kv_get(key: bytes) -> bytes | None:
    return internal_kv._internal_kv_get(key, namespace=_KV_NAMESPACE) or None


def kv_put(key: bytes, value: bytes, overwrite: bool) -> bool:
    """Whether the key was there already."""
    return bool(internal_kv._internal_kv_put(key, value, overwrite, namespace=_KV_NAMESPACE))


def kv_delete(key: bytes) -> None:
    internal_kv._internal_kv_del(key, namespace=_KV_NAMESPACE)


# Actors


def call_in_actor(actor: Any, function: Callable[..., Any], *args: Any) -> Any:
    """A reference to what `function` returns there, given the actor's instance and `args`."""
    return actor.__ray_call__.remote(function, *args)


def actor_ready(actor: Any) -> Any:
    """A reference that resolves once the actor's constructor has returned."""
    return actor.__ray_ready__.remote()


def serve_actor(name: str) -> Any:
    return ray.get_actor(name, SERVE_NAMESPACE)


def serve_actors(prefix: str | tuple[str, ...]) -> list[str]:
    actors = ray.util.list_named_actors(all_namespaces=True)
    names = (actor["name"] for actor in actors if actor["namespace"] == SERVE_NAMESPACE)
    return [name for name in names if name.startswith(prefix)]


def autotuner_name(app: str, release: str) -> str:
    """A release is what Serve calls a code version."""
    return get_deployment_actor_name(DeploymentID(name="Target", app_name=app), AUTOTUNER, release)


def replica_prefix(app: str) -> str:
    return f"SERVE_REPLICA::{app}#Target#"


def any_replica_runs() -> bool:
    return bool(serve_actors("SERVE_REPLICA::"))


# Serve


def _client() -> Any:
    return _get_global_client()


def serve_runs() -> bool:
    return _get_global_client(raise_if_no_controller_running=False) is not None


def serve_details() -> dict[str, Any]:
    """What the dashboard's `GET /api/serve/applications/` answers."""
    return dict(_client().get_serve_details()) if serve_runs() else {"applications": {}}


def release_of(app_config: dict[str, Any]) -> str:
    return get_app_code_version(ServeApplicationSchema.model_validate(app_config))


def same_release(live: dict[str, Any] | None, new: dict[str, Any]) -> bool:
    return live is not None and release_of(live) == release_of(new)


def deploy(config: ServeDeploySchema) -> None:
    """Returns at once. Serve deletes each application that `config` leaves out."""
    _client().deploy_apps(config, _blocking=False)


def delete_apps(names: Sequence[str]) -> None:
    """Returns at once."""
    _client().delete_apps(list(names), blocking=False)


def running_replicas(deployment: DeploymentStatusOverview) -> int:
    return deployment.replica_states.get(ReplicaState.RUNNING, 0)


def controller_flag(name: str) -> Any:
    """A reference to one of Serve's `RAY_SERVE_*` switches, as its controller has read it."""

    def read(_controller: Any) -> bool:  # nested, so that it travels to a head that lacks Paceline
        from ray.serve._private import constants

        return bool(getattr(constants, name))

    return call_in_actor(_client()._controller, read)


def proxy_host() -> str | None:
    """Where Serve's HTTP proxies listen."""
    host: str | None = _client().http_config.host
    return host


def replica_user_config() -> Any:
    """For a replica's constructor, since Serve calls `reconfigure` only after it."""
    return serve.get_replica_context()._deployment_config.user_config
