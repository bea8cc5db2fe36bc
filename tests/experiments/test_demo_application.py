"""Real turns of a real artifactr server, replayed against its own agents."""

import uuid
from contextlib import asynccontextmanager

import httpx

from app.demo.application import create_application
from tests.experiments.helpers import (
    RECORDED_CANDIDATE,
    build_counts,
    compare_experiments,
    list_items,
    run_experiment,
)
from tests.harness.apps import serve_app
from tests.harness.concurrency import wait_until
from tests.harness.endpoints import SIGNING_SECRET

THREAD_STEPS = {
    "edit": ["Plan 3 days in Lisbon", "Add a boat tour"],
    "suggest": ["Plan 2 days in Porto", "suggest", "Add a wine tasting"],
    "policy": ["Pack boots and a hat"],
    "pause": ["Plan a trip"],
}


@asynccontextmanager
async def serve_planner(api, port):
    """Serve the demo application, and yield a client of its workspace and its connector."""
    application = create_application(url=api.url, api_key=api.key, secret=SIGNING_SECRET)
    async with (
        serve_app(application, port) as url,
        httpx.AsyncClient(base_url=f"{url}/workspaces/w") as http,
    ):
        yield http, application.state.connector


async def run_conversations(http):
    """Run every thread of `THREAD_STEPS`, waiting for each turn to end."""

    async def send_command(type, **fields):
        frame = {"type": "command", "command_id": uuid.uuid4().hex}
        response = await http.post("/commands", json=frame | {"command": {"type": type, **fields}})
        response.raise_for_status()

    async def count_ended_turns():
        log = (await http.get("/events")).json()
        return sum(envelope["event"]["type"] in ("run_ended", "run_paused") for envelope in log)

    for thread, steps in THREAD_STEPS.items():
        await send_command("create_thread", thread_id=thread)
        for step in steps:
            if step == "suggest":
                await send_command("set_thread_mode", thread_id=thread, mode=step)
                continue
            previous_count = await count_ended_turns()
            await send_command("post_message", thread_id=thread, content=step)
            await wait_until(count_ended_turns, previous_count.__lt__)


def summarize_item(item):
    """Return an item's results without the ids of new artifacts, which differ between runs."""
    output = item["output"]
    return {
        "status": item["status"],
        "message": output["message"],
        "tools": [(call["tool"], call["status"]) for call in output["tool_calls"]],
        "changes": [(artifact["kind"], artifact["text"]) for artifact in output["changes"]],
        "proposals": [(proposal["action"], proposal["change"]) for proposal in output["proposals"]],
        "questions": output["questions"],
        "verdicts": [verdict["value"] for verdict in item["verdicts"]],
    }


async def test_replay_reproduces_recorded_turns_and_a_worse_agent_fails_the_gate(api, planner_port):
    async with serve_planner(api, planner_port) as (http, connector):
        await run_conversations(http)
        await connector.flush()
        await api.run_job("/datasets", {"name": "d", "input": "turn"})
        judge = {"kind": "remote", "endpoint": "planner", "name": "covers_the_request"}
        judge |= {"feedback_type": "usefulness", "input": "transcript"}
        await api.request_json("PUT", "/judges/covers", judge)
        log = (await http.get("/events")).json()
        workspace_before = await api.get_json("/workspaces/w")
        recorded = await run_experiment(api, RECORDED_CANDIDATE, judges=["covers"])
        current, hasty = [
            await run_experiment(
                api, {"kind": "remote", "endpoint": "planner", "name": name}, judges=["covers"]
            )
            for name in ("current", "hasty")
        ]
        assert (await http.get("/events")).json() == log

    assert recorded["counts"] == current["counts"] == build_counts(completed=5, paused=1)
    recorded_turns, replayed_turns = [
        {
            item["output"]["request"]: summarize_item(item)
            for item in await list_items(api, experiment)
        }
        for experiment in (recorded, current)
    ]
    assert replayed_turns == recorded_turns
    assert "Also: a boat tour." in replayed_turns["Add a boat tour"]["changes"][0][1]
    assert replayed_turns["Add a wine tasting"]["changes"] == []
    assert replayed_turns["Add a wine tasting"]["proposals"][0][0] == "edit_artifact"
    assert replayed_turns["Pack boots and a hat"]["proposals"][0][0] == "create_artifact"
    assert replayed_turns["Plan a trip"]["questions"][0]["asked"]["question"].startswith("Where")

    equal_comparison = await compare_experiments(api, current, recorded)
    assert equal_comparison["passed"]
    assert equal_comparison["scores"][0]["difference"] == 0
    assert "fair baseline" in equal_comparison["notes"][0]

    worse_comparison = await compare_experiments(api, hasty, current)
    assert not worse_comparison["passed"]
    assert [reason["code"] for reason in worse_comparison["reasons"]] == ["worse"]
    assert (worse_comparison["scores"][0]["name"], worse_comparison["scores"][0]["threads"]) == (
        "usefulness.rating",
        4,
    )
    assert worse_comparison["regressions"][0]["candidate"]["output"]["message"] == "Done!"
    assert not any("fair baseline" in note for note in worse_comparison["notes"])
    assert (current["candidate"]["version"], hasty["candidate"]["version"]) == ("v1", "v2")

    assert [workspace["id"] for workspace in await api.list_items("/workspaces")] == ["w"]
    assert (await api.get_json("/workspaces/w"))["head_seq"] == workspace_before["head_seq"]
    assert await api.list_items("/verdicts") == []


async def test_openapi_document_describes_the_endpoint_protocol(api):
    webhooks = (await api.get_json("/openapi.json"))["webhooks"]
    replay = webhooks["/candidates/{name}"]["post"]
    assert {"/", "/judges/{name}"} <= webhooks.keys()
    assert "ReplayCall" in str(replay["requestBody"])
    assert "webhook-signature" in [parameter["name"] for parameter in replay["parameters"]]
