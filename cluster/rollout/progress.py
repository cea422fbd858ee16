"""Where one application's rollout stands, read from Serve's details."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from drafting.errors import START_FAILED

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class Progress:
    settled: bool
    """Every replica is of the config that was applied."""
    starting: frozenset[str]
    unplaced: bool
    """A replica waits for room."""
    failure: str | None
    summary: str


def progress_of(app: dict[str, Any] | None, outgoing: Mapping[str, str | None]) -> Progress:
    """`outgoing` are the deployments' versions that are being replaced, whose failures are old."""
    if app is None:
        return Progress(False, frozenset(), False, "the application was deleted", "deleted")
    deployments = app["deployments"]
    replicas = [replica for d in deployments.values() for replica in d["replicas"]]
    starting = [replica for replica in replicas if replica["state"] == "STARTING"]
    return Progress(
        app["status"] == "RUNNING" and not any(map(_old_replicas, deployments.values())),
        frozenset(replica["replica_id"] for replica in starting),
        any(not replica.get("node_id") for replica in starting),
        _failure(app, outgoing),
        "; ".join(_summary(name, d) for name, d in sorted(deployments.items(), reverse=True))
        or "building",
    )


def _old_replicas(deployment: dict[str, Any]) -> list[dict[str, Any]]:
    wanted = deployment.get("target_version")
    return [r for r in deployment["replicas"] if r.get("version") not in (wanted, None)]


def _summary(name: str, deployment: dict[str, Any]) -> str:
    states = [replica["state"] for replica in deployment["replicas"]]
    counts = {
        "starting": states.count("STARTING"),
        "old": sum(replica["state"] == "RUNNING" for replica in _old_replicas(deployment)),
        "draining": states.count("STOPPING"),
    }
    ready = deployment["num_running_replicas_at_target_version"]
    others = "".join(f", {count} {what}" for what, count in counts.items() if count)
    return f"{name} {ready}/{deployment['target_num_replicas']} ready{others}"


def _failure(app: dict[str, Any], outgoing: Mapping[str, str | None]) -> str | None:
    """Serve would try a failed replica again, for minutes, to the same end."""
    for name, deployment in app["deployments"].items():
        if name in outgoing and outgoing[name] == deployment.get("target_version"):
            continue
        message = deployment.get("message") or ""
        if "failed to start" in message or deployment["status"] in ("DEPLOY_FAILED", "UNHEALTHY"):
            return f"a {name} replica failed: {_cause(message)}"
    return _cause(app.get("message") or "") if app["status"] == "DEPLOY_FAILED" else None


def _cause(message: str) -> str:
    message = _COLOURS.sub("", message).strip()
    if START_FAILED in message:
        return message.rpartition(START_FAILED)[2].strip()
    return message.splitlines()[-1] if 'File "' in message else message
