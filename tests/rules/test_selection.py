"""Which turns a rule judges, and the reasons that it gives for the others."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from artifactr import core
from artifactr.evals import completion_transcript, target_context
from evalr.online import OnlineEvaluation

from tests.harness.chats import ChatSimulator
from tests.harness.rules import DISTANT_PAST, get_rule_counts, put_judge, put_rule, wait_for_rule
from tests.harness.simulation import read_wire_log, simulate_workspace


@pytest.fixture
async def chats(api):
    await put_judge(api)
    return await ChatSimulator.open(api)


async def test_a_turn_that_ends_is_judged(api, chats):
    await put_rule(api)
    run_id = await chats.add_turn("Four")
    await chats.post_webhook(run_id)

    outcome = await chats.wait_for_outcome(run_id)

    [verdict] = await chats.list_verdicts()
    assert verdict["target"] == {"kind": "turn", "run_id": run_id}
    assert (verdict["evaluator"], verdict["value"]) == ("length", {"marks": 4})
    assert outcome["status"] == "judged"
    assert [result["verdict_id"] for result in outcome["results"]] == [verdict["id"]]


async def test_twenty_concurrent_deliveries_give_one_verdict(api, chats):
    await put_rule(api)
    webhook = await chats.build_webhook(await chats.add_turn())

    await asyncio.gather(
        *(api.request_json("POST", "/webhooks/turn-ended", webhook) for _ in range(10)),
        *(api.send_envelopes(webhook["envelopes"]) for _ in range(10)),
    )

    assert await wait_for_rule(api) == {"judged": 1}
    assert len(await chats.list_verdicts()) == 1
    assert (await api.get_json("/rules/r"))["total_evaluations"] == 1


async def test_since_applies_to_a_turns_end_time_and_not_its_delivery_time(api, chats):
    earlier_run_id = await chats.add_turn()
    await put_rule(api)
    later_run_id = await chats.add_turn()
    other_chats = await ChatSimulator.open(api, "other")
    await other_chats.post_webhook(await other_chats.add_turn())
    assert await wait_for_rule(api) == {"judged": 1}

    await chats.send_envelopes()

    assert (await chats.wait_for_outcome(later_run_id))["status"] == "judged"
    skipped = await chats.get_outcome(earlier_run_id)
    assert (skipped["status"], skipped["reason"]) == (
        "skipped",
        "It ended before the rule's `since`.",
    )


async def test_an_earlier_since_is_a_backfill(api, chats):
    for days in (9, 5, 3):
        chats.clock_lag = timedelta(days=days)
        await chats.add_turn()
    await chats.send_envelopes()
    await put_rule(api)
    assert await get_rule_counts(api) == {}

    await put_rule(api, since=(datetime.now(UTC) - timedelta(days=6)).isoformat())
    assert await wait_for_rule(api) == {"judged": 2}

    await put_rule(api, since=DISTANT_PAST)
    assert await wait_for_rule(api) == {"judged": 3}
    assert (await api.get_json("/rules/r"))["total_evaluations"] == 3


async def test_a_backfill_scans_every_page_of_every_workspace(api, chats):
    other_chats = await ChatSimulator.open(api, "other")
    for simulator, turn_count in ((chats, 1030), (other_chats, 3)):
        for _ in range(turn_count):
            await simulator.add_turn(thread="one", end="failed")
        await simulator.send_envelopes()

    await put_rule(api, since=DISTANT_PAST, outcomes=["failed"], sample_rate=0)

    assert await wait_for_rule(api) == {"sampled_out": 1033}


async def test_every_turn_has_a_reason(api, chats):
    await put_rule(api, workspaces=["w"], filter="10 / size(request) > 1")
    other_chats = await ChatSimulator.open(api, "other")
    other_run_id = await other_chats.add_turn()
    expected = {
        await chats.add_turn("short"): ("judged", "Judged by length@"),
        await chats.add_turn("far too long"): ("filtered", "`10 / size(request) > 1` is false"),
        await chats.add_turn(end="stopped"): ("skipped", "outcome is stopped"),
        await chats.add_turn(end=None): ("skipped", "has not ended"),
    }
    await chats.send_envelopes()
    await other_chats.send_envelopes()

    for run_id, (status, reason) in expected.items():
        outcome = await chats.wait_for_outcome(run_id)
        assert outcome["status"] == status
        assert reason in outcome["reason"]
    assert "`workspaces`" in (await other_chats.get_outcome(other_run_id))["reason"]
    assert await wait_for_rule(api) == {"judged": 1, "filtered": 1}


async def test_a_filter_that_fails_is_the_rules_last_error(api, chats):
    await put_rule(api, filter="thread.colour == 'red'")
    run_id = await chats.add_turn()
    await chats.send_envelopes()

    assert await wait_for_rule(api) == {"failed": 1}
    error = (await api.get_json("/rules/r"))["last_error"]
    assert error["run_id"] == run_id
    assert "The filter failed" in error["reason"]
    assert "colour" in error["reason"]


@pytest.mark.parametrize("on", ["turn", "thread"])
async def test_the_sample_equals_evalrs(api, chats, on):
    run_ids = [await chats.add_turn(thread=f"thread_{index % 40}") for index in range(60)]
    await chats.send_envelopes()
    thread_fields = {"quiet_for": 0} if on == "thread" else {}

    await put_rule(api, on=on, sample_rate=0.4, salt="pepper", since=DISTANT_PAST, **thread_fields)

    keys = set(run_ids if on == "turn" else chats.threads.values())
    sample = set(filter(OnlineEvaluation([], sample_rate=0.4, salt="pepper").sampled, keys))
    assert await wait_for_rule(api) == {"judged": len(sample), "sampled_out": len(keys - sample)}
    field = "run_id" if on == "turn" else "thread_id"
    assert {verdict["target"][field] for verdict in await chats.list_verdicts()} == sample


async def test_a_filter_sees_labels_that_arrive_just_after_the_log(api, chats):
    await put_rule(api, filter="labels.?release.orValue('') == 'new' && agent == 'ada'")
    new_run_id, old_run_id, unlabelled_run_id = await chats.add_turns(3)
    await chats.send_envelopes()
    assert await get_rule_counts(api) == {"queued": 3}

    await chats.post_webhook(new_run_id, labels={"release": "new"})
    await chats.post_webhook(old_run_id, labels={"release": "old"})

    statuses = [
        (await chats.wait_for_outcome(run_id))["status"]
        for run_id in (new_run_id, old_run_id, unlabelled_run_id)
    ]
    assert statuses == ["judged", "filtered", "filtered"]


async def test_a_run_that_pauses_and_resumes_counts_once(api, chats):
    await put_rule(api, "ends")
    await put_rule(api, "both", outcomes=["completed", "paused"])
    run_id = await chats.add_turn(end="paused")
    await chats.post_webhook(run_id, outcome="paused")
    assert await wait_for_rule(api, "both") == {"judged": 1}
    assert await wait_for_rule(api, "ends") == {}

    await chats.resume_turn(run_id)
    await chats.post_webhook(run_id)

    assert await wait_for_rule(api, "both") == await wait_for_rule(api, "ends") == {"judged": 1}
    pause_verdict, end_verdict = await chats.list_verdicts()
    assert pause_verdict["seq"] < end_verdict["seq"]
    assert (await chats.get_outcome(run_id, "both"))["results"][0]["verdict_id"] == end_verdict[
        "id"
    ]


async def test_a_pause_is_judged_though_the_run_has_ended_by_the_time_it_arrives(api, chats):
    await put_judge(api, marks="size(reply)")
    await put_rule(api, outcomes=["paused"])
    run_id = await chats.add_turn(end="paused")
    await chats.resume_turn(run_id)
    await chats.send_envelopes()

    assert await wait_for_rule(api) == {"judged": 1}
    assert [verdict["value"] for verdict in await chats.list_verdicts()] == [{"marks": 0}]


async def test_each_input_is_as_of_its_turns_end_and_equals_the_librarys(api):
    workspace = await simulate_workspace(500, seed=5)
    marks = "size(turns) * 10000 / 10 + (result == null ? 0 : size(result) % 1000)"
    await put_judge(api, marks=marks, input="transcript")
    await put_rule(api, since=DISTANT_PAST, outcomes=["completed", "failed", "stopped"])
    log = await read_wire_log(workspace)
    for start in range(0, len(log), 70):
        await api.send_envelopes(log[start : start + 70])

    expected = {}
    for envelope in await workspace.read():
        if isinstance(envelope.event, core.RunEnded):
            target = core.TurnTarget(run_id=envelope.run_id)
            transcript = completion_transcript(await target_context(workspace, target))
            expected[envelope.run_id] = (
                len(transcript.turns) * 1000 + len(transcript.result or "") % 1000
            )
    assert await wait_for_rule(api) == {"judged": len(expected)}
    verdicts = await api.list_items("/workspaces/w/verdicts")
    assert {verdict["run_id"]: verdict["value"]["marks"] for verdict in verdicts} == expected


async def test_a_rule_sees_no_other_tenants_turns(api, other_api, chats):
    await put_rule(api, since=DISTANT_PAST)
    other_chats = await ChatSimulator.open(other_api)
    run_id = await other_chats.add_turn()
    await other_chats.send_envelopes()

    assert (await other_api.get_json(f"/workspaces/w/turns/{run_id}"))["rules"] == []
    assert await wait_for_rule(api) == {}
    assert await other_api.list_items("/rules") == []
    assert (await other_api.get("/rules/r/outcomes")).status_code == 404
