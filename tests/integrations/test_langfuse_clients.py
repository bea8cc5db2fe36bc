"""The Langfuse score sink and SDK client, against the Langfuse stub."""

from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import httpx
import pytest
from evalr.contracts import (
    check_dataset_store,
    check_experiment_tracker,
    check_score_config_store,
    check_score_sink,
)
from evalr.core import Score, score_configs, sync_score_configs
from evalr.langfuse import LangfuseDatasetStore, LangfuseExperimentTracker, LangfuseScoreConfigStore
from opentelemetry import trace

from app.integrations.langfuse.clients import create_sdk_client
from app.integrations.langfuse.errors import LangfuseError, translate_sdk_errors
from app.integrations.langfuse.scores import ConfirmedScoreSink
from tests.harness.simulation import Rating
from tests.scores.helpers import get_langfuse_scores
from tests.stubs.langfuse import run_langfuse_stub


@pytest.fixture
def project():
    with run_langfuse_stub() as langfuse:
        yield langfuse.add_project("acme")


@pytest.fixture
async def client(project):
    return await create_sdk_client(project)


@pytest.fixture
async def sink(project):
    async with httpx.AsyncClient() as http_client:
        yield ConfirmedScoreSink(project, http_client)


def build_text_score(number, value="fine", **fields):
    return Score(
        id=str(number), name="a.b", value=value, data_type="TEXT", session_id="s", **fields
    )


async def test_sink_satisfies_the_evalr_contract(project, sink):
    async def get_recorded_scores():
        return get_langfuse_scores(project)

    await check_score_sink(sink, get_recorded_scores)


async def test_evalr_adapters_satisfy_their_contracts_with_the_sdk_client(project, client):
    await check_score_config_store(LangfuseScoreConfigStore(client))
    await check_dataset_store(LangfuseDatasetStore(client))
    await check_experiment_tracker(LangfuseExperimentTracker(client))
    assert {score["traceId"] for score in project.scores} < {
        span["traceId"] for span in project.spans
    }


async def test_projects_share_no_spans_even_with_the_same_public_key(project, client):
    with run_langfuse_stub() as other_langfuse:
        other_project = other_langfuse.add_project("other")
        other_project.public_key = project.public_key
        for sdk_client, name in (
            (client, "first"),
            (await create_sdk_client(other_project), "second"),
        ):
            sdk_client.start_observation(name=name).end()
            sdk_client.flush()
    assert [span["name"] for span in project.spans] == ["first"]
    assert [span["name"] for span in other_project.spans] == ["second"]
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


async def test_redirect_is_an_error_and_is_not_followed(project, sink):
    project.fail_requests(307, location=f"{project.base_url}/api/public/ingestion")
    with pytest.raises(LangfuseError, match=r"307.*base_url"):
        await sink.record([build_text_score(1)])
    assert len(project.requests) == 1


async def test_unrecognized_response_confirms_no_score(project, sink):
    project.fail_requests(200)
    with pytest.raises(LangfuseError, match="not Langfuse's"):
        await sink.record([build_text_score(1)])


async def test_retry_after_is_parsed_as_seconds_or_as_a_date(project, sink):
    in_an_hour = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    for header, expected_seconds in (("3600", 3600), (in_an_hour, 3600), ("soon", 0)):
        project.fail_requests(429, retry_after=header)
        with pytest.raises(LangfuseError) as raised:
            await sink.record([build_text_score(1)])
        assert raised.value.retry_after == pytest.approx(expected_seconds, rel=0.1)


async def test_oversized_score_is_the_only_one_rejected(project, sink):
    scores = [
        build_text_score(1),
        build_text_score(2, source={"actor": "x" * 4_000_000}),
        build_text_score(3, "🌧" * 500),
    ]
    rejections = await sink.send_scores(scores)
    assert {score_id: rejection.is_permanent for score_id, rejection in rejections.items()} == {
        "2": True
    }
    assert [score["value"] for score in project.scores] == ["fine", "🌧" * 250]


async def test_config_is_not_duplicated_after_a_lost_response(project, client):
    store, configs = LangfuseScoreConfigStore(client), score_configs(Rating)
    project.fail_requests(503, path="score-configs", applied=True)
    with pytest.raises(LangfuseError), translate_sdk_errors():
        await store.create(configs[0])
    await sync_score_configs(store, configs)
    assert [config["name"] for config in project.configs] == [config.name for config in configs]


async def test_rejected_request_is_bisected_unless_an_empty_batch_is_rejected_too(project, sink):
    project.fail_requests(403, path="ingestion")
    assert await sink.send_scores([build_text_score(1), build_text_score(2)]) == {}
    assert len(project.scores) == 2
    project.fail_requests(400, times=2)
    with pytest.raises(LangfuseError, match="400"):
        await sink.send_scores([build_text_score(3), build_text_score(4)])


async def test_otlp_headers_are_not_sent_to_langfuse(project, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "X-Team=s3cret,Authorization=Bearer%20s3cret")
    client = await create_sdk_client(project)
    client.start_observation(name="first").end()
    client.flush()
    assert [span["name"] for span in project.spans] == ["first"]
    assert "s3cret" not in str([request.headers for request in project.requests])


async def test_failed_span_exports_are_counted(project, client):
    project.fail_requests(401, path="otel")
    project.fail_requests(
        307, path="otel", location=f"{project.base_url}/api/public/otel/v1/traces"
    )
    for name in ("refused", "redirected", "accepted"):
        client.start_observation(name=name).end()
        client.flush()
    assert [span["name"] for span in project.spans] == ["accepted"]
    assert client.failed_export_count == 2
