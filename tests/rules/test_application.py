"""Rules on a real application, whose connector writes their verdicts back."""

from contextlib import aclosing

from artifactr import core
from artifactr.agent import Runner
from artifactr.workspace import InMemoryStorage, Workspaces

from app.demo.agent import create_planner
from evalr_connector import Connector
from tests.harness.concurrency import wait_until
from tests.harness.rules import Marks, put_judge, put_rule, wait_for_rule


async def test_a_turn_that_pauses_is_written_back_twice_and_counts_once(api):
    await put_judge(api, marks="size(artifacts_after)")
    await put_rule(api, outcomes=["completed", "paused"], filter="labels.prompt == 'v1'")
    workspaces = Workspaces(InMemoryStorage())
    workspace = await workspaces.open("default", "w", actor=core.UserActor(id="ana"))
    await workspace.commit(core.CreateThread(thread_id="t"))
    connector = Connector(
        workspaces, url=api.url, api_key=api.key, labels={"prompt": "v1"}, poll_interval=0.05
    )

    async def wait_for_write_back(verdict_count):
        await wait_until(
            lambda: api.list_items("/verdicts", write_back="written"),
            lambda verdicts: len(verdicts) >= verdict_count,
        )

    async with (
        connector,
        aclosing(Runner(create_planner(), app=None, evaluators=[connector])) as runner,
    ):
        for verdict_count, message in enumerate(["Plan a trip", "Lisbon"], 1):
            run = (await runner.send(workspace, "t", message)).run
            await run.wait()
            await wait_for_write_back(verdict_count)

    assert await wait_for_rule(api) == {"judged": 1}
    events = [envelope.event for envelope in await workspace.read()]
    feedback = [event for event in events if isinstance(event, core.FeedbackGiven)]
    assert [(event.target.run_id, event.value) for event in feedback] == [
        (run.run_id, {"marks": 0}),
        (run.run_id, {"marks": 1}),
    ]
    [scores] = (await api.get_json("/scores/aggregates", wait=60))["items"]
    assert (scores["name"], scores["n"], scores["mean"]) == (f"{Marks.feedback_type}.marks", 1, 1)
