"""An OTLP receiver, which reads what it gets with OpenTelemetry's own protobuf classes."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def _plain(attributes):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in attributes}


class Collector(ThreadingHTTPServer):
    """While `answering` is clear, it takes requests and never replies."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.spans, self.headers, self.answering = [], [], threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    @property
    def env(self):
        address = f"http://127.0.0.1:{self.server_port}"
        return {"COUNTERFOIL_TRACE_EXPORT": "otlp", "OTEL_EXPORTER_OTLP_ENDPOINT": address, "NO_PROXY": "127.0.0.1"}

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.headers.append(self.headers)
        self.server.answering.wait()
        self.server.spans += [
            SimpleNamespace(
                name=span.name,
                trace_id=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                attributes=_plain(span.attributes),
                resource=_plain(source.resource.attributes),
            )
            for source in request.resource_spans
            for scope in source.scope_spans
            for span in scope.spans
        ]
        self.send_response(200 if self.path == "/v1/traces" else 404)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
