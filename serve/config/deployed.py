"""An application as it is rolled out or rendered: only what needs a restart is in args."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from cluster.autoscaling import scale_options
from drafting.errors import Fault
from serve.config import Config
from serve.config.file import App, live_app
from serve.config.validation import read_args

_MOVABLE: Any = {"autotune": True, "rollout": True, "target": {"replicas"}, "drafter": {"replicas"}}
SURGE_KEYS = ("max_surge_percent", "rolling_update_percentage")


def engine_args(config: Config) -> dict[str, Any]:
    """The args that engines are made of."""
    args = config.model_dump(mode="json", exclude_defaults=True, exclude=_MOVABLE)
    return {key: value for key, value in args.items() if value or key == "tracing"}


def _args(new: Config, live: App | None) -> Any:
    args = engine_args(new)
    if not live or engine_args(live.config) != args:
        return args
    if not new.accelerator.is_cpu and set(new.lengths) - set(_captured(live)):
        return args | {"autotune": {"lengths": list(new.lengths)}}  # graphs are captured at start
    return live.document.get("args")


def _captured(live: App) -> tuple[int, ...]:
    """The K values for which running engines have graphs."""
    started = read_args(live.document.get("args"))[0] or live.config
    return (*started.lengths, *live.config.lengths)


def as_deployed(app: App, live: App | None = None) -> dict[str, Any]:
    """If `live` runs the same engines, its args are kept to the letter, and none restarts."""
    document, config = copy.deepcopy(app.document), app.config
    given = {deployment["name"]: deployment for deployment in document.get("deployments") or []}
    deployments = []
    for demand in config.demands():
        deployment = given.pop(name := demand.key.title(), {"name": name})
        if not deployment.keys() & {"num_replicas", "autoscaling_config"}:
            deployment |= scale_options(demand, config.engine_spec().max_num_seqs)
            if "num_replicas" in deployment and live and _scales_in_args(live):
                deployment["autoscaling_config"] = None
        deployments.append(deployment)
    deployments[0] |= {
        "user_config": {"autotune": config.autotune.model_dump(exclude_none=True)},
        "graceful_shutdown_timeout_s": config.rollout.drain_s,
    }
    deployments += given.values()
    return document | {"name": app.name, "args": _args(config, live), "deployments": deployments}


def _scales_in_args(live: App) -> bool:
    started = read_args(live.document.get("args"))[0]
    return bool(started and any(demand.min_replicas for demand in started.demands()))


def unrouted_faults(apps: Iterable[App], details: dict[str, Any]) -> Iterator[Fault]:
    """Behind HAProxy. Serve adds a deployment, such as the Router, only with a new release."""
    for app in apps:
        running = details["applications"].get(app.name, {})
        live = live_app(running.get("deployed_app_config"))
        if not live or "Router" in running["deployments"] or not app.config.has_several_targets:
            continue
        if as_deployed(app, live)["args"] == live.document.get("args"):
            finding = "it started with one replica, so HAProxy will route it by load alone"
            cure = "the next change to its engines' args brings routing by cache"
            yield Fault(app.name, f"{finding}; {cure}", "warning")


def changes(old: App | None, new: App) -> Iterator[str]:
    """One line for each setting that differs. Variables' values may be secrets, so are left out."""
    before, after = _settings(old) if old else {}, _settings(new)
    for key in sorted(before.keys() | after.keys()):
        was, now = before.get(key, "unset"), after.get(key, "unset")
        if key.endswith(SURGE_KEYS) and key not in after:
            continue  # an earlier rollout has set it, as this one will
        if was != now:
            yield f"{key} changes" if "runtime_env." in key else f"{key}: {was} -> {now}"


def _settings(app: App) -> dict[str, Any]:
    outer = {k: v for k, v in app.document.items() if k not in ("name", "args", "deployments")}
    # The rest of `rollout` is for the command, and the cluster does not keep it.
    drain = {"rollout": {"drain_s": app.config.rollout.drain_s}}
    settings = app.config.model_dump(exclude_none=True) | drain | outer
    deployments = {d["name"]: _own_options(d) for d in as_deployed(app)["deployments"]}
    return dict(
        _flat(settings | {"route_prefix": app.route_prefix, "deployments": deployments}, "")
    )


def _own_options(deployment: dict[str, Any]) -> dict[str, Any]:
    """Without those that stand for a key of the args, and are listed under that."""
    options = {key: value for key, value in deployment.items() if value is not None}
    name = options.pop("name")
    if name == "Target":
        del options["user_config"], options["graceful_shutdown_timeout_s"]
    if name in ("Target", "Drafter"):
        scaling = options.get("autoscaling_config") or {}
        if type(options.get("num_replicas")) is int:
            del options["num_replicas"]
        elif "max_replicas" in scaling:
            rest = {k: v for k, v in scaling.items() if k not in ("min_replicas", "max_replicas")}
            options["autoscaling_config"] = rest
    if options.get("ray_actor_options") == {}:  # it replaces Paceline's own
        options["ray_actor_options"] = "{}"
    return options


def _flat(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and not path.endswith(".replicas"):
        for key, item in value.items():
            yield from _flat(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value
