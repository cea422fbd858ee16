"""A config: its schema, its file, its checks, and its form once deployed."""

from serve.config.schema import Config, scaled
from serve.config.sections import (
    AutotuneConfig,
    Count,
    DrafterConfig,
    Length,
    LimitsConfig,
    Name,
    ReplicaRange,
    Replicas,
    RolloutConfig,
    Section,
    TargetConfig,
    TracingConfig,
)

__all__ = [
    "AutotuneConfig",
    "Config",
    "Count",
    "DrafterConfig",
    "Length",
    "LimitsConfig",
    "Name",
    "ReplicaRange",
    "Replicas",
    "RolloutConfig",
    "Section",
    "TargetConfig",
    "TracingConfig",
    "scaled",
]
