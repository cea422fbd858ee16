"""`paceline rollout`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cluster.live.connection import connected
from cluster.live.controller import start_serve
from cluster.live.inventory import deployed_configs
from cluster.placement.capacity import Demand, NoRoomError, lay_out
from cluster.ray_internals import release_of
from cluster.rollout.apply import (
    Change,
    measure_baseline,
    roll_back,
    roll_forward,
    whole_config,
)
from cluster.rollout.journal import (
    Entry,
    Journal,
    close_journal,
    read_journal,
    this_job,
    write_journal,
)
from cluster.rollout.surge import Turnover, plan_turnover
from cluster.rollout.verdict import Standard
from drafting.errors import PacelineError
from drafting.fleet.windows import Evidence
from serve.cli.check import check_file
from serve.cli.shared.live_cluster import LiveCluster, look_over
from serve.cli.shared.output import complain, print_faults, say
from serve.config import RolloutConfig
from serve.config.deployed import as_deployed, changes
from serve.config.file import App, ConfigFile, live_app

_MANAGED = (
    "a RayService manages this cluster, and would undo a rollout. Upgrade it with `paceline render "
    "CONFIG --image IMAGE | kubectl apply -f -`, and roll back by applying the previous manifest. "
    "See docs/cluster.md."
)
_PLACEMENT_KEYS = ("ray_actor_options", "placement_group_bundles", "max_replicas_per_node")
_TURNOVER_KEYS = ("max_surge_percent", "rolling_update_percentage")


def rollout(path: Path, address: str, dry_run: bool, allow_downtime: bool, offline: bool) -> None:
    say(f"Checking {path}")
    file = check_file(path, offline)
    outer = {key: value for key, value in file.document.items() if key != "applications"}
    with connected(address):
        cluster = look_over(file)
        if cluster.managed:
            raise PacelineError(_MANAGED)
        print_faults(cluster.faults)
        interrupted = read_journal()
        entries = _still_under_way(interrupted, file, cluster)
        planned = _changes(file, cluster, entries, allow_downtime)
        try:
            schema = whole_config({change.name: change.new for change in planned}, outer)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise PacelineError(f"it clashes with the cluster's applications: {cause}") from None
        _mention_the_rest(file, cluster)
        if dry_run:
            return say("Dry run: nothing was applied.")
        for change in planned:
            entries[change.name] = _entry(change, entries.get(change.name))
        write_journal(journal := Journal(job=this_job(), apps=entries), interrupted)
        start_serve(schema, file.demands())
        try:
            baselines = {name: entry.baseline for name, entry in entries.items()}
            if reason := roll_forward(planned, baselines, outer, say):
                complain("warning", f"Restoring the previous config. {reason}")
                roll_back(planned, {"target_capacity": cluster.details.get("target_capacity")}, say)
        except KeyboardInterrupt:
            raise PacelineError(
                "interrupted. Serve goes on replacing replicas, unwatched; run the same command "
                "again to judge the release."
            ) from None
        close_journal(journal, {change.name for change in planned})
    if reason:
        raise PacelineError(f"rolled back. {reason}")
    return say("Rolled out.")


def _still_under_way(
    journal: Journal | None, file: ConfigFile, cluster: LiveCluster
) -> dict[str, Entry]:
    """An entry no longer counts once something else is deployed. Nor does it if its release has
    come up by itself, and is now the one to go back to."""
    live = {name: release_of(app) for name, app in deployed_configs(cluster.details).items()}
    wanted = {a.name: release_of(as_deployed(a, cluster.apps.get(a.name))) for a in file.apps}

    def counts(name: str, entry: Entry) -> bool:
        if live.get(name) != entry.release:
            return False
        again = bool(entry.previous) and wanted.get(name, entry.release) == entry.release
        return again or cluster.details["applications"][name]["status"] != "RUNNING"

    return {name: e for name, e in (journal.apps if journal else {}).items() if counts(name, e)}


def _entry(change: Change, earlier: Entry | None) -> Entry:
    entry = Entry(previous=change.previous, release=release_of(change.new))
    if earlier and earlier.baseline != Evidence():
        entry.baseline = earlier.baseline
    elif change.judged and live_app(change.previous):
        say(f"Measuring the running release of {change.name}")
        entry.baseline = measure_baseline(change)
    return entry


def _changes(
    file: ConfigFile, cluster: LiveCluster, entries: dict[str, Entry], allow_downtime: bool
) -> list[Change]:
    configs, ours = deployed_configs(cluster.details), {app.index: app for app in file.apps}
    documents = {app.name: as_deployed(app, cluster.apps.get(app.name)) for app in file.apps}
    restarting = [app for app in file.apps if _restarts(configs.get(app.name), documents[app.name])]
    turnovers = _turnovers(file.apps, restarting, cluster, allow_downtime)
    planned = []
    for index, document in enumerate(file.document["applications"]):
        name, app = str(document.get("name", "default")), ours.get(index)
        if name in cluster.details["applications"] and name not in configs:
            raise PacelineError(
                f"{name} is being deleted, or was started from Python, so there is no config to "
                "go back to; delete it first, or choose another name"
            )
        previous = entries[name].previous if name in entries else configs.get(name)
        settings = app.config.rollout if app else RolloutConfig()
        standard = Standard(**settings.model_dump(exclude={"drain_s"}))
        change = Change(name, documents.get(name, document), previous, standard, settings.drain_s)
        if app:
            own = [turnover for turnover in turnovers if turnover.demand.app == name]
            old = live_app(previous)
            _show(app, old, own, app in restarting, name in entries)
            options = {t.demand.key.title(): t.options() for t in own if t.running}
            options = options if app in restarting else _options_in_force(configs[name])
            # Ray refuses options for a deployment that a config does not have.
            in_both = [demand.key.title() for demand in (old.demands() if old else ())]
            change = replace(
                change,
                judged=app in restarting or name in entries,
                shares_cores=app.config.accelerator.is_cpu,
                turnover=options,
                way_back={key: options[key] for key in in_both if key in options},
            )
        planned.append(change)
    return planned


def _restarts(live: dict[str, Any] | None, new: dict[str, Any]) -> bool:
    def placement(document: dict[str, Any]) -> dict[tuple[str, str], Any]:
        deployments = document.get("deployments") or []
        return {(d["name"], k): d[k] for d in deployments for k in _PLACEMENT_KEYS if d.get(k)}

    return not live or release_of(live) != release_of(new) or placement(live) != placement(new)


def _options_in_force(live: dict[str, Any]) -> dict[str, dict[str, float]]:
    deployments = live.get("deployments") or []
    return {d["name"]: {k: d[k] for k in _TURNOVER_KEYS if k in d} for d in deployments}


def _turnovers(
    apps: Sequence[App], restarting: Sequence[App], cluster: LiveCluster, allow_downtime: bool
) -> list[Turnover]:
    demands = [demand for app in apps for demand in app.demands()]
    lay_out([_as_it_starts(demand, cluster) for demand in demands], cluster.survey.nodes)
    try:
        lay_out(demands, cluster.survey.nodes)
    except NoRoomError as error:
        complain("warning", f"autoscaling cannot reach its maximum on today's nodes. {error}")
    replaced = [_as_it_starts(demand, cluster) for app in restarting for demand in app.demands()]
    turnovers = plan_turnover(cluster.survey.floor, replaced, cluster.survey.running)
    for turnover in turnovers:
        if turnover.takes_all_down and not allow_downtime:
            raise PacelineError(
                f"{turnover.demand.app}: there is no room to start a new replica first, so a lone "
                "replica would go down, and no request would be served meanwhile. Add a node, or "
                "pass --allow-downtime."
            )
    return turnovers


def _as_it_starts(demand: Demand, cluster: LiveCluster) -> Demand:
    """Under autoscaling, a release takes over its predecessor's count."""
    deployments = cluster.details["applications"].get(demand.app, {}).get("deployments", {})
    count = deployments.get(demand.key.title(), {}).get("target_num_replicas", 0)
    return replace(demand, replicas=min(max(count, demand.least), demand.replicas))


def _show(
    app: App, old: App | None, turnovers: Sequence[Turnover], restarts: bool, resumed: bool
) -> None:
    if resumed:
        say(f"{app.name}: taking up an interrupted rollout")
    lines = list(changes(old, app)) if old else [f"new, serving {app.config.served_name}"]
    lines += [turnover.describe() for turnover in turnovers]
    if not restarts and not resumed:
        lines.append("No engine restarts.")
    say("\n  ".join([f"{app.name}:", *lines]))


def _mention_the_rest(file: ConfigFile, cluster: LiveCluster) -> None:
    named = {app.get("name", "default") for app in file.document["applications"]}
    if others := sorted(cluster.details["applications"].keys() - named):
        say(f"Left as they are: {', '.join(others)}")
    in_force = cluster.details.get("http_options") or {}
    for key, value in (file.document.get("http_options") or {}).items():
        if in_force.get(key, value) != value:
            stays = f"stays {in_force[key]}; Serve reads it only as it starts"
            complain("warning", f"http_options.{key}: {stays}")
