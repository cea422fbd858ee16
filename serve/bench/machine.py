"""The versions and hardware that a result is stored with."""

import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from drafting.engine.cpu import usable_cores
from drafting.engine.limits import installed_vllm


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("paceline", "ray", "torch"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    vllm = installed_vllm()
    return found | ({"vllm": vllm} if vllm else {})


def hardware() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "cpu": name[1] if name else platform.machine(),
        "cores": str(len(usable_cores())),
        "memory_gib": f"{psutil.virtual_memory().total / 2**30:.0f}",
    }
