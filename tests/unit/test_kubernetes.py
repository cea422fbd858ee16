"""What `render` adds for Kubernetes, and what it warns of."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import PurePosixPath

import pytest
import yaml

from drafting.engine.cpu.environment import cpu_environment
from drafting.environment import AWAITED_WORKERS, BOUND_CORES, EVERY_POD, SPARE_PROXIES
from drafting.errors import PacelineError
from serve.cli.render import Choices, render
from tests.servers import ROOT, paceline

CHOICES = Choices("paceline:1", None, None, 8, 1, None, False)


def app(name="chat", **target):
    target = {"model": f"/{name}", "accelerator": "MI355X", "tensor_parallel_size": 8} | target
    keys = {"name": name, "route_prefix": f"/{name}", "import_path": "serve.app:build"}
    return keys | {"args": {"target": target}}


class Rendered:
    def __init__(self, text, warnings):
        self.text, self.warnings = text, warnings
        service, _, *self.budgets = yaml.safe_load_all(text)
        config = yaml.safe_load(service["spec"]["serveConfigV2"])
        self.applications = config["applications"]
        self.controller = config["controller_options"]["runtime_env"]["env_vars"]
        self.cluster = service["spec"]["rayClusterConfig"]
        self.groups = self.cluster["workerGroupSpecs"]
        self.pods = [g["template"]["spec"] for g in (self.cluster["headGroupSpec"], *self.groups)]


@pytest.fixture
def rendered(tmp_path, capsys):
    def rendered(*apps, previous=None, **choices):
        (path := tmp_path / "config.yaml").write_text(json.dumps({"applications": apps or [app()]}))
        if previous:
            choices["previous"] = tmp_path / "previous.yaml"
            choices["previous"].write_text(previous)
        text = render(path, replace(CHOICES, **choices))
        printed = capsys.readouterr()
        assert printed.out == ""
        return Rendered(text, printed.err)

    return rendered


def variables(pod):
    return {v["name"]: v.get("value") or v["valueFrom"] for v in pod["containers"][0]["env"]}


def test_with_a_pods_environment_ray_shows_its_metrics_and_compacts_nothing(rendered):
    code = """
from ray._private.authentication.http_token_authentication import get_token_auth_wsgi_app
from ray.serve._private import constants
get_token_auth_wsgi_app(lambda _, start: start("200 OK", []))({}, lambda status, _: print(status))
print(constants.RAY_SERVE_NODE_COMPACTION_DELAY_S)
"""

    def ray_says(env):
        env = env | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "t"}
        return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()

    assert all(EVERY_POD.items() <= variables(pod).items() for pod in rendered().pods)
    assert ray_says(EVERY_POD) == ["200", "OK", "inf"]
    assert ray_says({}) == ["401", "Unauthorized", "300.0"]


def test_redis_is_named_and_its_password_is_a_reference(rendered):
    assert "gcsFaultToleranceOptions" not in rendered().cluster
    found = rendered(redis="redis.db:6379")
    reference = {"name": "chat", "key": "REDIS_PASSWORD", "optional": False}
    assert found.cluster["gcsFaultToleranceOptions"] == {
        "redisAddress": "redis.db:6379",
        "redisPassword": {"valueFrom": {"secretKeyRef": reference}},
    }
    probe = found.pods[1]["containers"][0]["livenessProbe"]
    assert probe["failureThreshold"] * probe["periodSeconds"] >= 600


@pytest.mark.parametrize("address", ["redis://:hush@redis:6379", "hush", "hush:6379; ls", ""])
def test_a_wrong_redis_address_is_refused_and_not_repeated(rendered, address):
    with pytest.raises(PacelineError, match=r"--redis.*REDIS_PASSWORD") as refusal:
        rendered(redis=address)
    assert "hush" not in str(refusal.value)


def test_tenants_keys_are_a_folder_in_every_pod_and_replace_the_one_key(rendered):
    for pod in rendered().pods:
        assert not variables(pod)["PACELINE_API_KEY"]["secretKeyRef"]["optional"]
        assert "PACELINE_KEYS_FILE" not in variables(pod)
    for pod in rendered(keys_secret="tenants").pods:
        assert variables(pod)["PACELINE_API_KEY"]["secretKeyRef"]["optional"]
        file = PurePosixPath(variables(pod)["PACELINE_KEYS_FILE"])
        assert {"name": "keys", "mountPath": str(file.parent)} in pod["containers"][0][
            "volumeMounts"
        ]
        secret = {"secretName": "tenants", "items": [{"key": "keys.yaml", "path": file.name}]}
        assert {"name": "keys", "secret": secret} in pod["volumes"]
    with pytest.raises(PacelineError, match="--keys-secret is 'A b'"):
        rendered(keys_secret="A b")


@pytest.mark.parametrize(("size", "threads"), [(1, "7"), (2, "3")])
def test_engines_in_cpu_pods_bind_to_none_of_their_hosts_cores(rendered, size, threads):
    pod = variables(rendered(app(accelerator="cpu", tensor_parallel_size=size)).pods[1])
    environment = pod | cpu_environment({}, pod, list(range(64)), size)
    assert (environment[BOUND_CORES], environment["OMP_NUM_THREADS"]) == ("nobind", threads)


def test_several_applications_are_sized_together_and_others_pass_through(rendered):
    options = {"name": "Embedder", "ray_actor_options": {"num_gpus": 1}}
    other = {"name": "embed", "route_prefix": "/e", "import_path": "embed:app"}
    other |= {"args": {"a": 1}, "deployments": [options]}
    small = app("small", accelerator="cpu", tensor_parallel_size=1, replicas=2)
    found = rendered(other, app(replicas=2), app("code", replicas=3), small)
    assert found.applications[0] == other
    assert [a["deployments"][0]["num_replicas"] for a in found.applications[1:]] == [2, 3, 2]
    assert {g["groupName"]: g["replicas"] for g in found.groups} == {"mi355x": 6, "cpu": 3}
    budgets = {b["metadata"]["name"]: b["spec"]["minAvailable"] for b in found.budgets}
    assert budgets == {"chat-mi355x": 5, "chat-cpu": 2}
    assert "embed asks for GPUs" in found.warnings


def test_the_spare_nodes_that_it_asks_for_suffice_for_all_applications(rendered):
    apps = app(), app("code")
    assert "code has a lone replica" in (warnings := rendered(*apps).warnings)
    assert "pass --spare-nodes 2" in warnings
    assert "lone" not in rendered(*apps, spare_nodes=2).warnings


def test_it_warns_of_the_gpus_that_a_second_cluster_needs(rendered):
    first = rendered()
    assert "16 more MI355X GPUs" in first.warnings
    assert rendered(app(model="/next"), previous=first.text).warnings == ""
    assert "16 more MI355X GPUs" in rendered(image="paceline:2", previous=first.text).warnings
    assert rendered(app(accelerator="cpu")).warnings == ""


def test_it_warns_that_in_place_keeps_the_old_image(rendered):
    first = rendered(in_place=True, namespace="ml")
    assert "kubectl -n ml delete raycluster -l paceline-rayservice=chat" in first.warnings
    assert "GPUs" not in first.warnings
    assert rendered(in_place=True, previous=first.text).warnings == ""
    assert "old pods" in rendered(in_place=True, image="p:2", previous=first.text).warnings


def test_it_prints_the_patch_for_a_change_in_the_number_of_workers(rendered):
    first = rendered()
    second = rendered(app(replicas=3), previous=first.text)
    for step in json.loads(re.search("-p '(.*)'", second.warnings)[1]):
        *_, index, key = step["path"].split("/")
        first.groups[int(index)][key] = step["value"]
    assert first.cluster == second.cluster


def test_a_new_kind_of_worker_needs_no_second_cluster_and_a_new_name_is_noticed(rendered):
    first, small = rendered().text, app("small", accelerator="cpu")
    assert rendered(app(), small, previous=first).warnings == ""
    assert "pass --name chat" in rendered(small, app(), previous=first).warnings


@pytest.mark.parametrize("text", ["a: [", "- 1", "kind: RayService", "applications: []"])
def test_a_previous_file_that_is_no_manifest_is_refused(rendered, text):
    with pytest.raises(PacelineError, match=r"--previous: .* holds no RayService"):
        rendered(previous=text)


def test_the_collector_exports_without_tls_unless_told():
    config = yaml.safe_load((ROOT / "infra/monitoring/collector.yaml").read_text())
    (name,) = config["service"]["pipelines"]["traces"]["exporters"]
    assert config["exporters"][name]["tls"] == {"insecure": "${env:TRACE_STORE_INSECURE:-true}"}


def test_spare_workers_get_proxies_except_those_that_an_autoscaler_may_remove(rendered):
    assert rendered().controller == {SPARE_PROXIES: "inf", AWAITED_WORKERS: "2"}
    scaled = rendered(app(replicas={"min": 2, "max": 4}))
    assert scaled.controller == {SPARE_PROXIES: "1", AWAITED_WORKERS: "3"}


def test_the_command_takes_the_options():
    options = ("--redis", "r:6379", "--keys-secret", "tenants", "--image", "paceline:2")
    previous = ("--previous", ROOT / "infra/rayservice.yaml")
    done = paceline("render", ROOT / "configs/qwen3-8b-dflash.yaml", *options, *previous)
    found = Rendered(done.stdout, done.stderr)
    assert found.cluster["gcsFaultToleranceOptions"]["redisAddress"] == "r:6379"
    assert found.pods[1]["volumes"][-1]["secret"]["secretName"] == "tenants"
    assert "warning: this changes the image" in found.warnings
