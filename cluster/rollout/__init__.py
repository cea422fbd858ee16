"""Replaces one release with the next, and goes back if that is worse."""

from importlib import import_module
from typing import Any

_FROM_APPLY = (
    *("Change", "Document", "measure_baseline", "roll_back", "roll_forward"),
    *("whole_config", "with_options"),
)


def __getattr__(name: str) -> Any:
    """Loaded on demand, so that planning a rollout does not load Ray."""
    if name in _FROM_APPLY:
        return getattr(import_module("cluster.rollout.apply"), name)
    if name == "release_of":
        return import_module("cluster.ray_internals").release_of
    raise AttributeError(name)
