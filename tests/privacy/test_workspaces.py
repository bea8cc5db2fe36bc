"""Erasure and reset of a workspace."""

from artifactr import core

from app.db.lifecycles import DELETE_BATCH_SIZE
from tests.harness.api import assert_problem
from tests.harness.chats import ChatSimulator, ScriptedThread
from tests.harness.concurrency import wait_until
from tests.harness.datasets import build_dataset, list_examples
from tests.harness.simulation import Note, read_wire_log
from tests.privacy.helpers import (
    build_message_log,
    fetch_stored_log,
    fetch_workspace_key,
    find_columns_containing,
    hold_lock,
    run_erasure,
)

LOCK_ENVELOPE = "SELECT FROM envelopes WHERE workspace = $1 AND seq = $2 FOR UPDATE"


async def test_erased_workspace_drops_old_threads_and_accepts_new_ones(server, api):
    chats = await ChatSimulator.open(api)
    await chats.add_turn("zq-past", thread="old")
    await chats.workspace.create(Note(text="zq-past"), artifact_id="loose")
    system = chats.workspace.as_actor(core.SystemActor())
    await system.record(core.AppEvent(name="ping", data="zq-past"))
    await api.send_envelopes(old_envelopes := await chats.take_unsent_envelopes())

    result = await run_erasure(api)

    assert (result["envelopes"], result["artifacts"]) == (len(old_envelopes), 1)
    assert (await api.send_envelopes(old_envelopes))["duplicates"] == len(old_envelopes)
    await chats.add_turn("zq-past", thread="old")
    await chats.send_envelopes()
    assert_problem(await api.get("/workspaces/w"), 404)
    assert await api.list_items("/workspaces") == []
    await chats.add_turn(thread="new")
    await chats.send_envelopes()
    for _ in range(2):
        assert {envelope["thread_id"] for envelope in await fetch_stored_log(api)} == {"new"}
        assert await find_columns_containing(server, "zq-past") == set()
        await api.request_json("POST", "/workspaces/w/reset")
        await api.send_envelopes(await read_wire_log(chats.workspace))


async def test_reset_resolves_a_diverged_log_immediately(api):
    first, second = await ChatSimulator.open(api), await ChatSimulator.open(api)
    await first.add_turns(3)
    await first.send_envelopes()
    await second.add_turn("Afresh")
    log = await second.take_unsent_envelopes()
    assert_problem(await api.post("/workspaces/w/events", json=log), 409, "diverged")

    job = await api.request_json("POST", "/workspaces/w/reset")
    assert (await api.get_json("/workspaces/w"))["head_seq"] == 0
    await api.send_envelopes(log)

    assert (await api.wait_for_job(job))["status"] == "succeeded"
    assert await fetch_stored_log(api) == log
    assert len(await api.list_items("/workspaces/w/turns")) == 1


async def test_datasets_survive_a_reset_and_a_later_erasure_reaches_them(server, api):
    chat = await ScriptedThread.create()
    await chat.user.create(Note(text="zq-frozen"), artifact_id="a")
    await chat.user.commit(core.SetFocus(thread_id="t", artifact_ids=["a"]))
    await chat.add_rating(core.ArtifactTarget(artifact_id="a", version=1), 2, comment="zq-frozen")
    await chat.add_rating(await chat.add_turn("run"), 3, comment="zq-frozen")
    await chat.send_envelopes(api)
    await build_dataset(api)
    await api.run_job("/workspaces/w/reset")
    assert len(await list_examples(api)) == 2

    assert (await run_erasure(api, "t"))["examples"] == 2

    await chat.send_envelopes(api)
    assert await list_examples(api) == await fetch_stored_log(api) == []
    assert await find_columns_containing(server, "zq-frozen") == set()


async def test_large_erasure_continues_after_a_crash_and_a_cancellation(server, api):
    log = build_message_log(2 * DELETE_BATCH_SIZE + 500)
    await api.send_envelopes(log)
    await api.get_json("/measures", wait=90)
    key = await fetch_workspace_key(server, api)

    async with hold_lock(server, LOCK_ENVELOPE, key, len(log)) as wait_for_blocked_backend:
        job = await api.request_json("DELETE", "/workspaces/w")
        [(pid,)] = await wait_for_blocked_backend()
        [(remaining_count,)] = await server.fetch_rows(
            "SELECT count(*) FROM envelopes WHERE workspace = $1", key
        )
        assert 0 < remaining_count <= DELETE_BATCH_SIZE
        await server.fetch_rows("SELECT pg_terminate_backend($1)", pid)
        await wait_until(wait_for_blocked_backend, lambda backends: backends[0]["pid"] != pid)
        assert (await api.request_json("POST", f"/jobs/{job['id']}/cancel"))[
            "status"
        ] == "cancelled"

    delivery = {"url": "/workspaces/w/events", "json": log[-200:]}
    response = await wait_until(
        lambda: api.post(**delivery), lambda response: response.status_code != 503
    )
    assert response.json()["duplicates"] == 200
    assert not await server.fetch_rows("SELECT FROM envelopes WHERE workspace = $1", key)


async def test_large_reset_continues_as_a_job(server, api):
    log = build_message_log(DELETE_BATCH_SIZE + 500)
    await api.send_envelopes(log)
    await api.get_json("/measures", wait=90)
    async with hold_lock(
        server, LOCK_ENVELOPE, await fetch_workspace_key(server, api), len(log)
    ) as wait_for_blocked_backend:
        job = await api.request_json("POST", "/workspaces/w/reset")
        await wait_for_blocked_backend()
        assert (await api.get_json("/workspaces/w"))["head_seq"] == 0
    await api.send_envelopes(log[:5])
    assert (await api.wait_for_job(job))["status"] == "succeeded"
    assert await fetch_stored_log(api) == log[:5]


async def test_delivery_immediately_after_a_large_reset_is_accepted(api):
    log = build_message_log(2 * DELETE_BATCH_SIZE + 500)
    await api.send_envelopes(log)
    await api.request_json("POST", "/workspaces/w/reset")
    assert (await api.send_envelopes(log[:5]))["accepted"] == 5
    assert await fetch_stored_log(api) == log[:5]


async def test_connector_does_not_resend_erased_envelopes(server, api, start_application):
    application = await start_application()
    workspace = await application.open()

    async def assert_stored_threads(*threads):
        async def is_head_stored():
            heads = await api.request_json(
                "POST", "/check-ins", {"workspaces": [{"id": "w", "head_seq": 0}]}
            )
            return heads["workspaces"][0]["head_seq"] == await workspace.head_seq()

        await wait_until(is_head_stored)
        await application.flush()
        assert {envelope["thread_id"] for envelope in await fetch_stored_log(api)} - {None} == set(
            threads
        )
        assert await find_columns_containing(server, "zq-connected") == set()

    await application.run_turn("Plan zq-connected", "secret")
    await application.run_turn("Plan a walk", "open")
    await application.flush()
    await run_erasure(api, "secret")
    await application.run_turn("Plan more zq-connected", "secret")
    await assert_stored_threads("open")
    await api.run_job("/workspaces/w/reset")
    await assert_stored_threads("open")
    await run_erasure(api)
    await application.run_turn("Plan zq-connected too", "open")
    await application.run_turn("Plan a swim", "new")
    await assert_stored_threads("new")
