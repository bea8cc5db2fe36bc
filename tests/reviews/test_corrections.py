"""The corrected means in `/measures`, and the populations that they apply to."""

from datetime import UTC, datetime, timedelta

from pytest import approx
from scipy.stats import binomtest

from tests.harness.chats import ChatSimulator
from tests.harness.concurrency import wait_until
from tests.harness.reviews import (
    add_threads,
    create_judged_threads,
    create_review,
    get_corrected_completion,
    get_first_message,
    get_true_label,
    judge_threads,
    label_item,
    label_items,
    post_item_action,
    put_completion_judge,
    take_item,
)
from tests.harness.rules import DISTANT_PAST, put_rule, wait_for_rule


def format_days_ago(days):
    return (datetime.now(UTC) - timedelta(days=days)).isoformat()


def get_interval_width(corrected):
    return corrected["interval"]["high"] - corrected["interval"]["low"]


async def test_rate_is_null_below_the_minimum_labels_and_then_equals_ppi(api):
    await create_judged_threads(api, 200)
    assert await get_corrected_completion(api) is None
    before = await api.get_json("/measures", now=format_days_ago(-1))
    review = await create_review(api, 60)
    assert (await get_corrected_completion(api))["labels_needed"] == 20
    items = await label_items(api, review, 19)
    insufficient = await get_corrected_completion(api)
    assert (insufficient["rate"], insufficient["interval"]) == (None, None)
    assert (insufficient["labels"], insufficient["labels_needed"]) == (19, 1)

    items += await label_items(api, review, 21)
    corrected = await get_corrected_completion(api)
    label_rate = sum(get_true_label(item)["completed"] for item in items) / 40
    judge_rate = sum("looks done" in get_first_message(item) for item in items) / 40
    weight = min(label_rate * (1 - judge_rate) / (0.8 * 0.2), 1)
    assert corrected["rate"] == approx(label_rate + weight * (0.8 - judge_rate))
    assert (corrected["judge_alone"], corrected["labels_alone"]) == approx((0.8, label_rate))
    exact_interval = binomtest(round(label_rate * 40), 40).proportion_ci()
    assert corrected["labels_alone_interval"] == approx(
        {"low": exact_interval.low, "high": exact_interval.high}
    )
    assert (corrected["population"]["whole"], corrected["simulated"]) == (True, False)
    assert corrected["population"]["description"].startswith("All 200 selected threads.")

    after = await api.get_json("/measures", now=before["as_of"])
    assert after["drop_off"] == before["drop_off"]
    assert after["completion"]["people"] == before["completion"]["people"]
    rows = await api.get_json("/measures/series/rows")
    assert any(name.endswith("_corrected_rate") for name in rows[0])
    await api.request_json("DELETE", review)
    assert await get_corrected_completion(api) is None


async def test_interval_allows_for_any_label_on_skipped_and_abandoned_items(api):
    await create_judged_threads(api, 50, completion_rate=0.5, false_positive_rate=1)
    review = await create_review(api, 50)
    abandoned_items = []
    while item := await take_item(api, review):
        if get_true_label(item)["completed"]:
            await label_item(api, review, item)
        elif len(abandoned_items) < 3 and item["position"] < 40:
            abandoned_items.append(item)
        else:
            await post_item_action(api, review, item, "skip")
    corrected = await get_corrected_completion(api)
    assert (corrected["rate"], corrected["labels"], corrected["unanswered"]) == (1, 25, 25)
    assert corrected["interval"]["low"] < 0.5
    for item in abandoned_items:
        await label_item(api, review, item)
    await label_items(api, review, skipped=True)
    complete = await get_corrected_completion(api)
    assert (complete["rate"], complete["unanswered"]) == (approx(0.5), 0)
    assert get_interval_width(complete) < get_interval_width(corrected)


async def test_reviews_of_different_periods_are_weighted_by_population_size(api):
    chats = await create_judged_threads(api, 120, completion_rate=1)
    chats.clock_lag = timedelta(days=5)
    await add_threads(chats, 30, completion_rate=0, false_positive_rate=1)
    await wait_until(lambda: wait_for_rule(api), lambda counts: counts == {"judged": 150})
    await label_items(api, await create_review(api, 20, until=format_days_ago(7)))

    corrected = await get_corrected_completion(api)
    assert corrected["rate"] == 1
    population = corrected["population"]
    assert (population["whole"], population["size"], population["unreviewed"]) == (False, 120, 30)
    assert population["description"].startswith("120 of the 150 selected threads.")
    assert "that started before" in population["description"]
    assert (await get_corrected_completion(api, until=format_days_ago(7)))["population"]["whole"]
    later = await get_corrected_completion(api, since=format_days_ago(7))
    assert (later["rate"], later["labels"], later["population"]["size"]) == (None, 0, 0)

    second_review = await create_review(api, 25, since=format_days_ago(7))
    await label_items(api, second_review, 2)
    assert await get_corrected_completion(api) == corrected
    await label_items(api, second_review)
    both = await get_corrected_completion(api)
    assert (both["rate"], both["labels"], both["population"]["whole"]) == (approx(0.8), 45, True)
    series = (await api.get_json("/measures/series"))["items"]
    rates = [
        judge["corrected"]["rate"] for day in series for judge in day["completion"]["evaluators"]
    ]
    assert [rate for rate in rates if rate is not None] == [1, 0]

    await label_items(api, await create_review(api, 30))
    assert (await get_corrected_completion(api))["rate"] == approx(0.8)


async def test_query_filter_uses_only_the_matching_labels(api):
    await create_judged_threads(api, 25, completion_rate=1)
    await add_threads(await ChatSimulator.open(api, "other"), 25, completion_rate=0)
    await wait_until(lambda: wait_for_rule(api), lambda counts: counts == {"judged": 50})
    await label_items(api, await create_review(api, 50))
    corrected = await get_corrected_completion(api, workspace="other")
    assert (corrected["rate"], corrected["labels"], corrected["population"]["size"]) == (0, 25, 25)
    groups = (await api.get_json("/measures/breakdown", by="workspace"))["items"]
    assert [group["completion"]["evaluators"][0]["corrected"]["rate"] for group in groups] == [0, 1]


async def test_population_reports_narrowing_by_a_filter_or_a_budget(api):
    rule = {"filter": "request.contains('is done')", "budget": {"max_evaluations": 22}}
    await create_judged_threads(api, 50, rule=rule)
    review = await create_review(api, 20, simulated=True)
    assert (await api.get_json(review))["left_out"] == {"filtered": 20, "over_budget": 8}
    await label_items(api, review)
    corrected = await get_corrected_completion(api)
    population = corrected["population"]
    assert (population["size"], population["unjudged"], population["whole"]) == (22, 28, False)
    assert population["narrowed_by"] == ["filtered", "over_budget"]
    assert "a rule's filter, a spent budget" in population["description"]
    assert corrected["simulated"]


async def test_thread_judged_again_counts_once_with_its_sampled_verdict(api):
    chats = await create_judged_threads(api, 25, completion_rate=0, false_positive_rate=0)
    await label_items(api, await create_review(api, 25))
    before = await get_corrected_completion(api)
    await chats.add_turn("Now it works", thread="thread_1")
    await chats.send_envelopes()
    corrected = await wait_until(
        lambda: get_corrected_completion(api), lambda result: result["population"]["judged_again"]
    )
    assert (corrected["interval"], corrected["population"]["whole"]) == (before["interval"], False)

    second_review = await create_review(api, 1)
    await label_items(api, second_review, answer=lambda _: {"completed": True, "quality": 5})
    corrected = await get_corrected_completion(api)
    assert (corrected["rate"], corrected["labels"]) == (approx(1 / 25), 25)
    assert corrected["population"]["whole"]
    await api.request_json("DELETE", second_review)
    assert (await get_corrected_completion(api))["interval"] == before["interval"]


async def test_new_judge_version_starts_with_no_labels(api):
    await create_judged_threads(api, 25)
    await label_items(api, await create_review(api, 20))
    version = await put_completion_judge(api, quality="3")
    await judge_threads(api, "again")
    judges = (await api.get_json("/measures"))["completion"]["evaluators"]
    labels_needed = {
        judge["version"] == version: judge["corrected"]["labels_needed"] for judge in judges
    }
    assert labels_needed == {True: 20, False: 0}


async def test_every_boolean_or_numeric_field_of_turns_is_corrected(api):
    properties = {
        "stars": {"type": "integer", "minimum": 0, "maximum": 40},
        "seconds": {"type": "number"},
        "same": {"type": "number"},
        "polite": {"anyOf": [{"type": "boolean"}, {"type": "null"}], "default": None},
        "tone": {"enum": ["warm", "cold"], "type": "string", "default": "warm"},
    }
    schema = {"type": "object", "properties": properties, "required": ["stars", "seconds", "same"]}
    await api.request_json("PUT", "/feedback-types/facts", {"targets": ["turn"], "schema": schema})
    fields = {"stars": "int(request) + 10", "seconds": "double(request) * 1.5", "same": "2.0"}
    judge = {"kind": "expression", "feedback_type": "facts", "input": "turn", "fields": fields}
    await api.request_json("PUT", "/judges/facts", judge)
    chats = await ChatSimulator.open(api)
    for number in range(90):
        await chats.add_turn(str(number % 30))
    await chats.send_envelopes()
    await put_rule(api, judges=["facts"], since=DISTANT_PAST)
    await wait_for_rule(api)
    assert (await api.get_json("/measures/corrected", judge="facts"))["items"] == []

    def build_label(item):
        number = int(get_first_message(item))
        polite = {"polite": True} if item["position"] % 4 else {}
        return {"stars": number, "seconds": number * 1.5, "same": 2, **polite}

    await label_items(api, await create_review(api, 80, "facts"), answer=build_label)
    corrected = await api.get_json("/measures/corrected", judge="facts")
    stars, seconds, same, polite = corrected["items"]
    assert (stars["name"], stars["population"]["on"]) == ("facts.stars", "turn")
    assert (stars["judge_alone"], stars["mean"]) == (approx(24.5), approx(14.5, abs=0.5))
    assert stars["interval"]["low"] < 14.5 < stars["interval"]["high"]
    assert seconds["interval"]["low"] < 21.75 < seconds["interval"]["high"]
    assert (same["mean"], same["interval"]) == (2, None)
    assert (polite["mean"], polite["labels"], polite["judge_alone"]) == (1, 60, None)
    empty_selection = await api.get_json("/measures/corrected", judge="facts", agent="nobody")
    assert {score["mean"] for score in empty_selection["items"]} == {None}
