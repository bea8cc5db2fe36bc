"""Drawing samples, holding and labelling items, and what reviewers can see."""

import asyncio
import json
from collections import Counter

from artifactr import core
from scipy.stats import chisquare

from tests.harness.api import assert_problem
from tests.harness.chats import ChatSimulator
from tests.harness.concurrency import wait_until
from tests.harness.reviews import (
    create_judged_threads,
    create_review,
    get_first_message,
    judge_threads,
    label_item,
    label_items,
    post_item_action,
    put_completion_judge,
    take_item,
)
from tests.harness.rules import DISTANT_PAST, put_judge, put_rule, wait_for_rule


async def test_concurrent_reviewers_sharing_a_key_get_distinct_items(api, server):
    await create_judged_threads(api, 40)
    review = await create_review(api, 30)
    async with server.create_client(api.tenant, "review") as reviewer:
        batches = await asyncio.gather(*(label_items(reviewer, review) for _ in range(6)))
        details = await reviewer.get_json(review)
    items = [item for batch in batches for item in batch]
    assert sorted(item["position"] for item in items) == list(range(1, 31))
    assert len({get_first_message(item) for item in items}) == 30
    assert (details["population"], details["size"], details["left_out"]) == (40, 30, {})
    assert details["counts"] == {"waiting": 0, "held": 0, "labelled": 30, "skipped": 0, "skips": 0}


async def test_sample_and_its_order_are_uniform(api):
    await create_judged_threads(api, 3)
    drawn_counts, first_counts = Counter(), Counter()
    for _ in range(50):
        review = await create_review(api, 2)
        threads = [item["thread_id"] for item in await api.list_items(f"{review}/items")]
        drawn_counts.update(threads)
        first_counts[threads[0]] += 1
        await api.request_json("DELETE", review)
    assert len(drawn_counts) == len(first_counts) == 3
    for counts in (drawn_counts, first_counts):
        assert chisquare(list(counts.values())).pvalue > 1e-7


async def test_expired_hold_is_valid_until_another_reviewer_takes_the_item(api):
    await create_judged_threads(api, 3)
    review = await create_review(api, 2, hold_for="1s")
    abandoned = await take_item(api, review)
    await wait_until(
        lambda: api.get_json(review), lambda details: details["counts"]["waiting"] == 2
    )
    retaken = await take_item(api, review)
    assert retaken["position"] == abandoned["position"] == 1
    late_response = await api.post(f"{review}/items/1/skip", json={"hold": abandoned["hold"]})
    assert "someone else took it" in assert_problem(late_response, 409, "not_held")
    await wait_until(lambda: api.get_json(review), lambda details: details["counts"]["held"] == 0)
    assert (await label_item(api, review, retaken))["labelled"] == 1


async def test_released_item_is_taken_next_and_a_label_can_be_replaced(api):
    await create_judged_threads(api, 3)
    review = await create_review(api, 3)
    first, second = await take_item(api, review), await take_item(api, review)
    assert (await post_item_action(api, review, first, "release"))["waiting"] == 2
    assert (await take_item(api, review))["position"] == 1
    await label_item(api, review, second, {"completed": True, "quality": 2})
    renewed = (await post_item_action(api, review, second, "hold"))["item"]
    assert (renewed["exhibit"], renewed["value"]["quality"]) == (second["exhibit"], 2)
    await label_item(api, review, second, {"completed": False, "quality": 1, "reason": "A slip"})
    unlabelled, labelled, _ = await api.list_items(f"{review}/items", limit=2)
    assert labelled["value"] == {"completed": False, "quality": 1, "reason": "A slip"}
    assert (labelled["verdict"]["quality"], unlabelled["verdict"]) == (4, None)


async def test_skips_are_counted_and_shown_and_can_be_labelled_later(api):
    await create_judged_threads(api, 3)
    review = await create_review(api, 2)
    item = await take_item(api, review)
    for _ in range(2):
        counts = await post_item_action(api, review, item, "skip", reason="Not my field")
    assert (counts["skipped"], counts["skips"]) == (1, 1)
    [skipped] = await api.list_items(f"{review}/items", status="skipped")
    assert skipped["skip_reason"] == "Not my field"
    assert [labelled["position"] for labelled in await label_items(api, review)] == [2]
    await post_item_action(api, review, await take_item(api, review, skipped=True), "skip")
    assert len(await label_items(api, review, skipped=True)) == 1
    counts = (await api.get_json(review))["counts"]
    assert (counts["labelled"], counts["skipped"], counts["skips"]) == (2, 0, 2)


async def test_invalid_label_is_rejected_and_the_item_stays_held(api):
    await create_judged_threads(api, 1)
    review = await create_review(api, 1)
    item = await take_item(api, review)
    for value, field in [
        ({"completed": True}, "value.quality"),
        ({"completed": True, "quality": 6}, "value.quality"),
        ({"completed": "maybe", "quality": 3}, "value.completed"),
        ({"completed": True, "quality": 3, "resaon": "x"}, "value.resaon"),
    ]:
        body = {"hold": item["hold"], "value": value}
        assert field in assert_problem(await api.put(f"{review}/items/1/label", json=body), 422)
    assert (await api.get_json(review))["counts"]["held"] == 1


async def test_review_scope_allows_only_reviewing(api, server):
    paths = (await api.get_json("/openapi.json"))["paths"]
    allowed_operations = {
        operation["operationId"]
        for methods in paths.values()
        for operation in methods.values()
        if {"key": ["review"]} in operation.get("security", [])
    }
    item_operations = {
        f"{verb}_review_item" for verb in ("take", "hold", "label", "skip", "release")
    }
    assert allowed_operations == {"get_current_key", "list_reviews", "get_review", *item_operations}
    await create_judged_threads(api, 1)
    review = await create_review(api, 1)
    async with server.create_client(api.tenant, "review") as reviewer:
        for path in (f"{review}/items", "/verdicts", "/measures", "/workspaces/w/events"):
            assert_problem(await reviewer.get(path), 403)
        assert_problem(await reviewer.delete(review), 403)
    async with server.create_client(api.tenant, "read") as reader:
        assert_problem(await reader.post(f"{review}/next"), 403)


async def test_exhibit_shows_the_thread_as_judged_and_no_verdict(api, server):
    chats = await ChatSimulator.open(api)
    await chats.add_turn("First", thread="t")
    evaluator = chats.workspace.as_actor(core.EvaluatorActor(name="done", version="0"))
    verdict = {"completed": True, "quality": 5, "reason": "VERDICT"}
    target = core.ThreadTarget(thread_id="t")
    await evaluator.commit(
        core.GiveFeedback(feedback_type="task_completion", target=target, value=verdict)
    )
    await chats.add_turn("Second", thread="t")
    await chats.send_envelopes()
    await put_completion_judge(api, reason="'VERDICT'")
    await judge_threads(api)
    review = await create_review(api, 1)
    await chats.add_turn("Later", thread="t")
    await chats.send_envelopes()
    await wait_until(chats.list_verdicts, lambda verdicts: len(verdicts) == 2)
    async with server.create_client(api.tenant, "review") as reviewer:
        item = await take_item(reviewer, review)
        responses = [
            item,
            await label_item(reviewer, review, item),
            await post_item_action(reviewer, review, item, "hold"),
        ]
        responses.append(await reviewer.get_json("/reviews"))
    person_messages = [
        message["text"] for message in item["exhibit"]["messages"] if message["role"] == "person"
    ]
    assert person_messages == ["First", "Second"]
    assert "VERDICT" not in json.dumps(responses)
    [listed_item] = await api.list_items(f"{review}/items")
    assert listed_item["verdict_id"] == (await chats.list_verdicts())[0]["id"]


async def test_turn_exhibit_includes_the_preceding_messages(api):
    chats = await ChatSimulator.open(api)
    for text in ("First", "Second", "Third"):
        await chats.add_turn(text, thread="t")
    await chats.send_envelopes()
    await put_judge(api)
    await put_rule(api, since=DISTANT_PAST, filter="request == 'Second'")
    await wait_for_rule(api)
    review = await create_review(api, 1, "length")
    messages = (await take_item(api, review))["exhibit"]["messages"]
    assert [(message["text"], message["in_question"]) for message in messages] == [
        ("First", False),
        ("Here you are.", False),
        ("Second", True),
        ("Here you are.", True),
    ]
    details = await api.get_json(review)
    assert (details["on"], details["left_out"]) == ("turn", {"filtered": 2})


async def test_impossible_sample_reports_the_cause_and_creates_no_review(api, other_api):
    async def get_rejection(**fields):
        return assert_problem(
            await api.post("/reviews", json={"judge": "done", "size": 1} | fields), 422
        )

    await put_completion_judge(api)
    assert "has not judged anything" in await get_rejection()
    await create_judged_threads(api, 5)
    assert "any thread of that period" in await get_rejection(since="2999-01-01")
    assert "is before `since`" in await get_rejection(since="2020-01-02", until="2020-01-01")
    assert "hold_for" in await get_rejection(hold_for=0)
    review = await create_review(api, 3)
    assert (await api.get_json(await create_review(api, 3)))["size"] == 2
    assert "Other reviews have drawn all 5" in await get_rejection()
    assert len(await api.list_items("/reviews", judge="done", limit=1)) == 2
    assert (
        await api.list_items("/reviews", judge="other")
        == await other_api.list_items("/reviews")
        == []
    )
    for method, path in [("GET", ""), ("POST", "/next"), ("GET", "/items"), ("DELETE", "")]:
        assert_problem(await other_api.request(method, review + path), 404)


async def test_version_that_judges_threads_and_turns_has_two_populations(api):
    chats = await ChatSimulator.open(api)
    for thread in "aab":
        await chats.add_turn(thread=thread)
    await chats.send_envelopes()
    await put_judge(api)
    await put_rule(api, "turns", since=DISTANT_PAST)
    await put_rule(api, "threads", since=DISTANT_PAST, on="thread", quiet_for=0)
    await asyncio.gather(wait_for_rule(api, "turns"), wait_for_rule(api, "threads"))
    ambiguous_response = await api.post("/reviews", json={"judge": "length", "size": 5})
    assert "on: is needed" in assert_problem(ambiguous_response, 422)
    for on, marks in (("thread", 1), ("turn", 2)):
        review = await create_review(api, 5, "length", on=on)
        await label_items(api, review, answer=lambda _, marks=marks: {"marks": marks})
    items = (await api.get_json("/measures/corrected", judge="length"))["items"]
    populations = [
        (item["population"]["on"], item["population"]["size"], round(item["mean"]))
        for item in items
    ]
    assert populations == [("thread", 2, 1), ("turn", 3, 2)]


async def test_reset_deletes_labels_only_with_discard_labels(api):
    await create_judged_threads(api, 3)
    review = await create_review(api, 2)
    await label_items(api, review)
    assert "2 labels" in assert_problem(await api.post("/workspaces/w/reset"), 409, "in_use")
    assert (await api.get_json(review))["counts"]["labelled"] == 2
    await api.run_job("/workspaces/w/reset", discard_labels=True)
    assert (await api.get_json(review))["counts"]["labelled"] == 0
