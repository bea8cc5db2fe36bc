"""A verdict is scored and mirrored once, whether or not it is written back."""

import asyncio
import time

import pytest
from artifactr.core import EvaluatorActor, UserActor
from evalr.core import Verdict, scores

from tests.harness.simulation import Rating
from tests.harness.verdicts import build_thread_verdict, record_verdicts
from tests.scores.helpers import (
    TURN,
    Chat,
    compute_mirror_scores,
    fetch_aggregates,
    get_langfuse_scores,
    index_by_id,
    list_scores,
    wait_for_status,
    wait_until_delivered,
)

JUDGE = EvaluatorActor(name="judge", version="v1")


async def start_chat(api, *, has_connector):
    await api.register_feedback_types(Rating)
    chat = await Chat.start(api)
    if has_connector:
        await check_in_connector(api)
    return chat


async def check_in_connector(api):
    check_in = {"workspaces": [{"id": "w", "head_seq": 1}], "write_back": True}
    await api.request_json("POST", "/check-ins", check_in)


async def fetch_counts_and_means(api):
    return [
        (aggregate["version"], aggregate["n"], aggregate["mean"])
        for aggregate in await fetch_aggregates(api)
    ]


async def test_verdict_awaits_write_back_and_is_mirrored_from_its_envelope(
    server, mirrored_api, project
):
    chat = await start_chat(mirrored_api, has_connector=True)
    [verdict_id] = await record_verdicts(
        server, mirrored_api, build_thread_verdict("t", confidence={"stars": 0.9})
    )
    assert len(await list_scores(mirrored_api, langfuse="awaiting_write_back")) == 1
    assert await fetch_counts_and_means(mirrored_api) == [("v1", 1, 4)]
    assert (await wait_for_status(mirrored_api))["awaiting_write_back"] == 1
    await wait_until_delivered(mirrored_api)
    assert project.scores == []

    await chat.give_rating(stars=4, actor=JUDGE)
    await wait_until_delivered(mirrored_api)
    assert get_langfuse_scores(project) == await compute_mirror_scores(
        chat.workspace, mirrored_api.tenant
    )
    [score] = await list_scores(mirrored_api)
    assert (score["verdict_id"], score["confidence"], score["seq"]) == (verdict_id, 0.9, 2)
    assert await fetch_counts_and_means(mirrored_api) == [("v1", 1, 4)]


@pytest.mark.parametrize("reason", ["no connector", "write_back is off", "rejected"])
async def test_directly_mirrored_verdict_is_not_mirrored_again_from_its_envelope(
    server, mirrored_api, project, reason
):
    chat = await start_chat(mirrored_api, has_connector=reason != "no connector")
    verdict = build_thread_verdict(
        "t", confidence={"stars": 0.9}, write_back=reason != "write_back is off"
    )
    [verdict_id] = await record_verdicts(server, mirrored_api, verdict)
    if reason == "rejected":
        await list_scores(mirrored_api)
        await mirrored_api.request_json(
            "POST", f"/verdicts/{verdict_id}/rejection", {"reason": "No"}
        )
    await wait_until_delivered(mirrored_api)

    evalr_verdict = Verdict(
        value=Rating(stars=4), confidence={"stars": 0.9}, evaluator="judge", version="v1"
    )
    [expected], [actual] = scores(evalr_verdict, subject=verdict_id), get_langfuse_scores(project)
    service_fields = {"session_id": "t", "timestamp": actual.timestamp, "source": actual.source}
    assert actual == expected.model_copy(update=service_fields)

    await chat.give_rating(stars=4, actor=JUDGE)
    await wait_until_delivered(mirrored_api)
    assert get_langfuse_scores(project) == [actual]
    assert await fetch_counts_and_means(mirrored_api) == [("v1", 1, 4)]


async def test_only_the_verdict_with_the_highest_seq_counts(server, api):
    await start_chat(api, has_connector=False)
    for seq, stars in ((20, 2), (30, 5), (10, 1)):
        await record_verdicts(server, api, build_thread_verdict("t", seq, value={"stars": stars}))
        await list_scores(api)
    await record_verdicts(server, api, build_thread_verdict("t", 10, version="v2"))
    assert await fetch_counts_and_means(api) == [("v1", 1, 5), ("v2", 1, 4)]


async def test_resumed_run_counts_once_and_on_its_latest_trace(server, mirrored_api, project):
    chat = await start_chat(mirrored_api, has_connector=True)
    await chat.run_until_paused("a" * 32)
    await record_verdicts(
        server,
        mirrored_api,
        build_thread_verdict("t", chat.head_seq, target=TURN, value={"stars": 1}),
    )
    await chat.give_rating(TURN, stars=1, actor=JUDGE)
    await wait_until_delivered(mirrored_api)
    assert [score.trace_id for score in get_langfuse_scores(project)] == ["a" * 32]

    await chat.resume_run("b" * 32)
    await record_verdicts(
        server,
        mirrored_api,
        build_thread_verdict("t", chat.head_seq, target=TURN, value={"stars": 5}),
    )
    assert await fetch_counts_and_means(mirrored_api) == [("v1", 1, 5)]
    await chat.give_rating(TURN, stars=5, actor=JUDGE)
    await wait_until_delivered(mirrored_api)
    assert await fetch_counts_and_means(mirrored_api) == [("v1", 1, 5)]
    expected = await compute_mirror_scores(chat.workspace, mirrored_api.tenant)
    assert index_by_id(get_langfuse_scores(project)) == index_by_id(expected)


async def test_verdicts_that_race_their_envelopes_count_once(server, api):
    chat = await start_chat(api, has_connector=True)
    for version in map(str, range(20)):
        await asyncio.gather(
            record_verdicts(server, api, build_thread_verdict("t", version=version)),
            chat.give_rating(stars=4, actor=EvaluatorActor(name="judge", version=version)),
        )
    assert sorted(score["seq"] for score in await list_scores(api)) == list(range(2, 22))


async def test_verdict_counts_once_if_its_type_is_registered_after_its_envelope(server, api):
    chat = await Chat.start(api)
    await check_in_connector(api)
    await record_verdicts(server, api, build_thread_verdict("t"))
    assert await list_scores(api) == []
    await chat.give_rating(stars=4, actor=JUDGE)
    assert await list_scores(api) == []
    await api.register_feedback_types(Rating)
    assert [score["seq"] for score in await list_scores(api)] == [2]


async def test_more_verdicts_than_one_batch_are_all_scored(server, api):
    await start_chat(api, has_connector=False)
    await record_verdicts(
        server, api, *(build_thread_verdict(f"thread {number}") for number in range(1200))
    )
    assert await fetch_counts_and_means(api) == [("v1", 1200, 4)]


async def test_wait_for_settled_ends_on_a_notification_and_not_on_the_next_poll(launch_server):
    with launch_server(env={"EVALR_POLL_INTERVAL": "4"}) as server:
        async with server.create_client() as api:
            chat = await start_chat(api, has_connector=False)
            await list_scores(api)
            started_at = time.monotonic()

            for index in range(3):
                await chat.give_rating(actor=UserActor(id=f"user-{index}"))
                assert len(await list_scores(api, source="people")) == index + 1
                await record_verdicts(server, api, build_thread_verdict(f"thread-{index}"))
                assert len(await list_scores(api, source="judge")) == index + 1

            # Each of the six waits would take a poll interval without its notification.
            assert time.monotonic() - started_at < 8
