"""The `import_path` of a Paceline application."""

import os
from typing import Any

from ray import serve
from ray.serve.config import DeploymentActorConfig
from ray.serve.exceptions import RayServeException

from cluster.placement import actor_options
from drafting.engine.limits import installed_vllm
from drafting.faults import PacelineError, raise_errors
from serve.args import read_args
from serve.autotuner import AUTOTUNER, Autotuner
from serve.drafter import Drafter
from serve.preflight import CHECKED, drafting_faults, engine_faults
from serve.target import Target

_DRAIN_SECONDS = 300


def build(args: dict[str, Any]) -> serve.Application:
    config, faults = read_args(args)
    if config and CHECKED not in os.environ:
        # A head node may have neither the models' folders nor vLLM. Each replica checks its own.
        faults += drafting_faults(config, offline=True)
        faults += engine_faults(config) if installed_vllm() else []
    try:
        raise_errors(faults)
    except PacelineError as error:
        # The one exception that Serve reports without a traceback.
        raise RayServeException(f"Paceline cannot serve these args:\n{error}") from None
    assert config

    for_target, *for_drafters = config.demands()
    autotuner = DeploymentActorConfig(
        name=AUTOTUNER,
        actor_class=Autotuner,
        init_args=(config.fleet_settings(),),
        actor_options={"num_cpus": 0},
    )
    target = serve.deployment(
        Target,
        name="Target",
        num_replicas=config.target.replicas,
        ray_actor_options=actor_options(for_target),
        max_ongoing_requests=4 * config.engine_spec().max_num_seqs + 16,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        graceful_shutdown_wait_loop_s=0.5,
        health_check_period_s=5,
        max_constructor_retry_count=3,
        deployment_actors=[autotuner],
    )
    drafters = [
        serve.deployment(
            Drafter,
            name="Drafter",
            num_replicas=demand.replicas,
            ray_actor_options=actor_options(demand),
            graceful_shutdown_wait_loop_s=0,  # targets move its requests elsewhere by themselves
            health_check_period_s=2,
            max_constructor_retry_count=3,
        ).bind(config)
        for demand in for_drafters
    ]
    # The handle only makes Drafter part of the application. Nothing is sent through it.
    return target.bind(config, *drafters)
