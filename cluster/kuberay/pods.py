"""The pod templates of the head and of the workers."""

from typing import Any

from cluster.kuberay.service import SERVE_PORT, Group, Service
from drafting.environment import cpu_pod_environment, pod_environment

DASHBOARD_PORT = 8265
METRICS_PORT = 8080
KEYS_ITEM = "keys.yaml"

_MODELS = "/models"
_KEYS = "/etc/paceline/keys"
_HEAD_PORTS = {"gcs-server": 6379, "dashboard": DASHBOARD_PORT}
_PORTS = {"serve": SERVE_PORT, "metrics": METRICS_PORT}
_AGENT = ("/api/healthz", 52365)
_PROXY = ("/-/healthz", SERVE_PORT)
_PROBE_SECONDS = 5
_RECONNECT_SECONDS = 600  # for which KubeRay has workers wait for a lost head
_KEEP = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}


def pod_template(service: Service, group: Group | None) -> dict[str, Any]:
    """The head's, without a group."""
    volumes = _volumes(service, group)
    ports = _PORTS if group else _HEAD_PORTS | _PORTS
    patience = _RECONNECT_SECONDS if group and service.redis else 120
    container = {
        "name": "ray-worker" if group else "ray-head",
        "image": service.image,
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "env": _environment(service, group),
        "resources": _resources(group),
        # Neither passes through a replica, so neither fails under overload.
        "livenessProbe": _probe(*_AGENT, failures=patience // _PROBE_SECONDS),
        "readinessProbe": _probe(*(_PROXY if group else _AGENT), failures=2),
        "volumeMounts": [{"name": v["name"], "mountPath": path} for path, v in volumes.items()],
    }
    spec: dict[str, Any] = {"terminationGracePeriodSeconds": service.drain_s + 75}
    if group and group.gpus:
        spec["tolerations"] = [{"key": _gpu(group), "operator": "Exists", "effect": "NoSchedule"}]
    if group:
        spec["topologySpreadConstraints"] = [
            {
                "maxSkew": 1,
                "topologyKey": "kubernetes.io/hostname",
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": workers_of(service, group),
                "matchLabelKeys": ["ray.io/cluster"],
            }
        ]
    spec |= {"containers": [container], "volumes": list(volumes.values())}
    keep = {} if group or service.redis else {"annotations": _KEEP}
    return {"metadata": {"labels": service.labels, **keep}, "spec": spec}


def workers_of(service: Service, group: Group) -> dict[str, Any]:
    """A selector. KubeRay labels each pod with its group."""
    return {"matchLabels": service.labels | {"ray.io/group": group.name}}


def from_secret(service: Service, key: str, optional: bool) -> dict[str, Any]:
    return {"valueFrom": {"secretKeyRef": {"name": service.name, "key": key, "optional": optional}}}


def _size(group: Group | None) -> tuple[int, int]:
    """Cores, and memory in GiB."""
    if not group:
        return 2, 8
    return (8 * group.gpus, 96 * group.gpus) if group.gpus else (8, 32)


def _gpu(group: Group) -> str:
    return "amd.com/gpu" if group.accelerator.is_amd else "nvidia.com/gpu"


def _resources(group: Group | None) -> dict[str, dict[str, str]]:
    cores, memory_gib = _size(group)
    limits = {"memory": f"{memory_gib}Gi"}
    if group and group.gpus:
        limits[_gpu(group)] = str(group.gpus)
    elif group:  # a kubelet gives cores of its own only to a pod whose limits are its requests
        limits["cpu"] = str(cores)
    return {"requests": {"cpu": str(cores)} | limits, "limits": limits}


def _volumes(service: Service, group: Group | None) -> dict[str, dict[str, Any]]:
    """By the path of their mount."""
    memory = {"medium": "Memory", "sizeLimit": f"{_size(group)[1] // 2}Gi"}
    volumes: dict[str, dict[str, Any]] = {"/dev/shm": {"name": "shared-memory", "emptyDir": memory}}
    if group:
        on_node = {"hostPath": {"path": "/var/cache/paceline", "type": "DirectoryOrCreate"}}
        claim = {"persistentVolumeClaim": {"claimName": service.cache_claim}}
        volumes[_MODELS] = {"name": "models", **(claim if service.cache_claim else on_node)}
    if service.keys_secret:
        # A folder, since a subPath is never updated. Replicas that reserve no core may be on the
        # head, so it has the keys too.
        items = [{"key": KEYS_ITEM, "path": KEYS_ITEM}]
        secret = {"secretName": service.keys_secret, "items": items}
        volumes[_KEYS] = {"name": "keys", "secret": secret}
    return volumes


def _probe(path: str, port: int, failures: int) -> dict[str, Any]:
    return {
        "httpGet": {"path": path, "port": port},
        "initialDelaySeconds": 10,
        "periodSeconds": _PROBE_SECONDS,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _environment(service: Service, group: Group | None) -> list[dict[str, Any]]:
    keys_file = f"{_KEYS}/{KEYS_ITEM}" if service.keys_secret else None
    values = pod_environment(_MODELS, service.drain_s, keys_file)
    if group and not group.gpus:
        # One core is left to the scheduler, the API server and Ray.
        values |= cpu_pod_environment(max(1, (_size(group)[0] - 1) // group.engine_workers))
    plain: list[dict[str, Any]] = [{"name": name, "value": text} for name, text in values.items()]
    return plain + [
        {"name": name, **from_secret(service, name, optional)}
        for name, optional in service.secrets.items()
    ]
