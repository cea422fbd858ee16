"""Starts Serve's controller and proxies."""

import os
from collections.abc import Sequence

from ray import serve
from ray.exceptions import RayError
from ray.serve.config import gRPCOptions
from ray.serve.schema import ServeDeploySchema

from cluster.placement.capacity import Demand
from cluster.ray_internals import serve_runs
from drafting.environment import PACKING, WATCH_PROXIES
from drafting.errors import PacelineError


def start_serve(schema: ServeDeploySchema, demands: Sequence[Demand]) -> None:
    """A Serve that runs already stays as it is."""
    if serve_runs():
        return
    given = schema.controller_options and schema.controller_options.runtime_env
    callback = {name: os.environ.get(name, ours) for name, ours in WATCH_PROXIES.items()}
    env_vars = {PACKING: "1", **callback} if any(demand.gpus_each for demand in demands) else {}
    env_vars |= (given or {}).get("env_vars", {})
    try:
        serve.start(
            http_options=schema.http_options.model_dump(),
            proxy_location=schema.proxy_location,
            grpc_options=gRPCOptions(**schema.grpc_options.model_dump()),
            tracing_config=schema.tracing_config,
            controller_options={"runtime_env": {"env_vars": env_vars}} if env_vars else None,
        )
    except (RayError, TimeoutError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise PacelineError(
            f"Serve's proxy did not start ({cause}); check that the port of http_options is free, "
            "and see serve/ among Ray's logs"
        ) from None
