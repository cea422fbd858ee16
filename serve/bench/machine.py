"""The versions and hardware that a result is stored with."""

import platform
from collections.abc import Collection
from contextlib import suppress
from importlib import metadata

from drafting.engine.cpu.environment import cpuinfo, instructions, usable_cores
from drafting.engine.cpu.memory import memory_bytes
from drafting.engine.versions import installed_vllm

# What decides the speed of matrix products, by its flag in /proc/cpuinfo.
_INSTRUCTION_SETS = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx512_bf16": "AVX-512 BF16",
    "amx_bf16": "AMX",
    "asimd": "NEON",
    "sve": "SVE",
    "bf16": "BF16",
}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("paceline", "ray", "torch"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    vllm = installed_vllm()
    return found | ({"vllm": vllm} if vllm else {})


def cpu_name(model: str, flags: Collection[str]) -> str:
    """A virtual machine's model name may not even tell the generation."""
    sets = [name for flag, name in _INSTRUCTION_SETS.items() if flag in flags]
    return f"{model} ({', '.join(sets)})" if sets else model


def hardware() -> dict[str, str]:
    return {
        "cpu": cpu_name(cpuinfo("model name") or platform.machine(), instructions()),
        "cores": str(len(usable_cores())),
        "memory_gib": f"{memory_bytes()[1] / 2**30:.0f}",
    }
