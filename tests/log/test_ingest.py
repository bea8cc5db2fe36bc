"""Deliveries of envelopes, webhooks and check-ins."""

import asyncio
import gzip
import json
import random

import pytest

from tests.harness.api import assert_problem
from tests.harness.simulation import read_wire_log, simulate_workspace

EVENTS_PATH = "/workspaces/w/events"


@pytest.fixture
async def log():
    return (await read_wire_log(await simulate_workspace(60, seed=1)))[:60]


def encode_json_lines(log):
    return "".join(json.dumps(envelope) + "\r\n" for envelope in log).encode()


def build_webhook(run_end, **extra_fields):
    ids = {name: run_end[name] for name in ("workspace_id", "thread_id", "run_id")}
    return {**ids, "outcome": run_end["event"]["status"], **extra_fields}


@pytest.mark.parametrize(
    ("encode", "content_type"),
    [
        (lambda log: json.dumps(log, indent=2).encode(), "application/json"),
        (lambda log: b"\xef\xbb\xbf" + json.dumps(log).encode(), "text/plain"),
        (encode_json_lines, "application/x-ndjson"),
        (encode_json_lines, "application/x-www-form-urlencoded"),
        (lambda log: gzip.compress(encode_json_lines(log)), "application/x-ndjson"),
    ],
)
async def test_a_log_is_stored_as_it_was_sent(api, log, encode, content_type):
    response = await api.post(
        EVENTS_PATH, content=encode(log), headers={"content-type": content_type}
    )
    assert response.json() == {"head_seq": 60, "accepted": 60, "duplicates": 0, "warnings": []}
    assert json.dumps(await api.list_items(EVENTS_PATH, limit=25)) == json.dumps(log)


async def test_racing_and_overlapping_deliveries_store_each_envelope_once(api, log):
    batch_sizes = random.Random(1).choices(range(1, 61), k=19)
    receipts = await asyncio.gather(
        *(api.send_envelopes(log[:size]) for size in [*batch_sizes, 60])
    )
    assert sum(receipt["accepted"] for receipt in receipts) == 60
    assert sum(receipt["duplicates"] for receipt in receipts) == sum(batch_sizes)
    assert await api.list_items(EVENTS_PATH) == log


async def test_a_batch_that_skips_a_seq_is_rejected_as_a_gap(api, log):
    await api.send_envelopes(log[:10])
    for batch, params in [
        (log[11:], {}),
        (log[10:12] + log[13:], {}),
        (log[20:], {"after_seq": 20}),
    ]:
        response = await api.post(EVENTS_PATH, json=batch, params=params)
        assert_problem(response, 409, "gap")
        assert response.json()["head_seq"] == 10


async def test_after_seq_allows_gaps_of_hidden_envelopes(api, log):
    assert (await api.send_envelopes(log[2:30:2], after_seq=0))["head_seq"] == 29
    receipt = await api.send_envelopes(log[2::2], after_seq=0)
    assert (receipt["accepted"], receipt["duplicates"]) == (15, 14)


async def test_a_different_log_is_rejected_as_diverged(api, log):
    await api.send_envelopes(log[:10])
    other_log = await read_wire_log(await simulate_workspace(20, seed=2))
    assert "seq 1 " in assert_problem(await api.post(EVENTS_PATH, json=other_log), 409, "diverged")
    assert (await api.get_json("/workspaces/w"))["head_seq"] == 10


@pytest.mark.parametrize(
    ("overrides", "field"),
    [
        ({"ts": "yesterday"}, "ts"),
        ({"ts": "0001-01-01T00:00:00+10:00"}, "ts"),
        ({"seq": 3}, "seq"),
        ({"seq": 2**70}, "seq"),
        ({"actor": {"kind": "user"}}, "actor.user.id"),
        ({"event": None}, "event"),
        ({"event": {}}, "event"),
        ({"workspace_id": "other"}, "workspace_id"),
        ({"thread_id": "t" * 501}, "thread_id"),
        ({"rendered": {"text": 5}}, "rendered.text"),
        ({"event": {"type": "x", "content": "a\x00b"}}, "event.content"),
        ({"event": {"type": "x", "content": "a\ud83d"}}, "event.content"),
        ({"event": {"type": "x", "data": [float("nan")]}}, "event.data[0]"),
    ],
)
@pytest.mark.parametrize("encode", [json.dumps, encode_json_lines])
async def test_a_malformed_envelope_rejects_the_batch_and_the_error_names_the_field(
    api, log, overrides, field, encode
):
    log[7] |= overrides
    assert f"envelopes[7].{field}" in assert_problem(
        await api.post(EVENTS_PATH, content=encode(log)), 422
    )
    assert_problem(await api.get("/workspaces/w"), 404)


async def test_unknown_and_invalid_events_are_stored_with_a_warning(api, log):
    log[3]["event"] = {"type": "from_the_future", "mood": "fine"}
    log[4]["event"] = {"type": "run_ended", "run_id": "r", "thread_id": "t", "status": "melted"}
    receipt = await api.send_envelopes(log)
    assert receipt["accepted"] == 60
    assert "from_the_future" in receipt["warnings"][0]
    assert "seq 5" in receipt["warnings"][1]
    assert "event.status" in receipt["warnings"][1]
    assert await api.list_items(EVENTS_PATH) == log


async def test_a_webhook_reports_whether_the_log_has_the_end_of_its_turn(api, log):
    run_end = next(envelope for envelope in log if envelope["event"]["type"] == "run_ended")
    response = await api.post("/webhooks/turn-ended", json=build_webhook(run_end))
    assert (response.status_code, response.json()["turn"]) == (202, "waiting_for_log")
    webhook_with_log = build_webhook(
        run_end, envelopes=log[: run_end["seq"]], labels={"release": "1"}
    )
    receipt = await api.request_json("POST", "/webhooks/turn-ended", webhook_with_log)
    assert (receipt["turn"], receipt["head_seq"]) == ("recorded", run_end["seq"])
    receipt = await api.request_json("POST", "/webhooks/turn-ended", build_webhook(run_end))
    assert receipt["turn"] == "recorded"


async def test_tenants_may_use_the_same_workspace_id(api, other_api, log):
    await api.send_envelopes(log)
    assert_problem(await other_api.get("/workspaces/w"), 404)
    await other_api.send_envelopes((await read_wire_log(await simulate_workspace(20, seed=2)))[:20])
    assert [workspace["head_seq"] for workspace in await other_api.list_items("/workspaces")] == [
        20
    ]
    assert await api.list_items(EVENTS_PATH) == log


async def test_a_workspace_id_may_be_any_text(api):
    await api.send_envelopes(
        await read_wire_log(await simulate_workspace(5, seed=1, workspace_id="a/b %2F é"))
    )
    assert (await api.get_json("/workspaces/a%2Fb%20%252F%20%C3%A9"))["id"] == "a/b %2F é"


async def test_a_check_in_returns_head_seqs_and_advances_complete_at_of_complete_logs(api, log):
    async def check_in(head_seq):
        heads = [{"id": "w", "head_seq": head_seq}, {"id": "new", "head_seq": 3}]
        result = await api.request_json("POST", "/check-ins", {"workspaces": heads})
        assert [head["head_seq"] for head in result["workspaces"]] == [60, 0]
        return (await api.get_json("/workspaces/w"))["complete_at"]

    await api.send_envelopes(log)
    delivered_at = (await api.get_json("/workspaces/w"))["complete_at"]
    assert await check_in(61) == delivered_at
    assert await check_in(60) > delivered_at


async def test_an_event_is_stored_with_up_to_1000_validation_errors(api):
    def build_batch(error_count):
        event = {"type": "run_started", "run_id": "r", "thread_id": "t"}
        envelope = {"seq": 1, "id": "e", "ts": "2026-03-01T00:00:00Z", "workspace_id": "w"}
        return [
            envelope
            | {"actor": {"kind": "system"}, "event": event | {"message_ids": [1] * error_count}}
        ]

    assert "1,000 validation errors" in assert_problem(
        await api.post(EVENTS_PATH, json=build_batch(1001)), 422
    )
    assert (await api.send_envelopes(build_batch(1000)))["accepted"] == 1


async def test_envelopes_can_be_listed_by_thread(api, log):
    await api.send_envelopes(log)
    thread_id = log[-1]["thread_id"] or log[0]["thread_id"]
    expected = [envelope for envelope in log if envelope["thread_id"] == thread_id]

    assert 2 < len(expected) < len(log)
    assert await api.list_items(EVENTS_PATH, thread_id=thread_id, limit=2) == expected
