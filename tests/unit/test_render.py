import functools
import pkgutil
from dataclasses import replace

import jsonschema
import pytest
import yaml

from drafting.environment import WATCH_PROXIES
from drafting.errors import PacelineError
from serve.cli.render import Choices, render
from serve.config.file import read_config_file
from tests.kuberay import CRD, require_crd
from tests.servers import ROOT, paceline, write_config

CHOICES = Choices("paceline:1", None, None, 8, 0, None, False)
TARGET = {"model": "m", "accelerator": "MI355X", "tensor_parallel_size": 4}


def strict(schema):
    """Kubernetes would silently drop a field that it does not know."""
    if isinstance(schema, dict):
        for child in schema.values():
            strict(child)
        if schema.get("type") == "object" and "properties" in schema:
            schema.setdefault("additionalProperties", False)
    return schema


@functools.cache
def validator():
    versions = yaml.load(CRD.read_bytes(), yaml.CSafeLoader)["spec"]["versions"]
    (schema,) = (v["schema"]["openAPIV3Schema"] for v in versions if v["name"] == "v1")
    return jsonschema.Draft4Validator(strict(schema))


@pytest.fixture
def rendered(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))  # so that no revision is resolved

    def rendered(path, **choices):
        service, policy, *_ = yaml.safe_load_all(render(path, replace(CHOICES, **choices)))
        if CRD.exists():
            validator().validate(service)
        assert policy["kind"] == "NetworkPolicy"
        return service["spec"]

    return rendered


def test_kuberays_schema_takes_a_manifest_and_no_unknown_field():
    require_crd()
    service = next(yaml.safe_load_all(render(ROOT / "config.yaml", CHOICES)))
    validator().validate(service)
    assert not validator().is_valid(service | {"spec": {"serveConfigV3": ""}})


def test_every_ready_config_renders_and_means_the_same(rendered, tmp_path):
    for path in [ROOT / "config.yaml", *(ROOT / "configs").glob("*.yaml")]:
        (inner := tmp_path / "inner.yaml").write_text(rendered(path)["serveConfigV2"])
        file = read_config_file(inner)
        assert file.faults == []
        assert (
            file.apps[0].config.model_dump() == read_config_file(path).apps[0].config.model_dump()
        )


def test_the_kept_example_is_current():
    config = ROOT / "configs/llama-3.3-70b-separate.yaml"
    done = paceline("render", config, "--image", "paceline:rocm", "--spare-nodes", 1)
    assert done.stdout == (ROOT / "infra/rayservice.yaml").read_text()


def test_the_head_and_the_images_have_the_controller_watch_its_proxies(rendered):
    ((name, value),) = WATCH_PROXIES.items()
    assert callable(pkgutil.resolve_name(value))
    head = rendered(ROOT / "config.yaml")["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]
    assert {"name": name, "value": value} in head["containers"][0]["env"]
    for path in ("infra/Dockerfile.cpu", "infra/Dockerfile.rocm", "docs/operations.md"):
        assert f"{name}={value}" in (ROOT / path).read_text()


def test_worker_groups_are_sized_and_one_drain_governs(rendered, tmp_path):
    args = {"target": TARGET | {"replicas": {"min": 3, "max": 9}}, "rollout": {"drain_s": 900}}
    spec = rendered(write_config(tmp_path, args), cache_claim="models", namespace="ml")
    (group,) = spec["rayClusterConfig"]["workerGroupSpecs"]
    assert (group["minReplicas"], group["maxReplicas"]) == (2, 5)
    assert spec["rayClusterConfig"]["enableInTreeAutoscaling"]
    pod = group["template"]["spec"]
    assert pod["containers"][0]["resources"]["limits"]["amd.com/gpu"] == "8"
    (target,) = yaml.safe_load(spec["serveConfigV2"])["applications"][0]["deployments"]
    assert target["graceful_shutdown_timeout_s"] == spec["rayClusterDeletionDelaySeconds"] == 900
    assert pod["terminationGracePeriodSeconds"] > 900


@pytest.mark.parametrize(("spare", "percent"), [(1, 0), (2, 100)])
def test_it_surges_only_with_room_for_a_whole_replica(rendered, tmp_path, spare, percent):
    args = {"target": TARGET | {"tensor_parallel_size": 8, "pipeline_parallel_size": 2}}
    config = yaml.safe_load(
        rendered(write_config(tmp_path, args), spare_nodes=spare)["serveConfigV2"]
    )
    assert config["applications"][0]["deployments"][0]["max_surge_percent"] == percent


def test_text_stays_text_and_secrets_stay_out(rendered, tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_API_KEY", "hush")
    model = "a: b\n---\nkind: Secret # {{ $(x) }}"
    variables = {"HF_TOKEN": "hush", "AWS_SECRET_ACCESS_KEY": "hush", "VLLM_ROCM_USE_AITER": "1"}
    path = write_config(
        tmp_path,
        {"target": TARGET | {"model": model}},
        name="9 Chat_Bot",
        runtime_env={"env_vars": variables},
    )
    spec = rendered(path)
    (app,) = yaml.safe_load(spec["serveConfigV2"])["applications"]
    assert app["args"]["target"]["model"] == model
    assert app["runtime_env"]["env_vars"] == {"VLLM_ROCM_USE_AITER": "1"}
    assert "hush" not in repr(spec)
    assert "'key': 'AWS_SECRET_ACCESS_KEY'" in repr(spec)


@pytest.mark.parametrize(
    "wrong", [{"name": "Chat"}, {"name": "a" * 48}, {"image": "a b"}, {"gpus_per_node": 2}]
)
def test_what_kubernetes_would_refuse_is_refused(tmp_path, wrong):
    with pytest.raises(PacelineError, match=r"--name|--image|stays on one node"):
        render(write_config(tmp_path, {"target": TARGET}), replace(CHOICES, **wrong))


@pytest.mark.parametrize(("secret", "warned"), [(None, True), ("tenants", False)])
def test_a_history_that_all_clients_share_is_pointed_out(rendered, capsys, secret, warned):
    rendered(ROOT / "config.yaml", keys_secret=secret)
    assert ("`history: shared`" in capsys.readouterr().err) == warned
