"""What Paceline patches in every vLLM release is still there. If a test fails, its patch can go.

The patches of graphs are in test_graphs.py, and those of sampling in test_requests.py.
"""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import ray
import torch
from psutil import Process
from vllm import envs
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.v1.executor.ray_utils import initialize_ray_cluster

from drafting.engine.patches.lora import EMBEDDING
from drafting.engine.versions import vllm_release
from tests.engine.test_patches import PATCHES
from tests.servers import eventually, polling_threads


@pytest.fixture(autouse=True)
def unpatched():
    """An earlier test may have run an engine in this process."""
    applied = [patch for patch in PATCHES.values() if patch._undo]
    for patch in applied:
        patch.undo()
    yield
    for patch in applied:
        patch.apply()


def test_a_bundle_of_several_gpus_is_refused(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: True)  # so that vLLM starts none
    monkeypatch.setattr(current_platform, "ray_device_key", "GPU")  # as on ROCm
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    stages = SimpleNamespace(bundle_specs=[{"GPU": 8}] * 2)
    with pytest.raises(ValueError, match="cannot have more than 1 GPU"):
        initialize_ray_cluster(SimpleNamespace(placement_group=stages, world_size=16))


def test_on_a_cpu_a_token_without_an_adapter_gets_the_last_one():
    from vllm.lora.ops.torch_ops import bgmv_expand

    added = torch.zeros(1, 1)
    bgmv_expand(torch.ones(1, 1), torch.tensor([[[3.0]], [[7.0]]]), added, torch.tensor([-1]))
    assert added.item() == (7 if vllm_release() in EMBEDDING.versions else 0)


def test_an_engine_cannot_come_from_a_fork_server(monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "forkserver")
    with pytest.raises(ValueError, match="forkserver"):
        envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"]()


def test_a_models_class_is_inspected_in_a_new_process_even_on_a_cpu(monkeypatch):
    monkeypatch.setattr(registry, "_SUBPROCESS_COMMAND", ["sh", "-c", "echo started >&2; exit 1"])
    with pytest.raises(RuntimeError, match="started"):
        registry._run_in_subprocess(os.getpid)


def test_each_gloo_group_has_a_polling_thread(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    gloo, store, here = torch.distributed.ProcessGroupGloo, torch.distributed.HashStore, Process()
    before = polling_threads(here)
    groups = [gloo(store(), 0, 1) for _ in range(3)]
    eventually(lambda: polling_threads(here) >= before + len(groups), 60)


@support_torch_compile
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x: torch.Tensor):
        return x @ x.T  # a library call, so there is no C++ to compile


def test_a_compiled_model_cannot_be_loaded_again(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    config, x = VllmConfig(), torch.ones(3, 4)
    with set_current_vllm_config(config), torch.inference_mode():
        Model()(x)
        monkeypatch.setenv("VLLM_FORCE_AOT_LOAD", "1")  # raise, instead of compiling again
        with pytest.raises(AttributeError, match="finalize_loading"):
            Model()(x)


SET_TITLE = """
import os, sys
os.environ[sys.argv[1]] = "rewritten"
import setproctitle
setproctitle.setproctitle("titled")
print(open("/proc/self/cmdline").read())
"""


@pytest.mark.parametrize(("rewritten", "titled"), [("FIRST", False), ("SECOND", True)])
def test_setproctitle_does_nothing_once_the_first_variable_is_rewritten(rewritten, titled):
    environ = {"FIRST": "1", "SECOND": "2"} | dict(os.environ)
    command = [sys.executable, "-c", SET_TITLE, rewritten]
    assert subprocess.check_output(command, env=environ, text=True).startswith("titled") == titled
