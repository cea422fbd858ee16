"""The accelerators that a config can name."""

from dataclasses import dataclass
from functools import cache

# Memory is from AMD's product specifications, in GiB.
_AMD_MEMORY = {"MI300X": 192, "MI325X": 256, "MI350X": 288, "MI355X": 288}
_UNLISTED_TYPES = ("AMD-Instinct-MI50", "AMD-Instinct-MI308X-OAM")
"""Ray gives them to nodes, but has no constants for them."""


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


_SHORT_NAMES = {
    "cpu": Accelerator("cpu", None),
    **{
        name: Accelerator(name, f"AMD-Instinct-{name}-OAM", gib)
        for name, gib in _AMD_MEMORY.items()
    },
}


@cache
def accelerators() -> dict[str, Accelerator]:
    """The CPU, the short names of AMD's parts, and every type that Ray knows."""
    from ray.util.accelerators import accelerators as ray_types

    known = dict(_SHORT_NAMES)
    listed = (value for name, value in vars(ray_types).items() if not name.startswith("_"))
    for ray_type in (*listed, *_UNLISTED_TYPES):
        if isinstance(ray_type, str):
            sizes = (size for name, size in _AMD_MEMORY.items() if f"-{name}-" in ray_type)
            known[ray_type] = Accelerator(ray_type, ray_type, next(sizes, None))
    return known


def accelerator_named(name: str) -> Accelerator:
    """Ray is slow to load, and the short names do without it."""
    return _SHORT_NAMES.get(name) or accelerators()[name]


def find_accelerator(name: str) -> Accelerator | None:
    def among(known: dict[str, Accelerator]) -> Accelerator | None:
        return next((a for a in known.values() if a.name.lower() == name.lower()), None)

    return among(_SHORT_NAMES) or among(accelerators())
