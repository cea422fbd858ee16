"""Serve's request router for Paceline's deployments, under the Python proxy.

Serve sends this module to each proxy by value. So it keeps no state, and loads the rest of routing
only once there is something to choose.
"""

import pickle
import random
import time
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

CHOSEN = "paceline.replica"
"""Set in a request's scope by `python_proxy`."""
_INSIST_SECONDS = 3.0


class ChosenFirst(RequestRouter):
    paceline_role = ""

    def initialize_state(self, **kwargs: Any) -> None:
        self.paceline_role = kwargs["role"]
        if self.paceline_role == "gateway":
            _route_in_this_proxy()

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        if len(replicas) > 1:
            _route_in_this_proxy()
        super().update_replicas(replicas)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request:
            pending_request.routing_context.should_backoff = True
        if len(candidate_replicas) < 2:
            return [candidate_replicas]
        if chosen := _chosen(pending_request):
            for replica in candidate_replicas:
                if replica.replica_id.to_full_id_str() == chosen:
                    return [[replica]]
        return [random.sample(candidate_replicas, 2)]


def _chosen(request: PendingRequest | None) -> str | None:
    if not request or not request.metadata.is_http_request:
        return None
    if time.time() - request.created_at > _INSIST_SECONDS:
        return None
    chosen: str | None = pickle.loads(request.args[0]).asgi_scope.get(CHOSEN)
    return chosen


def _route_in_this_proxy() -> None:
    from serve.routing.python_proxy import ROUTING

    ROUTING.apply()
