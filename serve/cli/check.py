"""`paceline check`."""

import os
from pathlib import Path

from drafting.errors import Fault, PacelineError
from serve.cli.shared.output import print_faults, say
from serve.config.file import ConfigFile, read_config_file
from serve.config.preflight import drafting_faults, engine_faults, graph_census, parser_faults
from serve.http.keys import ADMIN_KEY, API_KEY, Keys
from serve.http.tenants import Tenants


def check_file(path: Path, offline: bool = False, about_to_start: bool = False) -> ConfigFile:
    """Print all that is wrong with a config, and return it only if it can be served.

    Replicas put their options to vLLM's parser themselves. When they are about to start, vLLM is
    loaded here only to complete a list of errors.
    """
    file = read_config_file(path)
    faults = file.faults + file.router_faults(file.asks_for_haproxy(os.environ))
    for app in file.apps:
        # With these, replicas would look for the models somewhere else than this process does.
        elsewhere = {"HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "VLLM_USE_MODELSCOPE"}
        found = drafting_faults(app.config, offline or bool(elsewhere & app.env_vars.keys()))
        found += engine_faults(app.config)
        faults += (file.locate(fault, app.index) for fault in found)
        for name in sorted(app.env_vars.keys() & {API_KEY, ADMIN_KEY}):
            where = f"applications.{app.index}.runtime_env.env_vars.{name}"
            cure = "Ray logs and shows its config; set the key in each node's environment instead"
            faults.append(file.locate(Fault(where, cure, "warning")))
    if not about_to_start or any(fault.level == "error" for fault in faults):
        faults += _parser_faults(file)
    _report(path, faults)
    for app in file.apps:
        # A path in the config may be one on the cluster's nodes, unless they are to start here.
        keys = Keys.read(os.environ | (app.env_vars if about_to_start else {}))
        if keys.file:
            Tenants(keys)
    return file


def print_graphs(file: ConfigFile) -> None:
    for app in file.apps:
        if census := graph_census(app.config):
            say(f"Each GPU of {app.name} captures {census}.")


def check_options(path: Path, file: ConfigFile) -> None:
    """The part of the check that `about_to_start` leaves out."""
    _report(path, _parser_faults(file))


def _parser_faults(file: ConfigFile) -> list[Fault]:
    return [file.locate(f, app.index) for app in file.apps for f in parser_faults(app.config)]


def _report(path: Path, faults: list[Fault]) -> None:
    print_faults(faults)
    if errors := sum(fault.level == "error" for fault in faults):
        raise PacelineError(f"{path} has {errors} fault{'s' * (errors > 1)}; see above")
