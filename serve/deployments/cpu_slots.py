"""Which share of its machine's cores a replica on the CPU takes."""

import hashlib
import itertools
import math
import socket

import ray
from ray import serve

from cluster.live.inventory import deployed_configs
from cluster.placement.demand import cpu_engines
from cluster.ray_internals import serve_details
from drafting.engine.cpu.setup import CpuShare
from serve.config import Config
from serve.config.file import live_app

_held: list[socket.socket] = []


def claim_cpu_share(config: Config, is_drafter: bool = False) -> CpuShare:
    """Serve's ranks would not do: they count by Ray node, and shift during a rollout. A release's
    replicas hold names of Linux's abstract sockets instead, which are freed when they die."""
    context = serve.get_replica_context()
    family = f"{ray.get_runtime_context().gcs_address} {context.app_name} {context.code_version}"
    name = f"\0paceline-{hashlib.sha256(family.encode()).hexdigest()[:16]}-{context.deployment}"
    _held.append(claim := socket.socket(socket.AF_UNIX))
    for rank in itertools.count():
        try:
            claim.bind(f"{name}-{rank}")
            break
        except OSError:
            if rank > 4096:
                raise
    hosts = {n["NodeManagerHostname"] for n in ray.nodes() if n["Resources"].get("CPU")}
    index, count = config.cpu_share(rank, context.world_size, is_drafter, len(hosts))
    engines = _engines_of_others(context.app_name)
    own = cpu_engines(config.demands())
    if own + sum(engines.values()) <= len(hosts):  # each has a machine, or a pod
        return CpuShare(index, count)
    others = {name: math.ceil(number / len(hosts)) for name, number in engines.items()}
    before = sum(shares for name, shares in others.items() if name < context.app_name)
    return CpuShare(before + index, count + sum(others.values()))


def _engines_of_others(application: str) -> dict[str, int]:
    """By application. Engines whose threads are bound to the same cores stall each other."""
    apps = map(live_app, deployed_configs(serve_details()).values())
    return {app.name: cpu_engines(app.demands()) for app in apps if app and app.name != application}
