"""Where spans go, from the config's `tracing` and OpenTelemetry's standard variables."""

import logging
import os
import threading
from collections.abc import Sequence

import httpx
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_INSTANCE_ID, SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, ParentBased, Sampler, TraceIdRatioBased
from opentelemetry.trace import Tracer

from drafting.tuner.explanation import Decision
from serve.config import TracingConfig

logger = logging.getLogger("ray.serve")

_PATH = "/v1/traces"
_FLUSH_SECONDS = 2
_SNIFF_SECONDS = 10  # what OTLP gives an export


def _variable(name: str) -> str:
    names = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def start_tracing(
    config: TracingConfig | None, instance: str, sample_all: bool = False
) -> TracerProvider | None:
    """A provider of Paceline's own, since Ray and vLLM may each set the global one."""
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    if exporter == "none" or not (config or _variable("ENDPOINT") or exporter == "otlp"):
        return None
    config = config or TracingConfig()
    try:
        sampler = ALWAYS_ON if sample_all else _sampler(config)
        provider = TracerProvider(sampler, _resource(config, instance), shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(_Exporter(config)))
    except ValueError as error:
        logger.warning("Tracing is off; check the OTEL_ variables: %s", error)
        return None
    return provider


def stop_tracing(provider: TracerProvider) -> None:
    """A dead collector must not hold up a replica that is stopping."""
    flush = threading.Thread(target=provider.shutdown, daemon=True)
    flush.start()
    flush.join(_FLUSH_SECONDS)


def trace_decision(tracer: Tracer, method: str, hardware: str, decision: Decision) -> None:
    facts: dict[str, str | int] = {
        "paceline.method": method,
        "paceline.hardware": hardware,
        "paceline.batch_size": decision.batch_size,
        "paceline.previous_k": decision.from_k,
        "paceline.k": decision.to_k,
        "paceline.reason": decision.reason,
    }
    tracer.start_span("tuner decision", Context(), attributes=facts).end()


def _sampler(config: TracingConfig) -> Sampler:
    if config.sample_ratio is not None:
        return ParentBased(TraceIdRatioBased(config.sample_ratio))
    chosen = TracerProvider(shutdown_on_exit=False).sampler  # by OTEL_TRACES_SAMPLER
    return ParentBased(chosen, remote_parent_not_sampled=chosen)


def _resource(config: TracingConfig, instance: str) -> Resource:
    name = config.service_name or str(Resource.create().attributes[SERVICE_NAME])
    name = "paceline" if name.startswith("unknown_service") else name
    return Resource.create({SERVICE_NAME: name, SERVICE_INSTANCE_ID: instance})


class _Exporter(SpanExporter):
    """Where no protocol is named, it finds out which one the collector speaks."""

    def __init__(self, config: TracingConfig) -> None:
        self._endpoint = config.endpoint
        self._protocol = config.protocol or _variable("PROTOCOL").lower()
        self._exporter: SpanExporter | None = None

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if not self._exporter and (protocol := self._protocol or self._sniff()):
            self._exporter = self._over_grpc() if protocol == "grpc" else self._over_http()
        return self._exporter.export(spans) if self._exporter else SpanExportResult.FAILURE

    def shutdown(self) -> None:
        if self._exporter:
            self._exporter.shutdown()

    def _sniff(self) -> str | None:
        endpoint = self._endpoint or _variable("ENDPOINT")
        if not endpoint.lower().startswith(("http://", "https://")):
            return "grpc"
        try:
            url = httpx.URL(endpoint)
            if url.port == 4317:
                return "grpc"
            if url.port == 4318 or url.scheme == "https" or url.path != "/":
                return "http"
            httpx.head(url, timeout=_SNIFF_SECONDS, trust_env=False)
        except (httpx.RemoteProtocolError, httpx.ReadError):  # gRPC hangs up on HTTP/1.1
            return "grpc"
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            logger.warning("Dropping spans, since the collector does not answer: %r", error)
            return None
        return "http"

    def _over_grpc(self) -> SpanExporter:
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

        return OTLPSpanExporter(self._endpoint)

    def _over_http(self) -> SpanExporter:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        root = self._endpoint and self._endpoint.rstrip("/").removesuffix(_PATH)
        return OTLPSpanExporter(root and root + _PATH)
