"""Exports scores over OTLP as OpenTelemetry evaluation events, which evalr's sink builds.

The SDK's logs API is still private, and slow to import, so each function imports what it needs.
"""

import asyncio
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from evalr.core import Score

from app.integrations.opentelemetry import create_exporter_session
from app.service import Service

if TYPE_CHECKING:
    from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter


class EventExportError(Exception):
    """The collector did not accept the events."""


def is_event_export_enabled() -> bool:
    """Return whether the environment explicitly enables the export of logs over OTLP.

    Events contain users' comments, so `OTEL_EXPORTER_OTLP_ENDPOINT` alone does not enable them.
    """
    if exporters := os.environ.get("OTEL_LOGS_EXPORTER"):
        return "otlp" in exporters.replace(",", " ").split()
    return bool(os.environ.get("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT"))


async def export_events(service: Service, score_groups: Iterable[Sequence[Score]]) -> None:
    """Export the scores, and raise `EventExportError` unless the collector accepts them.

    Each group must be the scores of one piece of feedback, because evalr's sink explains a score
    with the text of any other score on the same trace that is recorded with it.
    """
    from evalr.online import OtelEventSink
    from opentelemetry.sdk._logs import LoggerProvider
    from opentelemetry.sdk._logs.export import (
        InMemoryLogRecordExporter,
        LogRecordExportResult,
        SimpleLogRecordProcessor,
    )

    event_buffer = InMemoryLogRecordExporter()
    provider = LoggerProvider(shutdown_on_exit=False)
    provider.add_log_record_processor(SimpleLogRecordProcessor(event_buffer))
    sink = OtelEventSink(provider)
    for scores in score_groups:
        await sink.record(scores)
    events = event_buffer.get_finished_logs()
    result = await asyncio.to_thread(lambda: service.get_resource(_create_exporter).export(events))
    if result is not LogRecordExportResult.SUCCESS:
        raise EventExportError(
            "The collector did not accept the events. The worker's log has the cause."
        )


def _create_exporter(service: Service) -> OTLPLogExporter:
    """Create the service's OTLP log exporter, which shuts down when the service closes."""
    from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter

    exporter = OTLPLogExporter(session=create_exporter_session())
    service.exit_stack.callback(exporter.shutdown)
    return exporter
