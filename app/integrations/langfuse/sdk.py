"""A Langfuse SDK client that is isolated from other clients, and detects lost spans.

This module uses private names of the SDK, which is why the SDK is pinned to a minor version. It is
slow to import, so import it where a client is created.
"""

import copy
import os
from base64 import b64encode
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Any, Self

import httpx
from langfuse import Langfuse
from langfuse._client.resource_manager import LangfuseResourceManager
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.util.re import parse_env_headers

from app.config import LangfuseConfig
from app.integrations.langfuse.errors import build_status_error
from app.integrations.langfuse.scores import TIMEOUT_SECONDS
from app.integrations.opentelemetry import create_exporter_session


class SdkClient(Langfuse):
    """An SDK client for one project, with its own tracer provider. Its calls block."""

    def __init__(self, project: LangfuseConfig) -> None:
        self._span_exporter = _FailureCountingExporter(project)
        http_client = httpx.Client(
            timeout=TIMEOUT_SECONDS, event_hooks={"response": [_prevent_score_config_retry]}
        )
        # The SDK shares one set of resources between all clients with the same public key, even
        # if their servers differ, so each client is removed from its registry.
        with LangfuseResourceManager._lock:
            super().__init__(
                base_url=project.base_url,
                public_key=project.public_key,
                secret_key=project.secret_key,
                timeout=TIMEOUT_SECONDS,
                httpx_client=http_client,
                span_exporter=self._span_exporter,
                tracer_provider=TracerProvider(sampler=ALWAYS_ON),
            )
            resources = LangfuseResourceManager._instances.pop(project.public_key)
        # Media is uploaded to a URL that Langfuse chooses, which the operator did not configure.
        # The only public way to disable that is an environment variable.
        resources._media_manager._enabled = False

    @property
    def failed_export_count(self) -> int:
        """The number of span batches that were lost so far, which `flush` does not report."""
        return self._span_exporter.failure_count

    def copy_for_experiment(self, experiment_id: str) -> Self:
        """Return a copy that adds every `run_experiment` call to one experiment, without scores.

        evalr's tracker passes no `experiment_id`, so each call would create an experiment. The
        SDK's `create_score` loses scores silently, so the caller sends them itself.
        """
        client: Any = copy.copy(self)
        client.run_experiment = partial(client.run_experiment, experiment_id=experiment_id)
        client.create_score = lambda **_: None
        return client


class _FailureCountingExporter(OTLPSpanExporter):
    """Exports spans to a project as the SDK's own exporter does, and counts failed exports."""

    def __init__(self, project: LangfuseConfig) -> None:
        credentials = b64encode(f"{project.public_key}:{project.secret_key}".encode()).decode()
        headers = _build_empty_collector_headers() | {
            "authorization": f"Basic {credentials}",
            "x-langfuse-ingestion-version": "4",
            "x-langfuse-public-key": project.public_key,
            "x-langfuse-sdk-name": "python",
            "x-langfuse-sdk-version": version("langfuse"),
        }
        super().__init__(
            endpoint=f"{project.base_url}/api/public/otel/v1/traces",
            headers=headers,
            timeout=TIMEOUT_SECONDS,
            session=create_exporter_session(),
        )
        self.failure_count = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """Export `spans`, and increment `failure_count` if the export fails or raises."""
        result = SpanExportResult.FAILURE
        try:
            result = super().export(spans)
        finally:
            if result is not SpanExportResult.SUCCESS:
                self.failure_count += 1
        return result


def _build_empty_collector_headers() -> dict[str, str]:
    """Return an empty value for each header that is set in `OTEL_EXPORTER_OTLP_*HEADERS`.

    Every OTLP exporter adds those headers, and they hold the keys of the operator's own collector.
    """
    variables = ("OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS")
    header_list = ",".join(os.environ.get(variable, "") for variable in variables)
    return dict.fromkeys(parse_env_headers(header_list, liberal=True), "")


def _prevent_score_config_retry(response: httpx.Response) -> None:
    """Raise before the SDK retries a score config request, which could create a duplicate."""
    if response.is_error and response.url.path.endswith("/public/score-configs"):
        raise build_status_error(response.status_code, response.headers)
