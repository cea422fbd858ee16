"""Reads a whole Ray Serve config file, more strictly than Ray does."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from ray.runtime_env import RuntimeEnv
from ray.serve.schema import ServeDeploySchema

from cluster.placement import Demand, actor_options
from drafting.faults import Fault, PacelineError, suggest
from serve.args import fold_key, read_args
from serve.config import Config
from serve.schema_faults import dotted, unknown_keys, value_faults
from serve.text_file import read_text

IMPORT_PATH = "serve.app:build"
_MAX_MIB = 1
_MAX_NODES = 50_000  # YAML's aliases can make a small file enormous


@dataclass(frozen=True)
class App:
    index: int
    name: str
    route_prefix: str
    env_vars: dict[str, str]
    config: Config
    replicas: dict[str, int]
    """By deployment, what `num_replicas` sets instead of the args."""

    def demands(self) -> list[Demand]:
        demands = self.config.demands()
        return [replace(d, replicas=self.replicas.get(d.key.title(), d.replicas)) for d in demands]


@dataclass(frozen=True)
class ConfigFile:
    document: dict[str, Any]
    apps: list[App]
    """Paceline's applications, as far as they could be read."""
    faults: list[Fault]
    lines: dict[str, int]

    def locate(self, fault: Fault, index: int | None = None) -> Fault:
        """Give a fault its line. With `index`, its key is one under that application's args."""
        path = fault.key if index is None else dotted("applications", index, "args", fault.key)
        while path and path not in self.lines:
            path = path.rpartition(".")[0]
        return replace(fault, line=self.lines.get(path) if fault.key else None)


def read_config_file(path: Path) -> ConfigFile:
    text = read_text(path, _MAX_MIB)
    lines: dict[str, int] = {}
    try:
        faults = list(_index(yaml.compose(text, yaml.SafeLoader), "", lines))
        document = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cure = "check the indentation (spaces, not tabs) and the quotes"
        raise PacelineError(f"{path}{line}: {error.problem}; {cure}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise PacelineError(f"{path} is not usable YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(document, dict):
        raise PacelineError(f"{path} is not a Serve config; `paceline init` writes one")

    file = ConfigFile(document, [], faults, lines)
    faults += map(file.locate, _ray_faults(document))
    listed = document.get("applications")
    ours = [(i, app) for i, app in _mappings(listed) if _is_ours(app.get("import_path"))]
    for index, app in ours:
        config, found = read_args(app.get("args") or {})
        faults += (file.locate(fault, index) for fault in found)
        faults += map(file.locate, _deployment_faults(app, index, config))
        runtime_env = app.get("runtime_env")
        env_vars = runtime_env.get("env_vars") if isinstance(runtime_env, dict) else None
        if config:
            name, prefix = str(app.get("name", "default")), str(app.get("route_prefix") or "/")
            env_vars = env_vars if isinstance(env_vars, dict) else {}
            env_vars = {str(name): str(value) for name, value in env_vars.items()}
            counts = {
                str(d.get("name")): d.get("num_replicas")
                for _, d in _mappings(app.get("deployments"))
            }
            replicas = {name: count for name, count in counts.items() if type(count) is int}
            file.apps.append(App(index, name, prefix, env_vars, config, replicas))
    if not ours:
        missing = Fault("applications", f"none has `import_path: {IMPORT_PATH}`; add it")
        faults.append(file.locate(missing))
    return file


def _is_ours(import_path: object) -> bool:
    return import_path in (IMPORT_PATH, IMPORT_PATH.replace(":", "."))


def _mappings(items: Any) -> list[tuple[int, dict[str, Any]]]:
    listed = items if isinstance(items, list) else []
    return [(index, item) for index, item in enumerate(listed) if isinstance(item, dict)]


def _index(node: yaml.Node | None, path: str, lines: dict[str, int]) -> Iterator[Fault]:
    """Note each key's line, and find repeated keys, of which YAML would silently keep the last."""
    if len(lines) > _MAX_NODES:
        raise ValueError(f"it expands to more than {_MAX_NODES} values")
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            lines[dotted(path, index)] = item.start_mark.line + 1
            yield from _index(item, dotted(path, index), lines)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            name = str(key.value)
            child = dotted(path, fold_key(name) if "args" in path.split(".") else name)
            if name in seen:
                yield Fault(child, "is given twice; keep one", line=key.start_mark.line + 1)
            seen.add(name)
            lines[child] = key.start_mark.line + 1
            yield from _index(value, child, lines)


def _ray_faults(document: dict[str, Any]) -> Iterator[Fault]:
    yield from unknown_keys(ServeDeploySchema, document)
    try:
        ServeDeploySchema.model_validate(document)
    except ValidationError as error:
        yield from value_faults(error)
    except (TypeError, AttributeError, KeyError) as error:  # Ray's validators assume the shapes
        yield Fault("applications", f"Ray cannot read it ({error}); compare with `paceline init`")
    for index, app in _mappings(document.get("applications")):
        path = dotted("applications", index)
        yield from _runtime_env_faults(app, path)
        for number, deployment in _mappings(app.get("deployments")):
            where = dotted(path, "deployments", number, "ray_actor_options")
            yield from _runtime_env_faults(deployment.get("ray_actor_options"), where)


def _runtime_env_faults(owner: Any, path: str) -> Iterator[Fault]:
    runtime_env = owner.get("runtime_env") if isinstance(owner, dict) else None
    if not isinstance(runtime_env, dict):
        return
    for key in runtime_env.keys() - RuntimeEnv.known_fields:
        cure = suggest(key, sorted(RuntimeEnv.known_fields))
        yield Fault(dotted(path, "runtime_env", key), f"unknown key; {cure}")
    env_vars = runtime_env.get("env_vars")
    for name, value in env_vars.items() if isinstance(env_vars, dict) else ():
        if not isinstance(value, str):
            where = dotted(path, "runtime_env", "env_vars", name)
            yield Fault(where, f"is {value!r:.60}; Ray takes only text, so put it in quotes")


def _deployment_faults(app: dict[str, Any], index: int, config: Config | None) -> Iterator[Fault]:
    names = ["Target"] if config and not config.drafter_spec() else ["Target", "Drafter"]
    for number, deployment in _mappings(app.get("deployments")):
        if (name := deployment.get("name")) not in (*names, None):
            where = dotted("applications", index, "deployments", number, "name")
            yield Fault(where, f"is {name!r}; {suggest(name, names)}")
        path = dotted("applications", index, "deployments", number)
        if deployment.get("user_config") is not None:
            yield Fault(f"{path}.user_config", "Paceline reads its settings from args; remove it")
        given = deployment.get("ray_actor_options")
        if config and name in names and isinstance(given, dict):
            needed = actor_options(config.demands()[names.index(name)])
            lost = {k: v for k, v in needed.items() if k != "num_cpus" and given.get(k) != v}
            if lost:
                yield Fault(
                    f"{path}.ray_actor_options",
                    f"Ray replaces Paceline's own with these, which loses the GPUs; add {lost}",
                )
