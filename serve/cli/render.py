"""`paceline render`."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from cluster.kuberay import SERVE_PORT, Group, Service, manifests
from cluster.kuberay.upgrades import upgrade_warnings
from cluster.placement.capacity import Demand, Node, lay_out, nodes_needed
from cluster.placement.demand import cpu_engines
from cluster.rollout.surge import SurgePlan, next_rollout
from drafting.environment import AWAITED_WORKERS, SPARE_PROXIES
from drafting.errors import PacelineError, raise_errors
from serve.cli.plan import on_one_node
from serve.cli.shared.output import complain
from serve.config.deployed import as_deployed
from serve.config.file import ConfigFile, read_sound_config
from serve.config.revisions import with_commits
from serve.config.schema_faults import mappings
from serve.config.serve_document import ray_services
from serve.config.text_file import read_text
from serve.config.yaml_file import Place, read_documents

_SERVICE_NAME = r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?"  # KubeRay adds suffixes, up to 63 characters
_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_OBJECT_NAME = rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*"
_REDIS = r"(rediss?://)?([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}"
_MAX_MANIFEST_MIB = 8
_MAX_MANIFEST_VALUES = 400_000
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
    redis: str | None = None
    keys_secret: str | None = None
    previous: Path | None = None
    """The manifest that this one replaces."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def render(path: Path, choices: Choices) -> str:
    file = read_sound_config(path)
    file.refuse_ray_service("render")
    raise_errors(file.router_faults(haproxy=True))
    from_app = re.sub(r"[^a-z0-9]+", "-", file.apps[0].name.lower())[:38].strip("-")
    name = choices.name or (
        from_app if from_app[:1].isalpha() else f"paceline-{from_app}".strip("-")
    )
    _require("--name", name, _SERVICE_NAME, "at most 47 of a-z, 0-9 and -, a letter first")
    _require("--namespace", choices.namespace, _LABEL, "at most 63 of a-z, 0-9 and -")
    _require("--cache-claim", choices.cache_claim, _OBJECT_NAME, "a claim's name")
    _require("--keys-secret", choices.keys_secret, _OBJECT_NAME, "a Secret's name")
    _require("--image", choices.image, r"[\w][\w./:@-]*", "such as registry.example/paceline:1")
    if choices.redis is not None and not re.fullmatch(_REDIS, choices.redis, re.ASCII):
        raise PacelineError(  # it may hold a password, so it is not quoted
            "--redis takes HOST:PORT, or rediss://HOST:PORT for TLS; put the password in the "
            f"Secret named {name}, as REDIS_PASSWORD"
        )
    previous = _ray_service_in(choices.previous) if choices.previous else None
    demands = file.demands()
    groups = list(_groups(demands, choices))
    surge_plans = next_rollout(demands, _nodes(groups))
    document = _serve_config(file, surge_plans) | _controller(file, groups, choices.spare_nodes)
    secrets = {"PACELINE_API_KEY": True, "PACELINE_ADMIN_KEY": True, "HF_TOKEN": True}
    if not choices.keys_secret:
        secrets.update(PACELINE_API_KEY=False)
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
        choices.redis,
        choices.keys_secret,
    )
    for warning in (
        *_outages(surge_plans, demands, choices),
        *(f"{line} Add --spare-nodes." for line in on_one_node(lay_out(demands, _nodes(groups)))),
        *_unsized(file),
        *(() if choices.keys_secret else _shared_histories(file)),
        *upgrade_warnings(service, previous),
    ):
        complain("warning", warning)
    return yaml.dump_all(manifests(service), Dumper=_Dumper, sort_keys=False, width=100)


def _require(option: str, value: str | None, pattern: str, cure: str) -> None:
    if value is not None and not re.fullmatch(pattern, value, re.ASCII):
        raise PacelineError(f"{option} is {value!r}; use {cure}")


def _ray_service_in(path: Path) -> dict[str, Any]:
    text = read_text(path, _MAX_MANIFEST_MIB)
    cure = "give what `render` last printed"
    try:
        documents = read_documents(text, Place(path), _MAX_MANIFEST_VALUES)
    except PacelineError as error:
        raise PacelineError(f"--previous: {path} holds no RayService; {cure}\n{error}") from None
    for found in ray_services(documents):
        match found.value:
            case {
                "metadata": {"name": str()},
                "spec": {"rayClusterConfig": {"workerGroupSpecs": list(groups)}},
            } if all(isinstance(group, dict) for group in groups):
                return dict(found.value)
    raise PacelineError(f"--previous: {path} holds no RayService; {cure}")


def _outages(
    surge_plans: Sequence[SurgePlan], demands: Sequence[Demand], choices: Choices
) -> Iterator[str]:
    lone = [plan.demand.app for plan in surge_plans if plan.takes_all_down]
    if not lone:
        return

    def suffice(spare: int) -> bool:
        nodes = _nodes(list(_groups(demands, replace(choices, spare_nodes=spare))))
        return not any(plan.takes_all_down for plan in next_rollout(demands, nodes))

    spare = next(filter(suffice, itertools.count(choices.spare_nodes + 1)))
    for app in lone:
        yield (
            f"{app} has a lone replica, which goes down when only its args change; "
            f"pass --spare-nodes {spare}, or see docs/kubernetes.md"
        )


def _shared_histories(file: ConfigFile) -> Iterator[str]:
    for app in file.apps:
        if (drafter := app.config.drafter) and drafter.lookup.history == "shared":
            yield (
                f"{app.name} has `history: shared`, so one client could learn another's answers; "
                "unless all may, remove it"
            )


def _unsized(file: ConfigFile) -> Iterator[str]:
    ours = {app.index for app in file.apps}
    for index, app in mappings(file.document["applications"]):
        actors = (d.get("ray_actor_options") or {} for _, d in mappings(app.get("deployments")))
        if index not in ours and any(options.get("num_gpus") for options in actors):
            yield (
                f"{app.get('name', 'default')} asks for GPUs, but workers are sized for Paceline's "
                "applications alone; make room with --spare-nodes"
            )


def _serve_config(file: ConfigFile, surge_plans: Sequence[SurgePlan]) -> dict[str, Any]:
    applications = list(file.document["applications"])
    for app in file.apps:
        config = with_commits(app.config, app.env_vars, warn=lambda f: complain("warning", str(f)))
        applications[app.index] = document = as_deployed(replace(app, config=config))
        for deployment, demand in zip(document["deployments"], app.demands(), strict=True):
            surge_plan = next(plan for plan in surge_plans if plan.demand == demand)
            for option, value in surge_plan.options().items():
                deployment.setdefault(option, value)
    http = (file.document.get("http_options") or {}) | {"host": "0.0.0.0", "port": SERVE_PORT}
    return file.document | {
        "proxy_location": "EveryNode",
        "http_options": http,
        "applications": applications,
    }


def _controller(file: ConfigFile, groups: Sequence[Group], spare_nodes: int) -> dict[str, Any]:
    """In a pod's own variables, a new count would have KubeRay build a second cluster."""
    fixed = all(group.least == group.most for group in groups)
    counts = {
        AWAITED_WORKERS: str(sum(group.least for group in groups)),
        # Ray's autoscaler removes no node that has a proxy.
        SPARE_PROXIES: "inf" if fixed else str(spare_nodes),
    }
    given = (file.document.get("controller_options") or {}).get("runtime_env") or {}
    variables = counts | (given.get("env_vars") or {})
    return {"controller_options": {"runtime_env": {"env_vars": variables}}}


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
            nodes_needed(some, ray_type, gpus) if ray_type else cpu_engines(some)
            for some in (least, demands)
        )
        fewest, most = (size + choices.spare_nodes for size in sizes)
        workers = max((int(d.devices) for d in demands if d.accelerator.is_cpu), default=1)
        yield Group(kind, gpus, fewest, most, max(1, workers))


def _nodes(groups: Sequence[Group]) -> list[Node]:
    return [Node("", g.accelerator.ray_type, g.gpus) for g in groups for _ in range(g.most)]
