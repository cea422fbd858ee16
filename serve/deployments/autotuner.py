"""The actor that holds a release's `Fleet`. Serve restarts it, and replicas restore its state."""

import logging
import time
from functools import partial

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from cluster.ray_internals import AUTOTUNER
from drafting.errors import WARNING_PREFIX, PacelineError
from drafting.fleet.fleet import Fleet
from drafting.fleet.messages import Pin, Reply, Report
from drafting.fleet.state_store import Owner
from drafting.fleet.status import DatedStatus, DrafterStatus, Status
from drafting.fleet.windows import Evidence
from drafting.remote.protocol import Endpoint
from drafting.sources.history import Answer
from serve.config import Config
from serve.telemetry.tracing import start_tracing, trace_decision


def _owner() -> Owner:
    try:
        context = serve.get_deployment_actor_context()
    except RayServeException:  # a benchmark runs it without Serve
        return Owner()
    return Owner(context.app_name, context.code_version or "")


@ray.remote
class Autotuner:
    """Ray hands an exception to the caller and logs nothing, so each method notes its own."""

    def __init__(self, config_json: str) -> None:
        config = Config.model_validate_json(config_json)
        settings = config.fleet_settings()
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(WARNING_PREFIX + "%(message)s"))
        logging.getLogger("drafting").addHandler(handler)
        on_decision = None
        if provider := start_tracing(config.tracing, AUTOTUNER, sample_all=True):
            tracer = provider.get_tracer("paceline")
            on_decision = partial(trace_decision, tracer, settings.method or "none")
        self._fleet = Fleet(settings, on_decision=on_decision, owner=_owner())
        self._noted = self._fleet.failures.noted
        self._since = time.time()

    def report(self, report: Report) -> Reply:
        with self._noted():
            return self._fleet.report(report)

    def share(self, replica: str, answers: list[Answer]) -> list[Answer]:
        with self._noted():
            return self._fleet.share(replica, answers)

    def register(self, endpoint: Endpoint, status: DrafterStatus) -> None:
        with self._noted():
            self._fleet.register(endpoint, status)

    def borrow(self, endpoint: Endpoint, identity: dict[str, str]) -> bool:
        with self._noted():
            return self._fleet.borrow(endpoint, identity)

    def dated_status(self) -> DatedStatus:
        with self._noted():
            return DatedStatus(self._since, self._fleet.status())

    def evidence(self, seconds: float, insist: bool = False) -> Evidence:
        with self._noted():
            return self._fleet.evidence(seconds, insist)

    def current_pin(self) -> Pin:
        return self._fleet.current_pin

    def pin(self, k: int | None) -> Status | PacelineError:
        """A refusal is returned, since Ray would wrap a raised one in a traceback."""
        try:
            with self._noted():
                self._fleet.pin(k)
                return self._fleet.status()
        except PacelineError as refusal:
            return refusal

    def save(self) -> None:
        with self._noted():
            self._fleet.save()
