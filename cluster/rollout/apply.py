"""Applies a release, follows it, and puts the previous one back if it is bad. Serve does the
replacing and `decide` the deciding; this joins the two."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import ray
from ray.exceptions import RayError
from ray.serve.schema import ServeDeploySchema

from cluster.live.inventory import deployed_configs
from cluster.ray_internals import (
    autotuner_name,
    deploy,
    release_of,
    same_release,
    serve_actor,
    serve_details,
)
from cluster.rollout.change import Change, Document
from cluster.rollout.decide import Readings, Watch, WayBack, Windows, baseline_suffices
from cluster.rollout.progress import Progress, progress_of
from drafting.errors import PacelineError
from drafting.fleet.windows import Evidence

Say = Callable[[str], None]

_POLL_SECONDS = 1.0
_BASELINE_SECONDS = 60.0


def measure_baseline(change: Change) -> Evidence:
    began = time.monotonic()
    while True:
        evidence = _evidence(change.name, change.previous, _BASELINE_SECONDS)
        if baseline_suffices(evidence, time.monotonic() - began):
            return evidence
        time.sleep(_POLL_SECONDS)


def roll_forward(
    changes: Sequence[Change], baselines: Mapping[str, Evidence], outer: Document, say: Say
) -> str | None:
    """Why the release is bad, or None once it runs and has proved itself."""
    watches, poll = [_watch(change, change.new) for change in changes], _Poller(say)
    deploy(whole_config({change.name: change.going_forward() for change in changes}, outer))
    while watches:
        for watch, progress in poll(watches):
            change, now = watch.change, time.monotonic()
            reason = watch.follow(progress, now)
            if not reason and change.judged:
                readings = _read(change, watch.windows(now))
                verdict = watch.judge(readings, baselines[change.name], now)
                if verdict.findings:
                    say(f"{change.name}: {verdict.findings}")
                reason = verdict.failure
            if reason:
                return f"{change.name}: {reason}"
            if watch.finished(now):
                watches.remove(watch)
    return None


def roll_back(changes: Sequence[Change], outer: Document, say: Say) -> None:
    def restore(surge: bool) -> None:
        deploy(whole_config({change.name: change.going_back(surge) for change in changes}, outer))

    watches = [_watch(replace(c, judged=False), c.restored) for c in changes if c.restored]
    restore(surge=True)
    way_back, poll = WayBack(time.monotonic()), _Poller(say)
    while watches:
        polled, now = poll(watches), time.monotonic()
        for watch, progress in polled:
            if reason := watch.follow(progress, now):
                raise PacelineError(f"the previous config is applied, but {reason}")
            if watch.finished(now):
                watches.remove(watch)
        if way_back.drops_surge([progress for _, progress in polled], now):
            restore(surge=False)
    deploy(whole_config({change.name: change.restored for change in changes}, outer))


def whole_config(documents: Mapping[str, Document | None], outer: Document) -> ServeDeploySchema:
    """Ray deletes each application that a config leaves out, so the others go in as they are."""
    details = serve_details()
    apps = [app for app in {**deployed_configs(details), **documents}.values() if app]
    capacity = {"target_capacity": details.get("target_capacity")}
    return ServeDeploySchema.model_validate(capacity | outer | {"applications": apps})


def _watch(change: Change, incoming: Document) -> Watch:
    before = serve_details()["applications"].get(change.name)
    live = before and before.get("deployed_app_config")
    return Watch(change, before, same_release(live, incoming), time.monotonic())


class _Poller:
    """Reads each application's progress, and says what is new."""

    def __init__(self, say: Say) -> None:
        self._say = say
        self._said: dict[str, str] = {}

    def __call__(self, watches: Sequence[Watch]) -> list[tuple[Watch, Progress]]:
        time.sleep(_POLL_SECONDS)
        apps = serve_details()["applications"]
        polled = [(w, progress_of(apps.get(w.change.name), w.outgoing)) for w in watches]
        for watch, progress in polled:
            name, line = watch.change.name, progress.describe()
            if self._said.get(name) != line:
                self._said[name] = line
                self._say(f"{time.monotonic() - watch.began:5.0f} s  {name}: {line}")
        return polled


def _read(change: Change, windows: Windows) -> Readings:
    return Readings(
        overall=_evidence(change.name, change.new, windows.overall),
        recent=_evidence(change.name, change.new, windows.recent),
        old=_evidence(change.name, change.previous, windows.old),
    )


def _evidence(app: str, document: Document | None, seconds: float | None) -> Evidence:
    """A release without an Autotuner, or with a silent one, has none."""
    with contextlib.suppress(RayError, ValueError, AttributeError):
        if document and seconds is not None:
            actor = serve_actor(autotuner_name(app, release_of(document)))
            return cast(Evidence, ray.get(actor.evidence.remote(seconds), timeout=3))
    return Evidence()
