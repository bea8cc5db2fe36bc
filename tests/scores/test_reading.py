"""Listing and aggregating scores, and scoring feedback whose type is missing or has changed."""

from datetime import timedelta

import pytest
from artifactr.core import CreateThread, EvaluatorActor, SystemActor, ThreadTarget, UserActor

from tests.harness.api import assert_problem
from tests.harness.simulation import Rating
from tests.scores.helpers import TURN, Chat, fetch_aggregates, list_scores, wait_for_status


@pytest.fixture
async def chat(api):
    return await Chat.start(api)


async def register_rating_type(api, **properties):
    body = {"targets": ["thread"], "schema": {"properties": properties}}
    await api.request_json("PUT", "/feedback-types/rating", body)


async def fetch_score_summaries(api):
    return {
        (score["name"], score["data_type"], score["value"], score["inferred"])
        for score in await list_scores(api)
    }


async def test_list_and_aggregates_accept_the_same_filters(api, chat):
    await api.register_feedback_types(Rating)
    await chat.run_until_paused(None)
    await chat.give_rating(TURN, stars=1)
    chat.clock.now += timedelta(days=1)
    await chat.give_rating(stars=2, actor=EvaluatorActor(name="a", version="1"))
    await chat.give_rating(stars=3, actor=EvaluatorActor(name="a", version="2"))
    await chat.workspace.commit(CreateThread(thread_id="u"))
    await chat.give_rating(ThreadTarget(thread_id="u"), stars=4, actor=SystemActor(), flaw="long")
    await (await Chat.start(api, "elsewhere")).give_rating(stars=5)

    for filters, expected_stars in [
        ({}, [1, 2, 3, 4, 5]),
        ({"workspace": "elsewhere"}, [5]),
        ({"source": "people"}, [1, 5]),
        ({"source": "other"}, [4]),
        ({"evaluator": "a"}, [2, 3]),
        ({"source": "judge", "version": "2"}, [3]),
        ({"thread_id": "u"}, [4]),
        ({"run_id": "r"}, [1]),
        ({"since": "2026-03-02"}, [2, 3, 4]),
        ({"until": "2026-03-02", "workspace": "w"}, [1]),
        ({"evaluator": "nobody"}, []),
    ]:
        scores = await list_scores(api, name="rating.stars", limit=2, **filters)
        assert sorted(score["value"] for score in scores) == expected_stars, filters
        aggregates = await fetch_aggregates(api, name="rating.stars", **filters)
        assert sum(aggregate["mean"] * aggregate["n"] for aggregate in aggregates) == sum(
            expected_stars
        ), filters


async def test_later_rating_supersedes_every_field_of_the_actors_earlier_one(api, chat):
    await api.register_feedback_types(Rating)
    await chat.give_rating(stars=1, flaw="wrong")
    await chat.give_rating(stars=2, actor=UserActor(id="someone else"))
    assert len(await fetch_aggregates(api)) == 2
    await chat.give_rating(stars=5)

    [stars] = await fetch_aggregates(api)
    assert (stars["n"], stars["mean"]) == (2, 3.5)
    assert stars["distribution"] == [
        {"value": "2", "n": 1, "share": 0.5},
        {"value": "5", "n": 1, "share": 0.5},
    ]
    assert {score["value"] for score in await list_scores(api, superseded=True)} == {1, "wrong"}


async def test_feedback_of_an_unregistered_type_waits_and_blocks_no_other(api, chat):
    await chat.give_rating(stars=4)
    await chat.give_rating(
        event_overrides={"feedback_type": "task_completion", "value": {"completed": True}}
    )
    assert await fetch_score_summaries(api) == {
        ("task_completion.completed", "BOOLEAN", True, False)
    }
    assert (await wait_for_status(api))["awaiting_type"] == [
        {"feedback_type": "rating", "feedback": 1}
    ]

    await api.register_feedback_types(Rating)
    assert [score["value"] for score in await list_scores(api, name="rating.stars")] == [4]
    assert (await wait_for_status(api))["awaiting_type"] == []


async def test_fields_that_do_not_match_their_type_are_inferred_and_later_corrected(api, chat):
    await register_rating_type(
        api, stars={"type": "boolean"}, tags={"type": "array"}, flaw={"type": "number"}
    )
    await chat.give_rating(
        event_overrides={"value": {"stars": 2, "flaw": "long", "tags": ["a"], "gone": True}}
    )
    assert await fetch_score_summaries(api) == {
        ("rating.stars", "NUMERIC", 2, True),
        ("rating.flaw", "TEXT", "long", True),
        ("rating.gone", "BOOLEAN", True, True),
    }

    await api.register_feedback_types(Rating)
    corrected_scores = {
        ("rating.stars", "NUMERIC", 2, False),
        ("rating.flaw", "CATEGORICAL", "long", False),
        ("rating.gone", "BOOLEAN", True, True),
    }
    assert await fetch_score_summaries(api) == corrected_scores
    await register_rating_type(api, other={"type": "string"})
    assert await fetch_score_summaries(api) == corrected_scores


async def test_extreme_values_and_ids_are_scored(api, chat):
    await register_rating_type(api, stars={"type": "number"})
    long_id = "".join(map(str, range(5000)))
    for person in "ab":
        await chat.give_rating(
            actor=UserActor(id=person + long_id), event_overrides={"value": {"stars": 1.5e308}}
        )
    message = {"kind": "message", "message_id": "m", "thread_id": long_id, "run_id": long_id}
    version = {"kind": "artifact", "artifact_id": long_id, "version": 10**30}
    for target in (message, version):
        await chat.give_rating(event_overrides={"target": target, "value": {long_id: 10**400}})

    text_aggregate, stars = await fetch_aggregates(api)
    assert (stars["n"], stars["mean"], stars["distribution"]) == (2, 1.5e308, None)
    assert (text_aggregate["n"], text_aggregate["data_type"]) == (2, "TEXT")


async def test_tenant_reads_only_its_own_scores(api, other_api, chat):
    await api.register_feedback_types(Rating)
    await chat.give_rating()
    [score] = await list_scores(api)
    assert await api.get_json(f"/scores/{score['id']}") == score
    assert await list_scores(other_api) == await fetch_aggregates(other_api) == []
    assert_problem(await other_api.get(f"/scores/{score['id']}"), 404)


async def test_invalid_request_is_rejected_with_its_cause(api):
    assert "nowhere" in assert_problem(await api.get("/scores?workspace=nowhere"), 404)
    assert "cursor" in assert_problem(await api.get("/scores?cursor=abc"), 422)
    assert "thread_id" in assert_problem(await api.get("/scores/aggregates?thread=t"), 422)
    assert "until" in assert_problem(
        await api.get("/scores?since=2026-02-01&until=2026-01-01"), 422
    )
    assert "EVALR_CONFIG" in assert_problem(await api.post("/scores/resend"), 409)


async def test_each_delivery_state_selects_only_its_own_scores(api, chat):
    await api.register_feedback_types(Rating)
    await chat.give_rating(stars=1)
    untraced_version = {"kind": "artifact", "artifact_id": "a", "version": 1}
    await chat.give_rating(event_overrides={"target": untraced_version, "value": {"stars": 2}})

    for state, expected_stars in [
        ("pending", [1]),
        ("unattached", [2]),
        ("delivered", []),
        ("refused", []),
        ("awaiting_write_back", []),
    ]:
        scores = await list_scores(api, langfuse=state)
        assert [score["value"] for score in scores] == expected_stars, state
