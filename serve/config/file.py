"""Reads a whole Ray Serve config file, more strictly than Ray does."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cluster.placement.capacity import Demand
from cluster.placement.options import actor_options
from drafting.environment import HAPROXY
from drafting.errors import Fault, PacelineError, raise_errors, suggest
from serve.config import Config
from serve.config.key_lines import key_lines
from serve.config.overrides import with_overrides, with_user_config
from serve.config.routing import (
    GATEWAY_PATH,
    clashes,
    gateway_faults,
    read_gateway_args,
    request_router_faults,
)
from serve.config.schema_faults import dotted, mappings
from serve.config.serve_document import MAX_MIB, head_variables, is_ray_llm, read_serve_document
from serve.config.text_file import read_text
from serve.config.totals import total_faults
from serve.config.validation import read_args
from serve.config.yaml_file import Place

IMPORT_PATH = "serve.app:build"


@dataclass(frozen=True)
class App:
    index: int
    name: str
    route_prefix: str
    env_vars: dict[str, str]
    config: Config
    """The args, with what `deployments` set in their place."""
    document: dict[str, Any]

    @classmethod
    def of(cls, index: int, document: dict[str, Any], config: Config) -> "App":
        runtime_env = document.get("runtime_env")
        env_vars = runtime_env.get("env_vars") if isinstance(runtime_env, dict) else None
        env_vars = env_vars if isinstance(env_vars, dict) else {}
        return cls(
            index,
            str(document.get("name", "default")),
            str(document.get("route_prefix") or "/"),
            {str(name): str(value) for name, value in env_vars.items()},
            with_overrides(config, [d for _, d in mappings(document.get("deployments"))]),
            document,
        )

    def demands(self) -> list[Demand]:
        cpus = {
            str(deployment.get("name")).lower(): count
            for _, deployment in mappings(self.document.get("deployments"))
            if isinstance(options := deployment.get("ray_actor_options"), dict)
            and isinstance(count := options.get("num_cpus", 1), int | float)
        }
        demands = self.config.demands()
        return [replace(d, app=self.name, cpus=cpus.get(d.key, d.cpus)) for d in demands]


def live_app(document: dict[str, Any] | None) -> App | None:
    """An application that a cluster runs, if it is Paceline's."""
    if not document or not _names(document, IMPORT_PATH):
        return None
    config = read_args(document.get("args") or {})[0]
    return App.of(0, document, config) if config else None


@dataclass(frozen=True)
class ConfigFile:
    document: dict[str, Any]
    apps: list[App]
    """Paceline's applications, as far as they could be read."""
    faults: list[Fault]
    lines: dict[str, int]
    ray_service: dict[str, Any] | None = None
    """The manifest, if the config is its `serveConfigV2`."""

    def refuse_ray_service(self, command: str) -> None:
        """Its config is made for pods: it listens on every address, with keys from a Secret."""
        if self.ray_service:
            raise PacelineError(
                f"this is a RayService, which KubeRay runs; give `paceline {command}` the config "
                "that it was rendered from, or save its `serveConfigV2` as a file of its own"
            )

    def demands(self) -> list[Demand]:
        return [demand for app in self.apps for demand in app.demands()]

    @property
    def gateways(self) -> list[tuple[int, dict[str, Any]]]:
        listed = mappings(self.document.get("applications"))
        return [(i, app) for i, app in listed if _names(app, GATEWAY_PATH)]

    def public_prefix(self, app: App) -> str:
        """That of a gateway before it, or else its own."""
        for _, document in self.gateways:
            gateway = read_gateway_args(document.get("args"))[0]
            if gateway and app.name in gateway.applications:
                return str(document.get("route_prefix") or "/")
        return app.route_prefix

    def asks_for_haproxy(self, environ: Mapping[str, str]) -> bool:
        """For a Serve that is started from this file, in that environment."""
        if self.ray_service:
            environ = head_variables(self.ray_service)
        match self.document:
            case {"controller_options": {"runtime_env": {"env_vars": dict(given)}}}:
                environ = {**environ, **given}
        return environ.get(HAPROXY) == "1"

    def router_faults(self, haproxy: bool) -> list[Fault]:
        apps = [*((app.index, app.document) for app in self.apps), *self.gateways]
        return [self.locate(f) for app in apps for f in request_router_faults(*app, haproxy)]

    def locate(self, fault: Fault, index: int | None = None) -> Fault:
        """Give a fault its line. With `index`, its key is one under that application's args."""
        path = fault.key if index is None else dotted("applications", index, "args", fault.key)
        while path and path not in self.lines:
            path = path.rpartition(".")[0]
        return replace(fault, line=self.lines.get(path) if fault.key else None)


def read_config_file(path: Path, load_ray: bool = True) -> ConfigFile:
    """Without `load_ray` it is quick, and only what is Paceline's is checked."""
    return parse_config(read_text(path, MAX_MIB), path, load_ray)


def parse_config(text: str, path: Path, load_ray: bool = True) -> ConfigFile:
    source = read_serve_document(text, Place(path))
    document = source.value
    _refuse_foreign(document, path)
    lines, faults = key_lines(source.node, source.place)
    file = ConfigFile(document, [], faults, lines, source.ray_service)
    if load_ray:
        from serve.config.ray_faults import ray_faults

        faults += map(file.locate, ray_faults(document))
    listed = document.get("applications")
    ours = [(i, app) for i, app in mappings(listed) if _names(app, IMPORT_PATH)]
    for index, app in ours:
        config, found = read_args(app.get("args") or {})
        faults += (file.locate(fault, index) for fault in found)
        faults += map(file.locate, _deployment_faults(app, index, config))
        if config:
            file.apps.append(App.of(index, app, config))
    faults += map(file.locate, total_faults([(a.index, a.document, a.config) for a in file.apps]))
    faults += map(file.locate, clashes(mappings(listed)))
    documents = {str(app.get("name", "default")): app for _, app in ours}
    for index, app in file.gateways:
        gateway, found = read_gateway_args(app.get("args") or {})
        if gateway:
            found += gateway_faults(gateway, documents, {a.name: a.config for a in file.apps})
        faults += (file.locate(fault, index) for fault in found)
    if not ours:
        missing = Fault("applications", f"none has `import_path: {IMPORT_PATH}`; add it")
        faults.append(file.locate(missing))
    return file


def read_sound_config(path: Path, load_ray: bool = True) -> ConfigFile:
    """One that has no faults, as far as the file alone shows."""
    file = read_config_file(path, load_ray)
    raise_errors(file.faults)
    return file


def _names(application: Mapping[str, Any], builder: str) -> bool:
    return application.get("import_path") in (builder, builder.replace(":", "."))


def _refuse_foreign(document: Any, path: Path) -> None:
    """With one message, where each key would otherwise get a fault of its own."""
    convert = f"`paceline init NEW.yaml --from-vllm {shlex.quote(str(path))}` converts it"
    if not isinstance(document, dict):
        cure = convert if "vllm" in str(document) else "`paceline init` writes one"
        raise PacelineError(f"{path} is not a Serve config; {cure}")
    listed = [app for _, app in mappings(document.get("applications"))]
    if any(_names(app, IMPORT_PATH) for app in listed):
        return
    if "model_loading_config" in document or any(map(is_ray_llm, [{"args": document}, *listed])):
        raise PacelineError(
            f"{path} is a config for ray.serve.llm, whose `llm_configs` each become a `target` "
            f"here; {convert}"
        )


def _deployment_faults(app: dict[str, Any], index: int, config: Config | None) -> Iterator[Fault]:
    names = ["Target"] if config and not config.drafter_spec() else ["Target", "Drafter"]
    for number, deployment in mappings(app.get("deployments")):
        if (name := deployment.get("name")) not in (*names, None):
            where = dotted("applications", index, "deployments", number, "name")
            yield Fault(where, f"is {name!r}; {suggest(name, names)}")
        path = dotted("applications", index, "deployments", number)
        if name == "Target" and config:
            for fault in with_user_config(config, deployment.get("user_config"))[1]:
                yield replace(fault, key=dotted(path, "user_config", fault.key))
        elif name == "Drafter" and deployment.get("user_config") is not None:
            yield Fault(f"{path}.user_config", "Paceline reads its settings from args; remove it")
        if type(count := deployment.get("num_replicas")) is int and count < 0:
            yield Fault(f"{path}.num_replicas", f"is {count}; use 1 or more")
        given = deployment.get("ray_actor_options")
        if config and name in names and isinstance(given, dict):
            needed = actor_options(config.demands()[names.index(name)])
            lost = {k: v for k, v in needed.items() if k != "num_cpus" and given.get(k) != v}
            if lost:
                yield Fault(
                    f"{path}.ray_actor_options",
                    f"Ray replaces Paceline's own with these, which loses the GPUs; add {lost}",
                )
