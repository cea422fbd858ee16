"""The memory that this process may use."""

import re
from contextlib import suppress
from pathlib import Path

import psutil

# A cgroup's limit, its usage, and the prefix in its memory.stat, in versions 2 and 1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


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
