"""The fork server that a CPU's engine comes from."""

import os
import subprocess
import sys

from tests.servers import ROOT

LAUNCH = """
import os
from drafting.engine.cpu.preload import loading_vllm

with loading_vllm(engine_too=True):
    from vllm.v1.engine import utils

os.environ["SET_LATE"] = "arrived"
engine = utils.get_mp_context().Process(target=exec, args=['''
import os, psutil
from vllm.utils.system_utils import set_process_title
set_process_title("EngineCore")
print(psutil.Process().cmdline()[0], os.environ["SET_LATE"])
'''])
engine.start()
engine.join()
"""


def test_an_engine_gets_its_name_and_late_settings_whichever_variable_comes_first():
    """Ray shuffles a worker's variables, and loading vLLM rewrites this one."""
    environ = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"} | dict(os.environ)
    said = subprocess.check_output([sys.executable, "-c", LAUNCH], env=environ, cwd=ROOT, text=True)
    assert said.splitlines()[-1] == "VLLM::EngineCore arrived"
