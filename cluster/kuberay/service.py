"""All that decides a RayService's manifest."""

from collections.abc import Sequence
from dataclasses import dataclass

from cluster.accelerators import Accelerator

MANAGED_LABEL = "paceline-rayservice"
SERVE_PORT = 8000


@dataclass(frozen=True)
class Group:
    """Worker pods of one kind."""

    accelerator: Accelerator
    gpus: int
    least: int
    most: int
    engine_workers: int = 1
    """On the CPU, the most processes that one engine divides a pod's cores among."""

    @property
    def name(self) -> str:
        return self.accelerator.name.lower().replace("_", "-")


@dataclass(frozen=True)
class Service:
    name: str
    namespace: str | None
    image: str
    serve_config: str
    groups: Sequence[Group]
    drain_s: int
    secrets: dict[str, bool]
    """Variables from the Secret that has the service's name, and whether each is optional."""
    cache_claim: str | None
    in_place: bool
    """Never build a second cluster for an upgrade."""
    redis: str | None = None
    """Where Ray keeps its state, so that it outlives the head."""
    keys_secret: str | None = None
    """The Secret that holds the tenants' keys."""

    @property
    def labels(self) -> dict[str, str]:
        """KubeRay overwrites `app.kubernetes.io/name` on its pods."""
        return {MANAGED_LABEL: self.name}

    @property
    def autoscales(self) -> bool:
        return any(group.least < group.most for group in self.groups)
