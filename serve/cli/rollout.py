"""`paceline rollout`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ray.serve.schema import ServeDeploySchema

from cluster.live.connection import connected
from cluster.live.controller import start_serve
from cluster.rollout.apply import measure_baseline, roll_back, roll_forward, whole_config
from cluster.rollout.journal import Journal
from cluster.rollout.journal_store import close_journal, read_journal, this_job, write_journal
from drafting.errors import PacelineError
from serve.cli.check import check_file
from serve.cli.shared.live_cluster import LiveCluster, look_over
from serve.cli.shared.output import complain, print_faults, say
from serve.config.deployed import changes
from serve.config.file import ConfigFile
from serve.config.release_revisions import resolve_release
from serve.config.rollout_plan import AppPlan, RolloutPlan, plan_rollout

_UPGRADE = (
    "Upgrade it with `paceline render CONFIG --image IMAGE | kubectl apply -f -`, and roll back by "
    "applying the previous manifest. See docs/kubernetes.md."
)
_MANAGED = f"a RayService manages this cluster, and would undo a rollout. {_UPGRADE}"
_NOT_READY = "This config replaces no replica, so the rollout waits for those that are missing."


def rollout(path: Path, address: str, dry_run: bool, allow_downtime: bool, offline: bool) -> None:
    say(f"Checking {path}")
    file = check_file(path, offline)
    if file.ray_service:
        raise PacelineError(f"{path} is a RayService, which KubeRay rolls out. {_UPGRADE}")
    with connected(address):
        cluster = look_over(file)
        if cluster.managed:
            raise PacelineError(_MANAGED)
        print_faults(cluster.faults)
        interrupted = read_journal()
        entries = interrupted.apps if interrupted else {}
        file, back = _with_commits(file, cluster, offline)
        plan = plan_rollout(file, cluster.details, cluster.survey, entries, allow_downtime, back)
        _show(plan)
        schema = _among_the_rest(plan)
        _mention_the_rest(file, cluster)
        if dry_run:
            return say("Dry run: nothing was applied.")
        journal = _measure(plan)
        write_journal(journal, interrupted)
        start_serve(schema, file.demands())
        reason = _roll(plan, journal, cluster)
        close_journal(journal, {change.name for change in plan.changes})
    if reason:
        raise PacelineError(f"rolled back. {reason}")
    return say("Rolled out.")


def _with_commits(
    file: ConfigFile, cluster: LiveCluster, offline: bool
) -> tuple[ConfigFile, dict[str, dict[str, Any] | None]]:
    """Also, by application, the args that would restore the running weights."""
    live = cluster.details["applications"]
    found = [
        resolve_release(app, live.get(app.name), offline, lambda fault: print_faults([fault]))
        for app in file.apps
    ]
    restoring_args = {each.app.name: each.restoring_args for each in found}
    return replace(file, apps=[each.app for each in found]), restoring_args


def _measure(plan: RolloutPlan) -> Journal:
    entries = dict(plan.entries)
    for change in plan.unmeasured:
        say(f"Measuring the running release of {change.name}")
        measured = {"baseline": measure_baseline(change)}
        entries[change.name] = entries[change.name].model_copy(update=measured)
    return Journal(job=this_job(), apps=entries)


def _roll(plan: RolloutPlan, journal: Journal, cluster: LiveCluster) -> str | None:
    """Why it was rolled back, if it was."""
    baselines = {name: entry.baseline for name, entry in journal.apps.items()}
    outer_before = {"target_capacity": cluster.details.get("target_capacity")}
    try:
        if reason := roll_forward(plan.changes, baselines, plan.outer, say):
            complain("warning", f"Restoring the previous config. {reason}")
            roll_back(plan.changes, outer_before, say)
    except KeyboardInterrupt:
        raise PacelineError(
            "interrupted. Serve goes on replacing replicas, unwatched; run the same command "
            "again to judge the release."
        ) from None
    return reason


def _show(plan: RolloutPlan) -> None:
    if plan.shortage:
        problem = "autoscaling cannot reach its maximum on today's nodes."
        complain("warning", f"{problem} {plan.shortage}")
    for planned in plan.apps:
        app, old = planned.app, planned.old
        if planned.resumed:
            say(f"{app.name}: taking up an interrupted rollout")
        lines = list(changes(old, app)) if old else [f"new, serving {app.config.served_name}"]
        lines += [surge_plan.describe() for surge_plan in planned.surge_plans]
        lines += _overruled(planned)
        if planned.unready and not planned.resumed:
            lines.append(f"It is not ready now: {planned.unready}")
        if not planned.restarts and not planned.resumed:
            lines.append(_NOT_READY if planned.unready else "No engine restarts.")
        say("\n  ".join([f"{app.name}:", *lines]))


def _overruled(planned: AppPlan) -> Iterator[str]:
    given = {d["name"]: d for d in planned.app.document.get("deployments") or []}
    for surge_plan in (surge_plan for surge_plan in planned.surge_plans if surge_plan.running):
        name = surge_plan.demand.key.title()
        for key, value in surge_plan.options().items():
            if given.get(name, {}).get(key, value) != value:
                yield f"deployments.{name}.{key}: this rollout uses {value}, to suit the room."


def _among_the_rest(plan: RolloutPlan) -> ServeDeploySchema:
    try:
        return whole_config({change.name: change.new for change in plan.changes}, plan.outer)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise PacelineError(f"it clashes with the cluster's applications: {cause}") from None


def _mention_the_rest(file: ConfigFile, cluster: LiveCluster) -> None:
    named = {app.get("name", "default") for app in file.document["applications"]}
    if others := sorted(cluster.details["applications"].keys() - named):
        say(f"Left as they are: {', '.join(others)}")
    in_force = cluster.details.get("http_options") or {}
    for key, value in (file.document.get("http_options") or {}).items():
        if in_force.get(key, value) != value:
            stays = f"stays {in_force[key]}; Serve reads it only as it starts"
            complain("warning", f"http_options.{key}: {stays}")
