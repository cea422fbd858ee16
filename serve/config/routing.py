"""A gateway's `args`, and whether requests can be routed to a file's applications."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field, ValidationError, field_validator

from drafting.errors import Fault, suggest
from serve.config import Config, Name, Section
from serve.config.schema_faults import dotted, mappings, unknown_keys, value_faults
from serve.config.validation import fold_key

GATEWAY_PATH = "serve.app:gateway"


class GatewayConfig(Section):
    applications: Annotated[list[Name], Field(min_length=1, max_length=256)]
    """Paceline's, by name. The first also gets the requests that name no model."""

    @field_validator("applications")
    @classmethod
    def _each_once(cls, names: list[str]) -> list[str]:
        return list(dict.fromkeys(names))


def read_gateway_args(args: Any) -> tuple[GatewayConfig | None, list[Fault]]:
    if isinstance(args, Mapping):
        args = {fold_key(key): value for key, value in args.items()}
    faults = list(unknown_keys(GatewayConfig, args))
    try:
        return GatewayConfig.model_validate(args), faults
    except ValidationError as error:
        return None, [*faults, *value_faults(error)]


def model_names(config: Config) -> list[str]:
    """What a request's `model` may be: the target's names, and its adapters'."""
    args = config.target.engine_args
    names = _listed(args.get("served_model_name") or config.target.model)
    for adapter in _listed(args.get("lora_modules")):
        names.append(
            adapter.get("name") if isinstance(adapter, dict) else str(adapter).split("=")[0]
        )
    return list(map(str, names))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value] if value else []


def gateway_faults(
    gateway: GatewayConfig,
    documents: Mapping[str, Mapping[str, Any]],
    configs: Mapping[str, Config],
) -> Iterator[Fault]:
    """Both mappings are of the file's Paceline applications, by name."""
    owners: dict[str, str] = {}
    for number, name in enumerate(gateway.applications):
        key = dotted("applications", number)
        if name not in documents:
            cure = suggest(name, documents) if documents else "add it"
            yield Fault(key, f"is {name!r}, which is no Paceline application in this file; {cure}")
        elif documents[name].get("route_prefix", "/") is None:
            yield Fault(key, f"no request can reach {name}; give it a route_prefix")
        for model in model_names(configs[name]) if name in configs else ():
            if owners.setdefault(model, name) != name:
                cure = "give one another target.engine_args.served_model_name"
                yield Fault(key, f"{owners[model]} and {name} both serve {model!r}; {cure}")


def clashes(applications: Sequence[tuple[int, dict[str, Any]]]) -> Iterator[Fault]:
    """Ray refuses these too, but names no line, and `plan` does not always load it."""
    for key, default in (("name", "default"), ("route_prefix", "/")):
        first: dict[str, int] = {}
        for index, app in applications:
            value = app.get(key, default)
            if value is not None and first.setdefault(str(value), index) != index:
                said = f"is {value!r}{'' if key in app else ' by default'}"
                cure = "give each its own" + (key != "name") * ", and see docs/routing.md"
                other = f"applications.{first[str(value)]}"
                yield Fault(dotted("applications", index, key), f"{said}, as in {other}; {cure}")


def request_router_faults(index: int, app: Mapping[str, Any], haproxy: bool) -> Iterator[Fault]:
    """Serve puts a `request_router_config` in the place of Paceline's, whatever it holds."""
    for number, deployment in mappings(app.get("deployments")):
        given, name = deployment.get("request_router_config"), deployment.get("name")
        if name not in ("Target", "Gateway") or not isinstance(given, dict):
            continue
        key = dotted("applications", index, "deployments", number, "request_router_config")
        router = str(given.get("request_router_class") or "")
        is_custom = bool(router) and not router.endswith("PowerOfTwoChoicesRequestRouter")
        if haproxy and is_custom:
            yield Fault(f"{key}.request_router_class", "HAProxy cannot use it; remove it")
        elif not haproxy and name == "Gateway":
            yield Fault(key, "takes the place of routing by model; remove it")
        elif not haproxy:
            also = ", and HAProxy, which `render` uses, refuses its class" * is_custom
            yield Fault(key, f"takes the place of routing by cache{also}", "warning")
