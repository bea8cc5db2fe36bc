"""OpenTelemetry export and structured logs."""

import asyncio
import json
import logging

from opentelemetry import trace

from app.base.logs import JsonFormatter
from tests.harness.concurrency import wait_until
from tests.stubs.collector import run_collector

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"


async def test_environment_variables_enable_telemetry_export_and_cors(launch_server):
    with run_collector() as collector:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_BSP_SCHEDULE_DELAY": "100",
            "OTEL_METRIC_EXPORT_INTERVAL": "500",
            "EVALR_CORS_ORIGINS": "https://a.example, https://b.example",
        }
        with launch_server(env=env, with_worker=False) as server:
            async with server.create_client() as api:
                headers = {
                    "traceparent": f"00-{TRACE_ID}-{'1' * 16}-01",
                    "origin": "https://b.example",
                }
                response = await api.get("/measures", headers=headers)
            assert response.headers["access-control-allow-origin"] == "https://b.example"
            await wait_until(lambda: any(span.name == "GET /measures" for span in collector.spans))
            expected_metrics = {
                "evalr.workers.alive",
                "evalr.queue.oldest_age",
                "evalr.follower.lag",
            }
            await wait_until(lambda: expected_metrics <= collector.metric_names)
            await asyncio.to_thread(server.stop)
    trace_ids = {span.name: span.trace_id.hex() for span in collector.spans}
    assert trace_ids["GET /measures"] == TRACE_ID


def test_log_record_keeps_only_the_first_line_of_its_message():
    record = logging.makeLogRecord({"msg": "Task exception was never retrieved\nKeyError('Hi')"})
    assert "Hi" not in JsonFormatter().format(record)


def test_log_record_has_the_trace_id_and_omits_the_exception_message():
    private_text = "my " + "secret"
    span = trace.NonRecordingSpan(trace.SpanContext(int(TRACE_ID, 16), 1, is_remote=False))
    try:
        raise ValueError(private_text)
    except ValueError as error:
        record = logging.makeLogRecord({"msg": "It failed", "exc_info": (ValueError, error, None)})
    with trace.use_span(span):
        line = JsonFormatter().format(record)
    assert json.loads(line).items() >= {"trace_id": TRACE_ID, "error": "ValueError"}.items()
    assert private_text not in line
