"""What `plan` and `rollout` both need to know about a connected cluster."""

from dataclasses import dataclass
from typing import Any

from cluster.live.inspection import (
    look_at_nodes,
    managed_by_rayservice,
    node_faults,
    packing_faults,
    runs_haproxy,
)
from cluster.live.inventory import Survey, deployed_configs, survey
from cluster.ray_internals import serve_details
from drafting.errors import Fault, raise_errors
from serve.config.deployed import unrouted_faults
from serve.config.file import ConfigFile, live_app


@dataclass(frozen=True)
class LiveCluster:
    details: dict[str, Any]
    survey: Survey
    faults: list[Fault]
    managed: bool
    """By a RayService."""


def look_over(file: ConfigFile) -> LiveCluster:
    sightings, details = look_at_nodes(), serve_details()
    configs = deployed_configs(details)
    replaced = [live for app in file.apps if (live := live_app(configs.get(app.name)))]
    demands, haproxy = file.demands(), runs_haproxy()
    raise_errors(file.router_faults(haproxy))
    unrouted = unrouted_faults(file.apps, details) if haproxy else []
    return LiveCluster(
        details,
        survey(details, [demand for app in replaced for demand in app.demands()]),
        [*node_faults(sightings, demands), *packing_faults(demands), *unrouted],
        managed_by_rayservice(sightings),
    )
