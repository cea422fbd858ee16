"""What restarts replicas, by Ray's own comparison of two versions."""

import pytest
from ray.serve._private.application_state import override_deployment_info
from ray.serve._private.config import DeploymentConfig, ReplicaConfig
from ray.serve._private.deployment_info import DeploymentInfo
from ray.serve._private.deployment_state import DeploymentTargetState
from ray.serve.schema import DeploymentSchema, ServeApplicationSchema

from cluster.ray_internals import release_of
from cluster.rollout.decide import restarts_engines

SAMPLES = {
    "ray_actor_options": {"num_cpus": 2},
    "placement_group_bundles": [{"CPU": 2}],
    "placement_group_strategy": "SPREAD",
    "placement_group_bundle_label_selector": [{"zone": "a"}],
    "max_replicas_per_node": 1,
    "gang_scheduling_config": {"gang_size": 2},
    "num_replicas": 4,
    "max_ongoing_requests": 9,
    "max_queued_requests": 9,
    "backpressure_config": {"status_code": 429},
    "user_config": {"autotune": {}},
    "autoscaling_config": {"min_replicas": 1, "max_replicas": 2},
    "graceful_shutdown_wait_loop_s": 9,
    "graceful_shutdown_timeout_s": 9,
    "health_check_period_s": 9,
    "health_check_timeout_s": 9,
    "logging_config": {"log_level": "DEBUG"},
    "request_router_config": {"initial_backoff_s": 1},
    "deployment_actors": [],
    "rolling_update_percentage": 0.5,
    "max_surge_percent": 50,
}


@pytest.mark.parametrize("key", sorted(DeploymentSchema.model_fields.keys() - {"name"}))
def test_ray_agrees_on_which_options_restart_replicas(key):
    def document(**options):
        return {"import_path": "a:b", "deployments": [{"name": "Target", **options}]}

    def version(document):
        grouped = key.startswith("placement_group")
        replica = ReplicaConfig.create(
            lambda: None, placement_group_bundles=[{"CPU": 1}] if grouped else None
        )
        built = {"Target": DeploymentInfo(DeploymentConfig(num_replicas=2), replica, 0, "job")}
        schema = ServeApplicationSchema.model_validate(document)
        info = override_deployment_info(built, schema)["Target"]
        info.version = release_of(document)
        return DeploymentTargetState.create(info, 2).version

    bundles = {"placement_group_bundles": [{"CPU": 1}]} if key.startswith("placement") else {}
    live, new = document(**bundles), document(**bundles | {key: SAMPLES[key]})
    by_ray = version(live).requires_actor_restart(version(new))
    assert restarts_engines(live, new, release_of(live) == release_of(new)) == by_ray
