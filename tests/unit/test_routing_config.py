"""Several models in one file: what `check`, `plan` and `render` make of it."""

import sys

import pytest
import yaml
from ray.serve.exceptions import RayServeException
from ray.serve.scripts import build as serve_build

from drafting.environment import CHECKED, HAPROXY
from drafting.errors import PacelineError
from serve.app import gateway
from serve.cli.plan import plan
from serve.cli.render import Choices, render
from serve.config.deployed import as_deployed, unrouted_faults
from serve.config.file import read_config_file
from tests.servers import ROOT

CHOICES = Choices("image:1", None, None, 8, 1, None, False)
CUSTOM = {"request_router_class": "ray.serve.experimental.round_robin_router:RoundRobinRouter"}


@pytest.fixture
def document():
    return yaml.safe_load((ROOT / "configs/cpu-two-models.yaml").read_text())


@pytest.fixture
def saved(tmp_path, document):
    def save():
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
        return path

    return save


def faults(path, **options):
    found = read_config_file(path, **options).faults
    assert all(fault.line for fault in found)
    return " ".join(map(str, found))


def test_the_recipe_is_planned_and_rendered_with_its_gateway(saved, document, capsys):
    file = read_config_file(saved())
    assert file.faults == []
    assert [(app.route_prefix, file.public_prefix(app)) for app in file.apps] == [
        ("/small", "/"),
        ("/tiny", "/"),
    ]
    plan(saved(), 1, 8, None, as_json=False)
    assert "tiny" in capsys.readouterr().out
    service = next(yaml.safe_load_all(render(saved(), CHOICES)))
    applications = yaml.safe_load(service["spec"]["serveConfigV2"])["applications"]
    assert applications[0] == document["applications"][0]
    assert [app["name"] for app in applications[1:]] == ["small", "tiny"]


@pytest.mark.parametrize(
    ("args", "told"),
    [
        ({"applications": ["small", "tinny"]}, "did you mean 'tiny'?"),
        ({"applications": ["gateway"]}, "no Paceline application"),
        ({"application": ["small"]}, "did you mean 'applications'?"),
        ({"applications": "small"}, "a valid list"),
        ({"applications": []}, "at least 1"),
        ({"Applications": ["small", "small"]}, None),
    ],
)
def test_a_gateways_args_are_checked(saved, document, args, told):
    document["applications"][0]["args"] = args
    assert told in faults(saved()) if told else not faults(saved())


def test_serve_run_is_told_of_wrong_args_without_a_traceback():
    with pytest.raises(RayServeException, match="applications: is missing"):
        gateway({})


@pytest.mark.parametrize(
    "engine_args",
    [
        {"served_model_name": ["mine", "HuggingFaceTB/SmolLM2-360M-Instruct"]},
        {"lora_modules": ["HuggingFaceTB/SmolLM2-360M-Instruct=/adapter"]},
        {"lora_modules": [{"name": "HuggingFaceTB/SmolLM2-360M-Instruct", "path": "/adapter"}]},
    ],
)
def test_one_name_cannot_mean_two_models(saved, document, engine_args):
    document["applications"][2]["args"]["target"]["engine_args"] |= engine_args
    assert "small and tiny both serve" in faults(saved())


def test_a_model_behind_a_gateway_needs_a_route(saved, document):
    document["applications"][2]["route_prefix"] = None
    assert "give it a route_prefix" in faults(saved())


@pytest.mark.parametrize("load_ray", [False, True])
@pytest.mark.parametrize(("key", "value"), [("route_prefix", "/small"), ("name", "small")])
def test_two_applications_share_no_prefix_or_name(saved, document, load_ray, key, value):
    del document["applications"][0]
    document["applications"][1][key] = value
    (fault,) = read_config_file(saved(), load_ray).faults
    assert (fault.key, "give each its own" in fault.message) == (f"applications.1.{key}", True)


def test_plan_refuses_two_applications_on_the_default_prefix(saved, document):
    del document["applications"][1]["route_prefix"]
    with pytest.raises(PacelineError, match="is '/' by default"):
        plan(saved(), 1, 8, None, as_json=False)


def test_a_request_router_is_refused_under_haproxy_and_else_warned_of(saved, document):
    document["applications"][1]["deployments"] = [
        {"name": "Target", "request_router_config": CUSTOM}
    ]
    file = read_config_file(saved())
    assert [f.level for haproxy in (False, True) for f in file.router_faults(haproxy)] == [
        "warning",
        "error",
    ]
    assert [file.asks_for_haproxy(environ) for environ in ({}, {HAPROXY: "1"})] == [False, True]
    with pytest.raises(PacelineError, match=r"line \d+: .*request_router_class: HAProxy cannot"):
        render(saved(), CHOICES)
    document["controller_options"] = {"runtime_env": {"env_vars": {HAPROXY: "1"}}}
    assert read_config_file(saved()).asks_for_haproxy({})


@pytest.mark.parametrize(
    ("deployments", "engine_args", "warned"),
    [({}, {}, True), ({"Router": {}}, {}, False), ({}, {"seed": 1}, False)],
)
def test_growing_from_one_replica_behind_haproxy_is_warned_of(
    saved, document, deployments, engine_args, warned
):
    running = {"deployed_app_config": as_deployed(read_config_file(saved()).apps[0])}
    details = {"applications": {"small": running | {"deployments": deployments}}}
    assert not list(unrouted_faults(read_config_file(saved()).apps, details))
    target = document["applications"][1]["args"]["target"]
    target |= {"replicas": 2, "engine_args": target["engine_args"] | engine_args}
    assert bool(list(unrouted_faults(read_config_file(saved()).apps, details))) == warned


def test_serve_build_takes_a_bound_application(tmp_path, monkeypatch):
    args = {"target": {"model": str(tmp_path), "accelerator": "MI300X", "replicas": 2}}
    (tmp_path / "bound.py").write_text(f"from serve.app import build\napp = build({args})")
    monkeypatch.setenv(CHECKED, "1")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    output = tmp_path / "built.yaml"
    words = ["bound:app", "--app-dir", str(tmp_path), "--output-path", str(output)]
    serve_build.main(words, standalone_mode=False)
    ((target,),) = (
        app["deployments"] for app in yaml.safe_load(output.read_text())["applications"]
    )
    assert (target["num_replicas"], target["ray_actor_options"]["num_gpus"]) == (2, 1)
