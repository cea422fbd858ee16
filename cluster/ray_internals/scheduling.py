"""Where Serve's controller puts replicas and proxies. `cluster.placement.scheduling` decides."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ray.serve._private.common import ReplicaState

from cluster.placement.scheduling import Deployment, Pick, pick_node, spare_proxies
from cluster.ray_internals import VERSIONS, _client, call_in_actor
from drafting.engine.patches.apply import Patch
from drafting.environment import AWAITED_WORKERS, COMPACTION_DELAY, SPARE_PROXIES

_HOLDING = [state for state in ReplicaState if state != ReplicaState.STOPPING]


def _introducing(init: Any) -> Any:
    def introducing(applications: Any, *args: Any, **kwargs: Any) -> None:
        init(applications, *args, **kwargs)
        applications._deployment_state_manager._deployment_scheduler.paceline_apps = applications

    return introducing


def _spreading(schedule: Any) -> Any:
    def spreading(scheduler: Any, request: Any, labels: Any, free: Any, assigned: Any) -> Any:
        workers = len(free.keys() - {scheduler._head_node_id})
        if not workers or not hasattr(request, "paceline_since"):
            request.paceline_since = time.monotonic()  # an image may take any time to pull
        waited_s = time.monotonic() - request.paceline_since
        building = _still_building(scheduler.paceline_apps)
        pick = _pick(scheduler, request, free).settle(waited_s, building, workers < awaited)
        if pick is None:
            return None  # Serve asks again in its next round
        offered = {pick.node: free[pick.node]} if pick.node else free
        return schedule(scheduler, request, labels, offered, assigned)

    awaited = int(os.environ.get(AWAITED_WORKERS) or 0)
    return spreading


def _pick(scheduler: Any, request: Any, free: Any) -> Pick:
    constrained = request.actor_options.keys() & {"label_selector", "fallback_strategy"}
    grouped = request.placement_group_bundles or request.gang_placement_group
    if constrained or grouped or request.target_node_id or scheduler._compacting_node:
        return Pick()
    deployments = dict(_deployments(scheduler))
    if not (own := deployments.get(request.replica_id.deployment_id)):
        return Pick()
    needed = request.requested_resources
    fitting = {node for node, left in free.items() if left.can_fit(needed)}
    totals = scheduler._cluster_node_info_cache.get_total_resources_per_node()
    return pick_node(own, list(deployments.values()), fitting, free, totals)


def _deployments(scheduler: Any) -> Iterator[tuple[Any, Deployment]]:
    states = scheduler.paceline_apps._deployment_state_manager._deployment_states
    for name, state in states.items():
        if not (info := state._target_state.info) or state._target_state.deleting:
            continue
        launching = scheduler._launching_replicas.get(name, {})
        current, outdated = Counter[str](), Counter[str]()
        for replica in state._replicas.get(_HOLDING):
            aimed = launching.get(replica.replica_id)
            if node := replica.actor_node_id or (aimed and aimed.target_node_id):
                is_old = replica.version.requires_actor_restart(state.target_version)
                (outdated if is_old else current)[node] += 1
        scaling = info.deployment_config.autoscaling_config
        most = scaling.max_replicas if scaling else state.target_num_replicas
        resources = dict(scheduler._deployments[name].required_resources)
        yield name, Deployment(name.name, resources, most, current, outdated)


def _still_building(applications: Any) -> bool:
    builds = (state._build_app_task_info for state in applications._application_states.values())
    return any(build and not build.finished for build in builds)


def _with_spare_nodes(busy_nodes: Any) -> Any:
    def with_spare_nodes(deployments: Any) -> set[str]:
        busy: set[str] = busy_nodes(deployments)
        cache = deployments._cluster_node_info_cache
        head = deployments._deployment_scheduler._head_node_id
        totals = cache.get_total_resources_per_node()
        idle = {node: totals.get(node, {}) for node in cache.get_active_node_ids() - busy - {head}}
        before = getattr(deployments, "paceline_spares", ())
        deployments.paceline_spares = spares = spare_proxies(idle, most, before)
        return busy | spares

    most = float(os.environ.get(SPARE_PROXIES) or 0)
    return with_spare_nodes if most else busy_nodes


def _unless_asked_for(delay: float) -> float:
    return delay if COMPACTION_DELAY in os.environ else math.inf


_SERVE = "ray.serve._private"
KNOWN_APPLICATIONS = Patch(
    f"{_SERVE}.application_state:ApplicationStateManager.__init__", VERSIONS, _introducing
)
SPREADING = Patch(
    f"{_SERVE}.deployment_scheduler:DeploymentScheduler._pack_schedule_replica",
    VERSIONS,
    _spreading,
)
"""Packing puts a model's replicas on one node. The scheduler alone knows neither releases nor how
many replicas are to come, hence the patch above."""
NO_COMPACTING = Patch(
    f"{_SERVE}.deployment_state:RAY_SERVE_NODE_COMPACTION_DELAY_S", VERSIONS, _unless_asked_for
)
"""Packing also moves running replicas, which would undo their spreading."""
PROXIES_ON_SPARES = Patch(
    f"{_SERVE}.deployment_state:DeploymentStateManager.get_active_node_ids",
    VERSIONS,
    _with_spare_nodes,
)
"""Even with `EveryNode`, a node without a replica gets no proxy, so its pod is never Ready."""


def place_replicas() -> None:
    """Call in the controller, before it makes its tables."""
    for patch in (KNOWN_APPLICATIONS, SPREADING, NO_COMPACTING, PROXIES_ON_SPARES):
        patch.apply()


def controller_spreads() -> Any:
    """A reference to whether the controller has called `place_replicas`."""

    def read(controller: Any) -> bool:  # nested, so that it travels to a head that lacks Paceline
        return hasattr(controller.deployment_state_manager._deployment_scheduler, "paceline_apps")

    return call_in_actor(_client()._controller, read)
