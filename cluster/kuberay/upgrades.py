"""What KubeRay will do with a manifest that replaces another, where that would be a surprise."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from cluster.kuberay.objects import manifests
from cluster.kuberay.service import MANAGED_LABEL, Service

_COUNTS = ("replicas", "minReplicas", "maxReplicas")


def upgrade_warnings(service: Service, previous: Mapping[str, Any] | None) -> Iterator[str]:
    """`previous` is the RayService that runs. Without it, any change is taken to be possible."""
    if previous is None:
        yield from _of_changed_pods(service, "if this changes the image or anything else in a pod,")
        return
    if (name := previous["metadata"]["name"]) != service.name:
        yield f"this makes a second service beside {name}; to replace that one, pass --name {name}"
        return
    old, new = (s["spec"]["rayClusterConfig"] for s in (previous, manifests(service)[0]))
    # KubeRay appends groups to a running cluster, and then takes every group's counts too.
    kept = len(old["workerGroupSpecs"])
    if _without_counts(old, kept) != _without_counts(new, kept):
        yield from _of_changed_pods(
            service, "this changes the image or something else in a pod, so"
        )
    elif len(new["workerGroupSpecs"]) == kept:
        yield from _of_changed_counts(service, old, new)


def _without_counts(cluster: Mapping[str, Any], groups: int) -> dict[str, Any]:
    """What KubeRay compares."""
    specs = cluster["workerGroupSpecs"][:groups]
    bare = [{key: value for key, value in spec.items() if key not in _COUNTS} for spec in specs]
    return {**cluster, "workerGroupSpecs": bare}


def _of_changed_pods(service: Service, change: str) -> Iterator[str]:
    gpus = " and ".join(
        f"{group.least * group.gpus} more {group.accelerator.name} GPUs"
        for group in service.groups
        if group.gpus
    )
    if service.in_place:
        yield (
            f"--in-place: {change} KubeRay keeps the old pods and gives them the new config. To "
            f"replace them, with an outage, apply it and run `{_kubectl(service)} delete "
            f"raycluster -l {MANAGED_LABEL}={service.name}`"
        )
    elif gpus:
        yield (
            f"{change} KubeRay starts a second cluster, which needs {gpus} that this manifest "
            "does not hold, and waits for ever without them. Have them free, or pass --in-place; "
            "see docs/kubernetes.md"
        )


def _of_changed_counts(
    service: Service, old: Mapping[str, Any], new: Mapping[str, Any]
) -> Iterator[str]:
    pairs = zip(old["workerGroupSpecs"], new["workerGroupSpecs"], strict=True)
    patch = [
        {"op": "replace", "path": f"/spec/workerGroupSpecs/{index}/{key}", "value": now[key]}
        for index, (was, now) in enumerate(pairs)
        for key in _COUNTS
        if was.get(key) != now[key]
    ]
    if patch:
        kubectl = _kubectl(service)
        cluster = f"$({kubectl} get raycluster -l {MANAGED_LABEL}={service.name} -o name)"
        yield (
            "KubeRay does not change the number of workers in a running cluster; before you apply "
            f"this, run `{kubectl} patch {cluster} --type json -p '{json.dumps(patch)}'`"
        )


def _kubectl(service: Service) -> str:
    return f"kubectl -n {service.namespace}" if service.namespace else "kubectl"
