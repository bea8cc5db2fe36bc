"""The candidate route of the evaluation router, which replays one turn."""

import asyncio
import json

import httpx
import pytest
from artifactr.agent import ArtifactWorkspace, Session, function_model
from pydantic_ai import Agent, ModelResponse, ToolCallPart

from app.demo.agent import ARTIFACT_TYPES, CLOSING_LINE, create_planner
from evalr_connector import Candidate
from evalr_connector.signatures import build_signature_headers
from tests.harness.apps import serve_app
from tests.harness.endpoints import SIGNING_SECRET, EndpointClient, create_endpoint_app

ITINERARY = {"id": "trip", "kind": "itinerary", "data": {"text": CLOSING_LINE}}


def build_replay_call(prompt, timeout=60, **seed_fields):
    seed = {"prompt": prompt, "artifacts": [ITINERARY]} | seed_fields
    return {"example_id": "e1", "seed": seed, "timeout": timeout}


async def replay_prompt(agent, prompt, **call_options):
    """Serve `agent` as a candidate, replay `prompt`, and return the response's JSON."""
    endpoint = EndpointClient(candidates={"new": Candidate(agent, app=None)})
    response = await endpoint.post("/candidates/new", build_replay_call(prompt, **call_options))
    return response.json()


def find_run_envelopes(reply, event_type):
    """Return the envelopes of `event_type` that the replayed run wrote, excluding the seed's."""
    return [
        envelope
        for envelope in reply["envelopes"]
        if envelope["run_id"] == reply["run_id"] and envelope["event"]["type"] == event_type
    ]


def create_tool_calling_agent(tool):
    """Return an agent whose model always calls the function `tool`."""
    agent = Agent(
        function_model(lambda *_: ModelResponse(parts=[ToolCallPart("work", {})])),
        deps_type=Session[None],
        capabilities=[ArtifactWorkspace(ARTIFACT_TYPES)],
    )
    agent.tool_plain(name="work")(tool)
    return agent


async def test_replay_returns_the_whole_log_with_rendered_versions():
    history = [{"role": "person", "text": "Plan a trip"}, {"role": "agent", "text": "Done."}]
    reply = await replay_prompt(
        create_planner(), "Add a boat tour", messages=history, title="Porto"
    )
    assert (reply["status"], reply["error"], reply["usage"]["requests"]) == ("completed", None, 2)
    log = reply["envelopes"]
    assert [envelope["seq"] for envelope in log] == list(range(1, len(log) + 1))
    events = [envelope["event"] for envelope in log]
    assert events[0]["title"] == "Porto"
    messages = [event["content"] for event in events if "content" in event]
    assert messages == ["Plan a trip", "Done.", "Add a boat tour", "Done: a boat tour."]
    [edit] = find_run_envelopes(reply, "artifact_changed")
    expected_text = f"Also: a boat tour.\n{CLOSING_LINE}"
    assert edit["rendered"] == {"text": expected_text, "data": {"text": expected_text}}


@pytest.mark.parametrize(("prompt", "mode"), [("Add wine", "suggest"), ("Pack a hat", "edit")])
async def test_replay_applies_the_thread_mode_and_the_write_policy(prompt, mode):
    reply = await replay_prompt(create_planner(), prompt, mode=mode)
    assert len(find_run_envelopes(reply, "proposal_created")) == 1
    assert not find_run_envelopes(reply, "artifact_changed")
    assert not find_run_envelopes(reply, "artifact_created")


async def test_run_that_asks_a_question_has_status_paused():
    reply = await replay_prompt(create_planner(), "Plan a trip")
    assert reply["status"] == "paused"
    assert len(find_run_envelopes(reply, "run_paused")) == 1


@pytest.mark.parametrize("error", [ValueError("no seats"), asyncio.CancelledError()])
async def test_failed_run_returns_its_log_and_usage(error):
    async def raise_error():
        raise error

    reply = await replay_prompt(create_tool_calling_agent(raise_error), "Go")
    assert reply["status"] == "failed"
    assert reply["error"].startswith(type(error).__name__)
    assert reply["usage"]["requests"] == 1
    assert len(find_run_envelopes(reply, "run_ended")) == 1


async def test_run_that_exceeds_its_timeout_is_cancelled_and_leaks_no_task():
    async def block_forever():
        await asyncio.Event().wait()

    initial_tasks = asyncio.all_tasks()
    reply = await replay_prompt(create_tool_calling_agent(block_forever), "Go", timeout=0.3)
    assert (reply["status"], reply["error"]) == ("timed_out", "the turn took more than 0.3 s")
    if new_tasks := asyncio.all_tasks() - initial_tasks:
        _, pending_tasks = await asyncio.wait(new_tasks, timeout=30)
        assert not pending_tasks


@pytest.mark.parametrize(
    ("artifact", "expected_text"),
    [(ITINERARY | {"kind": "ticket"}, "ticket"), (ITINERARY | {"data": {"days": 3}}, "days")],
)
async def test_invalid_seed_artifact_fails_the_replay_with_the_cause(artifact, expected_text):
    reply = await replay_prompt(create_planner(), "Add wine", artifacts=[artifact])
    assert (reply["status"], reply["run_id"]) == ("failed", None)
    assert expected_text in reply["error"]


async def test_client_disconnect_cancels_the_run():
    tool_started = asyncio.Event()
    tool_stopped = asyncio.Event()

    async def block_forever():
        tool_started.set()
        try:
            await asyncio.Event().wait()
        finally:
            tool_stopped.set()

    candidate = Candidate(create_tool_calling_agent(block_forever), app=None)
    app = create_endpoint_app(candidates={"new": candidate})
    body = json.dumps(build_replay_call("Go", timeout=600)).encode()
    headers = build_signature_headers(SIGNING_SECRET, body) | {"content-type": "application/json"}
    async with serve_app(app) as url, httpx.AsyncClient(timeout=60) as http, asyncio.timeout(60):
        request_task = asyncio.create_task(
            http.post(f"{url}/evaluation/candidates/new", content=body, headers=headers)
        )
        await tool_started.wait()
        assert not tool_stopped.is_set()
        request_task.cancel()
        await tool_stopped.wait()
