"""The server span of a request."""

import httpx
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from app.main import create_app
from app.settings import Settings


@pytest.fixture
def exporter(monkeypatch):
    """Collects the spans of applications that are created during the test."""
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_SEMCONV_STABILITY_OPT_IN", "database")
    return exporter


async def test_each_request_has_one_server_span_without_the_exception_message(exporter):
    app, secret = create_app(Settings(), ""), "zq" + "private"

    @app.post("/failures/{name}")
    async def raise_error(name: str):
        raise KeyError(secret)

    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, base_url="http://service") as client:
        assert (await client.get("/healthz")).status_code == 200
        assert (await client.post("/failures/a%2Fb", content="body")).json()["code"] == "internal"

    spans = exporter.get_finished_spans()
    assert [
        (span.name, span.kind, span.attributes["http.response.status_code"]) for span in spans
    ] == [
        ("GET /healthz", trace.SpanKind.SERVER, 200),
        ("POST /failures/{name}", trace.SpanKind.SERVER, 500),
    ]
    assert {span.instrumentation_scope.name for span in spans} == {
        "opentelemetry.instrumentation.fastapi"
    }
    assert "KeyError" in spans[1].status.description
    assert spans[0].attributes["client.address"] == "REDACTED"
    assert spans[0].attributes["user_agent.original"] == "REDACTED"
    assert secret not in spans[1].to_json()
