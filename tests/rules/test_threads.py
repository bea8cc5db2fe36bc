"""Rules on whole threads."""

from datetime import UTC, datetime, timedelta

import pytest
from artifactr import core

from tests.harness.chats import ChatSimulator
from tests.harness.concurrency import wait_until
from tests.harness.rules import (
    DISTANT_PAST,
    Marks,
    get_rule_counts,
    put_judge,
    put_rule,
    wait_for_rule,
)


@pytest.fixture
async def chats(api):
    await put_judge(api, marks="size(turns)", input="transcript")
    return await ChatSimulator.open(api)


async def list_marks(chats):
    return [verdict["value"]["marks"] for verdict in await chats.list_verdicts()]


async def test_a_thread_waits_until_it_has_been_quiet_for_five_minutes(api, chats):
    rule = await put_rule(api, on="thread", since=DISTANT_PAST)
    chats.clock_lag = timedelta(minutes=6)
    await chats.add_turn(thread="quiet")
    await chats.add_turn(thread="busy")
    await chats.add_turn(thread="quiet")
    chats.clock_lag = timedelta(minutes=1)
    busy_run_id = await chats.add_turn(thread="busy")
    await chats.send_envelopes()

    await wait_until(
        lambda: get_rule_counts(api), lambda counts: counts == {"judged": 1, "queued": 1}
    )

    assert rule["quiet_for"] == "PT5M"
    [verdict] = await chats.list_verdicts()
    assert verdict["target"] == {"kind": "thread", "thread_id": "quiet"}
    assert verdict["value"] == {"marks": 4}
    assert "quiet" in (await chats.get_outcome(busy_run_id))["reason"]
    assert (await api.get_json("/rules/r"))["lag"] == 0


async def test_a_persons_message_restarts_the_quiet_period(api, chats):
    chats.clock_lag = timedelta(minutes=30)
    run_id = await chats.add_turn(thread="t")
    chats.clock_lag = timedelta()
    await chats.workspace.post_message("t", "One more thing")
    await chats.send_envelopes()
    await put_rule(api, on="thread", since=DISTANT_PAST)

    min_due_at = datetime.now(UTC) + timedelta(minutes=3)
    await wait_until(
        lambda: chats.get_outcome(run_id),
        lambda outcome: datetime.fromisoformat(outcome["due_at"]) > min_due_at,
    )
    assert await list_marks(chats) == []

    await put_rule(api, on="thread", quiet_for="0s")
    assert await wait_for_rule(api) == {"judged": 1}
    assert await list_marks(chats) == [3]


async def test_a_thread_is_judged_again_only_after_a_new_turn(api, chats):
    await put_rule(api, on="thread", quiet_for=0)
    await chats.post_webhook(await chats.add_turn(thread="t"))
    await wait_for_rule(api)
    [verdict] = await chats.list_verdicts()
    feedback = core.GiveFeedback(
        feedback_type=Marks.feedback_type,
        target=core.ThreadTarget(thread_id="t"),
        value=verdict["value"],
    )
    judge = core.EvaluatorActor(name="length", version=verdict["version"])

    await chats.workspace.as_actor(judge).commit(feedback)
    await chats.workspace.commit(feedback)
    await chats.send_envelopes()
    assert await get_rule_counts(api) == {"judged": 1}
    assert await list_marks(chats) == [2]

    await chats.post_webhook(await chats.add_turn(thread="t"))
    assert await wait_for_rule(api) == {"judged": 1}
    assert await list_marks(chats) == [2, 4]


async def test_completion_verdicts_show_in_the_measures_without_being_written_back(api, chats):
    body = {
        "kind": "expression",
        "feedback_type": "task_completion",
        "input": "transcript",
        "fields": {"completed": "size(turns) > 2", "quality": "3"},
    }
    version = (await api.request_json("PUT", "/judges/completion", body))["version"]
    await put_rule(api, judges=["completion"], on="thread", quiet_for=0, write_back=False)
    for thread in ("a", "b", "c", "d", "a"):
        await chats.post_webhook(await chats.add_turn(thread=thread))
        await wait_for_rule(api)

    [evaluator] = (await api.get_json("/measures"))["completion"]["evaluators"]

    assert (evaluator["name"], evaluator["version"]) == ("completion", version)
    assert (evaluator["threads"], evaluator["completed"], evaluator["rate"]) == (4, 1, 0.25)
    assert {verdict["write_back"] for verdict in await chats.list_verdicts()} == {"off"}
