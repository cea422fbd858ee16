"""The tuner's decisions, as spans."""

from opentelemetry.context import Context
from opentelemetry.trace import Tracer

from drafting.tuner.explanation import Decision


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
