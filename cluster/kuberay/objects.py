"""The RayService, its network policy and its disruption budgets."""

import json
from importlib import metadata
from typing import Any

from cluster.kuberay.pods import DASHBOARD_PORT, METRICS_PORT, from_secret, pod_template, workers_of
from cluster.kuberay.service import SERVE_PORT, Group, Service


def manifests(service: Service) -> list[dict[str, Any]]:
    def of(version: str, kind: str, spec: dict[str, Any], suffix: str = "") -> dict[str, Any]:
        namespace = {"namespace": service.namespace} if service.namespace else {}
        meta = {"name": service.name + suffix, **namespace, "labels": service.labels}
        return {"apiVersion": version, "kind": kind, "metadata": meta, "spec": spec}

    return [
        of("ray.io/v1", "RayService", _ray_service(service)),
        of("networking.k8s.io/v1", "NetworkPolicy", _network_policy(service)),
        *(
            of("policy/v1", "PodDisruptionBudget", _budget(service, group), f"-{group.name}")
            for group in service.groups
        ),
    ]


def _ray_service(service: Service) -> dict[str, Any]:
    cluster: dict[str, Any] = {
        "rayVersion": metadata.version("ray"),
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": service.autoscales,
    }
    if service.redis:
        # With no externalStorageNamespace, the two clusters of an upgrade keep their states apart.
        cluster["gcsFaultToleranceOptions"] = {
            "redisAddress": service.redis,
            "redisPassword": from_secret(service, "REDIS_PASSWORD", optional=False),
        }
    cluster["headGroupSpec"] = {
        "rayStartParams": {"num-cpus": "0"},
        "labels": service.labels,
        "template": pod_template(service, None),
    }
    cluster["workerGroupSpecs"] = [_workers(service, group) for group in service.groups]
    return {
        "upgradeStrategy": {"type": "None" if service.in_place else "NewCluster"},
        "rayClusterDeletionDelaySeconds": service.drain_s,
        "serveConfigV2": service.serve_config,
        "rayClusterConfig": cluster,
    }


def _workers(service: Service, group: Group) -> dict[str, Any]:
    workers: dict[str, Any] = {
        "groupName": group.name,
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
    return workers | {"template": pod_template(service, group)}


def _budget(service: Service, group: Group) -> dict[str, Any]:
    """One worker at a time. `maxUnavailable` and percentages need an owner that has a scale, which
    a RayCluster lacks, and would then refuse every eviction."""
    return {
        "minAvailable": max(0, group.least - 1),
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
        "selector": workers_of(service, group),
    }


def _network_policy(service: Service) -> dict[str, Any]:
    """Ray's ports run any code that they are sent, so only the cluster's own pods reach them."""
    operator = {
        "namespaceSelector": {},
        "podSelector": {"matchLabels": {"app.kubernetes.io/component": "kuberay-operator"}},
    }
    return {
        "podSelector": {"matchLabels": service.labels},
        "policyTypes": ["Ingress"],
        "ingress": [
            {"from": [{"podSelector": {"matchLabels": service.labels}}]},
            {"from": [operator], "ports": [{"port": DASHBOARD_PORT}]},
            {"ports": [{"port": SERVE_PORT}]},
            {"from": [{"namespaceSelector": {}}], "ports": [{"port": METRICS_PORT}]},
        ],
    }
