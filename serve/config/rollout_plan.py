"""What rolling out a config file would do to a cluster. Asks the cluster nothing, and prints
nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cluster.live.inventory import Survey, deployed_configs
from cluster.placement.capacity import Demand, NoRoomError, lay_out
from cluster.ray_internals import release_of, same_release
from cluster.rollout.change import Change, Document
from cluster.rollout.decide import refuse_downtime, restarts_engines, still_under_way
from cluster.rollout.journal import Entry
from cluster.rollout.progress import progress_of
from cluster.rollout.surge import SurgePlan, plan_surges
from cluster.rollout.verdict import Standard
from drafting.errors import PacelineError
from drafting.fleet.windows import Evidence
from serve.config import RolloutConfig
from serve.config.deployed import SURGE_KEYS, as_deployed
from serve.config.file import App, ConfigFile, live_app


@dataclass(frozen=True)
class AppPlan:
    """For one of Paceline's applications."""

    app: App
    old: App | None
    """What it would go back to, if that is Paceline's too."""
    surge_plans: list[SurgePlan]
    restarts: bool
    resumed: bool
    """From an interrupted rollout."""
    unready: str | None = None
    """How its replicas stand, if it is deployed and they are not all ready."""


@dataclass(frozen=True)
class RolloutPlan:
    changes: list[Change]
    """For every application in the file."""
    apps: list[AppPlan]
    outer: Document
    """The file's keys around its applications."""
    entries: dict[str, Entry]
    """For the journal."""
    unmeasured: list[Change]
    """Those whose entries still need the running release's baseline."""
    shortage: NoRoomError | None
    """Why autoscaling could not reach its maximum."""


def plan_rollout(
    file: ConfigFile,
    details: dict[str, Any],
    survey: Survey,
    interrupted: Mapping[str, Entry],
    allow_downtime: bool,
    restoring_args: Mapping[str, dict[str, Any] | None] | None = None,
) -> RolloutPlan:
    """`details` are Serve's. Raises if the rollout would not fit, or could not be undone."""
    live = deployed_configs(details)
    ours = {app.name: as_deployed(app, live_app(live.get(app.name))) for app in file.apps}
    new = {str(d.get("name", "default")): d for d in file.document["applications"]} | ours
    running = [name for name, app in details["applications"].items() if app["status"] == "RUNNING"]
    resumed = still_under_way(interrupted, _releases(live), running, _releases(ours))
    previous = {n: resumed[n].previous if n in resumed else live.get(n) for n in new}
    restoring = dict(restoring_args or {}) | {n: e.restoring_args for n, e in resumed.items()}

    starting = [_as_it_starts(demand, details) for demand in file.demands()]
    lay_out(starting, survey.nodes)
    replaced = [d for d in starting if _restarts(d, live.get(d.app), ours[d.app])]
    staying = {d.name for d in starting if d not in replaced}
    going = [s for s in survey.running if s[0].demand.name not in staying]
    surge_plans = plan_surges(survey.floor.copy(), replaced, going)
    if not allow_downtime:
        refuse_downtime(surge_plans)
    for name in new:
        if name in details["applications"] and name not in live:
            raise PacelineError(
                f"{name} is being deleted, or was started from Python, so there is no config to "
                "go back to; delete it first, or choose another name"
            )

    apps = {
        app.name: AppPlan(
            app,
            old=_as_it_runs(previous[app.name], restoring.get(app.name)),
            surge_plans=[plan for plan in surge_plans if plan.demand.app == app.name],
            restarts=any(demand.app == app.name for demand in replaced),
            resumed=app.name in resumed,
            unready=_unready(details["applications"].get(app.name)),
        )
        for app in file.apps
    }
    changes = [_change(n, new[n], previous[n], live.get(n, {}), apps.get(n)) for n in new]
    changes = [replace(change, restoring_args=restoring.get(change.name)) for change in changes]
    entries = resumed | {change.name: _entry(change, resumed) for change in changes}
    unmeasured = [
        change
        for change in changes
        if change.judged and apps[change.name].old and entries[change.name].baseline == Evidence()
    ]
    outer = {key: value for key, value in file.document.items() if key != "applications"}
    shortage = _shortage(file.demands(), survey)
    return RolloutPlan(changes, list(apps.values()), outer, entries, unmeasured, shortage)


def _releases(documents: Mapping[str, Document]) -> dict[str, str]:
    return {name: release_of(document) for name, document in documents.items()}


def _restarts(demand: Demand, live: Document | None, new: Document) -> bool:
    return restarts_engines(live, new, same_release(live, new), demand.key.title())


def _as_it_runs(document: Document | None, args: dict[str, Any] | None) -> App | None:
    return live_app(document | {"args": args} if document and args else document)


def _unready(app: dict[str, Any] | None) -> str | None:
    if not app or (progress := progress_of(app, {})).settled:
        return None
    return progress.failure or progress.describe()


def _as_it_starts(demand: Demand, details: dict[str, Any]) -> Demand:
    """Under autoscaling, a release takes over its predecessor's count."""
    deployments = details["applications"].get(demand.app, {}).get("deployments", {})
    count = deployments.get(demand.key.title(), {}).get("target_num_replicas", 0)
    return replace(demand, replicas=min(max(count, demand.least), demand.replicas))


def _shortage(demands: Sequence[Demand], survey: Survey) -> NoRoomError | None:
    try:
        lay_out(demands, survey.nodes)
    except NoRoomError as error:
        return error
    return None


def _change(
    name: str, new: Document, previous: Document | None, live: Document, plan: AppPlan | None
) -> Change:
    settings = plan.app.config.rollout if plan else RolloutConfig()
    standard = Standard(**settings.model_dump(exclude={"drain_s"}))
    change = Change(name, new, previous, standard, settings.drain_s)
    if not plan:
        return change
    planned = {t.demand.key.title(): t.options() for t in plan.surge_plans if t.running}
    options = _options_in_force(live, new) | planned
    options = {name: own for name, own in options.items() if own}
    # Ray refuses options for a deployment that a config does not have.
    in_both = [demand.key.title() for demand in (plan.old.demands() if plan.old else ())]
    return replace(
        change,
        judged=plan.restarts or plan.resumed,
        drafts=_must_draft(plan.app, standard),
        drafted_before=bool(plan.old and _must_draft(plan.old, standard)),
        shares_autotuner=same_release(previous, new),
        shares_cores=plan.app.config.accelerator.is_cpu,
        way_forward=options,
        way_back={key: options[key] for key in in_both if key in options},
    )


def _must_draft(app: App, standard: Standard) -> bool:
    """`lookup` has no drafter, and `ngram` rightly gives nothing unless a text repeats."""
    method = app.config.drafter.method if app.config.drafter else "lookup"
    return standard.min_acceptance > 0 if method == "ngram" else method != "lookup"


def _options_in_force(live: Document, new: Document) -> dict[str, dict[str, float]]:
    """Those that an earlier rollout has set, and the new config does not."""
    given = {deployment["name"]: deployment for deployment in new["deployments"]}
    return {
        d["name"]: {k: d[k] for k in SURGE_KEYS if k in d and k not in given[d["name"]]}
        for d in live.get("deployments") or []
        if d["name"] in given
    }


def _entry(change: Change, resumed: Mapping[str, Entry]) -> Entry:
    baseline = resumed[change.name].baseline if change.name in resumed else Evidence()
    return Entry(
        previous=change.previous,
        release=release_of(change.new),
        baseline=baseline,
        restoring_args=change.restoring_args,
    )
