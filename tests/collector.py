"""An OTLP receiver, for gRPC and for HTTP."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


def _plain(value):
    held = getattr(value, value.WhichOneof("value"))
    return list(map(_plain, held.values)) if hasattr(held, "values") else held


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans, self.raw = [], []

    def Export(self, request, _context):
        self.raw.append(request.SerializeToString())
        for batch in request.resource_spans:
            resource = {a.key: _plain(a.value) for a in batch.resource.attributes}
            self.spans += (
                SimpleNamespace(
                    name=span.name,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    start=span.start_time_unix_nano,
                    end=span.end_time_unix_nano,
                    failed=span.status.code == 2,
                    facts=resource | {a.key: _plain(a.value) for a in span.attributes},
                )
                for scope in batch.scope_spans
                for span in scope.spans
            )
        return messages.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """Its spans by name, once the server's has come, which ends last."""
        spans = {span.name: span for span in self.spans if span.trace == trace_id}
        return any(name.startswith(("POST", "GET")) for name in spans) and spans


@contextlib.contextmanager
def collecting():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collector.Export(messages.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    over_grpc = grpc.server(ThreadPoolExecutor(2))
    service.add_TraceServiceServicer_to_server(collector, over_grpc)
    collector.grpc = f"http://127.0.0.1:{over_grpc.add_insecure_port('127.0.0.1:0')}"
    over_grpc.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as over_http:
        collector.http = f"http://127.0.0.1:{over_http.server_port}"
        threading.Thread(target=over_http.serve_forever).start()
        try:
            yield collector
        finally:
            over_http.shutdown()
            over_grpc.stop(0)
