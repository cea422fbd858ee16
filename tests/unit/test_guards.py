import subprocess
import sys
import time

import psutil
import pytest
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from serve.config import TracingConfig
from serve.deployments import health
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
def test_a_long_step_is_no_stall_while_the_engine_works(monkeypatch, work, stalls):
    monkeypatch.setattr(health, "_FROZEN_SECONDS", 0.5)
    detector = health.StallDetector(max_step_s=600)
    with subprocess.Popen([sys.executable, "-c", work], stdin=subprocess.PIPE) as engine:
        try:
            detector.stalled(100)
            times = psutil.Process(engine.pid).cpu_times
            before = times().user
            time.sleep(1)
            if not stalls:  # a busy machine gives it only a part of that second
                eventually(lambda: times().user > before + 0.6)
            assert detector.stalled(102) == stalls
            assert detector.stalled(601)
        finally:
            engine.kill()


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
