"""`paceline render`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from cluster.kuberay import SERVE_PORT, Group, Service, manifests
from cluster.placement.capacity import Demand, Node, nodes_needed
from cluster.rollout.surge import SurgePlan, next_rollout
from drafting.errors import PacelineError
from serve.cli.shared.output import complain
from serve.config.deployed import as_deployed
from serve.config.file import ConfigFile, read_sound_config
from serve.config.schema_faults import mappings

_SERVICE_NAME = r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?"  # KubeRay adds suffixes, up to 63 characters
_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_SECRET = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?|HEADERS)(_ID)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Choices:
    image: str
    name: str | None
    namespace: str | None
    gpus_per_node: int
    spare_nodes: int
    cache_claim: str | None
    in_place: bool


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def render(path: Path, choices: Choices) -> str:
    file = read_sound_config(path)
    from_app = re.sub(r"[^a-z0-9]+", "-", file.apps[0].name.lower())[:38].strip("-")
    name = choices.name or (
        from_app if from_app[:1].isalpha() else f"paceline-{from_app}".strip("-")
    )
    _require("--name", name, _SERVICE_NAME, "at most 47 of a-z, 0-9 and -, a letter first")
    _require("--namespace", choices.namespace, _LABEL, "at most 63 of a-z, 0-9 and -")
    _require("--cache-claim", choices.cache_claim, rf"{_LABEL}(\.{_LABEL})*", "a claim's name")
    _require("--image", choices.image, r"[\w][\w./:@-]*", "such as registry.example/paceline:1")
    demands = file.demands()
    groups = list(_groups(demands, choices))
    nodes = [Node("", g.accelerator.ray_type, g.gpus) for g in groups for _ in range(g.most)]
    document = _serve_config(file, next_rollout(demands, nodes))
    secrets = {"PACELINE_API_KEY": False, "PACELINE_ADMIN_KEY": True, "HF_TOKEN": True}
    for variable in _take_secrets(document):
        complain("warning", f"{variable} is left out; put it in the Secret named {name}")
        secrets[variable] = False
    service = Service(
        name,
        choices.namespace,
        choices.image,
        yaml.dump(document, Dumper=_Dumper, sort_keys=False),
        groups,
        max(app.config.rollout.drain_s for app in file.apps),
        secrets,
        choices.cache_claim,
        choices.in_place,
    )
    return yaml.dump_all(manifests(service), Dumper=_Dumper, sort_keys=False, width=100)


def _require(option: str, value: str | None, pattern: str, cure: str) -> None:
    if value is not None and not re.fullmatch(pattern, value, re.ASCII):
        raise PacelineError(f"{option} is {value!r}; use {cure}")


def _serve_config(file: ConfigFile, surge_plans: Sequence[SurgePlan]) -> dict[str, Any]:
    applications = list(file.document["applications"])
    for app in file.apps:
        applications[app.index] = document = as_deployed(app)
        for deployment, demand in zip(document["deployments"], app.demands(), strict=True):
            surge_plan = next(plan for plan in surge_plans if plan.demand == demand)
            for option, value in surge_plan.options().items():
                deployment.setdefault(option, value)
            if surge_plan.takes_all_down:
                complain(
                    "warning",
                    f"{app.name} has a lone replica, which goes down when only its args change; "
                    f"pass --spare-nodes {demand.stages}, or see docs/cluster.md",
                )
    http = (file.document.get("http_options") or {}) | {"host": "0.0.0.0", "port": SERVE_PORT}
    return file.document | {
        "proxy_location": "EveryNode",
        "http_options": http,
        "applications": applications,
    }


def _take_secrets(document: dict[str, Any]) -> Iterator[str]:
    for _, app in mappings(document["applications"]):
        actors = (d.get("ray_actor_options") or {} for _, d in mappings(app.get("deployments")))
        for owner in (app, *actors):
            variables = (owner.get("runtime_env") or {}).get("env_vars") or {}
            for name in [name for name in variables if _SECRET.search(str(name))]:
                del variables[name]
                yield name


def _groups(demands: Sequence[Demand], choices: Choices) -> Iterator[Group]:
    least = [replace(demand, replicas=demand.least) for demand in demands]
    for ray_type, kind in {d.accelerator.ray_type: d.accelerator for d in demands}.items():
        gpus = choices.gpus_per_node if ray_type else 0
        sizes = (
            nodes_needed(some, ray_type, gpus)
            if ray_type
            else sum(demand.replicas for demand in some if demand.accelerator.is_cpu)
            for some in (least, demands)
        )
        yield Group(kind, gpus, *(size + choices.spare_nodes for size in sizes))
