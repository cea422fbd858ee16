"""Applies a release, follows it, and puts the previous one back if it is bad. Serve does the
replacing; this only decides."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import ray
from ray.exceptions import RayError
from ray.serve.schema import ServeDeploySchema

from cluster.live.inventory import deployed_configs
from cluster.ray_internals import autotuner_name, deploy, release_of, serve_actor, serve_details
from cluster.rollout.progress import Progress, progress_of
from cluster.rollout.verdict import LEAST_ROUNDS, Standard, poor_acceptance, poor_latency, slowdown
from drafting.errors import PacelineError
from drafting.fleet.windows import Evidence

Document = dict[str, Any]

_POLL_SECONDS = 1.0
_BASELINE_SECONDS = 60.0
_BASELINE_PATIENCE_SECONDS = 15.0
_UNPLACED_SECONDS = 30.0


@dataclass(frozen=True)
class Change:
    """One application's."""

    name: str
    new: Document
    previous: Document | None
    standard: Standard
    drain_s: float
    judged: bool = False
    """Its engines are new, so it must prove itself."""
    shares_cores: bool = False
    """Replicas on a CPU slow each other down as they start."""
    turnover: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Options by deployment."""
    way_back: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


def with_options(document: Document, options: Mapping[str, Mapping[str, float]]) -> Document:
    given = {deployment["name"]: deployment for deployment in document.get("deployments") or []}
    for name, values in options.items():
        given[name] = {"name": name, **given.get(name, {}), **values}
    return document | {"deployments": list(given.values())} if given else document


def whole_config(documents: Mapping[str, Document | None], outer: Document) -> ServeDeploySchema:
    """Ray deletes each application that a config leaves out, so the others go in as they are."""
    details = serve_details()
    apps = [app for app in {**deployed_configs(details), **documents}.values() if app]
    capacity = {"target_capacity": details.get("target_capacity")}
    return ServeDeploySchema.model_validate(capacity | outer | {"applications": apps})


def _apply(documents: Mapping[str, Document | None], outer: Document) -> None:
    deploy(whole_config(documents, outer))


def _evidence(app: str, document: Document | None, seconds: float) -> Evidence:
    """A release without an Autotuner, or with a silent one, has none."""
    with contextlib.suppress(RayError, ValueError, AttributeError):
        if document:
            actor = serve_actor(autotuner_name(app, release_of(document)))
            return cast(Evidence, ray.get(actor.evidence.remote(seconds), timeout=3))
    return Evidence()


def measure_baseline(change: Change) -> Evidence:
    deadline = time.monotonic() + _BASELINE_PATIENCE_SECONDS
    while True:
        evidence = _evidence(change.name, change.previous, _BASELINE_SECONDS)
        ample = evidence.ms_per_token and not 0 < evidence.drafted < 10 * LEAST_ROUNDS
        if ample or time.monotonic() > deadline:
            return evidence
        time.sleep(_POLL_SECONDS)


class _Watch:
    """Follows one application."""

    def __init__(self, change: Change, incoming: Document, say: Callable[[str], None]) -> None:
        """Make it before `incoming` is applied: what fails already is not that config's fault."""
        self.change, self._say = change, say
        before = serve_details()["applications"].get(change.name) or {}
        live = before.get("deployed_app_config")
        same = bool(live) and release_of(live or {}) == release_of(incoming)
        deployments = {} if same else before.get("deployments", {})
        self.outgoing = {name: d.get("target_version") for name, d in deployments.items()}
        self._stale = progress_of(before, {}).failure if same and not change.judged else None
        self.began = self._moved_at = time.monotonic()
        self.settled_at: float | None = None
        self._summary = ""
        self._starting: dict[str, float] = {}

    def failure(self, progress: Progress) -> str | None:
        now, limit = time.monotonic(), self.change.standard.deadline_s
        if progress.summary != self._summary:
            self._summary, self._moved_at = progress.summary, now
            self._say(f"{now - self.began:5.0f} s  {self.change.name}: {progress.summary}")
        if progress.settled and self.settled_at is None:
            self.settled_at = now
        if progress.failure and progress.failure != self._stale:
            return progress.failure
        self._starting = {name: self._starting.get(name, now) for name in progress.starting}
        if now - min(self._starting.values(), default=now) > limit:
            what = "found no room" if progress.unplaced else "was not ready"
            return f"a replica {what} by its deadline, rollout.deadline_s ({limit:g} s)"
        if not self.settled_at and now - self._moved_at > limit + self.change.drain_s:
            return progress.failure or f"nothing has moved for {now - self._moved_at:.0f} s"
        return None

    @property
    def observed(self) -> bool:
        needed = self.change.standard.observe_s * self.change.judged
        return self.settled_at is not None and time.monotonic() - self.settled_at >= needed

    def verdict(self, baseline: Evidence, final: bool) -> str | None:
        change, now = self.change, time.monotonic()
        standard = change.standard
        overall = _evidence(change.name, change.new, now - self.began)
        if reason := poor_acceptance(overall, baseline, standard, final):
            return reason
        if final:
            lately = _evidence(change.name, change.new, now - (self.settled_at or self.began))
            self._report(overall, slowdown(lately, baseline))
            return poor_latency(lately, baseline, standard)
        if self.settled_at or change.shares_cores:
            return None
        # Side by side, the old release shows whether it is the traffic that has changed.
        pair = (change.new, change.previous)
        new, old = (_evidence(change.name, document, standard.observe_s) for document in pair)
        return poor_latency(new, baseline, standard) and poor_latency(new, old, standard)

    def _report(self, evidence: Evidence, ratio: float | None) -> None:
        acceptance = "too few drafts to judge acceptance"
        if evidence.drafted >= LEAST_ROUNDS:
            acceptance = f"{evidence.accepted / evidence.drafted:.0%} of first drafts accepted"
        latency = f"{ratio:.2f} times the old latency" if ratio else "no like load to judge latency"
        self._say(f"{self.change.name}: {acceptance}; {latency}")


def _look(watches: Sequence[_Watch]) -> list[tuple[_Watch, Progress]]:
    time.sleep(_POLL_SECONDS)
    apps = serve_details()["applications"]
    return [(watch, progress_of(apps.get(watch.change.name), watch.outgoing)) for watch in watches]


def roll_forward(
    changes: Sequence[Change],
    baselines: Mapping[str, Evidence],
    outer: Document,
    say: Callable[[str], None],
) -> str | None:
    """Why the release is bad, or None once it runs and has proved itself."""
    watches = [_Watch(change, change.new, say) for change in changes]
    _apply({c.name: with_options(c.new, c.turnover) for c in changes}, outer)
    while watches:
        for watch, progress in _look(watches):
            name = watch.change.name
            reason, final = watch.failure(progress), watch.observed
            if not reason and watch.change.judged:
                reason = watch.verdict(baselines[name], final)
            if reason:
                return f"{name}: {reason}"
            if final:
                watches.remove(watch)
    return None


def roll_back(changes: Sequence[Change], outer: Document, say: Callable[[str], None]) -> None:
    """The way back surges as the way forward did, whatever the previous config says."""

    def restore(**overruled: float) -> None:
        documents = {}
        for change in changes:
            options = {name: {**own, **overruled} for name, own in change.way_back.items()}
            documents[change.name] = change.previous and with_options(change.previous, options)
        _apply(documents, outer)

    watches = [_Watch(replace(c, judged=False), c.previous, say) for c in changes if c.previous]
    restore()
    placed_at = time.monotonic()
    while watches:
        looks = _look(watches)
        for watch, progress in looks:
            if reason := watch.failure(progress):
                raise PacelineError(f"the previous config is applied, but {reason}")
            if progress.settled:
                watches.remove(watch)
        if not any(progress.unplaced or "draining" in progress.summary for _, progress in looks):
            placed_at = time.monotonic()
        elif time.monotonic() - placed_at > _UNPLACED_SECONDS:
            placed_at = time.monotonic()
            if all(p.unplaced and "draining" not in p.summary for _, p in looks):
                restore(max_surge_percent=0)  # larger replicas need the room of the bad ones
    _apply({change.name: change.previous for change in changes}, outer)
