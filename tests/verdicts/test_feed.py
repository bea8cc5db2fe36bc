"""The verdict feed: what it returns, its order, and its isolation between tenants."""

import asyncio
import random

import pytest

from app.db.pool import open_database
from tests.harness.api import assert_problem
from tests.harness.simulation import open_workspace, read_wire_log
from tests.harness.verdicts import (
    build_thread_verdict,
    insert_verdicts,
    record_verdicts,
    simulate_restore,
)

pytestmark = pytest.mark.usefixtures("workspace")
FEED_PATH = "/workspaces/w/verdicts"


async def test_a_verdict_is_returned_with_all_its_fields(server, api):
    details = {
        "value": {"stars": 4, "flaw": "long", "comment": None},
        "confidence": {"stars": 0.8},
        "run_id": "r",
        "cost": 0.000125,
        "latency": 0.25,
        "input_tokens": 900,
        "output_tokens": 12,
        "truncated": True,
        "answered_by": "small@3",
        "trace_id": "ab" * 16,
        "span_id": "cd" * 8,
    }
    [verdict_id] = await record_verdicts(server, api, build_thread_verdict("t", **details))
    [verdict] = await api.list_items(FEED_PATH)
    assert verdict == await api.get_json(f"/verdicts/{verdict_id}")
    assert {name: verdict[name] for name in details} == details
    assert list(verdict["value"]) == ["stars", "flaw", "comment"]
    assert verdict["target"] == {"kind": "thread", "thread_id": "t"}


async def test_a_judge_version_has_one_verdict_on_a_target_at_one_seq(server, api):
    verdict = build_thread_verdict("t")
    id_lists = await asyncio.gather(
        *(record_verdicts(server, api, verdict, verdict) for _ in range(8))
    )
    await record_verdicts(server, api, build_thread_verdict("t", value={"stars": 1}))
    await record_verdicts(
        server,
        api,
        build_thread_verdict("t", 2),
        build_thread_verdict("t", version="v2"),
        build_thread_verdict("u"),
    )
    first, *others = await api.list_items(FEED_PATH, limit=3)
    assert {verdict_id for ids in id_lists for verdict_id in ids} == {first["id"]}
    assert (first["value"], len(others)) == ({"stars": 4}, 3)
    assert [verdict["id"] for verdict in await api.list_items(FEED_PATH, version="v2")] == [
        others[1]["id"]
    ]


async def test_a_reader_misses_no_verdict_when_transactions_overlap(server, api):
    rng, received = random.Random(1), []

    async def insert_verdict(db, seq):
        async with db.transaction() as conn:
            await insert_verdicts(conn, api, [build_thread_verdict("t", seq)])
            await asyncio.sleep(rng.choice([0, 0, 0.03]))

    async def follow_feed():
        while len(received) < 40:
            cursor = received[-1]["position"] if received else 0
            received.extend((await api.get_json("/verdicts", cursor=cursor, wait=30))["items"])

    async with open_database(server.database_url, size=6) as db, asyncio.timeout(90):
        await asyncio.gather(follow_feed(), *(insert_verdict(db, seq) for seq in range(40)))
    assert sorted(verdict["seq"] for verdict in received) == list(range(40))


async def test_positions_keep_increasing_after_a_restore(server, api):
    await record_verdicts(server, api, *(build_thread_verdict("t", seq) for seq in range(50)))
    cursor = (await api.list_items(FEED_PATH))[-1]["position"]
    await simulate_restore(server, api, 1)
    [new_id] = await record_verdicts(server, api, build_thread_verdict("t", 99))
    assert [verdict["id"] for verdict in await api.list_items(FEED_PATH, cursor=cursor)] == [new_id]


async def test_tenants_never_see_or_change_each_others_verdicts(server, api, other_api):
    other_workspace = await open_workspace()
    await other_workspace.create_thread()
    await other_api.send_envelopes(await read_wire_log(other_workspace))
    [verdict_id] = await record_verdicts(server, api, build_thread_verdict("t"))
    assert await other_api.list_items(FEED_PATH) == await other_api.list_items("/verdicts") == []
    assert_problem(await other_api.get(f"/verdicts/{verdict_id}"), 404)
    assert_problem(
        await other_api.post(f"/verdicts/{verdict_id}/rejection", json={"reason": "no"}), 404
    )
    assert await record_verdicts(server, other_api, build_thread_verdict("t")) != [verdict_id]
    assert [verdict["write_back"] for verdict in await api.list_items(FEED_PATH)] == [
        "no_connector"
    ]


async def test_an_invalid_request_is_rejected_with_the_parameter_name(server, api):
    assert "cursor" in assert_problem(await api.get(FEED_PATH, params={"cursor": "abc"}), 422)
    assert "write_back" in assert_problem(await api.get(FEED_PATH, params={"write_back": "'"}), 422)
    assert "nowhere" in assert_problem(await api.get("/workspaces/nowhere/verdicts"), 404)
    [verdict_id] = await record_verdicts(server, api, build_thread_verdict("t"))
    async with server.create_client(api.tenant, "read") as reader:
        assert_problem(
            await reader.post(f"/verdicts/{verdict_id}/rejection", json={"reason": "x"}), 403
        )
