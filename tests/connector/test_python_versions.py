"""The connector on the latest Python, with only its declared dependencies.

The service cannot run on that version, so the application is a subprocess in its own environment.
"""

import asyncio
import signal
from pathlib import Path

import httpx
import pytest

from app.base.processes import build_child_options
from evalr_connector import Judge
from evalr_connector.signatures import build_signature_headers
from tests.connector import standalone_application
from tests.connector.service_state import fetch_prompt_labels, list_stored_envelopes
from tests.harness.concurrency import wait_until
from tests.harness.endpoints import ENDPOINT_ENV, SIGNING_SECRET
from tests.harness.prerequisites import require_program
from tests.harness.servers import build_environment

LATEST_PYTHON_VERSION = "3.15"
CONNECTOR_DIRECTORY = Path(__file__).parents[2] / "connector"
STARTUP_TIMEOUT_SECONDS = 300
"""Includes installing the dependencies when uv's cache is empty."""


@pytest.fixture
async def application_client(server, api, endpoint_ports):
    """An HTTP client of `standalone_application`, which serves the endpoint `app`."""
    port = endpoint_ports["app"]
    api_key = server.create_key(api.tenant, "ingest")
    # uv would reuse a cached wheel after a source file changed, so the install is editable.
    process = await asyncio.create_subprocess_exec(
        require_program("uv"),
        "run",
        "--isolated",
        "--no-project",
        f"--python={LATEST_PYTHON_VERSION}",
        f"--with-editable={CONNECTOR_DIRECTORY}",
        "--with=uvicorn",
        standalone_application.__file__,
        str(port),
        env=build_environment(EVALR_URL=api.url, EVALR_API_KEY=api_key, **ENDPOINT_ENV),
        **build_child_options(signal.SIGTERM),
    )
    client = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=90)

    async def is_listening():
        assert process.returncode is None, "The application exited. See the captured stderr."
        try:
            await client.get("/python-version")
        except httpx.ConnectError:
            return False
        return True

    try:
        await wait_until(is_listening, timeout=STARTUP_TIMEOUT_SECONDS)
        yield client
    finally:
        await client.aclose()
        if process.returncode is None:
            process.terminate()
        await process.wait()


async def test_delivery_judging_write_back_and_replay_work_on_the_latest_python(
    server, api, application_client
):
    async def list_feedback():
        return (await application_client.get("/feedback")).json()

    assert (await application_client.get("/python-version")).json() == LATEST_PYTHON_VERSION
    judge = {
        "kind": "remote",
        "endpoint": "app",
        "name": "count_characters",
        "feedback_type": "standalone_text_length",
        "input": "transcript",
    }
    await api.request_json("PUT", "/judges/length", judge)
    await api.request_json("PUT", "/rules/every-turn", {"judges": ["length"]})
    run_id = (await application_client.post("/turns")).json()

    [feedback] = await wait_until(list_feedback)
    assert feedback["event"]["target"]["run_id"] == run_id
    assert feedback["event"]["value"] == {"character_count": len("Saved.")}
    [verdict] = await wait_until(lambda: api.list_items("/verdicts", write_back="written"))
    assert verdict["envelope_seq"] == feedback["seq"]
    stored_log = await list_stored_envelopes(api)
    [rendered] = [envelope["rendered"] for envelope in stored_log if "rendered" in envelope]
    assert rendered == {"text": "Buy milk", "data": {"text": "Buy milk"}}
    assert await fetch_prompt_labels(server, api) == {run_id: "v1"}

    await api.run_job("/datasets", {"name": "turns", "input": "turn"})
    candidate = {"kind": "remote", "endpoint": "app", "name": "current"}
    experiment = {"name": "e", "dataset": "turns", "judges": ["length"], "candidate": candidate}
    result = (await api.run_job("/experiments", experiment))["result"]
    assert (result["total"], result["counts"]["completed"], result["unscored"]) == (1, 1, 0)

    # A function judge's version must survive the application's upgrade to a newer Python.
    response = await application_client.get(
        "/evaluation/", headers=build_signature_headers(SIGNING_SECRET)
    )
    [entry] = response.json()["judges"]
    assert entry["version"] == Judge(standalone_application.count_characters).version
