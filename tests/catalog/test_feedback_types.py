"""Registration of feedback types."""

from artifactr.evals import TaskCompletion

from tests.harness.api import assert_problem
from tests.harness.chats import ScriptedThread
from tests.harness.datasets import build_dataset, list_examples
from tests.harness.simulation import Rating


async def test_a_type_keeps_its_field_order_and_is_private_to_its_tenant(api, other_api):
    await api.register_feedback_types(Rating)

    details = await api.get_json("/feedback-types/rating")

    assert details["scores"] == ["rating.stars", "rating.flaw", "rating.comment"]
    assert (details["schema"], details["not_judgeable"]) == (Rating.model_json_schema(), None)
    assert [item["name"] for item in await other_api.list_items("/feedback-types")] == [
        "task_completion"
    ]


async def test_task_completion_is_built_in_and_can_only_be_registered_unchanged(api):
    await api.register_feedback_types(TaskCompletion)

    body = {"targets": ["thread"], "schema": Rating.model_json_schema()}
    assert_problem(await api.put("/feedback-types/task_completion", json=body), 409, "built_in")


async def test_a_type_that_cannot_be_judged_is_stored_and_usable_in_datasets(api):
    chat = await ScriptedThread.create()
    await chat.add_rating(await chat.add_turn("r1"), 4)
    await chat.send_envelopes(api)
    schema = Rating.model_json_schema()
    schema["properties"]["tags"] = {"type": "array", "items": {"type": "string"}, "default": []}

    details = await api.request_json(
        "PUT", "/feedback-types/rating", {"targets": ["turn"], "schema": schema}
    )
    await build_dataset(api)

    assert "`tags`" in details["not_judgeable"]
    assert "rating.stars" in details["scores"]
    assert [example["verdict"]["tags"] for example in await list_examples(api)] == [[]]


async def test_a_schema_that_describes_no_model_is_rejected(api):
    for properties in (None, {"a": 1}, {"_a": {"type": "string"}}, {"a": {"$ref": "#/$defs/No"}}):
        body = {"targets": ["turn"], "schema": {"properties": properties}}
        assert "schema" in assert_problem(await api.put("/feedback-types/bad", json=body), 422)
