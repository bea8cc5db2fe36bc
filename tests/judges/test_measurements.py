"""Measurements, checked against evalr's `agreement` and SciPy."""

import asyncio
import random

import pytest
from evalr.core import agreement
from scipy.stats import binomtest

from app.db.pool import open_database
from app.judges.erasure import delete_measurement_items
from app.log.erasure import ErasureScope
from app.log.workspaces import get_workspace
from tests.harness.api import assert_problem
from tests.harness.concurrency import wait_until
from tests.harness.configuration import SHORT_LEASE_ENV
from tests.harness.simulation import Rating, read_wire_log, simulate_workspace
from tests.judges.helpers import (
    GOOD_VERDICT,
    QUALITY_TYPE,
    Quality,
    define_decision_judge,
    define_expression_judge,
    define_llm_judge,
    get_example_number,
    import_examples,
    save_judge,
)
from tests.stubs.models import Reply

PATH = "/judges/judge/measurements"
REQUEST = {"dataset": "labels"}


def build_examples(count):
    """Return `count` labelled examples whose inputs are `Reply 0.`, `Reply 1.` and so on."""
    return [({"reply": f"Reply {number}."}, GOOD_VERDICT) for number in range(count)]


async def test_report_has_the_agreement_of_evalr_with_intervals_confusion_and_disagreements(api):
    rng = random.Random(1)
    labels = [{"rating": rng.randint(1, 5), "correct": rng.random() < 0.6} for _ in range(300)]
    verdicts = [
        label if rng.random() < 0.6 else {"rating": rng.randint(1, 5), "correct": False}
        for label in labels
    ]
    inputs = [{"stars": verdict["rating"], "right": verdict["correct"]} for verdict in verdicts]
    version = await import_examples(api, [*zip(inputs, labels, strict=True), (inputs[0], None)])
    await save_judge(api, define_expression_judge("stars", "right"))

    job = await api.run_job(PATH, REQUEST)

    result = job["result"]
    expected = agreement(
        [Quality(**label) for label in labels],
        [Quality(**verdict) for verdict in verdicts],
        verdict_type=Quality,
    ).model_dump(mode="json")
    assert result["agreement"]["score"] == pytest.approx(expected["score"])
    for name, field in expected["fields"].items():
        assert result["agreement"]["fields"][name] == pytest.approx(field)
        for statistic, interval in result["intervals"]["fields"][name].items():
            assert (interval is None) == (field[statistic] is None)
            assert not interval or interval["low"] < field[statistic] < interval["high"]
    correct_count = sum(
        label["correct"] == verdict["correct"]
        for label, verdict in zip(labels, verdicts, strict=True)
    )
    interval = result["intervals"]["fields"]["correct"]["accuracy"]
    assert tuple(interval.values()) == pytest.approx(
        tuple(binomtest(correct_count, 300).proportion_ci())
    )
    assert {"people": True, "judge": False, "count": 300 - correct_count} in result["confusion"][
        "correct"
    ]
    assert (result["dataset_version"], result["unlabelled"], result["errors"]) == (version, 1, {})
    assert job["progress"] == {"done": 301, "total": 301}

    items = await api.list_items(f"{job['resource']}/items", limit=70)
    assert len({item["example_id"] for item in items}) == 300
    assert [item["agreement"] for item in items] == sorted(item["agreement"] for item in items)
    disagreement_ids = [disagreement["example_id"] for disagreement in result["disagreements"]]
    assert disagreement_ids == [item["example_id"] for item in items[:20]]
    assert (await api.get_json(job["resource"]))["report"]["agreement"] == result["agreement"]
    [summary] = await api.list_items(PATH)
    assert summary["score"] == result["agreement"]["score"]


async def test_failures_are_excluded_from_agreement_and_included_in_cost(api, stub):
    await import_examples(api, build_examples(10))
    await save_judge(api, define_llm_judge())
    stub.script = lambda call: "No idea." if get_example_number(call) < 3 else GOOD_VERDICT

    job = await api.run_job(PATH, REQUEST)

    result = job["result"]
    assert (result["agreement"]["n"], result["agreement"]["score"]) == (7, 1)
    assert result["counts"] == {"judged": 7, "failed": 3, "handed_off": 0, "over_budget": 0}
    assert list(result["errors"]) == ["e0", "e1", "e2"]
    assert "No idea." in result["errors"]["e0"]
    assert result["stats"][0]["total_cost"] == pytest.approx(7 * 140e-6)
    assert result["cost"] == pytest.approx(10 * 140e-6)
    failed = await api.list_items(f"{job['resource']}/items", status="failed")
    assert [item["error"]["raw"] for item in failed] == ["No idea."] * 3


async def test_report_of_a_decision_judge_has_a_calibration(api, stub):
    await import_examples(api, build_examples(10))
    await save_judge(api, define_decision_judge())
    stub.script = lambda call: {"rating": (4 if get_example_number(call) < 6 else 2, 0.8)}

    rating = (await api.run_job(PATH, REQUEST))["result"]["calibration"]["rating"]

    assert (rating["accuracy"], rating["confidence"]) == pytest.approx((0.6, 0.8))
    assert rating["expected_calibration_error"] == pytest.approx(0.2)


async def test_concurrent_calls_do_not_exceed_the_model_limit(api, stub):
    await import_examples(api, build_examples(20))
    await save_judge(api, define_llm_judge("narrow"))

    async def wait_for_three_calls(call):
        await wait_until(lambda: stub.max_in_flight >= 3)
        await asyncio.sleep(0.01)  # A fourth call would arrive by now.

    stub.script = wait_for_three_calls

    assert (await api.run_job(PATH, REQUEST))["result"]["counts"]["judged"] == 20
    assert stub.max_in_flight == 3


async def test_wrong_key_fails_the_job_early(api, stub):
    await import_examples(api, build_examples(100))
    await save_judge(api, define_llm_judge("locked"))

    job = await api.wait_for_job(await api.request_json("POST", PATH, REQUEST | {"concurrency": 2}))

    assert (job["status"], job["error"]["code"]) == ("failed", "wrong_key")
    assert len(stub.calls) <= 4


async def test_budget_is_exhausted_but_never_exceeded(api, stub):
    await import_examples(api, build_examples(60))
    await save_judge(api, define_llm_judge())
    job = await api.run_job(PATH, REQUEST | {"budget": {"max_evaluations": 10}})
    assert (job["result"]["counts"]["judged"], len(stub.calls)) == (10, 10)

    stub.script = lambda call: Reply(GOOD_VERDICT, usage=(1000, 1000))
    result = (await api.run_job(PATH, REQUEST | {"budget": {"max_cost": 0.05}}))["result"]
    max_call_cost = 0.012
    assert 0.05 - max_call_cost < result["cost"] <= 0.05
    assert result["counts"]["judged"] + result["counts"]["over_budget"] == 60

    await save_judge(api, define_llm_judge("unpriced"))
    assert "price" in assert_problem(
        await api.post(PATH, json=REQUEST | {"budget": {"max_cost": 1}}), 422
    )


async def test_incompatible_dataset_is_rejected(api):
    await import_examples(api, build_examples(1))
    cases = [
        (define_llm_judge(feedback_type="task_completion"), "has `quality` labels"),
        (define_llm_judge(input="transcript"), "is not `transcript`"),
        (define_expression_judge("size(answer)"), "the variables are reply"),
    ]
    for definition, cause in cases:
        await save_judge(api, definition)
        assert cause in assert_problem(await api.post(PATH, json=REQUEST), 422)
    assert_problem(await api.post(PATH, json={"dataset": "missing"}), 404)


async def test_measurements_are_listed_newest_first_and_outlive_their_jobs(api):
    await import_examples(api, build_examples(1))
    jobs = []
    for rating in "345":
        await save_judge(api, define_expression_judge(rating))
        jobs.append(await api.run_job(PATH, REQUEST))
    await api.request_json("DELETE", f"/jobs/{jobs[0]['id']}")

    summaries = await api.list_items(PATH, limit=2)

    assert [summary["job_id"] for summary in summaries] == [job["id"] for job in reversed(jobs)]
    assert {summary["status"] for summary in summaries} == {"succeeded"}
    version = jobs[1]["result"]["version"]
    assert await api.list_items(f"/judges/judge@{version}/measurements") == [summaries[1]]


async def test_deleting_a_measurement_or_its_judge_cancels_its_job(api, other_api, stub):
    await import_examples(api, build_examples(5))
    await save_judge(api, define_llm_judge())
    stub.script = lambda call: Reply(delay=5)
    first, second = [await api.request_json("POST", PATH, REQUEST) for _ in range(2)]

    assert_problem(await other_api.get(first["resource"]), 404)
    await api.request_json("DELETE", first["resource"])
    await api.request_json("DELETE", "/judges/judge")

    assert [(await api.wait_for_job(job))["status"] for job in (first, second)] == ["cancelled"] * 2
    assert_problem(await api.get(second["resource"]), 404)


async def test_deleting_the_items_of_a_workspace_removes_the_errors_that_quote_them(
    api, server, stub
):
    await api.register_feedback_types(Rating)
    await api.send_envelopes(await read_wire_log(await simulate_workspace(300, seed=2)))
    recipe = {"name": "labels", "feedback_type": "rating", "input": "transcript"}
    await api.run_job("/datasets", recipe | {"targets": ["turn", "thread"]})
    await save_judge(api, define_llm_judge(feedback_type="rating", input="transcript"))
    stub.script = lambda call: "A quotation."
    job = await api.run_job(PATH, REQUEST)
    assert job["result"]["errors"]

    async with open_database(server.database_url, size=1) as db, db.transaction() as conn:
        workspace = await get_workspace(conn, api.tenant, "w")
        await delete_measurement_items(conn, ErasureScope(workspace, thread_id=None))

    for path in (f"/jobs/{job['id']}", job["resource"], f"{job['resource']}/items"):
        assert "A quotation." not in (await api.get(path)).raise_for_status().text


@pytest.mark.slow
async def test_measurement_resumes_and_training_fails_after_the_worker_is_killed(
    launch_server, server_options, stub
):
    env = server_options["env"] | SHORT_LEASE_ENV
    with launch_server(config=server_options["config"], env=env, with_worker=False) as server:
        worker = server.start_worker()
        async with server.create_client() as api:
            await api.request_json("PUT", "/feedback-types/quality", QUALITY_TYPE)
            await import_examples(api, build_examples(30))
            await save_judge(api, define_llm_judge())
            await save_judge(api, define_llm_judge("large"), "trainee")

            def get_measured_numbers():
                return [get_example_number(call) for call in stub.calls if call.model == "small"]

            stub.scripts["small"] = lambda call: Reply(
                GOOD_VERDICT, delay=200 * (len(get_measured_numbers()) > 20)
            )
            stub.scripts["large"] = lambda call: Reply(GOOD_VERDICT, delay=200)
            measurement = await api.request_json("POST", PATH, REQUEST | {"concurrency": 4})
            training = await api.request_json("POST", "/judges/trainee/trainings", REQUEST)
            items_path = f"{measurement['resource']}/items"
            stored_items = await wait_until(
                lambda: api.list_items(items_path), lambda items: len(items) == 20
            )
            await wait_until(
                lambda: api.get_json(training["resource"]),
                lambda details: details["spent"]["requests"],
            )

            worker.kill()
            stub.scripts["small"] = lambda call: GOOD_VERDICT
            server.start_worker()
            measurement = await api.wait_for_job(measurement)
            training = await api.wait_for_job(training)

    assert measurement["result"]["counts"]["judged"] == 30
    assert [get_measured_numbers().count(int(item["example_id"][1:])) for item in stored_items] == [
        1
    ] * 20
    assert (training["status"], training["error"]["code"]) == ("failed", "training_killed")
    assert training["result"]["spent"]["requests"] == 1
    assert training["result"]["spent"]["reserved"] > 0


async def test_repeated_labels_of_an_input_do_not_narrow_the_interval(api):
    await save_judge(api, define_expression_judge())
    rows = [f"question {number},4,{number % 2}" for number in range(12)]
    widths = []
    for rater_count in (1, 20):
        csv_text = "\n".join(["reply,rating,correct", *rows * rater_count])
        response = await api.post("/datasets/labels/import?feedback_type=quality", content=csv_text)
        await api.wait_for_job(response.json())
        interval = (await api.run_job(PATH, REQUEST))["result"]["intervals"]["score"]
        widths.append(interval["high"] - interval["low"])

    assert widths[1] == pytest.approx(widths[0], rel=0.3)
