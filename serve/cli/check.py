"""`paceline check`."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from drafting.errors import Fault, PacelineError
from serve.cli.shared.output import print_faults, say
from serve.config.default_k import with_fitting_k
from serve.config.file import App, ConfigFile, read_config_file
from serve.config.preflight import Subject, engine_faults, graph_census, reviewed_faults
from serve.config.schema_faults import dotted, mappings
from serve.config.totals import is_too_large
from serve.config.validation import read_args
from serve.http.keys import ADMIN_KEY, API_KEY, Keys
from serve.http.tenants import Tenants

_ELSEWHERE = {"HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "VLLM_USE_MODELSCOPE"}
"""With these, replicas would look for the models somewhere else than this process does."""
_PACKAGES = ("pip", "uv", "conda", "py_modules", "py_executable", "image_uri", "container")
_DEVICE_MASK = re.compile(r"(?!RAY_EXPERIMENTAL_NOSET)\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL")


def check_file(path: Path, offline: bool = False, about_to_start: bool = False) -> ConfigFile:
    """Print all that is wrong with a config, and return it only if it can be served.

    Replicas put their options to vLLM's parser themselves. When they are about to start, vLLM is
    loaded here only to complete a list of errors.
    """
    file = read_config_file(path)
    faults = file.faults + file.router_faults(file.asks_for_haproxy(os.environ))
    if is_too_large([app.config for app in file.apps]):
        _report(path, faults)
    for app in file.apps:
        faults += (file.locate(fault, app.index) for fault in engine_faults(app.config))
        faults += map(file.locate, _variable_faults(app))
    subjects = [_subject(app, offline) for app in file.apps]
    found = _located(file, [subject.own_faults() for subject in subjects]) if about_to_start else []
    if not about_to_start or any(fault.level == "error" for fault in faults + found):
        found = _located(file, reviewed_faults(subjects))
    faults += found
    _report(path, faults)
    for app in file.apps:
        # A path in the config may be one on the cluster's nodes, unless they are to start here.
        keys = Keys.read(os.environ | (app.env_vars if about_to_start else {}))
        if keys.file:
            Tenants(keys)
    return file


def as_served(file: ConfigFile, offline: bool = False) -> ConfigFile:
    """With the K that replicas will take where none is given. Not for deploying: a K that is
    written down makes another release."""
    apps = [
        app if _reads_no_models(app, offline) else replace(app, config=with_fitting_k(app.config))
        for app in file.apps
    ]
    return replace(file, apps=apps)


def print_graphs(file: ConfigFile) -> None:
    for app in file.apps:
        if census := graph_census(app.config):
            say(f"Each GPU of {app.name} captures {census}.")


def check_options(path: Path, file: ConfigFile) -> None:
    """The part of the check that `about_to_start` leaves out."""
    found = _located(file, reviewed_faults([_subject(app, offline=False) for app in file.apps]))
    _report(path, [fault for fault in found if fault.level == "error"])


def _reads_no_models(app: App, offline: bool) -> bool:
    names = app.config.target.model, app.config.drafter and app.config.drafter.model
    has_folders = all(os.path.isdir(name) for name in names if name)
    return offline or (bool(_ELSEWHERE & app.env_vars.keys()) and not has_folders)


def _subject(app: App, offline: bool) -> Subject:
    runtime_env = app.document.get("runtime_env")
    return replace(
        Subject.read(app.config, _reads_no_models(app, offline)),
        env_vars={name: value for _, name, value in _variables(app, "Target")},
        reported=read_args(app.document.get("args"))[1],
        has_own_packages=isinstance(runtime_env, dict) and any(map(runtime_env.get, _PACKAGES)),
    )


def _located(file: ConfigFile, by_app: list[list[Fault]]) -> list[Fault]:
    pairs = zip(file.apps, by_app, strict=True)
    return [file.locate(fault, app.index) for app, faults in pairs for fault in faults]


def _variables(app: App, *deployments: str) -> Iterator[tuple[str, str, str]]:
    """The key, name and value of each of the application's, and then of its deployments' own."""
    owners = {"": app.document}
    for number, deployment in mappings(app.document.get("deployments")):
        if deployment.get("name") in deployments:
            key = dotted("deployments", number, "ray_actor_options")
            owners[key] = deployment.get("ray_actor_options") or {}
    for key, owner in owners.items():
        match owner:
            case {"runtime_env": {"env_vars": dict(given)}}:
                place = dotted("applications", app.index, key, "runtime_env.env_vars")
                yield from ((dotted(place, n), str(n), str(value)) for n, value in given.items())


def _variable_faults(app: App) -> Iterator[Fault]:
    for key, name, _ in _variables(app, "Target", "Drafter"):
        if name in (API_KEY, ADMIN_KEY):
            cure = "Ray logs and shows its config; set the key in each node's environment instead"
            yield Fault(key, cure, "warning")
        elif _DEVICE_MASK.fullmatch(name):
            why = "Ray sets the device masks, to give each replica its own GPUs"
            cure = "remove it; to keep Ray off some GPUs, set HIP_VISIBLE_DEVICES where it starts"
            yield Fault(key, f"{why}; {cure}", "warning")


def _report(path: Path, faults: list[Fault]) -> None:
    print_faults(faults)
    if errors := sum(fault.level == "error" for fault in faults):
        raise PacelineError(f"{path} has {errors} fault{'s' * (errors > 1)}; see above")
