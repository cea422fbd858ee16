"""What Paceline decides inside Serve's controller, from plain copies of the controller's tables."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cluster.placement.demand import Node
from cluster.placement.spreading import WHOLE, Claim, Crowd, Spot, choose_spot, tightest

Resources = Mapping[str, float]

_BUILD_SECONDS = 60
_JOIN_SECONDS = 120


@dataclass(frozen=True)
class Deployment:
    name: str
    resources: Resources
    """Of one replica."""
    most: int
    current: Counter[str]
    """Replicas, by node."""
    outdated: Counter[str]

    @property
    def gpus(self) -> float:
        return self.resources.get("GPU", 0)

    @property
    def has_engines(self) -> bool:
        return self.name in ("Target", "Drafter")

    @property
    def on_cpu(self) -> bool:
        return self.has_engines and not self.gpus


class Pick(NamedTuple):
    node: str | None = None
    """None leaves it to Serve."""
    breaks_up: bool = False
    """It takes GPUs that packing would have kept together."""
    wants_node: bool = False
    """It has no room, or shares with a replica that it should be apart from."""

    def settle(self, waited_s: float, building: bool, workers_missing: bool) -> "Pick | None":
        """None, while it is better to wait: a replica is never moved once it runs. An application
        that Serve is still `building` may turn out to need whole nodes."""
        if self.wants_node and workers_missing and waited_s < _JOIN_SECONDS:
            return None
        if self.breaks_up and building:
            return None if waited_s < _BUILD_SECONDS else Pick()
        return self


def pick_node(
    own: Deployment,
    deployments: Sequence[Deployment],
    fitting: Collection[str],
    free: Mapping[str, Resources],
    totals: Mapping[str, Resources],
) -> Pick:
    """Which of the `fitting` nodes takes a replica of `own`."""
    if not fitting:
        return Pick(wants_node=own.has_engines)
    if own.on_cpu:
        return _least_crowded(deployments, fitting, free, totals)
    if own.name == "Gateway":  # behind HAProxy, every model is lost with the last of them
        node = min(fitting, key=lambda node: own.current[node])
        return Pick(node, wants_node=own.current[node] > 0)
    if own.name != "Target":
        return Pick()
    kind = _kind(own.resources)
    levels = {
        node: round(WHOLE * left.get("GPU", 0))
        for node, left in free.items()
        if node in fitting or _kind(totals.get(node, {})) == kind
    }
    spots = {Spot(own.current[node], levels[node]): node for node in fitting}
    claims = [
        Claim(d.gpus, d.most, d.current.total() + d.outdated.total() + (d is own))
        for d in deployments
        if d.gpus and _kind(d.resources) in (kind, None)
    ]
    spot = choose_spot(spots, own.gpus, Counter(levels.values()), claims)
    return Pick(spots[spot], spot.free != tightest(spots).free, spot.siblings > 0)


def spare_proxies(idle: Mapping[str, Resources], most: float, had_one: Collection[str]) -> set[str]:
    """Up to `most` of each kind of the `idle` nodes. An autoscaler may remove the others."""
    kinds = defaultdict[str | None, list[str]](list)
    for node in sorted(idle, key=lambda node: (node not in had_one, node)):
        if len(chosen := kinds[_kind(idle[node])]) < most:
            chosen.append(node)
    return {node for chosen in kinds.values() for node in chosen}


def _kind(resources: Resources) -> str | None:
    return Node.of("", resources).ray_type


def _least_crowded(
    deployments: Sequence[Deployment],
    fitting: Collection[str],
    free: Mapping[str, Resources],
    totals: Mapping[str, Resources],
) -> Pick:
    staying = sum((d.current for d in deployments if d.on_cpu), Counter[str]())
    engines = sum((d.outdated for d in deployments if d.on_cpu), staying)

    def crowd(node: str) -> Crowd:
        has_gpus = bool(totals.get(node, {}).get("GPU"))
        return Crowd(staying[node], engines[node], has_gpus, -free[node].get("CPU", 0))

    best = min(fitting, key=crowd)
    return Pick(best, wants_node=staying[best] > 0 or crowd(best).has_gpus)
