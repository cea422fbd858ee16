"""Where one application's rollout stands, read from Serve's details."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import click

from drafting.errors import START_FAILED

RETRYING = "failed to start"
"""Serve changes no status or trigger until its retries are spent, which takes minutes and ends
the same way. Before that, only the message tells of a failed start."""


@dataclass(frozen=True)
class Replicas:
    """One deployment's, counted."""

    deployment: str
    wanted: int
    ready: int
    starting: int = 0
    old: int = 0
    draining: int = 0

    def describe(self) -> str:
        counts = {"starting": self.starting, "old": self.old, "draining": self.draining}
        others = "".join(f", {count} {what}" for what, count in counts.items() if count)
        return f"{self.deployment} {self.ready}/{self.wanted} ready{others}"


@dataclass(frozen=True)
class Progress:
    replicas: tuple[Replicas, ...] = ()
    settled: bool = False
    """Every replica is of the config that was applied, and they are ready."""
    starting: frozenset[str] = frozenset()
    """Replicas' ids."""
    unplaced: bool = False
    """A replica waits for room."""
    failure: str | None = None
    deleted: bool = False

    @property
    def draining(self) -> bool:
        return any(counted.draining for counted in self.replicas)

    @property
    def serves(self) -> bool:
        return any(r.ready + r.old for r in self.replicas if r.deployment == "Target")

    def describe(self) -> str:
        counts = "; ".join(counted.describe() for counted in self.replicas)
        return "deleted" if self.deleted else counts or "building"


def progress_of(app: dict[str, Any] | None, outgoing: Mapping[str, str | None]) -> Progress:
    """`outgoing` are the deployments' versions that are being replaced, whose failures are old."""
    if app is None:
        return Progress(failure="the application was deleted", deleted=True)
    deployments = app["deployments"]
    replicas = [replica for d in deployments.values() for replica in d["replicas"]]
    starting = [replica for replica in replicas if replica["state"] == "STARTING"]
    running = app["status"] == "RUNNING" and bool(deployments)
    return Progress(
        replicas=tuple(_count(name, d) for name, d in sorted(deployments.items(), reverse=True)),
        settled=running and all(map(_is_ready, deployments.values())),
        starting=frozenset(replica["replica_id"] for replica in starting),
        unplaced=any(not replica.get("node_id") for replica in starting),
        failure=_failure(app, outgoing),
    )


def _is_ready(deployment: dict[str, Any]) -> bool:
    """Serve calls an application RUNNING while it autoscales, even with no replica left. Replicas
    beyond the least of a range may wait for room for ever."""
    needed = deployment["target_num_replicas"]
    if scaling := (deployment.get("deployment_config") or {}).get("autoscaling_config"):
        needed = min(needed, max(scaling.get("min_replicas", 1), 1))
    ready = deployment["num_running_replicas_at_target_version"]
    return ready >= needed and not _old_replicas(deployment)


def _old_replicas(deployment: dict[str, Any]) -> list[dict[str, Any]]:
    wanted = deployment.get("target_version")
    return [r for r in deployment["replicas"] if r.get("version") not in (wanted, None)]


def _count(name: str, deployment: dict[str, Any]) -> Replicas:
    states = [replica["state"] for replica in deployment["replicas"]]
    return Replicas(
        name,
        wanted=deployment["target_num_replicas"],
        ready=deployment["num_running_replicas_at_target_version"],
        starting=states.count("STARTING"),
        old=sum(replica["state"] == "RUNNING" for replica in _old_replicas(deployment)),
        draining=states.count("STOPPING"),
    )


def _failure(app: dict[str, Any], outgoing: Mapping[str, str | None]) -> str | None:
    for name, deployment in app["deployments"].items():
        if name in outgoing and outgoing[name] == deployment.get("target_version"):
            continue
        message = deployment.get("message") or ""
        if deployment["status"] in ("DEPLOY_FAILED", "UNHEALTHY") or RETRYING in message:
            return f"a {name} replica failed: {_cause(message)}"
    return _cause(app.get("message") or "") if app["status"] == "DEPLOY_FAILED" else None


def _cause(message: str) -> str:
    message = click.unstyle(message).strip()
    if START_FAILED in message:
        return message.rpartition(START_FAILED)[2].strip()
    return message.splitlines()[-1] if 'File "' in message else message
