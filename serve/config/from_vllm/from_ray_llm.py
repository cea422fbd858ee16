"""The config for one of `ray.serve.llm`. Each model becomes an application."""

import re
from pathlib import Path
from typing import Any

from cluster.accelerators import find_accelerator
from drafting.errors import PacelineError
from serve.config.file import IMPORT_PATH
from serve.config.from_vllm.application import application_args
from serve.config.from_vllm.environment import kept_variables
from serve.config.from_vllm.from_command import beside
from serve.config.from_vllm.servers import Server, read_options
from serve.config.routing import GATEWAY_PATH
from serve.config.schema_faults import mappings
from serve.config.serve_document import MAX_MIB, is_ray_llm, read_serve_document
from serve.config.text_file import read_text
from serve.config.yaml_file import Place

_MAX_MODELS = 256  # a gateway's limit
_AUTO_REPLICAS = {"min_replicas": 1, "max_replicas": 100}  # Serve's `num_replicas: auto`
_RAYS_ALIASES = {"A10": "A10G"}


def as_serve_config(document: Any) -> dict[str, Any] | None:
    """A whole config, also from one model's file or a builder's arguments. None if it is none."""
    if not isinstance(document, dict):
        return None
    if "model_loading_config" in document:
        document = {"llm_configs": [document]}
    if "llm_configs" in document:
        document = {"args": document}
    if is_ray_llm(document):
        document = {"applications": [document]}
    listed = mappings(document.get("applications"))
    return document if any(is_ray_llm(app) for _, app in listed) else None


def from_ray_llm(
    document: dict[str, Any], folder: Path, accelerator: str | None, notes: list[str]
) -> dict[str, Any]:
    """Other applications, and Serve's keys beside `applications`, stay as they are."""
    from ray.serve.schema import ServeDeploySchema

    # An Anyscale service has keys of its own there.
    foreign = {k: v for k, v in document.items() if k not in ServeDeploySchema.model_fields}
    document = {key: value for key, value in document.items() if key not in foreign}
    shared = {"env_vars": _take(foreign, "env_vars")}
    _leave_out("the service", foreign, notes)
    listed = [app for _, app in mappings(document["applications"])]
    models = [_models(app, shared, folder, notes) if is_ray_llm(app) else [] for app in listed]
    readings = iter(read_options([server for each in models for server, _ in each], notes))
    names = {str(app.get("name", "default")) for app in listed}
    applications = []
    for app, own in zip(listed, models, strict=True):
        converted = []
        for server, runtime_env in own:
            reading, faults = next(readings)
            args = application_args(server, reading, faults, accelerator, notes)
            environment = {"runtime_env": runtime_env} if runtime_env else {}
            converted.append({"import_path": IMPORT_PATH, **environment, "args": args})
        outer = {k: v for k, v in app.items() if k in ("name", "route_prefix", "logging_config")}
        outer = {"name": "default", **outer}
        if len(converted) > 1:
            applications += _behind_a_gateway(outer, converted, names)
        else:
            applications.append(outer | converted[0] if converted else app)
    return document | {"applications": applications}


def _behind_a_gateway(
    outer: dict[str, Any], apps: list[dict[str, Any]], taken: set[str]
) -> list[dict[str, Any]]:
    """It takes the old application's name and prefix, so clients keep their address."""
    named = []
    for app in apps:
        target = app["args"]["target"]
        model = str(target["engine_args"].get("served_model_name", target["model"]))
        name = stem = re.sub(r"[^a-z0-9]+", "-", model.lower().rpartition("/")[2]).strip("-")
        while not name or name in {*taken, "v1", "health", "metrics"}:
            name = f"{name}-2" if stem else f"model-{len(taken)}"
        taken.add(name)
        named.append({"name": name, "route_prefix": f"/{name}", **app})
    args = {"applications": [app["name"] for app in named]}
    return [{**outer, "import_path": GATEWAY_PATH, "args": args}, *named]


def _models(
    app: dict[str, Any], shared: dict[str, Any], folder: Path, notes: list[str]
) -> list[tuple[Server, dict[str, Any]]]:
    """Each with its `runtime_env`."""
    args = _mapping(app, "args")
    if "decode_config" in args:
        raise PacelineError(
            "Paceline does not split prefill from decode; list the decode_config alone under "
            "`llm_configs`, without its kv_transfer_config"
        )
    given = args.pop("llm_configs", None) or args.pop("llm_config", None)
    configs = given if isinstance(given, list) else [given]
    if not given or len(configs) > _MAX_MODELS:
        raise PacelineError(f"args.llm_configs: list 1 to {_MAX_MODELS} models there")
    _leave_out("args", args, notes)
    _leave_out("the application", {"deployments": app.get("deployments")}, notes)
    models = []
    for config in configs:
        if isinstance(config, str):
            path = beside(config, folder)
            config = read_serve_document(read_text(path, MAX_MIB), Place(path)).value
        if not isinstance(config, dict):
            raise PacelineError("args.llm_configs: each is a model's config, or its file's name")
        models.append(_model(dict(config), [dict(shared), _mapping(app, "runtime_env")], notes))
    return models


def _model(
    config: dict[str, Any], inherited: list[dict[str, Any]], notes: list[str]
) -> tuple[Server, dict[str, Any]]:
    loading = _take(config, "model_loading_config")
    if not (name := loading.pop("model_id", None)):
        raise PacelineError("model_loading_config.model_id is missing; add it")
    if str(engine := config.pop("llm_engine", "vLLM")).lower() not in ("vllm", "vllmengine"):
        raise PacelineError(f"{name}: llm_engine is {engine!r}, and Paceline runs only vLLM")
    source = loading.pop("model_source", None) or name
    settings = _take(config, "engine_kwargs")
    if degree := _take(config, "tensor_parallelism").get("degree"):  # of its first releases
        settings.setdefault("tensor_parallel_size", degree)
    if isinstance(source, dict):
        _leave_out(f"{name}: model_source", source | {"bucket_uri": None}, notes)
        if not (source := source.get("bucket_uri")):
            raise PacelineError(f"{name}: model_source.bucket_uri is missing; add it")
    if "://" in str(source) and "load_format" not in settings:
        notes.append(f"{name}: vLLM itself now reads {source}; see its `load_format`")
    settings["model"] = str(source)
    if source != name:
        settings["served_model_name"] = str(name)
    if tokenizer := loading.pop("tokenizer_source", None):
        settings["tokenizer"] = tokenizer

    deployment = _take(config, "deployment_config")
    actor = _take(deployment, "ray_actor_options")
    layers = (*inherited, _take(actor, "runtime_env"), _take(config, "runtime_env"))
    env = {str(k): str(v) for layer in layers for k, v in _take(layer, "env_vars").items()}
    env = kept_variables(env, notes)
    runtime_env = {key: value for layer in layers for key, value in layer.items()}
    accelerator = _accelerator(config)
    replicas = _replicas(deployment, name, notes)
    server = Server([], settings, env, accelerator, replicas, on_ray=accelerator != "cpu")
    _leave_out(f"{name}: model_loading_config", loading, notes)
    _leave_out(f"{name}: deployment_config", deployment | {"ray_actor_options": actor}, notes)
    _leave_out(str(name), config, notes)
    return server, runtime_env | ({"env_vars": env} if env else {})


def _accelerator(config: dict[str, Any]) -> str | None:
    if _mapping(config, "accelerator_config").get("kind") == "cpu":
        del config["accelerator_config"]
        return "cpu"
    if not (kind := config.pop("accelerator_type", None)):
        return None
    found = find_accelerator(_RAYS_ALIASES.get(str(kind), str(kind)))
    return found.name if found else str(kind)


def _replicas(deployment: dict[str, Any], name: str, notes: list[str]) -> Any:
    count, scaling = deployment.pop("num_replicas", None), _take(deployment, "autoscaling_config")
    if count != "auto" and (count is not None or not scaling):
        return count
    scaling = (_AUTO_REPLICAS if count else {}) | scaling
    least, most = scaling.pop("min_replicas", 1), scaling.pop("max_replicas", 1)
    if least == 0:
        least = 1
        notes.append(f"{name}: min_replicas is now 1, since a target does not scale to zero")
    _leave_out(f"{name}: autoscaling_config", scaling, notes)
    return least if least == most else {"min": least, "max": most}


def _mapping(owner: dict[str, Any], key: str) -> dict[str, Any]:
    """A copy, since YAML's aliases may share it between models."""
    if not isinstance(value := owner.get(key) or {}, dict):
        raise PacelineError(f"{key} is {value!r:.60}; write a mapping of keys and values")
    return dict(value)


def _take(owner: dict[str, Any], key: str) -> dict[str, Any]:
    value = _mapping(owner, key)
    owner.pop(key, None)
    return value


def _leave_out(place: str, rest: dict[str, Any], notes: list[str]) -> None:
    if keys := [str(key) for key, value in rest.items() if value not in (None, {}, [])]:
        notes.append(f"{place}: left out {', '.join(keys)}; see docs/converting.md")
