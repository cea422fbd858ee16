"""The Target deployment: one vLLM engine behind vLLM's own OpenAI app."""

import asyncio
import os
import socket
import sys
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import httpx
from fastapi import FastAPI
from ray import serve

from cluster.ray_internals import proxy_host, replica_user_config
from drafting.engine.launch import start_engine
from drafting.engine.wishing import tokenize_prediction
from drafting.errors import WARNING_PREFIX, PacelineError, raise_errors
from drafting.fleet.messages import Replica, SelfTest
from drafting.fleet.replica_state import ReplicaState
from drafting.spec import EngineSpec
from serve.config import Config
from serve.config.default_k import with_fitting_k
from serve.config.overrides import with_user_config
from serve.deployments.control_loop import ControlLoop
from serve.deployments.cpu_slots import claim_cpu_share
from serve.deployments.health import StallDetector, Watchdog
from serve.deployments.history_loop import share_history
from serve.deployments.startup import starting
from serve.http.admission import Admission
from serve.http.disconnects import StopWhenLeft
from serve.http.keys import ADMIN_KEY, API_KEY, NO_KEY, VLLM_KEY, Keys, is_loopback
from serve.http.own_metrics import OwnMetrics
from serve.http.routes import add_routes
from serve.http.tenants import Tenants
from serve.http.traffic import Traffic
from serve.http.turns import Turns
from serve.http.wishes import HeedWishes
from serve.routing.replica_side import Offer, TakeSeats, open_seats
from serve.routing.seats import Seats
from serve.telemetry.metrics import ReplicaMetrics, TenantMetrics
from serve.telemetry.requests import TraceRequests, put_trace_ids_in_logs
from serve.telemetry.scrape import all_metrics, publish, scraped
from serve.telemetry.tracing import start_tracing, stop_tracing

if TYPE_CHECKING:
    from drafting.engine.server import Engine

_SYNTHETIC = "synthetic acceptance gives wrong tokens on purpose; never serve users with it"


async def _take_keys() -> Keys:
    """Out of the environment, which vLLM hands on to its workers and may log."""
    keys = Keys.read(os.environ)
    for name in (API_KEY, ADMIN_KEY, *([VLLM_KEY] if keys.guard_every_route else [])):
        os.environ.pop(name, None)
    host = await asyncio.to_thread(proxy_host) or "localhost"
    if not keys.guard_every_route and not is_loopback(host):
        print(WARNING_PREFIX + NO_KEY.format(host=host), file=sys.stderr, flush=True)
    return keys


def _engine_spec(config: Config, args: Config) -> EngineSpec:
    """With graphs for the K values of both, since a later `user_config` may drop its own."""
    spec = config.engine_spec()
    if not spec.speculation:
        return spec
    lengths = tuple(sorted({*config.lengths, *args.lengths}))
    return replace(spec, speculation=replace(spec.speculation, lengths=lengths))


def _this_replica(engine: "Engine", test: SelfTest) -> Replica:
    context = serve.get_replica_context()
    release = (context.code_version or "")[:12]
    place = context.replica_tag, socket.gethostname(), engine.device_name
    return Replica(*place, engine.held, release, test, engine.reach)


@serve.ingress()
class Target:
    async def __init__(self, config: Config, *_drafter: object) -> None:  # type: ignore[misc]
        with starting():
            # The node that built the application may not have had the model's folder.
            self._args = await asyncio.to_thread(with_fitting_k, config)
            await self._start(replica_user_config())

    async def _start(self, user_config: Any) -> None:
        config = self._configured(user_config)
        spec, keys = _engine_spec(config, self._args), await _take_keys()
        tenants = Tenants(keys) if keys.file else None
        turns = Turns() if tenants and "scheduling_policy" not in spec.engine_args else None
        if tenants:
            self._following = asyncio.create_task(tenants.follow())
        if turns:
            spec = replace(spec, engine_args={**spec.engine_args, "scheduling_policy": "priority"})
        self._engine = await start_engine(spec, claim_cpu_share(config) if spec.on_cpu else None)
        if tenants:
            self._engine.serve_tenants(turns.take if turns else None)
        await self._engine.warm_up()
        # A benchmark may ask for made-up acceptance. What is rolled out never may.
        if spec.is_synthetic and user_config is None:
            test = SelfTest(skipped=_SYNTHETIC)
        else:
            drafter = spec.speculation
            test = await self._engine.prove([*drafter.lengths, drafter.max_k] if drafter else [0])

        replica = _this_replica(self._engine, test)
        self._loop = ControlLoop(self._engine, ReplicaState(replica, config.fleet_settings()))
        await self._loop.start()

        if self._engine.looks_up and config.drafter and config.drafter.lookup.history != "none":
            self._sharing = asyncio.create_task(share_history(self._engine, replica.id))

        stalls = StallDetector(config.limits.max_step_s, spec.spans_nodes)
        self._watchdog = Watchdog(self._engine, self._loop, stalls)
        self._open(config, keys, tenants, replica.id)

    def _open(self, config: Config, keys: Keys, tenants: Tenants | None, name: str) -> None:
        engine, ailment = self._engine, self._watchdog.ailment
        limits = config.limits
        traffic = Traffic(
            config.max_requests, round(limits.max_body_mib * 2**20), limits.max_body_s
        )
        publish(ReplicaMetrics(self._loop, traffic, ailment))
        add_routes(engine.app, self._loop, ailment)
        tokenize = partial(tokenize_prediction, engine.client)
        engine.wrap(lambda app: HeedWishes(app, tokenize, self._looks_up))
        engine.wrap(StopWhenLeft)
        seats = Seats(lambda: traffic.in_flight)
        engine.wrap(lambda app: TakeSeats(app, seats))
        if tenants:
            publish(TenantMetrics(tenants, traffic))
            engine.wrap(lambda app: OwnMetrics(app, all_metrics))
        admission = engine.wrap(lambda app: Admission(app, keys, traffic, ailment, tenants))
        open_seats(seats, admission.seat)
        self._traffic = traffic
        if provider := start_tracing(config.tracing, name):
            self._tracing, tracer = provider, provider.get_tracer("paceline")
            put_trace_ids_in_logs()
            engine.wrap(lambda app: TraceRequests(app, tracer, config))

    def _looks_up(self) -> bool:
        return self._engine.looks_up and self._loop.state.pin.k != 0

    def _configured(self, user_config: Any) -> Config:
        config, faults = with_user_config(self._args, user_config)
        raise_errors(replace(f, key=f"user_config.{f.key}".rstrip(".")) for f in faults)
        return config

    async def reconfigure(self, user_config: Any) -> None:
        try:
            self._loop.configure(self._configured(user_config).fleet_settings())
        except PacelineError as error:
            raise ValueError(str(error)) from None

    async def record_replica_metadata(self) -> dict[str, Any]:
        models, traffic = await self._engine.model_cards(), self._traffic
        limits = traffic.max_body_bytes, traffic.max_body_seconds
        return asdict(Offer(models, self._args.engine_spec().max_num_seqs, *limits))

    async def get(
        self, path: str, headers: list[tuple[bytes, bytes]], applications: list[str]
    ) -> tuple[int, dict[str, str], bytes]:
        """For a Gateway before these applications."""
        scraped.set(applications)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self._engine.app)) as client:
            answer = await client.get(f"http://gateway{path}", headers=headers)
        return answer.status_code, dict(answer.headers), answer.content

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._engine.app

    async def check_health(self) -> None:
        if problem := self._watchdog.ailment():
            raise RuntimeError(problem)

    async def __del__(self) -> None:
        if hasattr(self, "_watchdog"):
            self._watchdog.stop()
        if hasattr(self, "_sharing"):
            self._sharing.cancel()
        if hasattr(self, "_following"):
            self._following.cancel()
        if hasattr(self, "_tracing"):
            await asyncio.to_thread(stop_tracing, self._tracing)
        if hasattr(self, "_loop"):
            await self._loop.stop()
        if hasattr(self, "_engine"):
            await self._engine.close()
