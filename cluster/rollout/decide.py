"""A rollout's decisions. Observations and the time come in as arguments, so this needs neither
Ray nor a clock."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from cluster.rollout.change import Change, Document
from cluster.rollout.journal import Entry
from cluster.rollout.looks import Readings, Verdict, Windows, early_look, final_look, wants_canned
from cluster.rollout.progress import Progress, Replicas, progress_of
from cluster.rollout.surge import SurgePlan
from drafting.errors import PacelineError
from drafting.fleet.windows import Evidence

_RESTARTING_KEYS = (
    "ray_actor_options",
    "placement_group_bundles",
    "placement_group_strategy",
    "placement_group_bundle_label_selector",
    "max_replicas_per_node",
    "gang_scheduling_config",
)
"""The options of a deployment that Ray's `DeploymentVersion.requires_actor_restart` compares."""
_UNPLACED_SECONDS = 30.0


def still_under_way(
    entries: Mapping[str, Entry],
    deployed: Mapping[str, str],
    running: Container[str],
    wanted: Mapping[str, str],
) -> dict[str, Entry]:
    """Those of an interrupted rollout's entries that still count. `deployed` and `wanted` are
    releases by application, and `running` the applications that Serve has brought up.

    An entry no longer counts once something else is deployed. Nor does it if its release has come
    up by itself, and is now the one to go back to."""

    def counts(name: str, entry: Entry) -> bool:
        again = bool(entry.previous) and wanted.get(name, entry.release) == entry.release
        return deployed.get(name) == entry.release and (again or name not in running)

    return {name: entry for name, entry in entries.items() if counts(name, entry)}


def restarts_engines(
    live: Document | None, new: Document, same_release: bool, deployment: str = "Target"
) -> bool:
    def placement(document: Document) -> dict[str, Any]:
        own = (d for d in document.get("deployments") or [] if d["name"] == deployment)
        return {k: d[k] for d in own for k in _RESTARTING_KEYS if d.get(k) is not None}

    return not live or not same_release or placement(live) != placement(new)


def refuse_downtime(surge_plans: Iterable[SurgePlan]) -> None:
    for surge_plan in surge_plans:
        if surge_plan.takes_all_down:
            raise PacelineError(
                f"{surge_plan.demand.app}: there is no room to start a new replica first, so a "
                "lone replica would go down, and no request would be served meanwhile. Add a node, "
                "or pass --allow-downtime."
            )


class Watch:
    """Follows one application."""

    def __init__(
        self, change: Change, before: dict[str, Any] | None, same_release: bool, now: float
    ) -> None:
        """`before` is Serve's details of it before the config is applied: what fails already is
        not that config's fault. With `same_release`, that config is of the release in force."""
        self.change = change
        deployments = before["deployments"] if before and not same_release else {}
        self.outgoing = {name: d.get("target_version") for name, d in deployments.items()}
        self._stale = (
            progress_of(before, {}).failure if same_release and not change.judged else None
        )
        self.began = self._moved_at = now
        self._settled_at: float | None = None
        self._observed_at: float | None = None
        self._is_settled = False
        self.insists = True
        """Whether canned prompts are wanted even if there is traffic."""
        self._replicas: tuple[Replicas, ...] | None = None
        self._starting_since: dict[str, float] = {}

    def follow(self, progress: Progress, now: float) -> str | None:
        """Why its replicas have failed to come up, if they have."""
        if progress.replicas != self._replicas:
            self._replicas, self._moved_at = progress.replicas, now
        self._is_settled = progress.settled
        if progress.settled and self._settled_at is None:
            self._settled_at = now
        self._starting_since = {r: self._starting_since.get(r, now) for r in progress.starting}

        if progress.failure and progress.failure != self._stale:
            return progress.failure
        limit = self.change.standard.deadline_s
        if now - min(self._starting_since.values(), default=now) > limit:
            what = "found no room" if progress.unplaced else "was not ready"
            return f"a replica {what} by its deadline, rollout.deadline_s ({limit:g} s)"
        if not progress.settled and now - self._moved_at > limit + self.change.drain_s:
            return progress.failure or f"nothing has moved for {now - self._moved_at:.0f} s"
        return None

    def finished(self, now: float) -> bool:
        """It is ready now and, if it is judged, has been observed for long enough."""
        needed = self.change.standard.observe_s if self.change.judged else 0
        observed = self._settled_at is not None and now - self._settled_at >= needed
        return observed and self._is_settled

    def windows(self, now: float) -> Windows:
        overall, observe_s = now - self.began, self.change.standard.observe_s
        settled_for = 0.0 if self._settled_at is None else now - self._settled_at
        if self.change.shares_autotuner:
            overall = settled_for
        if self._settled_at is not None:
            return Windows(overall, settled_for if self.finished(now) else None)
        if self.change.shares_cores or self.change.shares_autotuner:
            return Windows(overall)
        return Windows(overall, recent=observe_s, old=observe_s)

    def judge(self, readings: Readings, baseline: Evidence, now: float) -> Verdict:
        """`readings` are those of `windows(now)`. The last verdict has a failure or findings."""
        self.insists = wants_canned(self.change, readings.overall)
        if self._settled_at is None or not self.finished(now):
            return Verdict(early_look(self.change, readings, baseline))
        if self._observed_at is None:
            self._observed_at = now
        self.insists = True
        waits = now - self._settled_at, now - self._observed_at
        return final_look(self.change, readings, baseline, *waits)


class WayBack:
    """Larger replicas of the previous release may need the room that the bad ones hold."""

    def __init__(self, now: float) -> None:
        self._since = now

    def drops_surge(self, applications: Sequence[Progress], now: float) -> bool:
        """True once all have waited for room for a while, and no draining replica will make any."""
        waiting = any(progress.unplaced or progress.draining for progress in applications)
        if waiting and now - self._since <= _UNPLACED_SECONDS:
            return False
        self._since = now
        return waiting and all(p.unplaced and not p.draining for p in applications)
