"""Delivery of logs, types and webhooks to an available service."""

import asyncio
import json
import time
from contextlib import AsyncExitStack

import pytest
from artifactr.agent import Runner
from artifactr.core import AppEvent, CreateThread, UserActor, Visibility
from artifactr.telemetry import parse_traceparent
from artifactr.workspace import InMemoryStorage, Workspaces
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from app.demo.agent import Itinerary, PackingList, create_planner
from app.demo.application import Usefulness
from evalr_connector import Connector
from evalr_connector.connector import DEFAULT_ACTOR
from tests.connector.service_state import (
    fetch_prompt_labels,
    list_stored_envelopes,
    wait_for_replication,
)
from tests.harness.concurrency import wait_until
from tests.harness.simulation import read_wire_log


async def test_turns_and_events_between_turns_are_delivered(
    server, api, start_application, get_warnings
):
    application = await start_application(labels=lambda turn: {"prompt": turn.outcome})
    run_id = await application.run_turn("Plan a trip")
    await wait_until(
        lambda: fetch_prompt_labels(server, api), lambda labels: labels == {run_id: "paused"}
    )
    assert await application.run_turn("Porto") == run_id
    workspace = await application.open()
    await wait_for_replication(api, workspace)
    assert await fetch_prompt_labels(server, api) == {run_id: "completed"}

    [itinerary] = await workspace.artifacts()
    await workspace.commit(itinerary.edit_text("market", "beach"))
    await wait_for_replication(api, workspace)
    assert "beach" in (await list_stored_envelopes(api))[-1]["rendered"]["text"]
    assert get_warnings() == []


async def test_feedback_and_artifact_types_are_registered(api, start_application):
    application = await start_application()
    await application.flush()
    feedback_type = await api.get_json("/feedback-types/usefulness")
    assert feedback_type["targets"] == ["thread", "turn"]
    assert feedback_type["schema"] == Usefulness.model_json_schema()
    artifact_type = await api.get_json("/artifact-types/packing_list")
    assert artifact_type["write_policy"] == "propose"
    assert artifact_type["schema"] == PackingList.model_json_schema()


async def test_history_is_sent_for_each_of_the_tenants_workspaces_with_a_supported_id(
    api, start_application, get_warnings
):
    storage = InMemoryStorage()
    workspace_ids = ["long", "a/b", "..", "50% ü?#"]
    workspaces = Workspaces(storage)
    user = UserActor(id="ana")
    supported_workspaces = [
        await workspaces.open("default", workspace_id, actor=user) for workspace_id in workspace_ids
    ]
    unsupported_workspace = await workspaces.open("default", "x" * 501, actor=user)
    for workspace in [*supported_workspaces, unsupported_workspace]:
        await workspace.create(Itinerary(text="lone surrogate: \ud83d"))
    for index in range(1100):
        await supported_workspaces[0].record(AppEvent(name="tick", data=index))

    application = await start_application(storage)
    await application.run_turn("Hello", workspace_id="foreign", tenant="another")
    await application.flush()

    stored_ids = {workspace["id"] for workspace in await api.list_items("/workspaces")}
    assert stored_ids == set(workspace_ids)
    for workspace in supported_workspaces:
        await wait_for_replication(api, workspace)
    assert len([warning for warning in get_warnings() if "unsupported id" in warning]) == 1


async def test_run_ended_envelope_is_not_sent_before_its_labels(
    start_application, proxy, monkeypatch
):
    monkeypatch.setattr("evalr_connector.sender.LABELS_TIMEOUT_SECONDS", 600)
    application = await start_application(url=proxy.url, labels={"prompt": "v7"})
    ended_turns = []
    monkeypatch.setattr(application.connector, "submit", ended_turns.append)
    await application.run_turn("Plan 2 days in Rome")
    await wait_until(lambda: proxy.has_received("Done: 2 days in Rome"))
    assert not proxy.has_received("run_ended")

    [ended_turn] = ended_turns
    Connector.submit(application.connector, ended_turn)
    await application.flush()
    webhook = next(json.loads(body) for _, body in proxy.calls if b"run_ended" in body)
    assert webhook["labels"] == {"prompt": "v7"}


def raise_key_error(turn):
    raise KeyError("prompt")


@pytest.mark.parametrize(
    "labels", [raise_key_error, {"prompt": "x" * 1000}], ids=["function raises", "value too long"]
)
async def test_invalid_labels_are_logged_once_and_do_not_block_delivery(
    api, start_application, get_warnings, labels
):
    application = await start_application(labels=labels)
    for _ in range(2):
        await application.run_turn("Hello")
        await application.flush()
    await wait_for_replication(api, await application.open())
    assert len(get_warnings()) == 1


async def test_hidden_and_unauthorized_content_is_never_sent(
    api, start_application, proxy, get_warnings
):
    hidden_thread_ids = set()

    async def get_visibility(tenant, workspace_id, actor):
        if actor.display_name != "evalr-connector":
            return Visibility()
        return Visibility(threads=hidden_thread_ids, artifacts={"diary"})

    async def is_authorized(tenant, workspace_id, actor, access):
        return workspace_id != "boardroom" or actor.display_name != "evalr-connector"

    application = await start_application(
        url=proxy.url, hooks={"hidden": get_visibility, "authorize": is_authorized}
    )
    await application.run_turn("Hello")
    await application.flush()
    # The connector's existing handle still has the hook's previous result cached.
    hidden_thread_ids.add("confidential")
    workspace = await application.open()
    await workspace.create(Itinerary(text="dear me"), artifact_id="diary")
    hidden_run_id = await application.run_turn("my password", thread_id="confidential")
    await application.run_turn("the merger", workspace_id="boardroom")
    await application.run_turn("Hello again")
    await application.run_turn("my password", thread_id="confidential")
    await application.flush()

    for secret in ("confidential", "password", hidden_run_id, "diary", "boardroom", "merger"):
        assert not proxy.has_received(secret)
    await wait_for_replication(api, workspace.as_actor(DEFAULT_ACTOR))
    assert get_warnings() == []


class QueryCountingStorage(InMemoryStorage):
    head_query_count = 0
    read_query_count = 0

    async def head_seq(self, scope):
        self.head_query_count += 1
        return await super().head_seq(scope)

    async def read(self, *args, **options):
        self.read_query_count += 1
        return await super().read(*args, **options)


async def test_idle_workspaces_are_polled_with_backoff_and_share_one_long_poll(
    api, start_application, proxy
):
    workspace_count = 30
    poll_interval = 0.02
    storage = QueryCountingStorage()
    application = await start_application(storage, url=proxy.url, poll_interval=poll_interval)
    for index in range(workspace_count):
        workspace = await application.open(f"w{index}")
        await workspace.commit(CreateThread())
    await application.flush()
    initial_complete_at = (await api.get_json("/workspaces/w0"))["complete_at"]
    proxy.calls.clear()
    storage.head_query_count = storage.read_query_count = 0
    start_time = time.monotonic()
    await wait_until(lambda: proxy.count_calls()["/verdicts"] >= 2)
    interval_count = (time.monotonic() - start_time) / poll_interval

    assert set(proxy.count_calls()) == {"/verdicts", "/check-ins"}
    assert storage.read_query_count == 0
    # The delay reaches its maximum of 60 intervals within 12 polls.
    assert storage.head_query_count <= workspace_count * (12 + interval_count / 60)
    await wait_until(
        lambda: api.get_json("/workspaces/w0"),
        lambda workspace: workspace["complete_at"] > initial_complete_at,
    )


async def test_concurrent_connectors_store_each_envelope_once_with_its_labels(
    server, api, start_application, open_sql_storage
):
    applications = [
        await start_application(await open_sql_storage(), labels={"prompt": f"v{index}"})
        for index in range(3)
    ]
    expected_labels = {}

    async def run_conversation(index):
        for prompt in ("Plan 3 days in Oslo", "Add a sauna", "Pack a coat"):
            run_id = await applications[index].run_turn(prompt, f"t{index}")
            expected_labels[run_id] = f"v{index}"

    await (await applications[0].open()).create_thread()
    await asyncio.gather(*map(run_conversation, range(3)))
    await wait_for_replication(api, await applications[0].open())
    await wait_until(
        lambda: fetch_prompt_labels(server, api), lambda labels: labels == expected_labels
    )


async def test_shutdown_delivers_the_last_turn(api, start_application, monkeypatch):
    monkeypatch.setattr("evalr_connector.connector.SHUTDOWN_TIMEOUT_SECONDS", 90)
    async with AsyncExitStack() as lifespan:
        application = await start_application(scope=lifespan, poll_interval=600)
        await application.run_turn("Hello")
    assert (await list_stored_envelopes(api))[-1]["event"]["type"] == "run_ended"


async def test_wrong_tenant_argument_is_logged_once(start_application, get_warnings):
    application = await start_application()
    for _ in range(2):
        await application.run_turn("Hello", tenant="acme")
    [warning] = get_warnings()
    assert "tenant=" in warning


async def test_denied_action_is_logged_once(start_application, get_warnings):
    denied_accesses = []

    async def is_authorized(tenant, workspace_id, actor, access):
        if actor == DEFAULT_ACTOR and access.action == "artifactr:read_events":
            denied_accesses.append(access)
            return False
        return True

    application = await start_application(hooks={"authorize": is_authorized})
    await application.run_turn("Hello")
    await wait_until(lambda: len(denied_accesses) > 2)
    [warning] = get_warnings()
    assert "artifactr:read_events" in warning


async def test_webhook_traceparent_identifies_the_turn_span(start_application, proxy):
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    application = await start_application(url=proxy.url)
    application.runner = Runner(
        create_planner(), app=None, evaluators=[application.connector], tracer_provider=provider
    )
    await application.run_turn("Hello")
    await application.flush()
    [expected] = [span.context for span in exporter.get_finished_spans() if "turn" in span.name]
    [webhook] = [json.loads(body) for path, body in proxy.calls if "turn-ended" in path]
    actual = parse_traceparent(webhook["traceparent"])
    assert (actual.trace_id, actual.span_id) == (expected.trace_id, expected.span_id)


async def test_turn_is_delivered_without_a_poll_after_another_process_sent_a_long_range(
    api, start_application
):
    application = await start_application(poll_interval=600)
    await application.run_turn("Hello")
    await application.flush()
    workspace = await application.open()
    for index in range(600):
        await workspace.record(AppEvent(name="tick", data=index))
    await api.send_envelopes(await read_wire_log(workspace))
    await application.run_turn("Hello again")
    await wait_for_replication(api, workspace)
