"""A stub OpenTelemetry collector that accepts OTLP over HTTP."""

from contextlib import contextmanager

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.requests import Request
from starlette.responses import Response

from tests.harness.apps import serve_app_in_thread


class CollectorStub:
    """An ASGI application that records spans, metric names and log events.

    While `status` is not 200, it responds with that status and records nothing.
    """

    def __init__(self):
        self.url = ""
        self.status = 200
        self.spans, self.metric_names, self.events = [], set(), []

    async def __call__(self, scope, receive, send):
        body = await Request(scope, receive).body()
        status = self.status
        if status == 200:
            recorders = {
                "/v1/traces": self._record_spans,
                "/v1/metrics": self._record_metrics,
                "/v1/logs": self._record_events,
            }
            recorders[scope["path"]](body)
        await Response(status_code=status)(scope, receive, send)

    def _record_spans(self, body):
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]

    def _record_metrics(self, body):
        for resource in ExportMetricsServiceRequest.FromString(body).resource_metrics:
            for scope in resource.scope_metrics:
                self.metric_names |= {metric.name for metric in scope.metrics}

    def _record_events(self, body):
        for resource in ExportLogsServiceRequest.FromString(body).resource_logs:
            for scope in resource.scope_logs:
                self.events += [_decode_event(record) for record in scope.log_records]


def _decode_event(record):
    event = {"name": record.event_name, "trace_id": record.trace_id.hex()}
    for attribute in record.attributes:
        event[attribute.key] = getattr(attribute.value, attribute.value.WhichOneof("value"))
    return event


@contextmanager
def run_collector():
    """Serve a `CollectorStub` in a thread, and yield it."""
    collector = CollectorStub()
    with serve_app_in_thread(collector) as collector.url:
        yield collector
