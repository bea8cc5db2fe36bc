"""The retry policy for Langfuse, and the SDK client's settings."""

import asyncio
import base64
import os
import threading

import httpx
import pytest
from evalr.core import Score

from app.integrations.langfuse.clients import create_sdk_client
from app.integrations.langfuse.errors import LANGFUSE_RETRY_POLICY, LangfuseError
from app.integrations.langfuse.scores import ConfirmedScoreSink
from tests.stubs.langfuse import run_langfuse_stub

SCORE = Score(id="1", name="rating.stars", value=4, data_type="NUMERIC", session_id="session")


@pytest.fixture
def project():
    with run_langfuse_stub() as langfuse:
        yield langfuse.add_project("acme")


@pytest.fixture
def delays(monkeypatch):
    """The delays between retries, which take no time."""
    recorded_delays = []
    real_sleep, test_thread = asyncio.sleep, threading.current_thread()

    async def record_delay(seconds):
        if threading.current_thread() is not test_thread:  # A stub's server.
            await real_sleep(seconds)
            return
        if seconds:
            recorded_delays.append(seconds)
        await real_sleep(0)

    monkeypatch.setattr(asyncio, "sleep", record_delay)
    return recorded_delays


async def record_score(project, transport=None):
    async with httpx.AsyncClient(transport=transport) as http_client:
        sink = ConfirmedScoreSink(project, http_client)
        await LANGFUSE_RETRY_POLICY.call(lambda: sink.record([SCORE]))


async def test_rate_limits_and_server_errors_are_retried(project, delays):
    project.fail_requests(429, retry_after=7)
    project.fail_requests(503)
    project.fail_requests(429, retry_after=3600)
    await record_score(project)
    assert delays == [7, pytest.approx(1.5, abs=0.5), 120]
    assert len(project.scores) == 1


async def test_network_errors_are_retried_up_to_the_attempt_limit(project, delays):
    def refuse_connection(request):
        raise httpx.ConnectError("refused")

    with pytest.raises(LangfuseError, match="ConnectError"):
        await record_score(project, httpx.MockTransport(refuse_connection))
    assert len(delays) == LANGFUSE_RETRY_POLICY.max_attempts - 1


@pytest.mark.parametrize("status", [200, 307, 401, 404])
async def test_permanent_errors_are_not_retried(project, delays, status):
    project.fail_requests(status)
    with pytest.raises(LangfuseError):
        await record_score(project)
    assert len(project.requests) == 1


async def test_an_invalid_score_is_not_retried(project, delays):
    project.get_rejection_status = lambda score: 400
    with pytest.raises(LangfuseError, match="1 of 1 scores failed"):
        await record_score(project)
    assert delays == []


async def test_spans_use_ingestion_version_4_and_upload_no_media(project):
    client = await create_sdk_client(project)
    image = f"data:image/png;base64,{base64.b64encode(b'pixels').decode()}"
    client.start_observation(name="with-image", input=image).end()
    client.flush()
    [request] = project.requests
    assert request.headers["x-langfuse-ingestion-version"] == "4"
    assert image in project.spans[0]["attributes"]["langfuse.observation.input"]
    assert "LANGFUSE_MEDIA_UPLOAD_ENABLED" not in os.environ
