"""Serve's autoscaling, set for engines."""

import math
from typing import Any

from cluster.placement.capacity import Demand

LOAD = "paceline_load"
_WANTED_LOAD = 0.7


def scale_options(demand: Demand, max_num_seqs: int) -> dict[str, Any]:
    """Options of a deployment, in the form that both a config and `serve.deployment` take."""
    if demand.min_replicas is None:
        return {"num_replicas": demand.replicas}
    signal: dict[str, Any]
    if demand.key == "target":
        # An engine takes minutes to start, so the next is called for while this one has room.
        signal = {"target_ongoing_requests": max(1, max_num_seqs // 2)}
    else:  # drafts do not pass through Serve, which would see no requests
        signal = {"policy": {"policy_function": f"{__name__}:follow_load"}}
    bounds = {"min_replicas": demand.min_replicas, "max_replicas": demand.replicas}
    return {"autoscaling_config": bounds | signal}


def follow_load(context: Any) -> tuple[int, dict[str, Any]]:
    """As many drafters as keep each busy for 70% of its time."""
    loads = (context.aggregated_metrics or {}).get(LOAD)
    if not loads:
        return context.target_num_replicas, {}
    return max(1, math.ceil(sum(loads.values()) / _WANTED_LOAD)), {}
