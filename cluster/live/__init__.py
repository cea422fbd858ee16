"""A running Ray cluster: starting one, joining one, and what it has."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """Loaded on demand, since Ray reads its environment as it is imported."""
    if name in ("Survey", "deployed_configs", "node_name", "survey"):
        return getattr(import_module("cluster.live.inventory"), name)
    if name == "serve_details":
        return import_module("cluster.ray_internals").serve_details
    raise AttributeError(name)
