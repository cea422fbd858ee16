"""What this host has. Any Python can load this, so that it can say what is missing."""

import os
import platform
import re
import subprocess
import sys
from collections import Counter
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

DRIVERS = ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg")  # AMD's, NVIDIA's, and either under WSL
_TOOLS = ("pytest", "pytest-timeout", "hypothesis")
# Others may hold keys or addresses.
_TELLING = re.compile(r"VLLM_ROCM_\w+|VLLM_USE_V2_MODEL_RUNNER|VLLM_PLUGINS|\w+_VISIBLE_DEVICES")


def version(distribution):
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def gpus():
    import torch

    return [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]


def why_no_gpu(drivers=DRIVERS):
    if not any(map(os.path.exists, drivers)):
        return (
            f"No GPU: this host has none of {', '.join(drivers)}. `make test` needs no GPU. In a "
            "container, pass the GPU's devices in."
        )
    if not find_spec("torch") or not find_spec("vllm"):
        return f"{sys.executable} has no vLLM. Name the one that has: make test-gpu PYTHON=PATH"
    if not gpus():
        return (
            f"No GPU: torch {version('torch')} in {sys.executable} finds none, though a driver is "
            "there. Check that it is a build for this GPU, that you may open the device, and "
            "HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES."
        )
    return None


def why_not_ready():
    """Paceline must be installed, or vLLM would not load its plugin."""
    missing = [tool for tool in _TOOLS if not version(tool)] + ["."] * (not version("paceline"))
    if missing:
        return f"First run: {sys.executable} -m pip install {' '.join(missing)}"
    from drafting.engine.versions import installed_vllm, version_faults

    return next((f.message for f in version_faults(installed_vllm()) if f.level == "error"), None)


def accelerator():
    """For a config. An engine asks it only for the maker."""
    import torch

    return "MI355X" if torch.version.hip else "H100"


def name_of(gpu):
    import torch

    kind = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return f"{gpu.name} ({kind}, {gpu.total_memory / 2**30:.0f} GiB)"


def _commit():
    command = ["git", "describe", "--always", "--dirty"]
    try:
        done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    except FileNotFoundError:
        return "unknown"
    return done.stdout.strip() or "unknown"


def facts(devices):
    import torch
    import triton

    from drafting.engine.versions import installed_vllm

    built_for = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    counted = Counter(map(name_of, devices))
    variables = [f"{k}={v}" for k, v in sorted(os.environ.items()) if _TELLING.fullmatch(k)]
    return {
        "GPU": ", ".join(f"{n} x {name}" for name, n in counted.items())
        or "none: this ran on the CPU, without graphs, and says nothing about a GPU",
        "Paceline": f"{version('paceline')}, commit {_commit()}",
        "vLLM": installed_vllm(),
        "torch": f"{torch.__version__}, for {built_for}",
        "Triton": triton.__version__,
        "Python": f"{platform.python_version()}, on {platform.system()} {platform.release()}",
        "Variables": " ".join(variables) or "none",
    }
