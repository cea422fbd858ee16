"""Applies a release, follows it, and puts the previous one back if it is bad. Serve does the
replacing and `decide` the deciding; this joins the two."""

import contextlib
import math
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
from cluster.rollout.decide import Watch, WayBack
from cluster.rollout.looks import SILENT, Readings, baseline_suffices
from cluster.rollout.progress import Progress, progress_of
from cluster.rollout.verdict import LEAST_ROUNDS
from drafting.errors import PacelineError
from drafting.fleet.windows import Evidence

Say = Callable[[str], None]

_POLL_SECONDS = 1.0
_BASELINE_SECONDS = 60.0


def measure_baseline(change: Change) -> Evidence:
    """A release that is down has none, and may still be replaced."""
    began, found, compared = time.monotonic(), None, change.standard.max_acceptance_drop < 1
    while True:
        found = _evidence(change.name, change.previous, _BASELINE_SECONDS, insist=True) or found
        waited = time.monotonic() - began
        if baseline_suffices(found or Evidence(), waited, compared and change.drafted_before):
            break
        if not _previous_serves(change):
            return found or Evidence()
        time.sleep(_POLL_SECONDS)
    if compared and not found:
        raise PacelineError(
            f"{change.name}: nothing was applied, since the running release is the baseline and "
            f"{SILENT} To roll out without a baseline, set rollout.max_acceptance_drop: 1."
        )
    return _with_earlier_canned(change, found) if found else Evidence()


def _previous_serves(change: Change) -> bool:
    app = serve_details()["applications"].get(change.name)
    is_live = app and change.previous and same_release(app["deployed_app_config"], change.previous)
    return bool(is_live) and progress_of(app, {}).serves


def _with_earlier_canned(change: Change, baseline: Evidence) -> Evidence:
    """A release that is too busy for them may have answered them as it was rolled out. They are
    accepted no differently now, whereas their latency was that of another time."""
    if baseline.on_canned.drafted >= LEAST_ROUNDS:
        return baseline
    ever = (_evidence(change.name, change.previous, math.inf) or Evidence()).on_canned
    canned = replace(ever, ms_per_token=baseline.on_canned.ms_per_token)
    return replace(baseline, canned=canned) if ever.drafted else baseline


def roll_forward(
    changes: Sequence[Change], baselines: Mapping[str, Evidence], outer: Document, say: Say
) -> str | None:
    """Why the release is bad, or None once it has proved itself and every application is ready."""
    watches, poll = [_watch(change, change.new) for change in changes], _Poller(say)
    unproved = {change.name for change in changes if change.judged}
    deploy(whole_config({change.name: change.going_forward() for change in changes}, outer))
    while True:
        proved = not unproved  # readings take time, so the last word is a poll's
        for watch, progress in poll(watches):
            name, now = watch.change.name, time.monotonic()
            reason = watch.follow(progress, now)
            if not reason and name in unproved:
                verdict = watch.judge(_read(watch, now), baselines[name], now)
                if verdict.findings:
                    say(f"{name}: {verdict.findings}")
                    unproved.remove(name)
                reason = verdict.failure
            if reason:
                return f"{name}: {reason}"
        if proved and all(watch.finished(time.monotonic()) for watch in watches):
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


def _read(watch: Watch, now: float) -> Readings:
    change, windows = watch.change, watch.windows(now)
    overall = _evidence(change.name, change.new, windows.overall, watch.insists)
    recent = _evidence(change.name, change.new, windows.recent)
    if windows.recent is not None and not recent:
        return Readings(None)
    old = _evidence(change.name, change.previous, windows.old)
    return Readings(overall, recent or Evidence(), old or Evidence())


def _evidence(
    app: str, document: Document | None, seconds: float | None, insist: bool = False
) -> Evidence | None:
    """None if its Autotuner is absent or silent, or is that of another version of Paceline."""
    with contextlib.suppress(RayError, ValueError, AttributeError, TypeError):
        if document and seconds is not None:
            actor = serve_actor(autotuner_name(app, release_of(document)))
            return cast(Evidence, ray.get(actor.evidence.remote(seconds, insist), timeout=3))
    return None
