"""The Target deployment: one vLLM engine behind vLLM's own OpenAI app."""

import asyncio
import os
import socket
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from fastapi import FastAPI
from ray import serve

from cluster.live.local import keep_replica_on_loopback
from cluster.ray_internals import proxy_host, replica_user_config
from drafting.engine.cpu.defaults import cpu_options
from drafting.engine.cpu.environment import cpu_environment, usable_cores
from drafting.engine.cpu.preload import loading_vllm
from drafting.engine.generations import follow_generations
from drafting.engine.options import paceline_options
from drafting.engine.versions import installed_vllm, version_faults
from drafting.environment import BOUND_CORES, QUIET_ENVIRONMENT
from drafting.errors import NOTE_PREFIX, START_FAILED, PacelineError, raise_errors
from drafting.fleet.messages import Replica
from serve.config.overrides import with_user_config
from serve.config.schema import Config
from serve.deployments.autotuner import WARNING_PREFIX
from serve.deployments.control_loop import Link
from serve.deployments.cpu_slots import claim_cpu_share
from serve.deployments.health import StallDetector, Watchdog
from serve.http.admission import Gate, Traffic
from serve.http.disconnects import StopWhenLeft
from serve.http.keys import ADMIN_KEY, API_KEY, NO_KEY, VLLM_KEY, Keys, is_loopback
from serve.http.routes import add_routes
from serve.telemetry.metrics import ReplicaMetrics
from serve.telemetry.requests import TraceRequests, put_trace_ids_in_logs
from serve.telemetry.scrape import publish
from serve.telemetry.tracing import start_tracing, stop_tracing


def start_failure(error: Exception) -> RuntimeError:
    """Only builtin exceptions may leave a replica, or the controller imports vLLM to read them."""
    print(message := f"{START_FAILED}{error}", flush=True)
    return RuntimeError(message)


async def _take_keys() -> Keys:
    """Out of the environment, which vLLM hands on to its workers and may log."""
    keys = Keys.read(os.environ)
    for name in (API_KEY, ADMIN_KEY, *([VLLM_KEY] if keys.api else [])):
        os.environ.pop(name, None)
    host = await asyncio.to_thread(proxy_host) or "localhost"
    if not keys.api and not is_loopback(host):
        print(WARNING_PREFIX + NO_KEY.format(host=host), file=sys.stderr, flush=True)
    return keys


async def _prepare_cpu(config: Config, options: dict[str, Any]) -> AbstractContextManager[None]:
    """Complete `options` and the environment, and return the context in which to import vLLM."""
    slot, slots = claim_cpu_share(config)
    chosen, precision = await asyncio.to_thread(cpu_options, options, os.environ, slots)
    print(f"{NOTE_PREFIX}{config.target.model} runs in {precision}.", flush=True)
    options.update(chosen)
    devices = config.engine_spec().devices
    os.environ.update(cpu_environment(options, os.environ, usable_cores(), devices, slot, slots))
    holds_the_model = BOUND_CORES not in os.environ
    return loading_vllm(engine_too=holds_the_model and options["enforce_eager"] is True)


@serve.ingress()
class Target:
    async def __init__(self, config: Config, *_drafter: object) -> None:  # type: ignore[misc]
        try:
            await self._start(config)
        except Exception as error:
            raise start_failure(error) from None

    async def _start(self, config: Config) -> None:
        keep_replica_on_loopback()
        raise_errors(version_faults(installed_vllm()))
        context = serve.get_replica_context()
        # Serve calls `reconfigure` only later, and the K values decide which graphs are captured.
        self._args, user_config = config, replica_user_config()
        config = self._configured(user_config)
        spec = config.engine_spec()
        if spec.speculation:
            lengths = tuple(sorted({*config.lengths, *self._args.lengths}))
            spec = replace(spec, speculation=replace(spec.speculation, lengths=lengths))
        options, keys = paceline_options(spec), await _take_keys()
        os.environ.update(QUIET_ENVIRONMENT | os.environ)
        loading = await _prepare_cpu(config, options) if spec.on_cpu else nullcontext()
        with loading:
            from drafting.engine.server import Engine  # vLLM reads the environment as it loads

        self._engine = await Engine.start(options, staged=spec.spans_nodes)
        # A benchmark may ask for made-up acceptance. What is rolled out never may.
        await self._engine.warm_up(prove=not spec.is_synthetic or user_config is not None)
        release, hardware = (context.code_version or "")[:12], self._engine.device_name
        host = socket.gethostname()
        replica = Replica(context.replica_tag, host, hardware, self._engine.held, release)
        self._link = Link(self._engine, replica, config.fleet_settings())
        await self._link.start()
        stalls = StallDetector(config.limits.max_step_s, spec.spans_nodes)
        self._watchdog = Watchdog(self._engine, self._link, stalls)
        self._open(config, keys, context.replica_tag)

    def _open(self, config: Config, keys: Keys, name: str) -> None:
        engine, ailment = self._engine, self._watchdog.ailment
        traffic = Traffic(config.max_requests, round(config.limits.max_body_mib * 2**20))
        publish(ReplicaMetrics(self._link, traffic, ailment))
        add_routes(engine.app, self._link, ailment)
        engine.wrap(StopWhenLeft)
        engine.wrap(lambda app: Gate(app, keys, traffic, ailment))
        if provider := start_tracing(config.tracing, name):
            self._tracing, tracer = provider, provider.get_tracer("paceline")
            follow_generations(engine.client)
            put_trace_ids_in_logs()
            engine.wrap(lambda app: TraceRequests(app, tracer, config))

    def _configured(self, user_config: Any) -> Config:
        config, faults = with_user_config(self._args, user_config)
        raise_errors(replace(f, key=f"user_config.{f.key}".rstrip(".")) for f in faults)
        return config

    async def reconfigure(self, user_config: Any) -> None:
        try:
            self._link.configure(self._configured(user_config).fleet_settings())
        except PacelineError as error:
            raise ValueError(str(error)) from None

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._engine.app

    async def check_health(self) -> None:
        if problem := self._watchdog.ailment():
            raise RuntimeError(problem)

    async def __del__(self) -> None:
        if hasattr(self, "_watchdog"):
            self._watchdog.stop()
        if hasattr(self, "_tracing"):
            await asyncio.to_thread(stop_tracing, self._tracing)
        if hasattr(self, "_link"):
            await self._link.stop()
        if hasattr(self, "_engine"):
            await self._engine.close()
