"""Review API calls, and threads whose first message encodes their true and judged labels."""

import random
from datetime import timedelta

from tests.harness.chats import ChatSimulator
from tests.harness.rules import DISTANT_PAST, put_rule, wait_for_rule

LENIENT_JUDGE_FIELDS = {"completed": "request.contains('looks done')", "quality": "4"}


def build_prompt(number, *, is_done, looks_done):
    """Return a message that encodes the true label and the judge's label."""
    return f"{number}: {'is done' if is_done else 'is not'}, {'looks done' if looks_done else '-'}"


async def add_threads(chats, count, *, completion_rate=0.6, false_positive_rate=0.5, seed=1):
    """Add and send `count` threads, of which exactly `completion_rate` are completed.

    The judge labels `false_positive_rate` of the others as completed too.
    """
    failed_count = count - round(count * completion_rate)
    false_positive_count = round(failed_count * false_positive_rate)
    cases = [(True, True)] * (count - failed_count) + [
        (False, index < false_positive_count) for index in range(failed_count)
    ]
    random.Random(seed).shuffle(cases)
    for number, (is_done, looks_done) in enumerate(cases):
        await chats.add_turn(build_prompt(number, is_done=is_done, looks_done=looks_done))
    await chats.send_envelopes()


async def put_completion_judge(api, **fields):
    """Save the task completion judge `done`, and return its version."""
    body = {"kind": "expression", "feedback_type": "task_completion", "input": "transcript"}
    return (
        await api.request_json(
            "PUT", "/judges/done", body | {"fields": LENIENT_JUDGE_FIELDS | fields}
        )
    )["version"]


async def judge_threads(api, name="r", **rule):
    """Run the judge `done` on all threads through a rule, and wait until it finishes."""
    await put_rule(api, name, judges=["done"], on="thread", quiet_for=0, since=DISTANT_PAST, **rule)
    await wait_for_rule(api, name)


async def create_judged_threads(api, count, *, rule=None, **rates):
    """Add and judge `count` threads, and return their simulator."""
    chats = await ChatSimulator.open(api, clock_lag=timedelta(days=10))
    await add_threads(chats, count, **rates)
    await put_completion_judge(api)
    await judge_threads(api, **(rule or {}))
    return chats


async def create_review(api, size, judge="done", **fields):
    """Create a review of `size` items and return its URL path."""
    review = await api.request_json("POST", "/reviews", {"judge": judge, "size": size, **fields})
    return f"/reviews/{review['id']}"


async def take_item(api, review, **options):
    """Take the next item of a review, or return `None` if there is none."""
    return (await api.request_json("POST", f"{review}/next", options or None))["item"]


def get_first_message(item):
    """Return the text of the first message of an item's exhibit."""
    return item["exhibit"]["messages"][0]["text"]


def get_true_label(item):
    """Return the true label that an item's first message encodes."""
    return {
        "completed": "is done" in get_first_message(item),
        "quality": 5 if "is done" in get_first_message(item) else 1,
    }


async def label_item(api, review, item, value=None):
    """Label a held item with `value`, or else with its true label."""
    body = {"hold": item["hold"], "value": get_true_label(item) if value is None else value}
    return await api.request_json("PUT", f"{review}/items/{item['position']}/label", body)


async def post_item_action(api, review, item, action, **fields):
    """Post `action`, such as `skip`, for a held item."""
    path = f"{review}/items/{item['position']}/{action}"
    return await api.request_json("POST", path, {"hold": item["hold"], **fields})


async def label_items(api, review, count=10_000, answer=get_true_label, **options):
    """Take up to `count` items, label each with `answer(item)`, and return them."""
    items = []
    while len(items) < count and (item := await take_item(api, review, **options)):
        await label_item(api, review, item, answer(item))
        items.append(item)
    return items


async def get_corrected_completion(api, **query):
    """Return the corrected completion rate of the only judge version that `query` selects."""
    [judge] = (await api.get_json("/measures", wait=60, **query))["completion"]["evaluators"]
    return judge["corrected"]
