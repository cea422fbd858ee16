"""Keeps separate drafters off the GPUs that their targets are about to take."""

import contextlib
import time

import ray
from ray import serve
from ray.exceptions import RayError

from cluster.ray_internals import actor_ready, autotuner_name, serve_actor

_WAIT_SECONDS = 60
_PLACING_SECONDS = 2


@ray.remote
class TargetsFirst:
    """Serve places a deployment's replicas once its actors are ready. Targets wait for their
    Autotuner, so drafters wait for this actor, which is ready a little later."""

    def __init__(self) -> None:
        context = serve.get_deployment_actor_context()
        name = autotuner_name(context.app_name, context.code_version or "")
        deadline = time.monotonic() + _WAIT_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(ValueError, RayError):
                ray.get(actor_ready(serve_actor(name)), timeout=5)
                break
            time.sleep(0.2)
        time.sleep(_PLACING_SECONDS)
