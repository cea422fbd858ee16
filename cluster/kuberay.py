"""The RayService that runs a Serve config on Kubernetes, and its network policy."""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from cluster.accelerators import Accelerator
from drafting.environment import pod_environment

MANAGED_LABEL = "paceline-rayservice"
SERVE_PORT = 8000

_MODELS = "/models"
_HEAD_PORTS = {"gcs-server": 6379, "dashboard": 8265}
_PORTS = {"serve": SERVE_PORT, "metrics": 8080}
_AGENT_PORT = 52365


@dataclass(frozen=True)
class Group:
    """Worker pods of one kind."""

    accelerator: Accelerator
    gpus: int
    least: int
    most: int


@dataclass(frozen=True)
class Service:
    name: str
    namespace: str | None
    image: str
    serve_config: str
    groups: Sequence[Group]
    drain_s: int
    secrets: dict[str, bool]
    """Variables from the Secret that has the service's name, and whether each is optional."""
    cache_claim: str | None
    in_place: bool
    """Never build a second cluster for an upgrade."""


def manifests(service: Service) -> list[dict[str, Any]]:
    namespace = {"namespace": service.namespace} if service.namespace else {}
    meta = {"name": service.name, **namespace, "labels": _labels(service)}
    cluster = {
        "rayVersion": metadata.version("ray"),
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": any(group.least < group.most for group in service.groups),
        "headGroupSpec": {
            "rayStartParams": {"num-cpus": "0"},
            "labels": {MANAGED_LABEL: service.name},
            "template": _pod(service, None),
        },
        "workerGroupSpecs": [_workers(service, group) for group in service.groups],
    }
    spec = {
        "upgradeStrategy": {"type": "None" if service.in_place else "NewCluster"},
        "rayClusterDeletionDelaySeconds": service.drain_s,
        "serveConfigV2": service.serve_config,
        "rayClusterConfig": cluster,
    }
    return [
        {"apiVersion": "ray.io/v1", "kind": "RayService", "metadata": meta, "spec": spec},
        {
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": copy.deepcopy(meta),
            "spec": _network_policy(service),
        },
    ]


def _labels(service: Service) -> dict[str, str]:
    """KubeRay overwrites `app.kubernetes.io/name` on its pods."""
    return {MANAGED_LABEL: service.name}


def _workers(service: Service, group: Group) -> dict[str, Any]:
    workers: dict[str, Any] = {
        "groupName": group.accelerator.name.lower().replace("_", "-"),
        "replicas": group.least,
        "minReplicas": group.least,
        "maxReplicas": group.most,
        "rayStartParams": {},
    }
    if ray_type := group.accelerator.ray_type:
        # Ray's autoscaler must know what a pod will offer before there is one.
        resources = json.dumps(json.dumps({f"accelerator_type:{ray_type}": 1}))
        workers["rayStartParams"] = {"num-gpus": str(group.gpus), "resources": resources}
        workers["labels"] = {"ray.io/accelerator-type": ray_type}
    return workers | {"template": _pod(service, group)}


def _pod(service: Service, group: Group | None) -> dict[str, Any]:
    """The head's, without a group."""
    cores, memory_gib = _size(group)
    requests = {"cpu": str(cores), "memory": f"{memory_gib}Gi"}
    spec: dict[str, Any] = {"terminationGracePeriodSeconds": service.drain_s + 75}
    limits = {"memory": requests["memory"]}
    if group and group.gpus:
        gpu = "amd.com/gpu" if group.accelerator.is_amd else "nvidia.com/gpu"
        requests[gpu] = limits[gpu] = str(group.gpus)
        spec["tolerations"] = [{"key": gpu, "operator": "Exists", "effect": "NoSchedule"}]
    ports = _PORTS if group else _HEAD_PORTS | _PORTS
    agent = ("/api/healthz", _AGENT_PORT)
    mounts = {"shared-memory": "/dev/shm"} | ({"models": _MODELS} if group else {})
    container = {
        "name": "ray-worker" if group else "ray-head",
        "image": service.image,
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "env": _environment(service),
        "resources": {"requests": requests, "limits": limits},
        # Neither passes through a replica, so neither fails under overload.
        "livenessProbe": _probe(*agent, failures=24),
        "readinessProbe": _probe(*(("/-/healthz", SERVE_PORT) if group else agent), failures=2),
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
    }
    memory = {"medium": "Memory", "sizeLimit": f"{memory_gib // 2}Gi"}
    volumes: list[dict[str, Any]] = [{"name": "shared-memory", "emptyDir": memory}]
    if group:
        on_node = {"hostPath": {"path": "/var/cache/paceline", "type": "DirectoryOrCreate"}}
        claim = {"persistentVolumeClaim": {"claimName": service.cache_claim}}
        volumes.append({"name": "models", **(claim if service.cache_claim else on_node)})
    spec |= {"containers": [container], "volumes": volumes}
    return {"metadata": {"labels": _labels(service)}, "spec": spec}


def _size(group: Group | None) -> tuple[int, int]:
    """Cores, and memory in GiB."""
    if not group:
        return 2, 8
    return (8 * group.gpus, 96 * group.gpus) if group.gpus else (8, 32)


def _probe(path: str, port: int, failures: int) -> dict[str, Any]:
    return {
        "httpGet": {"path": path, "port": port},
        "initialDelaySeconds": 10,
        "periodSeconds": 5,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _environment(service: Service) -> list[dict[str, Any]]:
    values = pod_environment(_MODELS, service.drain_s)
    plain: list[dict[str, Any]] = [{"name": name, "value": text} for name, text in values.items()]
    return plain + [
        {
            "name": name,
            "valueFrom": {
                "secretKeyRef": {"name": service.name, "key": name, "optional": optional}
            },
        }
        for name, optional in service.secrets.items()
    ]


def _network_policy(service: Service) -> dict[str, Any]:
    """Ray's ports run any code that they are sent, so only the cluster's own pods reach them."""
    operator = {
        "namespaceSelector": {},
        "podSelector": {"matchLabels": {"app.kubernetes.io/component": "kuberay-operator"}},
    }
    return {
        "podSelector": {"matchLabels": _labels(service)},
        "policyTypes": ["Ingress"],
        "ingress": [
            {"from": [{"podSelector": {"matchLabels": _labels(service)}}]},
            {"from": [operator], "ports": [{"port": _HEAD_PORTS["dashboard"]}]},
            {"ports": [{"port": SERVE_PORT}]},
            {"from": [{"namespaceSelector": {}}], "ports": [{"port": _PORTS["metrics"]}]},
        ],
    }
