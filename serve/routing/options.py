"""How an application is put behind Serve's routers, under either proxy."""

from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from cluster.live.inventory import deployed_configs
from cluster.ray_internals import serve_details
from cluster.ray_internals.routing import as_router_application, uses_haproxy, with_router
from serve.config import Config
from serve.config.file import live_app
from serve.deployments.gateway import Gateway
from serve.deployments.router import Router
from serve.routing.request_router import ChosenFirst

# With no core reserved, they fit on a head and leave the placement of engines as it is.
_LIGHT: dict[str, Any] = {
    "ray_actor_options": {"num_cpus": 0},
    "max_ongoing_requests": 4096,
    "max_surge_percent": 100,
    "graceful_shutdown_wait_loop_s": 0.5,
    "health_check_period_s": 2,
    "logging_config": {"enable_access_log": False},
}


def router_options(role: str) -> dict[str, Any]:
    """Options of `serve.deployment`. HAProxy would bypass a request router, so Serve refuses it."""
    if uses_haproxy():
        return {}
    given: Any = {"request_router_class": ChosenFirst, "request_router_kwargs": {"role": role}}
    return {"request_router_config": RequestRouterConfig(**given)}


def routed(target: serve.Application, config: Config, args: Any) -> serve.Application:
    """Behind HAProxy a Router costs a process on each node and a call for each request, so a lone
    replica has none."""
    if not uses_haproxy() or not any(c.has_several_targets for c in [config, *_as_submitted(args)]):
        return target
    return with_router(target, serve.deployment(Router, name="Router", **_LIGHT).bind())


def _as_submitted(args: Any) -> list[Config]:
    """A builder is not shown `deployments`, which may hold the number of replicas."""
    documents = deployed_configs(serve_details()).values() if ray.is_initialized() else ()
    apps = (live_app(document) for document in documents if document.get("args") == args)
    return [app.config for app in apps if app]


def gateway_of(applications: list[str]) -> serve.Application:
    """Behind HAProxy every request depends on it, so there are two."""
    deployment = serve.deployment(
        as_router_application(Gateway) if uses_haproxy() else Gateway,
        name="Gateway",
        num_replicas=2 if uses_haproxy() else 1,
        **_LIGHT,
        **router_options("gateway"),
    )
    return deployment.bind(applications)
