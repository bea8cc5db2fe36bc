"""The demo application, served over HTTP with its connector and evaluation router."""

import json
import uuid

import httpx
import pytest

from app.demo.agent import CLOSING_LINE
from app.demo.application import create_application
from evalr_connector.signatures import build_signature_headers
from tests.connector.service_state import list_stored_envelopes
from tests.harness.apps import serve_app
from tests.harness.concurrency import wait_until
from tests.harness.endpoints import SIGNING_SECRET


@pytest.fixture
async def demo_client(api):
    """An HTTP client of a running demo application."""
    application = create_application(url=api.url, api_key=api.key, secret=SIGNING_SECRET)
    async with (
        serve_app(application) as url,
        httpx.AsyncClient(base_url=url, timeout=90) as client,
    ):
        yield client


async def send_signed_request(client, method, path, body=None):
    """Send a signed request to the evaluation router and return the response's JSON."""
    content = json.dumps(body).encode() if body else b""
    headers = build_signature_headers(SIGNING_SECRET, content)
    headers["content-type"] = "application/json"
    response = await client.request(method, f"/evaluation{path}", content=content, headers=headers)
    return response.raise_for_status().json()


async def test_stored_log_equals_the_log_from_artifactrs_api(api, demo_client):
    for command in (
        {"type": "create_thread", "thread_id": "t"},
        {"type": "post_message", "thread_id": "t", "content": "Plan 3 days in Lisbon"},
    ):
        frame = {"type": "command", "command_id": uuid.uuid4().hex, "command": command}
        (await demo_client.post("/workspaces/w/commands", json=frame)).raise_for_status()
    stored_log = await wait_until(
        lambda: list_stored_envelopes(api),
        lambda log: log and log[-1]["event"]["type"] == "run_ended",
    )
    [rendered] = [envelope.pop("rendered") for envelope in stored_log if "rendered" in envelope]
    assert rendered["text"].startswith("# 3 days in Lisbon")
    assert stored_log == (await demo_client.get("/workspaces/w/events")).json()


async def test_demo_judge_rates_the_current_candidate_above_the_hasty_one(demo_client):
    [judge] = (await send_signed_request(demo_client, "GET", "/"))["judges"]
    itinerary = {"id": "trip", "kind": "itinerary", "data": {"text": CLOSING_LINE}}
    seed = {"prompt": "Add a boat tour", "artifacts": [itinerary]}
    ratings = []
    for candidate in ("current", "hasty"):
        replay = await send_signed_request(
            demo_client, "POST", f"/candidates/{candidate}", {"example_id": "e", "seed": seed}
        )
        turns = [
            {
                "role": "agent" if envelope["actor"]["kind"] == "agent" else "person",
                "text": envelope["event"]["content"],
            }
            for envelope in replay["envelopes"]
            if envelope["event"].get("content")
        ]
        call = {"version": judge["version"], "input": {"request": seed["prompt"], "turns": turns}}
        reply = await send_signed_request(demo_client, "POST", f"/judges/{judge['name']}", call)
        ratings.append(reply["verdict"]["value"]["rating"])
    assert ratings == [5, 1]
