"""`paceline run`: a config on a private Ray, from its checks to its drain."""

import json
import logging
import os
import shlex
import signal
import socket
import time
from dataclasses import replace
from pathlib import Path
from types import FrameType

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.schema import ApplicationStatus, ServeDeploySchema
from rich.text import Text

from cluster.live.controller import start_serve
from cluster.live.local import local_ray
from cluster.placement.options import require_room
from cluster.ray_internals import delete_apps, deploy, running_replicas
from drafting.environment import CHECKED
from drafting.errors import PacelineError
from serve.cli.check import check_file, check_options
from serve.cli.shared.output import complain, out, say
from serve.cli.shared.ray_logs import RayLogs
from serve.config.file import ConfigFile
from serve.http.client import answers
from serve.http.keys import API_KEY, VLLM_KEY, Keys

_RESTARTS = 3


class _Signals:
    """Counts Ctrl-C and SIGTERM. Raising inside Ray's calls would leave its processes behind."""

    def __init__(self) -> None:
        self.count = 0

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._note)

    def _note(self, _number: int, _frame: FrameType | None) -> None:
        self.count += 1
        if self.count > 2:  # Ray itself is stuck
            raise KeyboardInterrupt

    def sleep(self, seconds: float) -> None:
        deadline, before = time.monotonic() + seconds, self.count
        while self.count == before and time.monotonic() < deadline:
            time.sleep(0.25)


def run(path: Path, port: int | None, verbose: bool) -> None:
    started = time.monotonic()
    say(f"Checking {path}")
    file = check_file(path, about_to_start=True)
    file.refuse_ray_service("run")
    http = {"host": "127.0.0.1", **(file.document.get("http_options") or {})}
    schema = ServeDeploySchema.model_validate(
        {**file.document, "http_options": http | ({"port": port} if port else {})}
    )
    _require_free_port(schema.http_options.host, schema.http_options.port)
    _refuse_shadows()
    os.environ[CHECKED] = "1"
    if not verbose:
        logging.getLogger("ray.serve").disabled = True

    signals = _Signals()
    signals.listen()
    with local_ray(show_logs=verbose) as folder:
        signals.listen()  # Ray has replaced the handler of SIGTERM
        demands = [replace(d, replicas=d.least) for d in file.demands()]
        require_room(demands, [node["Resources"] for node in ray.nodes()])
        start_serve(schema, demands)
        deploy(schema)
        logs = RayLogs(folder)
        try:
            _wait_until_ready(file, schema, logs, signals)
        except PacelineError:
            check_options(path, file)  # if an option is the cause, this names its line
            raise
        if signals.count:
            return
        say(f"Ready after {time.monotonic() - started:.0f} s. Logs are in {folder}")
        _print_welcome(file, schema)
        _watch(logs, signals)
        say("Letting live requests finish. Press Ctrl-C again to stop at once.")
        delete_apps([app.name for app in schema.applications])
        while serve.status().applications and signals.count < 2:
            time.sleep(0.25)
    say("Stopped.")


def _refuse_shadows() -> None:
    """Ray's workers look for modules in the current folder first."""
    if Path.cwd() == Path(__file__).resolve().parents[2]:
        return
    for package in ("serve", "drafting", "cluster"):
        for path in (Path(f"{package}.py"), Path(package, "__init__.py")):
            if path.exists():
                raise PacelineError(
                    f"Ray would import {path} in place of Paceline's own `{package}`; "
                    "run from another folder, or rename it"
                )


def _require_free_port(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError) as error:
        raise PacelineError(
            f"http_options: cannot listen on {host} port {port} ({error}); "
            "change them, or pass --port"
        ) from None


def _address(schema: ServeDeploySchema, route_prefix: str) -> str:
    http = schema.http_options
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(http.host, http.host)
    host = f"[{host}]" if ":" in host else host
    scheme = "https" if http.ssl_certfile else "http"
    return f"{scheme}://{host}:{http.port}{route_prefix.rstrip('/')}"


def _follow(logs: RayLogs) -> dict[str, ApplicationStatus]:
    """Pass on notes and warnings, and raise if the deployment has failed."""
    told = len(logs.notes)
    for warning in logs.read():
        complain("warning", warning)
    for note in list(logs.notes)[told:]:
        say(note)
    try:
        apps = serve.status().applications
    except RayError as error:
        raise PacelineError(f"Ray has failed: {error}\nLogs are in {logs.folder}") from None
    for name, app in apps.items():
        if app.status == ApplicationStatus.DEPLOY_FAILED:
            details = [app.message, *(d.message for d in app.deployments.values())]
            cause = logs.failure or "\n".join(filter(None, details))
            raise PacelineError(f"{name} failed. {cause}\nLogs are in {logs.folder}")
    return {name: app.status for name, app in apps.items()}


def _wait_until_ready(
    file: ConfigFile, schema: ServeDeploySchema, logs: RayLogs, signals: _Signals
) -> None:
    prefixes = {p for app in file.apps for p in (app.route_prefix, file.public_prefix(app))}
    health = [f"{_address(schema, prefix)}/health" for prefix in prefixes]
    started, shown = time.monotonic(), None
    with out.status("", refresh_per_second=2) as spinner:
        while not signals.count:
            statuses = set(_follow(logs).values())
            if logs.failure:  # Serve would try twice more, for minutes, to the same end
                raise PacelineError(f"{logs.failure}\nLogs are in {logs.folder}")
            if statuses == {ApplicationStatus.RUNNING} and (
                schema.http_options.ssl_certfile or all(map(answers, health))
            ):
                return
            if logs.stage != shown and not out.is_terminal:
                say(shown := logs.stage)
            spinner.update(Text(f"{logs.stage} ({time.monotonic() - started:.0f} s)"))
            signals.sleep(1)


def _watch(logs: RayLogs, signals: _Signals) -> None:
    """Serve replaces a failed replica, and would try for ever."""
    known = _follow(logs)
    while not signals.count:
        statuses = _follow(logs)
        for name in (name for name, status in statuses.items() if known.get(name) != status):
            complain("warning", f"{name} is now {statuses[name].value}. Logs are in {logs.folder}")
        known = statuses
        if logs.failed_starts >= _RESTARTS and not _any_target_runs():
            raise PacelineError(f"{logs.failure}\nLogs are in {logs.folder}")
        signals.sleep(10)


def _any_target_runs() -> bool:
    targets = (app.deployments.get("Target") for app in serve.status().applications.values())
    return any(target and running_replicas(target) for target in targets)


def _print_welcome(file: ConfigFile, schema: ServeDeploySchema) -> None:
    for app in file.apps:
        own, model = _address(schema, app.route_prefix), app.config.served_name
        address = _address(schema, file.public_prefix(app))
        message = {"role": "user", "content": "What is the capital of France?"}
        body = shlex.quote(json.dumps({"model": model, "messages": [message]}))
        say(f"\nServing {model} at {address}/v1. Try:\n")
        say(f"  curl {address}/v1/chat/completions -H 'Content-Type: application/json' \\")
        keys = Keys.read(os.environ | app.env_vars)
        if keys.guard_every_route or keys.vllm:
            key = f"${API_KEY}" if keys.api else "KEY" if keys.file else f"${VLLM_KEY}"
            say(f'    -H "Authorization: Bearer {key}" \\')
        say(f"    -d {body}\n")
        say(f"Watch K with `paceline top {own}`. Ctrl-C stops it.")
