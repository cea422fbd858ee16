"""One trace for each request."""

import logging
import time
from contextvars import ContextVar
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from drafting.engine.generations import Generation, generations
from serve.config import Config
from serve.http.disconnects import LEFT
from serve.http.tenants import TENANT

logger = logging.getLogger("ray.serve")

_POLLED = ("/health", "/ping", "/metrics", "/speculation")
_PHASES = ("queue", "prefill", "decode")
_trace_id: ContextVar[int] = ContextVar("trace_id", default=0)


def put_trace_ids_in_logs() -> None:
    make_record = logging.getLogRecordFactory()

    def with_trace_id(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if (trace_id := _trace_id.get()) and isinstance(record.msg, str):
            record.msg += f" trace_id={trace_id:032x}"
        return record

    logging.setLogRecordFactory(with_trace_id)


class TraceRequests:
    """The engine's spans are made when the request ends, so nothing is done for each token."""

    def __init__(self, app: ASGIApp, tracer: Tracer, config: Config) -> None:
        self._app, self._tracer, self._model = app, tracer, config.served_name
        drafter = config.drafter
        self._separate = bool(config.drafter_spec())
        self._constants = {
            "gen_ai.provider.name": "vllm",
            "gen_ai.request.model": self._model,
            "gen_ai.response.model": self._model,
            "paceline.method": drafter.method if drafter else "none",
            **({"paceline.placement": drafter.placement} if drafter else {}),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        method, path, headers = scope["method"], get_route_path(scope), Headers(scope=scope)
        if method == "GET" and path in _POLLED and "traceparent" not in headers:
            return await self._app(scope, receive, send)
        caller = TraceContextTextMapPropagator().extract(headers, Context())
        span = self._tracer.start_span(method, caller, SpanKind.SERVER)
        followed: list[Generation] = []
        status = 0

        async def note_status(message: Message) -> None:
            nonlocal status
            status = status or message.get("status", 0)
            await send(message)

        named = _trace_id.set(span.get_span_context().trace_id)
        following = generations.set(followed if span.is_recording() else None)
        try:
            return await self._app(scope, receive, note_status if span.is_recording() else send)
        finally:
            try:
                if span.is_recording():
                    self._finish(span, scope, path, status, followed)
            except Exception:
                logger.exception("Paceline could not trace a request")
            generations.reset(following)
            _trace_id.reset(named)

    def _finish(
        self, span: Span, scope: Scope, path: str, status: int, followed: list[Generation]
    ) -> None:
        """An error's message may quote the prompt, so only its kind is recorded."""
        method, left = scope["method"], scope.get(LEFT, False)
        span.set_attributes({"http.request.method": method, "url.scheme": scope.get("scheme", "")})
        tenant = {"paceline.tenant": scope[TENANT]} if TENANT in scope else {}
        span.set_attributes({"url.path": scope["path"], **tenant})
        if route := getattr(scope.get("route"), "path", None):
            span.update_name(f"{method} {route}")
            span.set_attribute("http.route", route)
        if status:
            span.set_attribute("http.response.status_code", status)
        # A stream that breaks has sent its 200 already.
        broken = any(g.finish_reason in (None, "error") for g in followed) and status < 400
        ending = "engine_error" if broken or not status else str(status)
        outcome = "cancelled" if left else ending
        if outcome != str(status) or status >= 400:
            span.set_attribute("error.type", outcome)
        if outcome == "engine_error" or status >= 500:
            span.set_status(StatusCode.ERROR)
        operation = "text_completion" if path == "/v1/completions" else "chat"
        for generation in followed:
            self._add_generation(span, generation, operation, outcome, tenant)
        logger.info("%s %s %s", method, route or "-", outcome)
        span.end()

    def _add_generation(
        self,
        parent: Span,
        generation: Generation,
        operation: str,
        outcome: str,
        tenant: dict[str, str],
    ) -> None:
        now, tally = time.monotonic(), generation.speculation
        offset = time.time_ns() - round(now * 1e9)

        def add(name: str, under: Span, start: float, end: float, facts: Any = None) -> Span:
            context = trace.set_span_in_context(under, Context())
            span = self._tracer.start_span(
                name, context, attributes=facts, start_time=offset + round(start * 1e9)
            )
            if facts and facts.get("error.type", "cancelled") != "cancelled":
                span.set_status(StatusCode.ERROR)
            span.end(offset + round(max(start, end) * 1e9))
            return span

        marks = [mark for mark in generation.marks() if mark]
        if not generation.finish_reason or len(marks) < 4:
            marks = [*marks[:3], now]
        facts = self._constants | generation.facts | tenant
        unfinished = "cancelled" if outcome == "cancelled" else "error"
        if generation.finish_reason in (None, "error"):
            facts["error.type"] = outcome
        facts |= {
            "gen_ai.operation.name": operation,
            "gen_ai.response.finish_reasons": [generation.finish_reason or unfinished],
            "paceline.k": tally.k,
            "paceline.drafted_tokens": tally.drafted,
            "paceline.accepted_tokens": tally.accepted,
        }
        for source, (drafted, accepted) in tally.by_source.items():
            facts[f"paceline.{source}.drafted_tokens"] = drafted
            facts[f"paceline.{source}.accepted_tokens"] = accepted
        whole = add(f"{operation} {self._model}", parent, marks[0], marks[-1], facts)
        for name, start, end in zip(_PHASES, marks, marks[1:], strict=False):
            phase = add(name, whole, start, end)
            if name == "decode" and self._separate:  # the waits of all its steps, laid end to end
                share = {"paceline.drafter.wait_seconds": tally.waited}
                add("drafter", phase, start, min(end, start + tally.waited), share)
