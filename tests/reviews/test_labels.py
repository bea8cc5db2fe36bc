"""Labels in datasets and agreement, and their erasure."""

import json

from tests.harness.chats import ChatSimulator
from tests.harness.reviews import (
    create_judged_threads,
    create_review,
    get_corrected_completion,
    get_first_message,
    label_items,
    post_item_action,
    take_item,
)
from tests.harness.rules import DISTANT_PAST, put_judge, put_rule, wait_for_rule


async def test_labels_count_as_human_feedback_in_datasets_and_agreement(api):
    chats = await create_judged_threads(api, 12, completion_rate=0.5, false_positive_rate=1)
    review = await create_review(api, 12, simulated=True)
    await post_item_action(api, review, await take_item(api, review), "skip")
    items = await label_items(api, review)
    await chats.add_turn("Later", thread="thread_1", end="failed")
    await chats.send_envelopes()

    recipe = {"name": "labels", "feedback_type": "task_completion", "input": "transcript"}
    await api.run_job("/datasets", recipe)
    lines = (await api.get("/datasets/labels/export")).text.splitlines()
    examples = [json.loads(line) for line in lines]
    labelled = {
        example["input"]["request"]: example["verdict"]["completed"] for example in examples
    }
    assert labelled == {
        get_first_message(item): "is done" in get_first_message(item) for item in items
    }
    assert {len(example["input"]["turns"]) for example in examples} == {2}
    assert all("simulated-reviewer:" in example["metadata"]["given_by"] for example in examples)
    for extra_filter in ({"targets": ["turn"]}, {"until": "2020-01-01"}):
        job = await api.wait_for_job(
            await api.request_json("POST", "/datasets", recipe | extra_filter)
        )
        assert job["error"]["code"] == "empty_dataset"

    [live_agreement] = (await api.get_json("/judges/done/agreement"))["items"]
    completed = live_agreement["agreement"]["fields"]["completed"]
    assert (completed["n"], completed["accuracy"]) == (11, sum(labelled.values()) / 11)


async def test_labelled_turn_is_not_unrated(api):
    chats = await ChatSimulator.open(api)
    await chats.add_turns(3)
    await chats.send_envelopes()
    await put_judge(api)
    await put_rule(api, since=DISTANT_PAST)
    await wait_for_rule(api)
    await label_items(api, await create_review(api, 2, "length"), 1, answer=lambda _: {"marks": 1})
    job = await api.run_job("/datasets", {"name": "rest", "input": "turn", "only_unrated": True})
    assert job["result"]["examples"] == 2


async def test_erasure_removes_a_thread_from_the_sample_and_the_population(api, server):
    await create_judged_threads(api, 22)
    review = await create_review(api, 22)
    await label_items(api, review, 21)
    held_item = await take_item(api, review)
    items = await api.list_items(f"{review}/items")
    for item in (items[0], items[-1]):
        await api.wait_for_job(
            await api.request_json("DELETE", f"/workspaces/w/threads/{item['thread_id']}")
        )
    assert await api.list_items(f"{review}/items") == items[1:-1]
    assert (
        await api.post(f"{review}/items/22/hold", json={"hold": held_item["hold"]})
    ).status_code == 409
    corrected = await get_corrected_completion(api)
    assert (corrected["labels"], corrected["population"]["size"]) == (20, 20)

    await api.wait_for_job(await api.request_json("DELETE", "/workspaces/w"))
    assert (await api.get_json(review))["size"] == 0
    verdict_ids = [item["verdict_id"] for item in items]
    assert not await server.fetch_rows(
        "SELECT FROM review_frames WHERE verdict = ANY($1)", verdict_ids
    )
