import asyncio
import contextlib
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from serve.config import TracingConfig
from serve.deployments import health
from serve.deployments.drafter import Drafter
from serve.http.keys import Keys, is_loopback
from serve.telemetry.tracing import start_tracing
from tests.collector import collecting
from tests.servers import eventually


@pytest.mark.parametrize(
    ("keys", "given", "using", "pinning"),
    [
        (Keys(), "", None, None),
        (Keys("a"), "", 401, 401),
        (Keys("a"), "a", None, 403),
        (Keys("a", "b"), "é", 401, 401),
        (Keys("a", "b"), "b", None, None),
        (Keys("", "b"), "", None, 401),
        (Keys(vllm="c"), "", None, 401),  # vLLM's own check guards /v1
        (Keys(vllm="c"), "c", None, None),
        (Keys("a", "b", "c"), "c", None, 403),
    ],
)
def test_who_may_use_and_who_may_pin(keys, given, using, pinning):
    refusals = [keys.refusal(given, pins) for pins in (False, True)]
    assert [refusal and refusal[0] for refusal in refusals] == [using, pinning]


def test_loopback():
    assert all(map(is_loopback, ["127.0.0.1", "::1", "LOCALHOST"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "10.0.0.1", "node-1"]))


@pytest.mark.parametrize(("work", "stalls"), [("while True: pass", False), ("input()", True)])
def test_a_long_step_is_no_stall_while_the_engine_works(work, stalls):
    detector = health.StallDetector(max_step_s=600, frozen_s=0.5)
    with subprocess.Popen([sys.executable, "-c", work], stdin=subprocess.PIPE) as engine:
        try:
            detector.stalled(100)
            times = psutil.Process(engine.pid).cpu_times
            before = times().user
            time.sleep(1)
            if not stalls:  # a busy machine gives it only a part of that second
                eventually(lambda: times().user > before + 0.6)
            else:
                eventually(lambda: psutil.Process(engine.pid).status() == psutil.STATUS_SLEEPING)
            assert detector.stalled(102) == stalls
            assert detector.stalled(601)
        finally:
            engine.kill()


@contextlib.contextmanager
def child(code):
    """Once it has printed a line, and its main thread sleeps."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", f"{code}\ninput()"], **pipes) as process:
        try:
            process.stdout.readline()
            eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
            yield process
        finally:
            process.kill()


@pytest.fixture
def starved():
    """A process whose only working thread has the least claim to a core that another one fills."""
    core, done = {min(os.sched_getaffinity(0))}, threading.Event()

    def fill():
        os.sched_setaffinity(0, core)
        while not done.is_set():
            pass

    code = f"""
import hashlib, os, threading
def work():
    os.sched_setaffinity(0, {core})
    os.nice(19)
    print(flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
threading.Thread(target=work).start()"""
    with child(code) as process:
        threading.Thread(target=fill).start()
        yield process
        done.set()


def verdicts(detector):
    """Over more than its 0.2 s."""
    return [time.sleep(0.1) or detector.stalled(100) for _ in range(6)]


def test_a_starved_engine_is_no_stall_until_its_step_is_too_long(starved):
    detector = health.StallDetector(max_step_s=600, frozen_s=0.2)
    assert not any(verdicts(detector))
    assert detector.stalled(601)


def test_a_stopped_worker_is_a_stall_though_its_peer_is_runnable(starved):
    with child("print(flush=True)") as worker:
        (process := psutil.Process(worker.pid)).suspend()
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        assert verdicts(health.StallDetector(max_step_s=600, frozen_s=0.2))[-1]


def test_the_time_in_which_the_watcher_did_not_run_is_not_held_against_an_engine(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(health, "time", clock)
    with child("print(flush=True)"):
        detector, stalled_at = health.StallDetector(max_step_s=600), []
        for clock.now in (1, 10, 19, *range(20, 30)):
            stalled_at += [clock.now] * detector.stalled(clock.now)
    assert 20 < stalled_at[0] < 26


def test_a_silent_drafter_is_healthy_while_starved_and_not_once_stopped(starved):
    drafter = Drafter.__new__(Drafter)
    silent_since = time.monotonic() - 100
    drafter._drafter = SimpleNamespace(process=starved, heard_at=silent_since, stop=starved.kill)
    drafter._stalls = health.StallDetector(max_step_s=600, frozen_s=0.2)

    async def check():
        for _ in range(6):
            await asyncio.sleep(0.1)
            await drafter.check_health()

    asyncio.run(check())
    (process := psutil.Process(starved.pid)).suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    with pytest.raises(RuntimeError, match="stopped answering"):
        asyncio.run(check())


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize("told_by", ["variable", "config", "both, with the protocol"])
def test_an_endpoint_is_all_that_tracing_needs(monkeypatch, protocol, told_by):
    assert start_tracing(None, "replica") is None
    with collecting() as collector:
        endpoint, config = getattr(collector, protocol), None
        if told_by != "config":
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
            monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
        if told_by != "variable":
            named = protocol if "protocol" in told_by else None
            config = TracingConfig(endpoint=endpoint, protocol=named, sample_ratio=0)
        monkeypatch.setenv("OTEL_SERVICE_NAME", "shop")
        provider = start_tracing(config, "replica")
        header = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
        tracer = provider.get_tracer("test")
        tracer.start_span("followed", TraceContextTextMapPropagator().extract(header)).end()
        tracer.start_span("unsampled", Context()).end()
        provider.shutdown()
    assert [(s.name, s.facts["service.name"]) for s in collector.spans] == [("followed", "shop")]
