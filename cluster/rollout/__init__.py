"""Replaces one release with the next, and goes back if that is worse."""

from importlib import import_module
from typing import Any

_HOMES = {
    "cluster.rollout.change": ("Change", "Document", "with_options"),
    "cluster.rollout.apply": ("measure_baseline", "roll_back", "roll_forward", "whole_config"),
    "cluster.ray_internals": ("release_of",),
}


def __getattr__(name: str) -> Any:
    """Loaded on demand, so that planning a rollout does not load Ray."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(name)
