"""Creating, replacing, pausing, retrying and previewing rules."""

import asyncio

import pytest

from app.db.locks import Lock, acquire_lock
from app.db.pool import open_database
from tests.harness.api import assert_problem
from tests.harness.chats import ChatSimulator
from tests.harness.concurrency import wait_until
from tests.harness.rules import DISTANT_PAST, get_rule_counts, put_judge, put_rule, wait_for_rule


@pytest.fixture
async def chats(api):
    await put_judge(api)
    return await ChatSimulator.open(api)


async def list_verdict_keys(chats):
    return sorted(
        (verdict["run_id"], verdict["evaluator"], verdict["version"])
        for verdict in await chats.list_verdicts()
    )


async def test_a_rule_has_the_defaults_of_the_library(api, chats):
    rule = await put_rule(api)

    assert rule["since"] == rule["created_at"]
    assert (rule["on"], rule["outcomes"], rule["sample_rate"]) == ("turn", ["completed"], 1)
    assert (rule["salt"], rule["write_back"], rule["paused"]) == ("artifactr-online", True, False)
    assert await api.list_items("/rules", limit=1) == [await api.get_json("/rules/r")] == [rule]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"judges": []}, "judges"),
        ({"judges": ["nobody"]}, "judges[0]"),
        ({"judges": ["length", "length@0"]}, "judges[1]"),
        ({"sample_rate": 1.5}, "sample_rate"),
        ({"outcomes": ["finished"]}, "outcomes[0]"),
        ({"filter": "sise(reply) > 3"}, "filter"),
        ({"filter": "size(reply)"}, "true or false"),
        ({"quiet_for": "5m"}, '"on": "thread"'),
        ({"since": "yesterday"}, "since"),
        ({"workspaces": []}, "workspaces"),
        ({"budget": {"max_evaluations": -1}}, "budget.max_evaluations"),
        ({"budget": {"period": 0}}, "period"),
        ({"sampel_rate": 1}, "sampel_rate"),
    ],
)
async def test_an_invalid_rule_is_rejected(api, chats, fields, cause):
    response = await api.put("/rules/r", json={"judges": ["length"], **fields})

    assert cause in assert_problem(response, 422)
    assert await api.list_items("/rules") == []


async def test_a_judge_must_support_the_rules_target(api, chats):
    fields = {"completed": "true", "quality": "3"}
    await put_judge(api, "whole", kind="expression", feedback_type="task_completion", fields=fields)
    await put_judge(api, "drafts", marks="size(artifact_text)", input="artifact")
    await put_rule(api)

    async def assert_rejected(status, **body):
        return assert_problem(await api.put("/rules/r", json=body), status)

    assert '"on": "thread"' in await assert_rejected(422, judges=["whole"])
    assert "artifact" in await assert_rejected(422, judges=["drafts"])
    assert "another name" in await assert_rejected(409, judges=["whole"], on="thread")


async def test_a_paused_rule_queues_turns_and_judges_them_once_resumed(api, chats):
    await put_rule(api)
    await put_rule(api, "control")
    await api.request_json("POST", "/rules/r/pause")
    run_ids = await chats.add_turns(3)
    await chats.send_envelopes()
    await wait_for_rule(api, "control")

    rule = await put_rule(api, salt="a replacement leaves it paused")

    assert (rule["paused"], rule["counts"]["queued"]) == (True, 3)
    assert rule["lag"] >= rule["live_lag"] > 0
    assert "paused" in (await chats.get_outcome(run_ids[0]))["reason"]
    await api.request_json("POST", "/rules/r/resume")
    assert await wait_for_rule(api) == {"judged": 3}
    assert (await api.get_json("/rules/r"))["lag"] == 0


async def test_a_replacement_keeps_the_queue_and_judges_earlier_turns_only_on_retry(api, chats):
    first_version, second_version = await put_judge(api), await put_judge(api, "other", marks="1")
    created = await put_rule(api, since=DISTANT_PAST)
    await chats.post_webhook(old_run_id := await chats.add_turn())
    await wait_for_rule(api)
    await api.request_json("POST", "/rules/r/pause")
    await chats.post_webhook(queued_run_id := await chats.add_turn())

    replaced = await put_rule(api, judges=["other"], paused=False)

    assert replaced["since"] == created["since"]
    assert await wait_for_rule(api) == {"judged": 2}
    assert await list_verdict_keys(chats) == [
        (old_run_id, "length", first_version),
        (queued_run_id, "other", second_version),
    ]

    assert await api.request_json("POST", "/rules/r/retry", {"statuses": ["judged"]}) == {
        "queued": 2
    }
    assert await wait_for_rule(api) == {"judged": 2}
    assert (old_run_id, "other", second_version) in await list_verdict_keys(chats)
    assert (await api.get_json("/rules/r"))["total_evaluations"] == 3


async def test_a_judges_new_version_applies_from_the_next_turn(api, chats):
    first_version = await put_judge(api)
    await put_rule(api, since=DISTANT_PAST)
    await put_rule(api, "pinned", judges=[f"length@{first_version}"], paused=True)
    await chats.post_webhook(old_run_id := await chats.add_turn())
    await wait_for_rule(api)

    second_version = await put_judge(api, marks="7")
    await put_rule(api, since=DISTANT_PAST)
    await chats.post_webhook(new_run_id := await chats.add_turn())

    assert await wait_for_rule(api) == {"judged": 2}
    assert await list_verdict_keys(chats) == [
        (old_run_id, "length", first_version),
        (new_run_id, "length", second_version),
    ]
    await api.request_json("POST", "/rules/pinned/resume")
    await wait_for_rule(api, "pinned")
    assert (new_run_id, "length", first_version) in await list_verdict_keys(chats)


async def test_a_widened_rule_backfills_only_when_the_request_has_since(api, chats):
    await put_rule(api, filter="false")
    filtered_run_id, stopped_run_id = await chats.add_turn(), await chats.add_turn(end="stopped")
    await chats.send_envelopes()
    await wait_for_rule(api)
    wider_fields = {"outcomes": ["completed", "stopped"]}

    await put_rule(api, filter="1 == 1", **wider_fields)
    assert await wait_for_rule(api) == {"filtered": 1}
    assert "before the rule was changed" in (await chats.get_outcome(stopped_run_id))["reason"]

    await put_rule(api, since=DISTANT_PAST, **wider_fields)
    assert await wait_for_rule(api) == {"judged": 2}
    assert (await chats.get_outcome(filtered_run_id))["status"] == "judged"


async def test_a_later_since_cancels_a_backfill(api, chats):
    [run_id] = await chats.add_turns(1)
    await chats.send_envelopes()
    created_at = (await put_rule(api, since=DISTANT_PAST, paused=True))["created_at"]
    assert await get_rule_counts(api) == {"queued": 1}

    await put_rule(api, since=created_at, paused=False)

    assert await wait_for_rule(api) == {"filtered": 1}
    assert "before the rule's `since`" in (await chats.get_outcome(run_id))["reason"]


async def test_one_judges_failure_is_not_hidden_by_anothers_verdict(api, chats):
    await put_judge(api, "divider", marks="100 / (size(request) - 2)")
    await put_rule(api, judges=["length", "divider"])
    judged_run_id, failed_run_id = await chats.add_turn("Hello"), await chats.add_turn("Hi")
    await chats.send_envelopes()

    assert await wait_for_rule(api) == {"judged": 1, "failed": 1}
    outcome = await chats.get_outcome(failed_run_id)
    assert [result["status"] for result in outcome["results"]] == ["judged", "failed"]
    assert "zero" in outcome["reason"]
    assert await api.list_items("/rules/r/outcomes", status="failed") == [outcome]
    outcomes = await api.list_items("/rules/r/outcomes", limit=1)
    assert {outcome["run_id"] for outcome in outcomes} == {judged_run_id, failed_run_id}

    await put_judge(api, "divider", marks="1")
    assert await api.request_json("POST", "/rules/r/retry") == {"queued": 1}
    assert await wait_for_rule(api) == {"judged": 2}
    assert len(await chats.list_verdicts()) == 4
    rule = await api.get_json("/rules/r")
    assert (rule["total_evaluations"], rule["last_error"]) == (5, None)


async def test_a_judge_cannot_be_deleted_while_a_rule_names_it(api, chats):
    old_version = (await api.get_json("/judges/length"))["version"]
    await put_judge(api, "length", marks="2")
    await put_rule(api, judges=[f"length@{old_version}"])

    for ref in ("length", f"length@{old_version}"):
        assert "rule `r`" in assert_problem(await api.delete(f"/judges/{ref}"), 409, "in_use")
    await put_rule(api)
    await api.request_json("DELETE", f"/judges/length@{old_version}")
    assert_problem(await api.delete("/judges/length"), 409, "in_use")
    await api.request_json("DELETE", "/rules/r")
    await api.request_json("DELETE", "/judges/length")


async def test_a_rule_cannot_be_saved_while_its_judge_is_being_deleted(api, server, chats):
    async with open_database(server.database_url, size=1) as db, db.transaction() as conn:
        await acquire_lock(conn, Lock.JUDGES, api.tenant)
        await conn.execute("DELETE FROM judges WHERE tenant = $1", api.tenant)
        request = asyncio.create_task(api.put("/rules/r", json={"judges": ["length"]}))

        async def is_blocked_or_done():
            return request.done() or await conn.fetchval(
                """SELECT count(*) FROM pg_locks
                   WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"""
            )

        await wait_until(is_blocked_or_done)

    assert "judges[0]" in assert_problem(await request, 422)
    assert await api.list_items("/rules") == []


async def test_a_read_is_unsettled_while_a_backfill_is_locked(api, server, chats):
    await chats.add_turns(3)
    await chats.send_envelopes()
    await put_rule(api, since=DISTANT_PAST)
    await wait_for_rule(api)

    async with open_database(server.database_url, size=1) as db, db.transaction() as conn:

        async def lock_new_backfill():  # A worker may end the backfill before it is locked.
            [row] = await server.fetch_rows(
                """INSERT INTO rule_backfills SELECT key, '[0, "2000-01-01T00:00:00Z", ""]'
                   FROM rules WHERE tenant = $1 RETURNING rule""",
                api.tenant,
            )
            return await conn.fetchval(
                "SELECT true FROM rule_backfills WHERE rule = $1 FOR UPDATE", row["rule"]
            )

        await wait_until(lock_new_backfill)
        assert (await api.get_json("/rules/r"))["settled"] is False

    assert await wait_for_rule(api) == {"judged": 3}


async def test_a_turn_fails_with_the_name_of_a_missing_judge(api, server, chats):
    await put_rule(api)
    await server.fetch_rows("DELETE FROM judges WHERE tenant = $1", api.tenant)
    await chats.post_webhook(run_id := await chats.add_turn())

    outcome = await chats.wait_for_outcome(run_id)

    assert outcome["status"] == "failed"
    assert "`length`" in outcome["reason"]


async def test_deleting_a_rule_keeps_its_verdicts(api, chats):
    await put_rule(api)
    await chats.post_webhook(await chats.add_turn())
    await wait_for_rule(api)

    await api.request_json("DELETE", "/rules/r")

    assert_problem(await api.get("/rules/r"), 404)
    assert len(await chats.list_verdicts()) == 1


async def test_a_preview_has_the_counts_of_the_saved_rule(api, chats):
    await put_judge(api, marks="100 / (size(request) - 7)")
    await chats.add_turns(40)
    await chats.add_turn(end="failed")
    await chats.send_envelopes()
    rule = {"judges": ["length"], "sample_rate": 0.6, "filter": "size(request) > 7"}

    preview = (await api.run_job("/rules/r/preview", rule))["result"]

    assert await api.list_items("/rules") == await chats.list_verdicts() == []
    await api.request_json("PUT", "/rules/r", rule | {"since": DISTANT_PAST})
    assert await wait_for_rule(api) == {
        "judged": preview["would_judge"],
        "filtered": preview["filtered"],
        "sampled_out": preview["sampled_out"],
    }
    assert (preview["selected"], preview["estimated_cost"]) == (40, 0)
    assert preview["evaluations"] == preview["would_judge"]
    assert (await api.run_job("/rules/r/preview"))["result"] == preview | {"evaluations": 0}


async def test_a_preview_counts_a_thread_once(api, chats):
    for thread in "aab":
        await chats.add_turn(thread=thread)
    await chats.send_envelopes()
    rule = {"judges": ["length"], "on": "thread", "filter": "size(transcript) == 4"}

    preview = (await api.run_job("/rules/r/preview", rule))["result"]

    assert (preview["selected"], preview["filtered"], preview["would_judge"]) == (2, 1, 1)
