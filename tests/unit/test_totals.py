"""Counts that are each in range, and whose products are not. And Ray's names for GPUs."""

import pytest
import yaml
from ray._private.accelerators.amd_gpu import amd_product_dict
from ray.serve.exceptions import RayServeException

from drafting.errors import PacelineError
from serve.app import build
from serve.cli.check import check_file
from serve.cli.plan import plan
from serve.config.file import read_config_file
from serve.config.validation import read_args


def app(number=0, drafter=None, deployments=(), **target):
    args = {"target": {"model": "org/big", "accelerator": "MI355X", **target}, "drafter": drafter}
    place = {"name": f"app{number}", "route_prefix": f"/{number}", "deployments": list(deployments)}
    return {"import_path": "serve.app:build", "args": args, **place}


def write(folder, apps):
    (folder / "config.yaml").write_text(yaml.safe_dump({"applications": apps}, sort_keys=False))
    return folder / "config.yaml"


APART = {"method": "draft_model", "model": "org/small", "placement": "separate", "num_gpus": 0.01}
SCALING = {"name": "Target", "autoscaling_config": {"max_replicas": 10**12}}


@pytest.mark.parametrize(
    ("apps", "key", "limit"),
    [
        ([app(replicas=4096, pipeline_parallel_size=4096)], "replicas", "32,768"),
        ([app(replicas={"max": 4096}, tensor_parallel_size=16)], "replicas", "32,768"),
        ([app(deployments=[{"name": "Target", "num_replicas": 10**9}])], "num_replicas", "32,768"),
        ([app(deployments=[SCALING])], "max_replicas", "32,768"),
        ([app(0, APART, [SCALING | {"name": "Drafter"}])], "max_replicas", "32,768"),
        ([app(engine_args={"data_parallel_size": 10**9})], "data_parallel_size", "4,096"),
        ([app(engine_args={"pipeline_parallel_size": "1M"})], "pipeline_parallel_size", "4,096"),
        (
            [app(tensor_parallel_size=64, pipeline_parallel_size=99)],
            "pipeline_parallel_size",
            "4,096",
        ),
        ([app(n, replicas=4096) for n in range(9)], "replicas", "32,768"),
        ([app(n, replicas=512) for n in range(32)], "applications", "8,192"),
        ([app(n) for n in range(257)], None, "256"),
    ],
)
def test_too_much_is_refused_at_its_line_before_anything_is_worked_out(tmp_path, apps, key, limit):
    path = write(tmp_path, apps)
    (fault,) = read_config_file(path, load_ray=False).faults
    assert f"the limit is {limit}" in fault.message
    assert f"{key or 'import_path'}:" in path.read_text().splitlines()[fault.line - 1]
    with pytest.raises(PacelineError, match="the limit is"):
        plan(path, None, 8, None, as_json=True)
    with pytest.raises(PacelineError, match="has 1 fault"):
        check_file(path)


def test_the_limit_itself_is_allowed(tmp_path):
    path = write(tmp_path, [app(replicas=4096, tensor_parallel_size=8)])
    assert read_config_file(path, load_ray=False).faults == []


def test_the_builder_has_the_same_limit(monkeypatch):
    monkeypatch.setattr("serve.app.installed_vllm", lambda: None)
    with pytest.raises(RayServeException, match=r"\ntarget\.replicas: .* the limit is 32,768"):
        build(app(replicas=4096, pipeline_parallel_size=4096)["args"])


@pytest.mark.parametrize("name", sorted(set(amd_product_dict.values())))
def test_every_type_that_ray_gives_an_amd_node_is_known(name):
    config, faults = read_args(app(accelerator=name.lower())["args"])
    assert (faults, config.accelerator.ray_type, config.accelerator.is_amd) == ([], name, True)
    sizes = {"MI300X": 192, "MI325X": 256, "MI350X": 288, "MI355X": 288}
    assert config.accelerator.memory_gib == sizes.get(name.split("-")[2])
