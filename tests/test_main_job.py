"""The end-to-end workflow, starting from a user's message in a real artifactr application."""

import uuid

import httpx

from app.demo.application import create_application
from tests.harness.apps import serve_app
from tests.harness.concurrency import wait_until
from tests.harness.endpoints import SIGNING_SECRET


async def test_user_message_produces_verdicts_measures_a_dataset_and_experiments(
    server, api, stub, endpoint_ports
):
    async def send_command(command_type, **fields):
        frame = {"type": "command", "command_id": uuid.uuid4().hex}
        response = await chat_client.post(
            "/commands", json=frame | {"command": {"type": command_type, **fields}}
        )
        response.raise_for_status()

    async def list_envelopes(event_type):
        envelopes = (await chat_client.get("/events")).json()
        return [envelope for envelope in envelopes if envelope["event"]["type"] == event_type]

    stub.script = lambda call: {"rating": 5 if "Day 1" in call.prompt else 1, "reason": None}
    key = server.create_key(api.tenant, "ingest")
    application = create_application(
        url=api.url, api_key=key, secret=SIGNING_SECRET, poll_interval=0.1
    )
    async with (
        serve_app(application, port=endpoint_ports["planner"]) as url,
        httpx.AsyncClient(base_url=f"{url}/workspaces/trips") as chat_client,
    ):
        await application.state.connector.flush()
        judge = {"feedback_type": "usefulness", "input": "transcript"}
        await api.request_json("PUT", "/judges/model", judge | {"kind": "llm", "model": "small"})
        fields = {"rating": "result == null ? 1 : 4"}
        await api.request_json(
            "PUT", "/judges/cel", judge | {"kind": "expression", "fields": fields}
        )
        await api.request_json("PUT", "/rules/every-turn", {"judges": ["model", "cel"]})

        await send_command("create_thread", thread_id="t")
        await send_command("post_message", thread_id="t", content="Plan 3 days in Lisbon")
        verdicts = await wait_until(
            lambda: list_envelopes("feedback_given"), lambda envelopes: len(envelopes) == 2
        )
        ratings = {
            verdict["actor"]["name"]: verdict["event"]["value"]["rating"] for verdict in verdicts
        }
        assert ratings == {"model": 5, "cel": 4}

        [creation_envelope] = await list_envelopes("artifact_created")
        rewrite = {"op": "replace", "path": "/text", "value": "We stay home."}
        await send_command(
            "edit_artifact",
            artifact_id=creation_envelope["event"]["artifact_id"],
            base_version=1,
            patch={"kind": "json_patch", "ops": [rewrite]},
        )
        turn_target = verdicts[0]["event"]["target"]
        await send_command(
            "give_feedback", feedback_type="usefulness", target=turn_target, value={"rating": 2}
        )
        await application.state.connector.flush()

        measures = await api.get_json("/measures", wait=90)
        assert (measures["drop_off"]["continued"], measures["rewrites"]["rewritten"]) == (1, 1)

        await api.run_job("/datasets", {"name": "rated", **judge})
        [example] = await api.list_items("/datasets/rated/examples")
        assert example["verdict"]["rating"] == 2
        assert "Day 1" in example["input"]["result"]

        mean_scores = {}
        for name in ("current", "hasty"):
            candidate = {"kind": "remote", "endpoint": "planner", "name": name}
            experiment = {"name": name, "dataset": "rated", "judges": ["model"]}
            job = await api.run_job("/experiments", experiment | {"candidate": candidate})
            [score] = (await api.get_json(job["resource"]))["scores"]
            mean_scores[name] = score["mean"]
        assert mean_scores == {"current": 5, "hasty": 1}
