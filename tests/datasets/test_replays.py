"""Examples of turns, and the metadata with which experiments replay them."""

from artifactr import core

from app.datasets.replays import parse_recorded_context, parse_replay_seed
from app.inputs.context import build_context_variables
from tests.harness.chats import ScriptedThread
from tests.harness.datasets import build_dataset, list_examples, send_simulated_workspace
from tests.harness.simulation import Note


async def test_seed_is_the_state_before_the_turn(api):
    thread = await ScriptedThread.create()
    user = thread.user
    for name in ("followed", "opened", "edited", "unused"):
        await user.create(Note(text=f"{name} before"), artifact_id=name)
    await user.commit(core.SetFocus(thread_id="t", artifact_ids=["followed"]))
    await thread.add_turn("r1")
    agent = await thread.start_turn("r2", "Add Porto.", "And Faro.")
    await agent.create(Note(text="new"), artifact_id="made", thread_id="t")
    await agent.commit(core.SetFocus(thread_id="t", artifact_ids=["followed", "opened", "made"]))
    for name in ("followed", "edited"):
        await agent.commit((await agent.artifact(name)).edit_text("before", "after"))
    await user.commit(core.SetThreadMode(thread_id="t", mode="suggest"))
    await user.post_message("t", "Hurry.")
    await thread.complete_turn("Done.")
    await thread.add_rating(core.TurnTarget(run_id="r2"), 4)
    await thread.add_turn("r3")
    await thread.add_rating(core.TurnTarget(run_id="r3"), 4)
    await thread.send_envelopes(api)

    await build_dataset(api)

    second, third = await list_examples(api)
    assert (
        second["metadata"]["seed"]
        == parse_replay_seed(second).model_dump()
        == {
            "prompt": "Add Porto.\n\nAnd Faro.",
            "messages": [
                {"role": "person", "text": "Question of r1"},
                {"role": "agent", "text": "Answer of r1"},
            ],
            "artifacts": [
                {"id": name, "kind": "sim_note", "data": {"text": f"{name} before"}}
                for name in ("followed", "opened", "edited")
            ],
            "title": "Trip",
            "mode": "edit",
        }
    )
    assert parse_replay_seed(third).mode == "suggest"
    assert (parse_recorded_context(second).reply, parse_recorded_context(second).status) == (
        "Done.",
        "completed",
    )


async def test_recorded_context_equals_the_live_context(api):
    await send_simulated_workspace(api, 400)

    await build_dataset(api, feedback_type=None)

    for example in await list_examples(api):
        live_context = await api.get_json(
            "/workspaces/w/context", run_id=example["metadata"]["run_id"]
        )
        assert (
            build_context_variables(parse_recorded_context(example)) | {"input": None}
            == live_context
        )


async def test_dataset_without_a_feedback_type_has_an_example_per_ended_turn(api):
    thread = await ScriptedThread.create()
    await thread.add_rating(await thread.add_turn("rated"), 1)
    await thread.add_rating(
        await thread.add_turn("judged"), 1, by=core.EvaluatorActor(name="j", version="1")
    )
    await thread.start_turn("unprompted")
    await thread.agent.record(core.RunEnded(**thread.run, status="failed"))
    await thread.start_turn("running", "Still there?")
    await thread.send_envelopes(api)
    start_id_by_run = {
        envelope.run_id: envelope.id
        for envelope in await thread.user.read()
        if envelope.event.type == "run_started"
    }

    async def build_and_list_run_ids(**request):
        await build_dataset(api, feedback_type=None, input="turn", **request)
        return [example["metadata"]["run_id"] for example in await list_examples(api)]

    assert await build_and_list_run_ids(only_unrated=True) == ["judged", "unprompted"]
    assert await build_and_list_run_ids(filter='status == "completed"') == ["rated", "judged"]
    assert await build_and_list_run_ids() == ["rated", "judged", "unprompted"]
    for example in await list_examples(api):
        run_id = example["metadata"]["run_id"]
        assert (example["id"], example["verdict"]) == (start_id_by_run[run_id], None)
        assert (parse_replay_seed(example) is None) == (run_id == "unprompted")
