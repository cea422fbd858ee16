"""What a rollout does to one application."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cluster.rollout.verdict import Standard

Document = dict[str, Any]
"""An application in a Serve config, or the keys around the applications."""
Options = Mapping[str, Mapping[str, float]]
"""By deployment."""


@dataclass(frozen=True)
class Change:
    name: str
    new: Document
    previous: Document | None
    standard: Standard
    drain_s: float
    judged: bool = False
    """Its engines are new, so it must prove itself."""
    drafts: bool = True
    """It has a drafter, whose acceptance must then be seen."""
    drafted_before: bool = True
    """The same for the previous release."""
    shares_autotuner: bool = False
    """Its replicas are replaced within a release, so old and new ones report to one Autotuner."""
    shares_cores: bool = False
    """Replicas on a CPU slow each other down as they start."""
    way_forward: Options = field(default_factory=dict)
    way_back: Options = field(default_factory=dict)
    restoring_args: dict[str, Any] | None = None
    """In place of the previous ones, if those name a branch that has since moved."""

    @property
    def restored(self) -> Document | None:
        if self.previous and self.restoring_args:
            return self.previous | {"args": self.restoring_args}
        return self.previous

    def going_forward(self) -> Document:
        return with_options(self.new, self.way_forward)

    def going_back(self, surge: bool) -> Document | None:
        """The way back surges as the way forward did, whatever the previous config says."""
        overruled = {} if surge else {"max_surge_percent": 0}
        options = {name: {**own, **overruled} for name, own in self.way_back.items()}
        return self.restored and with_options(self.restored, options)


def with_options(document: Document, options: Options) -> Document:
    given = {deployment["name"]: deployment for deployment in document.get("deployments") or []}
    for name, values in options.items():
        given[name] = {"name": name, **given.get(name, {}), **values}
    return document | {"deployments": list(given.values())} if given else document
