"""The connector under outages, misconfiguration, data loss and rejected requests."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest
from artifactr.core import CreateThread
from starlette.responses import HTMLResponse, JSONResponse, Response

from app.demo.agent import Itinerary
from evalr_connector import Connector
from tests.connector.service_state import (
    fetch_prompt_labels,
    list_stored_envelopes,
    wait_for_replication,
)
from tests.harness.concurrency import wait_until
from tests.harness.verdicts import simulate_restore


async def test_turns_complete_during_an_outage_and_are_delivered_after_it(
    server, api, start_application, proxy, get_warnings
):
    application = await start_application(url=proxy.url, labels={"prompt": "v1"}, write_back=False)
    run_ids = [await application.run_turn("Plan 2 days in Rome")]
    await application.flush()
    proxy.interceptor = lambda *_: HTMLResponse("Bad Gateway", 502)
    proxy.calls.clear()
    run_ids += [await application.run_turn(f"Add stop {index}") for index in range(3)]
    await wait_until(lambda: len(proxy.calls) >= 4)
    proxy.interceptor = lambda *_: None
    await wait_for_replication(api, await application.open())
    assert await fetch_prompt_labels(server, api) == dict.fromkeys(run_ids, "v1")
    [warning] = get_warnings()
    assert "nothing is lost" in warning


async def test_unresponsive_service_does_not_block_a_turn(
    start_application, exit_stack, monkeypatch
):
    monkeypatch.setattr("evalr_connector.connector.SHUTDOWN_TIMEOUT_SECONDS", 0)
    connections = []

    def accept_connection(reader, writer):
        connections.append(writer)
        exit_stack.callback(writer.close)

    listener = await asyncio.start_server(accept_connection, "127.0.0.1", 0)
    exit_stack.callback(listener.close)
    url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    async with AsyncExitStack() as lifespan:
        application = await start_application(url=url, scope=lifespan)
        await wait_until(lambda: connections)
        run_id = await application.run_turn("Hello")
    workspace = await application.open()
    assert (await workspace.run(run_id)).status == "completed"


async def test_retry_after_header_of_a_429_delays_the_retry(api, start_application, proxy):
    request_times = []

    def throttle_first_webhook(path, body):
        if path != "/webhooks/turn-ended":
            return None
        request_times.append(time.monotonic())
        return Response(None, 429, {"retry-after": "1"}) if len(request_times) == 1 else None

    proxy.interceptor = throttle_first_webhook
    application = await start_application(url=proxy.url)
    await application.run_turn("Hello")
    await wait_for_replication(api, await application.open())
    assert request_times[1] - request_times[0] >= 1


@pytest.mark.parametrize(
    ("wrong_setting", "expected_text"),
    [("key", "api_key"), ("scope", "api_key"), ("path", "Check the url")],
)
async def test_wrong_key_or_url_is_logged_once_without_the_key(
    server, api, start_application, proxy, get_warnings, wrong_setting, expected_text
):
    api_key = {
        "key": "evalr_wrong",
        "scope": server.create_key(api.tenant, "read"),
        "path": api.key,
    }[wrong_setting]
    url = f"{proxy.url}/api" if wrong_setting == "path" else proxy.url
    application = await start_application(url=url, api_key=api_key, poll_interval=0.01)
    await application.run_turn("Hello")
    await wait_until(lambda: len(proxy.calls) >= 5)
    [warning] = get_warnings()
    assert expected_text in warning
    assert api_key not in warning


@pytest.mark.parametrize(
    ("parameter", "value"),
    [("url", "localhost:8000"), ("api_key", ""), ("api_key", None), ("poll_interval", 0)],
)
def test_invalid_argument_raises_at_construction(parameter, value):
    arguments = {"url": "http://127.0.0.1:8000", "api_key": "key", parameter: value}
    with pytest.raises(ValueError, match=parameter):
        Connector(None, **arguments)


@pytest.mark.parametrize("detected_by", ["check-in", "webhook"])
async def test_log_and_types_are_resent_after_a_restore(
    server, api, start_application, detected_by
):
    application = await start_application(poll_interval=0.05 if detected_by == "check-in" else 600)
    await application.run_turn("Plan 2 days in Rome")
    await application.run_turn("Add gelato")
    await application.flush()
    await simulate_restore(server, api, head_seq=3)
    if detected_by == "webhook":
        await application.run_turn("Add pasta")
    await wait_for_replication(api, await application.open())
    assert (await api.get("/feedback-types/usefulness")).status_code == 200


@pytest.mark.parametrize("original_turn_count", [1, 3])
async def test_diverged_log_is_reported_and_leaves_the_stored_log_unchanged(
    api, start_application, get_warnings, original_turn_count
):
    async with AsyncExitStack() as lifespan:
        application = await start_application(scope=lifespan)
        for _ in range(original_turn_count):
            await application.run_turn("Hello")
        await application.flush()
    original_log = await list_stored_envelopes(api)

    application = await start_application()
    await application.run_turn("Hi")
    await application.run_turn("Hi")
    await application.run_turn("Hi", workspace_id="other")
    await wait_for_replication(api, await application.open("other"))
    [warning] = await wait_until(get_warnings)
    assert "/workspaces/w/reset" in warning
    assert await list_stored_envelopes(api) == original_log


async def test_rejected_envelope_is_replaced_with_a_placeholder(
    api, start_application, proxy, get_warnings
):
    def reject_large_or_blocked_body(path, body):
        if len(body) > 25_000:
            return HTMLResponse("Request Entity Too Large", 413)
        return HTMLResponse("Blocked", 403) if b"blocked-word" in body else None

    proxy.interceptor = reject_large_or_blocked_body
    application = await start_application(url=proxy.url)
    workspace = await application.open()
    await workspace.commit(CreateThread(thread_id="t"))
    await workspace.create(Itinerary(text="long " * 3000))
    await workspace.post_message("t", "blocked-word", kind="notice")
    await workspace.commit(CreateThread(thread_id="t" * 600))
    await application.run_turn("Hello")
    await application.flush()

    stored_log = await list_stored_envelopes(api)
    expected_ids = [envelope.id for envelope in await workspace.read()]
    assert [envelope["id"] for envelope in stored_log] == expected_ids
    assert stored_log[1]["event"]["type"] == "artifact_created"
    assert list(stored_log[1]["rendered"]) == ["error"]
    left_out_seqs = [
        envelope["seq"]
        for envelope in stored_log
        if envelope["event"]["type"] == "envelope_left_out"
    ]
    assert left_out_seqs == [3, 4]
    assert len(get_warnings()) == 3


async def test_failing_workspace_does_not_block_other_workspaces(
    api, start_application, proxy, get_warnings
):
    def fail_marked_body(path, body):
        return JSONResponse({"code": "internal"}, 500) if b"trigger-500" in body else None

    proxy.interceptor = fail_marked_body
    application = await start_application(url=proxy.url)
    await application.run_turn("trigger-500")
    await application.run_turn("Hello", workspace_id="other")
    await wait_for_replication(api, await application.open("other"))
    await wait_until(get_warnings)
    proxy.interceptor = lambda *_: None
    await wait_for_replication(api, await application.open())
    assert len(get_warnings()) == 1


@pytest.mark.parametrize("status", [422, 500])
async def test_failed_type_registration_blocks_neither_delivery_nor_other_types(
    api, start_application, proxy, caplog, status
):
    response = JSONResponse({"code": "simulated_error"}, status)
    proxy.interceptor = lambda path, _: response if path == "/artifact-types/itinerary" else None
    application = await start_application(url=proxy.url)
    await application.run_turn("Plan 2 days in Rome")
    await wait_for_replication(api, await application.open())
    assert caplog.text.count("cannot be registered: Itinerary") == 1
    assert (await api.get("/artifact-types/packing_list")).status_code == 200
