"""Which commits a rollout deploys, and which it would go back to."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from cluster.ray_internals import AUTOTUNER
from drafting.errors import Fault, PacelineError
from drafting.spec import is_commit
from serve.config import Config
from serve.config.deployed import engine_args
from serve.config.file import App, live_app
from serve.config.revisions import Warn, revisions_of, with_commits


@dataclass(frozen=True)
class Resolved:
    app: App
    restoring_args: dict[str, Any] | None = None
    """For the way back, where the running release's own args name a branch that has moved."""


def resolve_release(app: App, live: dict[str, Any] | None, offline: bool, warn: Warn) -> Resolved:
    """`live` is Serve's details of the application of that name."""
    faults: list[Fault] = []
    new = replace(app, config=with_commits(app.config, app.env_vars, offline, faults.append))
    old = live_app((live or {}).get("deployed_app_config"))
    for fault in faults:
        if old:
            _refuse_to_lose(fault, old.config, app.config)
        warn(fault)
    if not live or not old:
        return Resolved(new)
    built = _as_built(live) or old.config
    loaded = _commits(built)
    today = _commits(with_commits(old.config, old.env_vars, offline, lambda _: None))
    if any(today.get(key, commit) != commit for key, commit in loaded.items()):
        return Resolved(new, built.model_dump(mode="json", exclude_defaults=True))
    # Merely writing down the commits of what runs is no reason to restart it.
    same = engine_args(old.config) == engine_args(app.config)
    return Resolved(app if same and _environment(old) == _environment(app) else new)


def _commits(config: Config) -> dict[str, str]:
    return {key: value for key, value in revisions_of(config).items() if is_commit(value)}


def _refuse_to_lose(fault: Fault, old: Config, new: Config) -> None:
    """Or a hub that is down would restart a release, to run it on whatever each node has."""
    commit, section = revisions_of(old).get(fault.key), fault.key.partition(".")[0]
    models = {getattr(getattr(config, section), "model", None) for config in (old, new)}
    if is_commit(commit) and len(models) == 1:
        raise PacelineError(f"{fault}. The running release has {commit}.")


def _as_built(live: dict[str, Any]) -> Config | None:
    """The config that `serve.app.build` resolved, and gave to the Autotuner."""
    options = live["deployments"].get("Target", {}).get("deployment_config") or {}
    for actor in options.get("deployment_actors") or ():
        if actor.get("name") == AUTOTUNER and actor.get("init_args"):
            try:
                return Config.model_validate_json(actor["init_args"][0])
            except ValidationError:
                return None
    return None


def _environment(app: App) -> Any:
    return app.document.get("runtime_env") or {}
