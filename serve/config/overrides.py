"""What an application's `deployments` say in place of its `args`. Ray restarts every replica when
`args` change, but applies these to running ones."""

import math
from collections.abc import Mapping
from typing import Any

from drafting.errors import Fault
from serve.config import Config, ReplicaRange
from serve.config.validation import read_args


def with_user_config(config: Config, user_config: Any) -> tuple[Config, list[Fault]]:
    """The Target's `user_config` holds `autotune`, which replaces that of the args whole."""
    if user_config is None:
        return config, []
    if not isinstance(user_config, Mapping) or user_config.keys() - {"autotune"}:
        return config, [Fault("", "takes only `autotune`; Paceline reads the rest from args")]
    changed, faults = read_args(config.model_dump(exclude_defaults=True) | dict(user_config))
    faults = [fault for fault in faults if fault.key.startswith("autotune")]
    if faults or not changed:
        return config, faults
    return config.model_copy(update={"autotune": changed.autotune}), []


def with_overrides(config: Config, deployments: list[dict[str, Any]]) -> Config:
    for deployment in deployments:
        key = str(deployment.get("name")).lower()
        section = {"target": config.target, "drafter": config.drafter}.get(key)
        if section and (replicas := _replicas(deployment)) is not None:
            config = config.model_copy(
                update={key: section.model_copy(update={"replicas": replicas})}
            )
        if key == "target":
            config = with_user_config(config, deployment.get("user_config"))[0]
            drain = deployment.get("graceful_shutdown_timeout_s")
            if isinstance(drain, int | float) and math.isfinite(drain):
                rollout = config.rollout.model_copy(update={"drain_s": max(1, round(drain))})
                config = config.model_copy(update={"rollout": rollout})
    return config


def _replicas(deployment: dict[str, Any]) -> int | ReplicaRange | None:
    if type(count := deployment.get("num_replicas")) is int:
        return count
    scaling = deployment.get("autoscaling_config")
    if isinstance(scaling, Mapping):
        least, most = scaling.get("min_replicas", 1), scaling.get("max_replicas")
        if type(least) is int and type(most) is int:
            return ReplicaRange.model_construct(min=least, max=most)
    return None
