"""OpenTelemetry's exporters and request instrumentation, which the `OTEL_*` variables enable.

The SDK is slow to import, so each function imports what it needs.
"""

import os
from typing import TYPE_CHECKING, Literal

from opentelemetry import metrics, trace

from app.base.errors import ConfigurationError

if TYPE_CHECKING:
    import requests
    from fastapi import FastAPI

type Signal = Literal["TRACES", "METRICS", "LOGS"]


def is_signal_exported(signal: Signal) -> bool:
    """Return whether the environment gives `signal` an OTLP endpoint and does not disable it."""
    endpoint_variables = ("OTEL_EXPORTER_OTLP_ENDPOINT", f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    is_disabled = os.environ.get(f"OTEL_{signal}_EXPORTER") == "none"
    return any(map(os.environ.get, endpoint_variables)) and not is_disabled


def validate_exporter_protocols() -> None:
    """Raise `ConfigurationError` if an exported signal is set to gRPC, which is not supported."""
    for signal in ("TRACES", "METRICS", "LOGS"):
        variables = (f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
        variable = next(filter(os.environ.get, variables), None)
        if is_signal_exported(signal) and variable and os.environ[variable] == "grpc":
            raise ConfigurationError(
                f"{variable}: must be http/protobuf, usually on the collector's port 4318"
            )


def configure_exporters() -> None:
    """Install the global tracer and meter providers for the signals that are exported."""
    exports_traces, exports_metrics = is_signal_exported("TRACES"), is_signal_exported("METRICS")
    if not exports_traces and not exports_metrics:
        return
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if "service.name=" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        os.environ.setdefault("OTEL_SERVICE_NAME", "evalr-server")
    if exports_traces:
        provider = TracerProvider()
        span_exporter = OTLPSpanExporter(session=create_exporter_session())
        provider.add_span_processor(BatchSpanProcessor(span_exporter))
        trace.set_tracer_provider(provider)
    if exports_metrics:
        metric_exporter = OTLPMetricExporter(session=create_exporter_session())
        metrics.set_meter_provider(MeterProvider([PeriodicExportingMetricReader(metric_exporter)]))


def instrument_requests(app: FastAPI) -> None:
    """Record one server span and the HTTP metrics for each request, if either is exported."""
    if not is_signal_exported("TRACES") and not is_signal_exported("METRICS"):
        return
    from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor

    # The only switch for the stable names, such as `http.server.request.duration`.
    opt_ins = os.environ.get("OTEL_SEMCONV_STABILITY_OPT_IN", "")
    os.environ["OTEL_SEMCONV_STABILITY_OPT_IN"] = f"{opt_ins},http"
    FastAPIInstrumentor.instrument_app(
        app, exclude_spans=["receive", "send"], server_request_hook=_redact_caller
    )


def _redact_caller(span: trace.Span, _scope: object) -> None:
    """Overwrite the span attributes that identify the caller's machine and browser."""
    span.set_attributes({"client.address": "REDACTED", "user_agent.original": "REDACTED"})


def create_exporter_session() -> requests.Session:
    """Create a session that raises on a redirect, which an OTLP exporter takes for a success."""
    import requests

    def raise_on_redirect(response: requests.Response, **_: object) -> None:
        if 300 <= response.status_code < 400:
            raise requests.HTTPError(f"{response.status_code}: redirects are not followed")

    session = requests.Session()
    session.hooks["response"].append(raise_on_redirect)
    return session
