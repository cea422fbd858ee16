"""Limits on the products of a config's counts. Placement is worked out replica by replica."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cluster.placement.capacity import Demand
from drafting.errors import Fault
from serve.config import Config
from serve.config.schema_faults import dotted, mappings

MAX_DEVICES_A_REPLICA = 4096
MAX_DEVICES = 32_768
MAX_APPLICATIONS = 256
_MAX_COMPARISONS = 8 * MAX_DEVICES
"""Each replica is placed with regard to every application."""


def _factors(config: Config) -> dict[str, int]:
    spec = config.engine_spec()
    in_args = "pipeline_parallel_size" in spec.engine_args
    return {
        "target.tensor_parallel_size": spec.tensor_parallel_size,
        f"target.{'engine_args.' * in_args}pipeline_parallel_size": spec.stages,
        "target.engine_args.data_parallel_size": spec.whole_number("data_parallel_size", 1),
    }


def _product(factors: dict[str, int]) -> str:
    named = (f"{key.rpartition('.')[2]} {n:,}" for key, n in factors.items() if n > 1)
    return " x ".join(named)


def _devices(demand: Demand) -> int:
    """At the most replicas. A share of a GPU, and an engine on a CPU, count as one."""
    return max(0, demand.replicas) * demand.stages * math.ceil(demand.devices)


def replica_faults(config: Config) -> Iterator[Fault]:
    factors = _factors(config)
    if (devices := math.prod(factors.values())) > MAX_DEVICES_A_REPLICA:
        yield Fault(
            max(factors, key=factors.__getitem__),
            f"one replica would take {devices:,} devices ({_product(factors)}), and the limit is "
            f"{MAX_DEVICES_A_REPLICA:,}; lower it",
        )


def total_faults(apps: Sequence[tuple[int, Mapping[str, Any], Config]]) -> Iterator[Fault]:
    """For a file's applications, each with its index and its document. Keys are from the top."""
    if len(apps) > MAX_APPLICATIONS:
        limit = f"the file has {len(apps):,} applications, and the limit is {MAX_APPLICATIONS}"
        key = dotted("applications", apps[MAX_APPLICATIONS][0])
        yield Fault(key, f"{limit}; serve the rest on another cluster")
        return
    totals = [
        0 if any(replica_faults(config)) else sum(map(_devices, config.demands()))
        for *_, config in apps
    ]
    replicas = sum(max(0, demand.replicas) for *_, config in apps for demand in config.demands())
    if sum(totals) <= MAX_DEVICES and replicas * len(apps) > _MAX_COMPARISONS:
        yield Fault(
            "applications",
            f"they have {replicas:,} replicas in all, and for {len(apps)} applications the limit "
            f"is {_MAX_COMPARISONS // len(apps):,}; serve some on another cluster",
        )
    if sum(totals) > MAX_DEVICES:
        index, document, config = apps[totals.index(max(totals))]
        demand = max(config.demands(), key=_devices)
        factors = {"replicas": demand.replicas}
        factors |= _factors(config) if demand.key == "target" else {}
        yield Fault(
            dotted("applications", index, _replicas_key(document, demand.key)),
            f"with {_product(factors)} here, the config asks for {sum(totals):,} devices in all, "
            f"and the limit is {MAX_DEVICES:,}; lower it",
        )


def _replicas_key(document: Mapping[str, Any], section: str) -> str:
    for number, deployment in mappings(document.get("deployments")):
        if str(deployment.get("name")).lower() == section:
            if type(deployment.get("num_replicas")) is int:
                return dotted("deployments", number, "num_replicas")
            if deployment.get("autoscaling_config"):
                return dotted("deployments", number, "autoscaling_config.max_replicas")
    return dotted("args", section, "replicas")


def is_too_large(configs: Sequence[Config]) -> bool:
    apps = [(0, dict[str, Any](), config) for config in configs]
    return any(total_faults(apps)) or any(any(replica_faults(config)) for config in configs)
