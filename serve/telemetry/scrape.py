"""`GET /metrics`. A scrape reaches whichever replica Serve picks, so that one asks the rest."""

import asyncio
import contextlib
import copy
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from ray import serve
from ray.exceptions import RayError

from cluster.ray_internals import call_in_actor, replica_prefix, serve_actor, serve_actors

_SECONDS = 3.0
_labels: dict[str, str] = {}
scraped: ContextVar[Sequence[str]] = ContextVar("scraped", default=())
"""The applications that a scrape through a gateway covers."""


def publish(collector: Collector) -> None:
    context = serve.get_replica_context()
    REGISTRY.register(collector)
    _labels.update(application=context.app_name, replica=context.replica_tag)


def own_metrics(_replica: Any = None) -> list[Metric]:
    """None while the replica is starting."""
    # Copies, since a collector may hand the same family to every scrape.
    families = [copy.copy(family) for family in REGISTRY.collect()] if _labels else []
    for family in families:
        family.samples = [s._replace(labels=s.labels | _labels) for s in family.samples]
    return families


class _Merged(Collector):
    def __init__(self, replicas: Iterable[list[Metric]]) -> None:
        self._families: dict[str, Metric] = {}
        for family in (family for families in replicas for family in families):
            if (known := self._families.setdefault(family.name, family)) is not family:
                known.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


async def _ask(name: str) -> list[Metric]:
    with contextlib.suppress(RayError, TimeoutError, ValueError):
        async with asyncio.timeout(_SECONDS):
            actor = await asyncio.to_thread(serve_actor, name)
            return list(await call_in_actor(actor, own_metrics))
    return []


async def all_metrics() -> bytes:
    application, names = _labels["application"], []
    prefixes = tuple(map(replica_prefix, scraped.get() or [application]))
    with contextlib.suppress(RayError, TimeoutError):
        names = await asyncio.wait_for(asyncio.to_thread(serve_actors, prefixes), _SECONDS)
    own = replica_prefix(application) + _labels["replica"]
    others = await asyncio.gather(*(_ask(name) for name in names if name != own))
    return await asyncio.to_thread(generate_latest, _Merged([own_metrics(), *others]))
