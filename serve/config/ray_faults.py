"""What Ray would refuse in a config, or silently ignore."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from ray.runtime_env import RuntimeEnv
from ray.serve.schema import ServeDeploySchema

from drafting.errors import Fault, suggest
from serve.config.schema_faults import dotted, mappings, unknown_keys, value_faults

_CLASHES = ("Found multiple configs", "Found duplicate applications")
"""`clashes` tells these, with their lines."""


def ray_faults(document: dict[str, Any]) -> Iterator[Fault]:
    yield from unknown_keys(ServeDeploySchema, document)
    try:
        ServeDeploySchema.model_validate(document)
    except ValidationError as error:
        yield from (f for f in value_faults(error) if not f.message.startswith(_CLASHES))
    except (TypeError, AttributeError, KeyError) as error:  # Ray's validators assume the shapes
        yield Fault("applications", f"Ray cannot read it ({error}); compare with `paceline init`")
    for index, app in mappings(document.get("applications")):
        path = dotted("applications", index)
        yield from _runtime_env_faults(app, path)
        for number, deployment in mappings(app.get("deployments")):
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
