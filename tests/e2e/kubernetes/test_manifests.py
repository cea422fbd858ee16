"""What Kubernetes itself makes of the rendered manifests."""

import json
import re
from dataclasses import replace

import pytest
import yaml

from serve.cli.render import Choices, render
from tests.e2e.kubernetes.control_plane import control_plane
from tests.servers import ROOT, eventually, write_config

pytestmark = pytest.mark.extended

CHOICES = Choices("paceline:1", None, None, 8, 0, None, False)
TARGET = {"model": "m", "accelerator": "MI355X", "tensor_parallel_size": 8}
EXAMPLE = ROOT / "configs/llama-3.3-70b-separate.yaml"
APPLY = ("apply", "--validate=strict", "--warnings-as-errors", "-f", "-")


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kube")) as kube:
        yield kube
        assert kube.addresses() == {"127.0.0.1"}


@pytest.fixture
def choices(kube, request):
    namespace = re.sub("[^a-z0-9]+", "-", request.node.name.lower())[-60:].strip("-")
    kube.add_namespace(namespace)
    return replace(CHOICES, namespace=namespace)


def pods_of(service):
    """One of each kind, labelled and owned as KubeRay would have it."""
    cluster, meta = service["spec"]["rayClusterConfig"], service["metadata"]
    owner = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": "c", "uid": "1"}
    pods = []
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        template, name = group["template"], group.get("groupName", "headgroup")
        labels = template["metadata"]["labels"] | group.get("labels", {})
        metadata = template["metadata"] | {
            "generateName": f"{meta['name']}-{name}-",
            "namespace": meta["namespace"],
            "labels": labels | {"ray.io/cluster": "c", "ray.io/group": name},
            "ownerReferences": [owner | {"controller": True}],
        }
        pods.append(template | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
    return pods


def admit(kube, manifest):
    """The pods that Kubernetes would run. The CRD checks only the shape of their templates."""
    kube.kubectl(*APPLY, input=manifest)
    services = [found for found in yaml.safe_load_all(manifest) if found["kind"] == "RayService"]
    pods = [pod for service in services for pod in pods_of(service)]
    create = ("create", *APPLY[1:], "--dry-run=server", "-o", "jsonpath={.status.qosClass} ")
    classes = kube.kubectl(*create, input=pods).stdout.split()
    assert len(classes) == len(pods)
    return classes


def test_every_ready_config_is_admitted(kube, choices):
    paths = [ROOT / "config.yaml", *(ROOT / "configs").glob("*.yaml")]
    each = (render(path, replace(choices, name=f"n{n}")) for n, path in enumerate(paths))
    admit(kube, "---\n".join(each))
    for kind in ("rayservices", "networkpolicies", "poddisruptionbudgets"):
        assert len(kube.get(kind, "-n", choices.namespace)["items"]) == len(paths)


def test_each_option_is_admitted_as_a_change_to_the_last(kube, choices, tmp_path):
    on_cpu = {"method": "draft_model", "model": "d", "placement": "separate", "accelerator": "cpu"}
    for args, options in [
        ({"target": TARGET}, {}),
        ({"target": TARGET}, {"in_place": True, "cache_claim": "models.v1", "spare_nodes": 2}),
        ({"target": TARGET}, {"redis": "rediss://redis.example:6380", "keys_secret": "tenants"}),
        ({"target": TARGET | {"replicas": {"min": 1, "max": 3}}, "drafter": on_cpu}, {}),
        ({"target": TARGET | {"pipeline_parallel_size": 2}}, {}),
        ({"target": TARGET | {"accelerator": "H100"}}, {"name": "a" * 47}),
        ({"target": TARGET | {"accelerator": "AMD-Instinct-MI300A"}}, {"name": "b" * 47}),
    ]:
        manifest = render(write_config(tmp_path, args), replace(choices, **options))
        admit(kube, manifest)
        sent = next(yaml.safe_load_all(manifest))
        kept = kube.get("rayservice", sent["metadata"]["name"], "-n", choices.namespace)["spec"]
        assert kept["serveConfigV2"] == sent["spec"]["serveConfigV2"]
        assert ("gcsFaultToleranceOptions" in kept["rayClusterConfig"]) == ("redis" in options)


def test_a_cpu_worker_may_be_given_cores_of_its_own(kube, choices):
    assert admit(kube, render(ROOT / "config.yaml", choices))[1:] == ["Guaranteed"]


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("serveConfigV2", "serveConfigV3", "unknown field"),
        ("mode: token", "mode: secret", "Unsupported value"),
        ("minAvailable", "minAvailible", "unknown field"),
        ("- Ingress", "- Inbound", "Unsupported value"),
        ("emptyDir:", "secret: {secretName: s}\n            emptyDir:", "more than 1 volume type"),
        ("containerPort: 8080", "containerPort: 80800", "between 1 and 65535"),
    ],
    ids=["field", "value", "budget", "policy", "volume", "port"],
)
def test_a_wrong_manifest_is_refused(kube, choices, right, wrong, words):
    with pytest.raises(AssertionError, match=words):
        admit(kube, render(EXAMPLE, choices).replace(right, wrong, 1))


@pytest.mark.parametrize("workers", [1, 3])
def test_a_drain_takes_one_worker_at_a_time_and_always_ends(kube, choices, tmp_path, workers):
    def start(pod, ready="True"):
        name = kube.kubectl("create", "-f", "-", "-o", "name", input=[pod]).stdout.strip()
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": ready}]}
        patch = json.dumps({"status": status})
        kube.kubectl("patch", *here, name, "--subresource=status", "-p", patch)
        return name.removeprefix("pod/")

    def evicts(name):
        path = f"/api/v1/namespaces/{choices.namespace}/pods/{name}/eviction"
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        done = kube.kubectl("create", "--raw", path, "-f", "-", input=[eviction], check=False)
        assert done.returncode == 0 or "disruption budget" in done.stderr, done.stderr
        return done.returncode == 0

    def counted(healthy):
        return kube.get("pdb", "chat-mi355x", *here)["status"]["currentHealthy"] == healthy

    here = ("-n", choices.namespace)
    manifest = render(write_config(tmp_path, {"target": TARGET | {"replicas": workers}}), choices)
    kube.kubectl(*APPLY, input=manifest)
    head, worker = pods_of(next(yaml.safe_load_all(manifest)))
    old = [start(worker) for _ in range(workers)]
    while old:
        eventually(lambda: counted(workers), 60)
        assert evicts(old.pop())
        assert not any(map(evicts, old))
        assert evicts(start(worker, ready="False"))
        eventually(lambda: counted(workers - 1), 60)
        start(worker)
    assert evicts(start(head))


def test_the_documented_command_forgets_a_pending_cluster(kube, choices):
    here = ("-n", choices.namespace)
    kube.kubectl(*APPLY, input=render(EXAMPLE, choices))
    active = {"activeServiceStatus": {"rayClusterName": "old"}}
    stuck = json.dumps({"status": active | {"pendingServiceStatus": {"rayClusterName": "new"}}})
    status = ("patch", "rayservice", "chat", "--subresource", "status", "--type", "merge", "-p")
    kube.kubectl(*status, stuck, *here)
    cancel = '{"status": {"pendingServiceStatus": null}}'
    assert (
        f"kubectl {' '.join(status)} \\\n  '{cancel}'" in (ROOT / "docs/kubernetes.md").read_text()
    )
    kube.kubectl(*status, cancel, *here)
    assert kube.get("rayservice", "chat", *here)["status"] == active
