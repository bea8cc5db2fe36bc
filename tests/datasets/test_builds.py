"""Building a dataset version from the log."""

import asyncio
import json
from datetime import timedelta
from operator import attrgetter

import pytest
from artifactr import core
from artifactr.evals import LogFeedbackSource, completion_transcript
from evalr import Dataset
from evalr.contracts import check_feedback_source
from evalr.core import Example
from evalr.measures import Transcript

from app.catalog.queries import get_feedback_type
from app.datasets.builds import Omission, RecordBuilder
from app.datasets.queries import MAX_PAGE_BYTES
from app.datasets.schemas import DatasetRequest
from app.datasets.sources import SOURCE_PAGE_SIZE, iterate_source_pages
from app.inputs.definitions import BUILT_IN_INPUTS
from app.log.workspaces import get_workspaces
from app.service import open_service
from app.settings import Settings
from tests.harness.api import assert_problem
from tests.harness.chats import ScriptedThread
from tests.harness.datasets import (
    build_dataset,
    export_dataset,
    list_examples,
    send_simulated_workspace,
)
from tests.harness.simulation import START_TIME, Clock, Rating, read_wire_log

THREAD_TARGET = core.ThreadTarget(thread_id="t")
EVALUATOR = core.EvaluatorActor(name="judge", version="1")


class FeedbackSourceAdapter:
    """Exposes the records of a build as evalr's `FeedbackSource`."""

    def __init__(self, service, workspaces, recipe, feedback_type, input):
        self.service, self.workspaces, self.recipe = service, workspaces, recipe
        self.builder = RecordBuilder(service.cel, feedback_type, input)
        self.input_type, self.verdict_type = input.model, feedback_type.model

    async def examples(self):
        example_type = Example[self.input_type, self.verdict_type]
        for workspace in self.workspaces:
            async for sources in iterate_source_pages(self.service, workspace, self.recipe):
                async with self.service.db.connection() as conn:
                    async for result in self.builder.build_records(conn, workspace, sources):
                        if not isinstance(result, Omission):
                            yield example_type.model_validate(result)


async def build_and_list_stars(api, **request):
    """Build a dataset, and return the `stars` of each example's verdict."""
    await build_dataset(api, **request)
    return [example["verdict"]["stars"] for example in await list_examples(api)]


async def run_empty_build(api, **request):
    """Run a build that must fail with `empty_dataset`, and return the error's detail."""
    request = {"name": "d", "feedback_type": "rating", "input": "transcript"} | request
    job = await api.wait_for_job(await api.request_json("POST", "/datasets", request))
    assert (job["status"], job["error"]["code"]) == ("failed", "empty_dataset")
    return job["error"]["detail"]


@pytest.mark.parametrize(
    ("seed", "options"),
    [(0, {}), (1, {"include_evaluators": True}), (2, {"targets": ["artifact", "message"]})],
)
async def test_examples_equal_artifactrs_and_the_version_equals_evalrs_hash(api, seed, options):
    workspace = await send_simulated_workspace(api, 1200, seed, skew=True)
    source = LogFeedbackSource(
        workspace,
        feedback_type=Rating,
        input_type=Transcript,
        input=completion_transcript,
        **options,
    )

    result = await build_dataset(api, keep_superseded=True, **options)

    records = [json.loads(line) for line in (await export_dataset(api)).splitlines()]
    get_fields = attrgetter("id", "input", "verdict", "trace_id")
    dataset = Dataset.from_records("d", records, input_type=Transcript, verdict_type=Rating)
    assert [get_fields(example) for example in dataset] == [
        get_fields(example) async for example in source.examples()
    ]
    assert (result["version"], result["examples"]) == (dataset.version, len(dataset))


async def test_built_records_satisfy_evalrs_feedback_source_contract(api, server):
    await send_simulated_workspace(api)
    result = await build_dataset(api, input="turn")

    async with open_service(Settings(), server.database_url) as service:
        async with service.db.connection() as conn:
            workspaces = await get_workspaces(conn, api.tenant, None)
            rating = await get_feedback_type(conn, api.tenant, "rating")
        recipe = DatasetRequest(name="d", feedback_type="rating", input="turn")
        source = FeedbackSourceAdapter(service, workspaces, recipe, rating, BUILT_IN_INPUTS["turn"])

        await check_feedback_source(source)
        assert len([example async for example in source.examples()]) == result["examples"]


async def test_later_rating_of_the_same_target_supersedes_the_authors_earlier_one(api):
    thread = await ScriptedThread.create()
    first, second = await thread.add_turn("r1"), await thread.add_turn("r2")
    message_ids = {"message_id": "say_r1", "thread_id": "t"}
    client = core.ExternalAgentActor(client_id="ide", on_behalf_of=core.UserActor(id="ann"))
    await thread.add_rating(first, 1, comment="replaced")
    await thread.add_rating(first, 1, by=core.UserActor(id="ann", name="Ann"), comment="replaced")
    await thread.add_rating(core.MessageTarget(**message_ids), 1, comment="replaced")
    await thread.add_rating(second, 1)
    await thread.add_rating(first, 2, by=core.UserActor(id="user_1", name="Renamed"))
    await thread.add_rating(first, 3, by=client)
    await thread.add_rating(first, 4, by=client.model_copy(update={"on_behalf_of": None}))
    await thread.add_rating(core.MessageTarget(**message_ids, run_id="r1"), 5)
    await thread.add_rating(THREAD_TARGET, 1)
    await thread.add_rating(THREAD_TARGET, 2)
    await thread.add_rating(second, 5, by=EVALUATOR)
    await thread.send_envelopes(api)

    assert await build_and_list_stars(api) == [1, 2, 3, 4, 5, 1, 2]
    assert (await build_dataset(api))["superseded"] == 3
    assert await build_and_list_stars(api, keep_superseded=True) == [1, 1, 1, 1, 2, 3, 4, 5, 1, 2]
    assert await build_and_list_stars(api, include_evaluators=True) == [1, 2, 3, 4, 5, 1, 2, 5]


async def test_sources_are_filtered_by_workspace_target_time_and_cel(api):
    for workspace_id, offset in (("a", 0), ("b", 2)):
        clock = Clock()
        thread = await ScriptedThread.create(workspace_id, clock)
        await thread.add_rating(await thread.add_turn("r1"), 1 + offset)
        clock.now += timedelta(days=1)
        await thread.add_rating(THREAD_TARGET, 2 + offset)
        await thread.send_envelopes(api)
    next_day = (START_TIME + timedelta(days=1)).date().isoformat()

    assert await build_and_list_stars(api) == [1, 2, 3, 4]
    assert await build_and_list_stars(api, workspaces=["b"]) == [3, 4]
    assert await build_and_list_stars(api, targets=["turn"]) == [1, 3]
    assert await build_and_list_stars(api, since=next_day) == [2, 4]
    assert await build_and_list_stars(api, until=next_day) == [1, 3]
    assert await build_and_list_stars(api, filter='feedback.stars > 1 && workspace_id == "a"') == [
        2
    ]
    assert await build_and_list_stars(
        api, filter='size(events) > 0 && given_by.id == "user_1"'
    ) == [1, 3]
    assert (await build_dataset(api, filter="feedback.stars == 4"))["filtered"] == 3


async def test_inputs_and_metadata_exclude_feedback_and_later_messages(api):
    thread = await ScriptedThread.create()
    turn = await thread.add_turn("r1")
    for target in (turn, turn, THREAD_TARGET, core.MessageTarget(message_id="none", **thread.run)):
        await thread.add_rating(target, 1, comment="SECRET")
    await thread.user.post_message("t", "SECRET, posted later")
    await thread.send_envelopes(api)
    variable_names = (await api.get_json("/workspaces/w/context", run_id="r1")).keys() - {"input"}
    await api.request_json(
        "PUT", "/inputs/all", {"fields": {name: name for name in variable_names}}
    )

    assert (await build_dataset(api, input="all", keep_superseded=True))["examples"] == 4
    assert "SECRET" not in json.dumps(
        [(example["input"], example["metadata"]) for example in await list_examples(api)]
    )
    assert "feedback" in assert_problem(
        await api.put("/inputs/x", json={"fields": {"a": "feedback"}}), 422
    )


async def test_sources_that_fail_are_skipped_and_counted_by_reason(api):
    thread = await ScriptedThread.create()
    for number in range(1, 6):
        await thread.add_rating(await thread.add_turn(f"r{number}"), number)
    await thread.send_envelopes(api)
    narrower_schema = Rating.model_json_schema()
    narrower_schema["properties"]["stars"]["maximum"] = 4
    await api.request_json(
        "PUT", "/feedback-types/rating", {"targets": ["turn"], "schema": narrower_schema}
    )
    await api.request_json(
        "PUT", "/inputs/third", {"fields": {"text": "transcript[2].event.content"}}
    )

    result = await build_dataset(api, input="third", filter="10 / (feedback.stars - 2) != 0")

    assert (result["examples"], result["skipped"]) == (2, 3)
    first_by_reason = {skip["reason"]: skip["first"] for skip in result["skips"]}
    assert "stars: Input should be less than or equal to 4" in first_by_reason["type_changed"]
    assert "the field `text` of `third`" in first_by_reason["input_failed"]
    assert "zero" in first_by_reason["filter_failed"]


async def test_build_tolerates_hidden_and_unreadable_envelopes(api):
    thread = await ScriptedThread.create()
    await thread.add_rating(await thread.add_turn("hidden"), 1)
    await thread.add_rating(await thread.add_turn("r2"), 2)
    log = await read_wire_log(thread.user)
    log[-3]["event"] = {"type": "message_posted", "content": 7}
    visible_log = [
        envelope
        for envelope in log
        if envelope["run_id"] != "hidden" or envelope["event"]["type"] == "feedback_given"
    ]
    await api.register_feedback_types(Rating)
    await api.send_envelopes(visible_log, after_seq=0)

    result = await build_dataset(api, input="turn")

    assert (result["examples"], result["skips"][0]["reason"]) == (1, "target_missing")


async def test_id_repeated_in_another_workspace_is_skipped(api):
    thread = await ScriptedThread.create()
    await thread.add_rating(await thread.add_turn("r1"), 1)
    await thread.send_envelopes(api)
    await api.send_envelopes(
        [envelope | {"workspace_id": "x"} for envelope in await read_wire_log(thread.user)]
    )

    result = await build_dataset(api)

    assert (result["examples"], result["skips"][0]["reason"]) == (1, "repeated_id")


async def test_empty_build_fails_with_its_cause_and_stores_no_version(api, server):
    await api.register_feedback_types(Rating)
    assert "no workspaces" in await run_empty_build(api)
    thread = await ScriptedThread.create()
    turn = await thread.add_turn("r1")
    await thread.send_envelopes(api)
    assert "no feedback at all" in await run_empty_build(api)
    await thread.add_rating(turn, 1)
    await thread.add_rating(THREAD_TARGET, 1, by=EVALUATOR)
    await thread.send_envelopes(api)

    detail = await run_empty_build(api, targets=["thread"])
    assert "1 `rating` on turns (2026-03-01 to 2026-03-01)" in detail
    assert "1 `rating` on threads by evaluators" in detail
    assert "`include_evaluators`" in detail
    assert "`rating` on turns" in await run_empty_build(api, feedback_type="task_completion")
    assert "the filter refused 1" in await run_empty_build(api, filter="false")
    assert "reads an artifact version, not a turn" in await run_empty_build(api, input="artifact")
    assert not await server.fetch_rows("SELECT FROM dataset_versions WHERE tenant = $1", api.tenant)


@pytest.mark.parametrize(
    ("overrides", "status", "expected_detail"),
    [
        ({"feedback_type": "nope"}, 404, "no feedback type `nope`"),
        ({"input": "nope"}, 404, "no input `nope`"),
        ({"workspaces": ["nope"]}, 404, "no workspace `nope`"),
        ({"filter": "rating > 1"}, 422, "the variables are"),
        ({"filter": "1 + 1"}, 422, "true or false"),
        ({"since": "2026-02-01", "until": "2026-01-01"}, 422, "before `until`"),
        ({"feedback_type": None, "targets": ["thread"]}, 422, "only target is `turn`"),
        ({"name": "a@b"}, 422, "name"),
    ],
)
async def test_invalid_request_is_rejected_without_submitting_a_job(
    api, overrides, status, expected_detail
):
    request = {"name": "d", "feedback_type": "task_completion", "input": "turn"} | overrides

    assert expected_detail in assert_problem(await api.post("/datasets", json=request), status)
    assert await api.list_items("/jobs") == []


async def test_concurrent_builds_publish_one_version(api):
    await send_simulated_workspace(api)

    results = await asyncio.gather(*(build_dataset(api) for _ in range(4)))

    [version] = await api.list_items("/datasets/d/versions")
    assert {(result["version"], result["examples"]) for result in results} == {
        (version["version"], len(await list_examples(api)))
    }


async def test_first_skip_is_the_earliest_even_if_a_later_page_finishes_first(api):
    thread = await ScriptedThread.create()
    turn = await thread.add_turn("r1")
    for _ in range(SOURCE_PAGE_SIZE + 1):
        await thread.add_rating(turn, 1)
    await thread.add_rating(turn, 2)
    await thread.send_envelopes(api)
    first_rating = next(
        envelope for envelope in await thread.user.read() if envelope.event.type == "feedback_given"
    )

    result = await build_dataset(api, keep_superseded=True, filter="1 / (feedback.stars - 1) > 0")

    [skip] = result["skips"]
    assert (result["examples"], skip["count"]) == (1, SOURCE_PAGE_SIZE + 1)
    assert first_rating.id in skip["first"]


async def test_records_larger_than_a_page_are_all_stored_and_listed(api):
    thread = await ScriptedThread.create()
    run_ids = [f"r{index}" for index in range(12)]
    for run_id in run_ids:
        await thread.start_turn(run_id, "x" * (MAX_PAGE_BYTES // 50))
        await thread.complete_turn("Done.")
    await thread.send_envelopes(api)

    await build_dataset(api, feedback_type=None)

    assert len((await api.get_json("/datasets/d/examples"))["items"]) < len(run_ids)
    assert [example["metadata"]["run_id"] for example in await list_examples(api)] == run_ids
