"""What this machine offers vLLM: cores, instructions and OpenMP. Loads no vLLM."""

import math
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drafting import environment as env

# With more cores than this, one can be left to the scheduler and the API server.
_CROWDED_CORES = 4


def usable_cores() -> list[int]:
    """One logical CPU for each physical core that this process may use."""
    physical: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        physical.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    quota = _cgroup("cpu.max")
    limit = math.ceil(int(quota[0]) / int(quota[1])) if quota else None
    return list(physical.values())[:limit]


def _cgroup(name: str) -> list[str] | None:
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.exists() else []
    return words if words and words[0].isdecimal() else None


def can_compile() -> bool:
    """torch.compile builds C++ against Python's headers."""
    headers = Path(sysconfig.get_path("include"), "Python.h")
    return bool(shutil.which(os.environ.get("CXX", "g++"))) and headers.exists()


def cpuinfo(field: str) -> str:
    found = re.search(rf"^(?:{field})\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return found[1] if found else ""


def instructions() -> set[str]:
    """As Linux names them."""
    return set(cpuinfo("flags|Features").split())


def has_bf16(environ: Mapping[str, str]) -> bool:
    """Whether oneDNN, vLLM's library for matrices, has BF16 instructions and may use them."""
    limit = environ.get("ONEDNN_MAX_CPU_ISA") or environ.get("DNNL_MAX_CPU_ISA") or ""
    allowed = not re.fullmatch(r"SSE41|AVX|AVX2\w*|AVX512_CORE(_VNNI)?", limit.upper())
    return allowed and bool(instructions() & {"avx512_bf16", "amx_bf16", "bf16"})


def cpu_environment(
    options: Mapping[str, Any],
    environ: Mapping[str, str],
    cores: list[int],
    devices: int = 1,
    slot: int = 0,
    slots: int = 1,
) -> dict[str, str]:
    """Variables for an engine of `devices` workers, on share `slot` of `slots` of the cores."""
    wanted = env.HUGE_PAGES | (env.NO_COMPILING if options.get("enforce_eager") else {})
    added = {name: value for name, value in wanted.items() if name not in environ}

    preloaded, openmp = environ.get(env.PRELOAD, ""), Path(sys.prefix, "lib", "libiomp5.so")
    if openmp.exists() and "omp" not in preloaded:
        added[env.PRELOAD] = f"{openmp} {preloaded}".strip()
    if env.BOUND_CORES in environ:
        return added

    share = _split(cores, slots)[slot % slots]
    if devices == 1 and len(share) <= _CROWDED_CORES:
        # A separate worker process would have the scheduler spin on a core that the model needs.
        affinity = {env.AFFINITY: environ.get(env.AFFINITY, "none")}
        return added | env.NO_WORKER_PROCESS | env.unbound_threads(len(share)) | affinity
    groups = _split(share[1:] if len(share) > _CROWDED_CORES * devices else share, devices)
    return added | {env.BOUND_CORES: "|".join(",".join(map(str, g)) for g in groups)}


def _split(cores: list[int], parts: int) -> list[list[int]]:
    """Equal runs of neighbouring cores. With too few, parts share a core."""
    size = len(cores) // parts
    return [cores[n * size : (n + 1) * size] or [cores[n % len(cores)]] for n in range(parts)]
