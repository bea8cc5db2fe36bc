"""Listing turns, and reading one in full."""

from artifactr import core

from tests.harness.api import assert_problem
from tests.harness.chats import ChatSimulator
from tests.harness.rules import Marks, put_judge, put_rule, wait_for_rule


def build_marks_feedback(run_id, marks):
    target = core.TurnTarget(run_id=run_id)
    return core.GiveFeedback(
        feedback_type=Marks.feedback_type, target=target, value={"marks": marks}
    )


async def test_a_turn_has_its_messages_its_feedback_and_each_verdict_once(api):
    version = await put_judge(api)
    await put_rule(api)
    await put_rule(api, "whole", on="thread", quiet_for=0)
    chats = await ChatSimulator.open(api)
    run_id = await chats.add_turn("Plan a trip", thread="t")
    await chats.post_webhook(run_id, labels={"release": "7"})
    await wait_for_rule(api)
    await wait_for_rule(api, "whole")
    await chats.workspace.commit(build_marks_feedback(run_id, 3))
    judge = chats.workspace.as_actor(core.EvaluatorActor(name="length", version=version))
    await judge.commit(build_marks_feedback(run_id, 11))
    await chats.send_envelopes()

    turn = await api.get_json(f"/workspaces/w/turns/{run_id}")

    assert (turn["status"], turn["agent"], turn["thread_id"]) == ("completed", "ada", "t")
    assert (turn["request"], turn["reply"]) == ("Plan a trip", "Here you are.")
    assert turn["labels"] == {"release": "7"}
    assert [(feedback["actor"]["kind"], feedback["value"]) for feedback in turn["feedback"]] == [
        ("user", {"marks": 3})
    ]
    assert sorted(verdict["target"]["kind"] for verdict in turn["verdicts"]) == ["thread", "turn"]
    assert [(outcome["rule"], outcome["status"]) for outcome in turn["rules"]] == [
        ("r", "judged"),
        ("whole", "judged"),
    ]


async def test_turns_are_listed_latest_first_as_soon_as_they_are_acknowledged(api):
    chats = await ChatSimulator.open(api, "a/b")
    ends = [("x", "completed"), ("y", "failed"), ("x", "paused"), ("y", None)]
    run_ids = [await chats.add_turn(thread=thread, end=end) for thread, end in ends]
    await chats.send_envelopes()

    async def list_run_ids(**params):
        return [
            turn["run_id"] for turn in await api.list_items("/workspaces/a%2Fb/turns", **params)
        ]

    assert await list_run_ids(limit=3) == run_ids[::-1]
    assert await list_run_ids(thread_id="x", limit=1) == [run_ids[2], run_ids[0]]
    assert await list_run_ids(status="running") == [run_ids[3]]
    assert (await api.get_json(f"/workspaces/a%2Fb/turns/{run_ids[3]}"))["request"] == "Hello"


async def test_a_missing_or_foreign_turn_is_404_and_an_invalid_cursor_is_422(api, other_api):
    chats = await ChatSimulator.open(api)
    await chats.post_webhook(run_id := await chats.add_turn())

    assert "run_9" in assert_problem(await api.get("/workspaces/w/turns/run_9"), 404)
    assert_problem(await other_api.get(f"/workspaces/w/turns/{run_id}"), 404)
    assert "cursor" in assert_problem(
        await api.get("/workspaces/w/turns?cursor=OTk5OTk5OTk5OTk5OTk5OTk5OTk5OQ"), 422
    )
