"""The accelerators that a config can name."""

from dataclasses import dataclass
from functools import cache

from ray.util.accelerators import accelerators as ray_types

# Memory is from AMD's product specifications, in GiB.
_AMD_MEMORY = {"MI300X": 192, "MI325X": 256, "MI350X": 288, "MI355X": 288}


@dataclass(frozen=True)
class Accelerator:
    name: str
    ray_type: str | None
    """None for the CPU."""
    memory_gib: int | None = None

    @property
    def is_cpu(self) -> bool:
        return self.ray_type is None

    @property
    def is_amd(self) -> bool:
        return (self.ray_type or "").startswith("AMD-")


@cache
def accelerators() -> dict[str, Accelerator]:
    """The CPU, the short names of AMD's parts, and every type that Ray knows."""
    known = {"cpu": Accelerator("cpu", None)}
    for name, memory in _AMD_MEMORY.items():
        known[name] = Accelerator(name, f"AMD-Instinct-{name}-OAM", memory)
    for constant, ray_type in vars(ray_types).items():
        if constant.isupper() and isinstance(ray_type, str):
            sizes = (size for name, size in _AMD_MEMORY.items() if f"-{name}-" in ray_type)
            known[ray_type] = Accelerator(ray_type, ray_type, next(sizes, None))
    return known


def find_accelerator(name: str) -> Accelerator | None:
    return next((a for a in accelerators().values() if a.name.lower() == name.lower()), None)
