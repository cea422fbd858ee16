"""The `import_path` of a Paceline application, and that of a gateway before several."""

import os
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve.config import BackpressureConfig, DeploymentActorConfig
from ray.serve.exceptions import RayServeException

from cluster.autoscaling import scale_options
from cluster.placement.options import placement_options
from cluster.placement.targets_first import TargetsFirst
from cluster.ray_internals import AUTOTUNER, any_replica_runs
from drafting.engine.versions import installed_vllm
from drafting.environment import CHECKED
from drafting.errors import Fault, PacelineError, raise_errors
from serve.config import Config
from serve.config.default_k import with_fitting_k
from serve.config.preflight import Subject, engine_faults, reviewed_faults
from serve.config.revisions import with_commits
from serve.config.routing import read_gateway_args
from serve.config.totals import total_faults
from serve.config.validation import read_args
from serve.deployments.autotuner import Autotuner
from serve.deployments.drafter import Drafter
from serve.deployments.target import Target
from serve.http.errors import RETRY_AFTER_SECONDS
from serve.routing.options import gateway_of, routed, router_options

_HEADROOM = 256


def _may_fail_in_replica(config: Config) -> bool:
    """Whether a wrong option would cost neither a GPU nor a running replica. Then vLLM need not
    be loaded here to check what the replica checks anyway."""
    return config.accelerator.is_cpu and ray.is_initialized() and not any_replica_runs()


def _refuse(faults: list[Fault]) -> None:
    try:
        raise_errors(faults)
    except PacelineError as error:
        # The one exception that Serve reports without a traceback.
        raise RayServeException(f"Paceline cannot serve these args:\n{error}") from None


def gateway(args: dict[str, Any]) -> serve.Application:
    config, faults = read_gateway_args(args)
    _refuse(faults)
    assert config
    return gateway_of(config.applications)


def build(args: dict[str, Any]) -> serve.Application:
    config, faults = read_args(args)
    if config and CHECKED not in os.environ:
        # A head node may have neither the models' folders nor vLLM. Each replica checks its own.
        subject = Subject(config, reported=tuple(faults))
        too_many = total_faults([(0, {}, config)])
        faults += (replace(fault, key=fault.key.partition(".args.")[2]) for fault in too_many)
        faults += engine_faults(config) if installed_vllm() else ()
        asks_vllm = installed_vllm() and not _may_fail_in_replica(config)
        faults += reviewed_faults([subject])[0] if asks_vllm else subject.own_faults()
    _refuse(faults)
    assert config
    config = with_fitting_k(with_commits(config))

    for_target, *for_drafters = config.demands()
    max_num_seqs = config.engine_spec().max_num_seqs
    autotuner = DeploymentActorConfig(
        name=AUTOTUNER,
        actor_class=Autotuner,
        # As text: where a config lists `deployments`, Serve turns objects here into dicts.
        init_args=(config.model_dump_json(),),
        actor_options={"num_cpus": 0},
    )
    target = serve.deployment(
        Target,
        name="Target",
        **scale_options(for_target, max_num_seqs),
        **placement_options(for_target),
        **router_options("target"),
        # Serve lets more through than a replica takes, so that the refusal is in OpenAI's shape.
        max_ongoing_requests=2 * config.max_requests + _HEADROOM,
        max_queued_requests=config.max_requests + _HEADROOM,
        backpressure_config=BackpressureConfig(
            status_code=429, retry_after_s=RETRY_AFTER_SECONDS[429]
        ),
        graceful_shutdown_timeout_s=config.rollout.drain_s,
        graceful_shutdown_wait_loop_s=0.5,
        health_check_period_s=2,
        max_constructor_retry_count=3,
        deployment_actors=[autotuner],
    )
    targets_first = DeploymentActorConfig(
        name="TargetsFirst", actor_class=TargetsFirst, actor_options={"num_cpus": 0}
    )
    drafters = [
        serve.deployment(
            Drafter,
            name="Drafter",
            **scale_options(demand, max_num_seqs),
            **placement_options(demand),
            deployment_actors=None if demand.accelerator.is_cpu else [targets_first],
            graceful_shutdown_wait_loop_s=0,  # targets move its requests elsewhere by themselves
            health_check_period_s=2,
            max_constructor_retry_count=3,
        ).bind(config)
        for demand in for_drafters
    ]
    # The handle only makes Drafter part of the application. Nothing is sent through it.
    return routed(target.bind(config, *drafters), config, args)
