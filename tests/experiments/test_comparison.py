"""Comparing two experiments, and the gate."""

import pytest

from tests.experiments.helpers import (
    RECORDED_CANDIDATE,
    compare_experiments,
    judge_experiment,
    run_experiment,
    save_expression_judge,
    start_experiment,
)
from tests.experiments.scripted_app import raise_error
from tests.harness.api import assert_problem
from tests.harness.datasets import import_examples, import_prompts


def get_reason_codes(comparison):
    """Return the codes of the gate's reasons, asserting that `passed` agrees with them."""
    assert comparison["passed"] == (not comparison["reasons"])
    return [reason["code"] for reason in comparison["reasons"]]


async def run_both_experiments(
    api, scripted_app, old_replies, new_replies, metadata=lambda _: {}, **fields
):
    """Run the candidate and the baseline, and return both. A reply of `None` fails its item."""
    for name, replies in (("old", old_replies), ("new", new_replies)):
        scripted_app.scripts[name] = lambda prompt, replies=replies: (
            replies[int(prompt)] or raise_error(prompt)
        )
    await import_prompts(api, len(old_replies), metadata=metadata)
    return await run_experiment(api, "new", **fields), await run_experiment(api, "old", **fields)


async def test_drop_is_measured_and_its_worst_regressions_are_listed(api, scripted_app):
    candidate, baseline = await run_both_experiments(
        api, scripted_app, [5] * 10 + [3, 3], [4] * 8 + [1, 2, 4, 3]
    )
    comparison = await compare_experiments(api, candidate, baseline, regressions=2)
    [score] = comparison["scores"]
    assert (score["pairs"], score["better"], score["worse"]) == (12, 1, 10)
    assert (score["baseline"], score["candidate"]) == pytest.approx((56 / 12, 42 / 12))
    assert score["interval"]["low"] < score["difference"] == pytest.approx(-14 / 12)
    assert score["difference"] < score["interval"]["high"] < 0
    assert score["p_value"] == pytest.approx(2 * 10 / 2**11)
    assert (score["conclusion"], get_reason_codes(comparison)) == ("worse", ["worse"])
    assert [
        (
            regression["example_id"],
            *(regression[side]["output"]["message"] for side in ("baseline", "candidate")),
        )
        for regression in comparison["regressions"]
    ] == [("e8", "5", "1"), ("e9", "5", "2")]
    pair_counts = {usage["name"]: usage["pairs"] for usage in comparison["usage"]}
    assert pair_counts == {"latency": 12, "input_tokens": 12, "output_tokens": 12, "cost": 0}
    assert await compare_experiments(api, candidate, baseline, regressions=2) == comparison

    assert (await compare_experiments(api, baseline, candidate))["passed"]
    assert (await compare_experiments(api, candidate, baseline, margin=1.2))["passed"]
    margins = [1.2, "quality.rating:1.1"]
    assert not (await compare_experiments(api, candidate, baseline, margin=margins))["passed"]
    inverted = await compare_experiments(api, candidate, baseline, lower_is_better="quality.rating")
    assert (inverted["passed"], inverted["scores"][0]["conclusion"]) == (True, "better")
    assert [regression["example_id"] for regression in inverted["regressions"]] == ["e10"]
    path = f"/experiments/{candidate['id']}/comparison?baseline={baseline['id']}"
    for query in ("lower_is_better=rating", "margin=-1", "margin=nan", "margin=x:1", "judges=x"):
        assert query.partition("=")[0] in assert_problem(await api.get(f"{path}&{query}"), 422)


async def test_insignificant_drop_passes_unless_a_margin_is_set(api, scripted_app):
    candidate, baseline = await run_both_experiments(api, scripted_app, [3] * 9, [2, 4] * 4 + [2])
    comparison = await compare_experiments(api, candidate, baseline)
    assert comparison["scores"][0]["conclusion"] == "no_clear_difference"
    assert get_reason_codes(comparison) == []
    comparison = await compare_experiments(api, candidate, baseline, margin=0.1)
    assert get_reason_codes(comparison) == ["worse"]


async def test_consistent_drop_fails_without_significance(api, scripted_app):
    experiments = await run_both_experiments(api, scripted_app, [5] * 8, [5, 1] * 4)
    comparison = await compare_experiments(api, *experiments)
    assert (comparison["scores"][0]["p_value"], get_reason_codes(comparison)) == (0.125, ["worse"])


async def test_turns_and_repetitions_of_one_thread_are_one_cluster(api, scripted_app):
    experiments = await run_both_experiments(
        api,
        scripted_app,
        [5] * 8,
        [1] * 8,
        lambda index: {"thread_id": f"t{index % 2}"},
        repetitions=2,
    )
    comparison = await compare_experiments(api, *experiments)
    [score] = comparison["scores"]
    assert (score["pairs"], score["threads"], score["difference"]) == (8, 2, -4)
    assert (score["interval"], score["p_value"]) == (None, None)
    assert score["conclusion"] == "too_few_pairs"
    assert "Too few pairs" in comparison["notes"][0]
    assert get_reason_codes(comparison) == ["worse"]


async def test_regression_shows_the_worst_repetition(api, scripted_app):
    replies = iter([5, 2, 4])
    scripted_app.scripts["new"] = lambda _: next(replies)
    await import_prompts(api, 1)
    candidate = await run_experiment(api, repetitions=3, concurrency=1)
    baseline = await run_experiment(api, "old")
    [regression] = (await compare_experiments(api, candidate, baseline))["regressions"]
    assert regression["difference"] == pytest.approx(11 / 3 - 5)
    assert regression["candidate"]["repetition"] == 2


async def test_candidate_that_fails_low_scoring_examples_fails_the_gate(api, scripted_app):
    candidate, baseline = await run_both_experiments(
        api, scripted_app, [4, 4, 1, 1], [5, 4, None, None]
    )
    assert candidate["scores"][0]["mean"] > baseline["scores"][0]["mean"]
    comparison = await compare_experiments(api, candidate, baseline, allow_shared_failures=True)
    assert get_reason_codes(comparison) == ["more_failures", "missing_scores"]
    assert comparison["failures"]["newly_failing"] == 2
    assert comparison["regressions"][0]["candidate"]["status"] == "failed"
    assert (await compare_experiments(api, baseline, candidate, margin=1))["failures"]["fixed"] == 2
    assert get_reason_codes(await compare_experiments(api, baseline, candidate, margin=1)) == []


@pytest.mark.parametrize(
    ("old_replies", "new_replies", "passes_with_shared_failures"),
    [
        ([None, 5, 5], [None, 5, 5], True),
        ([None, 5, 5], [5, None, 5], False),
        ([None, None, 5], [5, 5, 5], False),
        ([5, 5, 5], [5, 5, "unjudgeable"], False),
        ([5, 5, "unjudgeable"], [5, 5, 5], False),
    ],
)
async def test_missing_scores_fail_the_gate(
    api, scripted_app, old_replies, new_replies, passes_with_shared_failures
):
    experiments = await run_both_experiments(api, scripted_app, old_replies, new_replies)
    assert get_reason_codes(await compare_experiments(api, *experiments)) == ["missing_scores"]
    lenient_comparison = await compare_experiments(api, *experiments, allow_shared_failures=True)
    assert lenient_comparison["passed"] == passes_with_shared_failures


async def test_unfinished_experiment_fails_the_gate(api, scripted_app):
    scripted_app.scripts["new"] = scripted_app.wait_for_release
    await import_prompts(api, 1)
    baseline, job = await run_experiment(api, "old"), await start_experiment(api)
    candidate = await api.get_json(job["resource"])
    assert "unfinished" in get_reason_codes(await compare_experiments(api, candidate, baseline))


async def test_comparison_requires_the_same_judge_versions_and_examples(api, scripted_app):
    await import_prompts(api, 2)
    baseline = await run_experiment(api, "old")
    await save_expression_judge(api, rating="3")
    await save_expression_judge(api, "extra")
    candidate = await run_experiment(api, judges=["echo", "extra"])
    path = f"/experiments/{candidate['id']}/comparison"
    assert_problem(
        await api.get(path, params={"baseline": baseline["id"]}), 409, "different_judge_versions"
    )
    await judge_experiment(api, baseline, ["echo"])
    comparison = await compare_experiments(api, candidate, baseline)
    assert get_reason_codes(comparison) == ["missing_scores"]
    comparison = await compare_experiments(api, candidate, baseline, judges="echo")
    assert (comparison["passed"], comparison["scores"][0]["baseline"]) == (True, 3)
    await import_prompts(api, 3)
    other_baseline = await run_experiment(api, "old")
    assert_problem(
        await api.get(path, params={"baseline": other_baseline["id"]}), 409, "different_datasets"
    )


async def test_booleans_and_choices_are_compared_as_shares(api, scripted_app):
    fields = {
        "done": {"type": "boolean"},
        "tone": {"enum": ["kind", "rude"]},
        "why": {"type": "string"},
    }
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    await api.request_json("PUT", "/feedback-types/review", {"targets": ["turn"], "schema": schema})
    expressions = {"done": "true", "tone": "reply", "why": "'Because.'"}
    await save_expression_judge(api, feedback_type="review", fields=expressions)
    candidate, baseline = await run_both_experiments(
        api, scripted_app, ["kind"] * 10, ["rude"] * 8 + ["kind"] * 2
    )
    means = {score["name"]: score["mean"] for score in candidate["scores"]}
    assert means == {"review.done": 1, "review.tone=kind": 0.2, "review.tone=rude": 0.8}
    comparison = await compare_experiments(api, candidate, baseline)
    assert [
        (score["conclusion"], score["p_value"], score["worse"]) for score in comparison["scores"]
    ] == [
        ("no_clear_difference", 1, 0),
        ("different", 3 * 2 / 2**8, None),
        ("different", 3 * 2 / 2**8, None),
    ]
    assert comparison["passed"]
    assert get_reason_codes(
        await compare_experiments(api, candidate, baseline, lower_is_better="review.tone=rude")
    ) == ["worse"]


async def test_empty_optional_score_does_not_hide_a_regression(api, scripted_app):
    fields = {"stars": {"type": "integer"}, "flaw": {"enum": ["wrong", "long"]}}
    schema = {"type": "object", "properties": fields}
    await api.request_json("PUT", "/feedback-types/review", {"targets": ["turn"], "schema": schema})
    expressions = {
        "stars": 'reply == "ok" ? dyn(5) : null',
        "flaw": 'reply == "ok" ? null : dyn(reply)',
    }
    await save_expression_judge(api, feedback_type="review", fields=expressions)
    experiments = await run_both_experiments(api, scripted_app, ["ok", "ok"], ["ok", "wrong"])
    comparison = await compare_experiments(api, *experiments, lower_is_better="review.flaw=wrong")
    assert [score["difference"] for score in comparison["scores"]] == [0, 0.5, 0]
    assert get_reason_codes(comparison) == ["worse", "missing_scores"]


async def test_threads_beyond_max_clusters_are_all_counted(api):
    await import_examples(api, [{"stars": 1 + number % 5} for number in range(1000)])
    await save_expression_judge(api, rating="stars", input=None)
    first = await run_experiment(api, RECORDED_CANDIDATE)
    second = await run_experiment(api, RECORDED_CANDIDATE)
    [score] = (await compare_experiments(api, first, second))["scores"]
    assert (score["pairs"], score["threads"], score["candidate"]) == (1000, 1000, 3)
    assert (score["difference"], score["p_value"]) == (0, 1)
