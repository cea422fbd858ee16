"""The versions and hardware that a result is stored with, and the memory that is left."""

import platform
import re
from collections.abc import Collection
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from drafting.engine.cpu import usable_cores
from drafting.engine.limits import installed_vllm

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
# A cgroup's limit, its usage, and the prefix in its memory.stat, in versions 2 and 1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("paceline", "ray", "torch"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    vllm = installed_vllm()
    return found | ({"vllm": vllm} if vllm else {})


def _cpuinfo(field: str) -> str:
    with suppress(OSError):
        if found := re.search(rf"^(?:{field})\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return ""


def cpu_flags() -> set[str]:
    return set(_cpuinfo("flags|Features").split())


def cpu_name(model: str, flags: Collection[str]) -> str:
    """A virtual machine's model name may not even tell the generation."""
    sets = [name for flag, name in _INSTRUCTION_SETS.items() if flag in flags]
    return f"{model} ({', '.join(sets)})" if sets else model


def hardware() -> dict[str, str]:
    return {
        "cpu": cpu_name(_cpuinfo("model name") or platform.machine(), cpu_flags()),
        "cores": str(len(usable_cores())),
        "memory_gib": f"{memory_bytes()[1] / 2**30:.0f}",
    }


def memory_bytes() -> tuple[int, int]:
    """Available and total, within every cgroup that this process is in."""
    host, membership = psutil.virtual_memory(), Path("/proc/self/cgroup")
    groups = membership.read_text() if membership.exists() else ""
    limits = [(host.available, host.total), *cgroup_memory(Path("/sys/fs/cgroup"), groups)]
    return min(available for available, _ in limits), min(total for _, total in limits)


def cgroup_memory(root: Path, membership: str) -> list[tuple[int, int]]:
    """What is left of each limit, and the limit. Cached files count as free."""
    found = []
    for controller, name in re.findall(r"^\d+:(memory|):/(.*)", membership, re.M):
        limit_file, usage_file, prefix = _CGROUP_FILES[bool(controller)]
        for group in (Path(name), *Path(name).parents):
            folder = root / controller / group
            with suppress(OSError, ValueError):  # without a limit, the file is absent or says max
                limit, used = (int((folder / f).read_text()) for f in (limit_file, usage_file))
                stat = (folder / "memory.stat").read_text()
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", stat, re.M)
                found.append((limit - used + sum(map(int, cached)), limit))
    return found
