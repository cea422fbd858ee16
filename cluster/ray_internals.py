"""The names under which Serve keeps an application's actors."""

import ray
from ray.serve._private.common import DeploymentID
from ray.serve._private.constants import SERVE_NAMESPACE
from ray.serve._private.utils import get_deployment_actor_name

AUTOTUNER = "Autotuner"


def autotuner_name(app: str, release: str) -> str:
    """A release is what Serve calls a code version."""
    return get_deployment_actor_name(DeploymentID(name="Target", app_name=app), AUTOTUNER, release)


def replica_prefix(app: str) -> str:
    return f"SERVE_REPLICA::{app}#Target#"


def any_replica_runs() -> bool:
    return bool(serve_actors("SERVE_REPLICA::"))


def serve_actors(prefix: str) -> list[str]:
    actors = ray.util.list_named_actors(all_namespaces=True)
    names = (actor["name"] for actor in actors if actor["namespace"] == SERVE_NAMESPACE)
    return [name for name in names if name.startswith(prefix)]
