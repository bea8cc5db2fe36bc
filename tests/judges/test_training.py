"""Trainings, on a model stub that is accurate only if its instructions contain `INSTRUCTION`."""

import psutil
import pytest

from app.db.pool import open_database
from app.judges.erasure import list_versions_trained_on
from app.log.erasure import ErasureScope
from app.log.workspaces import Workspace
from tests.harness.api import assert_problem
from tests.harness.concurrency import wait_until
from tests.judges.helpers import (
    define_decision_judge,
    define_expression_judge,
    define_llm_judge,
    get_example_number,
    import_examples,
    save_judge,
    try_judge,
)
from tests.stubs.models import Reply

PATH = "/judges/judge/trainings"
INSTRUCTION = "Only even replies are correct."


def get_label(number):
    return {"rating": 1 if number % 2 else 5, "correct": not number % 2}


def is_reflection(call):
    return "new_instruction" in call.schema["properties"]


def respond_by_instructions(call):
    """Propose `INSTRUCTION` when reflecting, and return the label only if it is in the prompt."""
    if is_reflection(call):
        return {"new_instruction": INSTRUCTION}
    if INSTRUCTION in call.system:
        return get_label(get_example_number(call))
    return {"rating": 3, "correct": True}


def find_training_processes(server):
    """Return the server's descendants that run a training."""
    descendants = server.list_descendants()
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if process in descendants and "app.judges.training" in (process.info["cmdline"] or [])
    ]


@pytest.fixture
async def dataset_version(api):
    """The version of the dataset `labels`, which has 120 examples."""
    examples = [({"reply": f"Reply {number}."}, get_label(number)) for number in range(120)]
    return await import_examples(api, examples)


async def test_gepa_stores_a_better_version_without_selecting_it(
    api, server, stub, dataset_version
):
    base_version = (await save_judge(api, define_llm_judge(reasoning=True)))["version"]
    stub.script = respond_by_instructions

    job = await api.run_job(
        PATH, {"dataset": "labels", "max_calls": 90, "reflection_model": "large"}
    )

    result, calls = job["result"], list(stub.calls)
    assert result["before"]["agreement"]["score"] < 0.7
    assert result["after"]["agreement"]["score"] == 1
    assert result["after"]["counts"]["judged"] == result["examples"]["test"] == 15
    assert 0 < result["improvement_interval"]["low"] < result["improvement"]
    assert result["spent"]["requests"] == len(calls) <= 90
    assert result["spent"]["cost"] == pytest.approx(len(calls) * 140e-6)
    assert (result["base_version"], result["dataset_version"]) == (base_version, dataset_version)

    examples = await api.list_items(f"{job['resource']}/examples", limit=25)
    test_texts = [
        f"Reply {example['example_id'][1:]}." for example in examples if example["split"] == "test"
    ]
    assert len(test_texts) == 15
    assert not any(text in call.prompt for call in calls[15:-15] for text in test_texts)
    assert {call.model for call in calls if is_reflection(call)} == {"large"}
    assert "Reply 1" not in server.log

    trained = await api.get_json(f"/judges/judge@{result['version']}")
    assert (trained["instructions"], trained["pins"]["training"]) == (INSTRUCTION, result["id"])
    assert (await try_judge(api, {"reply": "Reply 7."}))["version"] == base_version
    await api.request_json("PUT", "/judges/judge/selection", {"version": result["version"]})
    assert (await try_judge(api, {"reply": "Reply 7."}))["value"]["rating"] == 1
    assert_problem(await api.delete(job["resource"]), 409, "in_use")
    for version in (base_version, result["version"]):
        [summary] = await api.list_items(f"/judges/judge@{version}/trainings")
        assert (summary["id"], summary["max_calls"]) == (result["id"], 90)

    # Imported examples have no thread, so each split is assigned one.
    assign_threads = (
        "UPDATE training_examples SET workspace = 0, thread_id = split WHERE training = $1"
    )
    await server.fetch_rows(assign_threads, result["id"])
    workspace = Workspace(key=0, tenant=api.tenant, id="w", head_seq=0)
    train_scope, test_scope = ErasureScope(workspace, "train"), ErasureScope(workspace, "test")
    async with open_database(server.database_url, size=1) as db, db.connection() as conn:
        assert await list_versions_trained_on(conn, train_scope) == [f"judge@{result['version']}"]
        assert await list_versions_trained_on(conn, test_scope) == []


async def test_search_that_exhausts_max_cost_keeps_and_tests_its_best_candidate(
    api, stub, dataset_version
):
    await save_judge(api, define_llm_judge())
    stub.script = lambda call: Reply(respond_by_instructions(call), usage=(1000, 0))

    job = await api.run_job(PATH, {"dataset": "labels", "max_calls": 120, "max_cost": 0.11})

    result = job["result"]
    assert "max_cost" in result["stopped_by"]
    assert len(stub.calls) * 0.001 == pytest.approx(result["spent"]["cost"])
    assert result["spent"]["cost"] <= 0.11
    assert (result["after"]["agreement"]["score"], result["after"]["counts"]["judged"]) == (1, 20)


async def test_decision_thresholds_are_calibrated(api, stub, dataset_version):
    await save_judge(api, define_decision_judge())

    def respond_with_inflated_probability(call):
        number = get_example_number(call)
        if number == 1:
            return Reply(status=400)
        return {"rating": get_label(number)["rating"], "correct": 0.7 if number % 2 else 0.9}

    stub.script = respond_with_inflated_probability

    result = (await api.run_job(PATH, {"dataset": "labels"}))["result"]

    assert result["learned"] == {"boolean_threshold": 0.75, "min_confidence": None}
    assert result["before"]["agreement"]["fields"]["correct"]["accuracy"] < 0.8
    assert result["after"]["agreement"]["score"] == 1
    assert (await api.get_json(f"/judges/judge@{result['version']}"))["boolean_threshold"] == 0.75


async def test_training_reports_progress_and_cancelling_kills_its_process(
    api, server, stub, dataset_version
):
    await save_judge(api, define_llm_judge())
    stub.script = lambda call: Reply(
        respond_by_instructions(call), delay=200 * (len(stub.calls) > 12)
    )
    job = await api.request_json("POST", PATH, {"dataset": "labels", "max_calls": 60})
    await wait_until(
        lambda: api.get_json(f"/jobs/{job['id']}"), lambda state: state["progress"]["done"] == 13
    )
    assert find_training_processes(server)

    await api.request_json("POST", f"/jobs/{job['id']}/cancel")

    await wait_until(lambda: not find_training_processes(server))
    training = await api.get_json(job["resource"])
    assert (training["status"], training["version"]) == ("cancelled", None)
    assert training["spent"]["cost"] == pytest.approx(12 * 140e-6)
    await api.request_json("DELETE", job["resource"])
    assert await api.list_items(PATH) == []


async def test_training_fails_when_its_process_is_killed(api, server, stub, dataset_version):
    await save_judge(api, define_llm_judge())
    stub.script = lambda call: Reply(respond_by_instructions(call), delay=200)
    job = await api.request_json("POST", PATH, {"dataset": "labels"})
    await wait_until(lambda: stub.calls)
    [process] = find_training_processes(server)

    process.kill()

    job = await api.wait_for_job(job)
    assert job["error"]["code"] == "training_killed"
    assert "status -9" in job["error"]["detail"]
    assert job["result"]["spent"]["requests"] == 1


async def test_wrong_key_of_the_reflection_model_fails_the_training(api, stub, dataset_version):
    await save_judge(api, define_llm_judge())
    stub.script = respond_by_instructions
    body = {"dataset": "labels", "max_calls": 60, "reflection_model": "locked"}

    job = await api.wait_for_job(await api.request_json("POST", PATH, body))

    assert job["error"]["code"] == "wrong_key"
    assert job["result"]["spent"]["requests"] == len(stub.calls) < 25


async def test_invalid_training_request_is_rejected(api, dataset_version):
    await import_examples(api, [({"reply": "Reply 1."}, get_label(1))], "tiny")
    cases = [
        (define_expression_judge(), {}, "Only `llm` and `decision`"),
        (define_llm_judge(), {"dataset": "tiny"}, "in each split"),
        (define_llm_judge(), {"reflection_model": "jev"}, "language model"),
        (define_llm_judge("unpriced"), {"max_cost": 1}, "price"),
        (define_llm_judge(), {"max_cost": 1, "reflection_model": "unpriced"}, "price"),
    ]
    for definition, body, cause in cases:
        await save_judge(api, definition)
        response = await api.post(PATH, json={"dataset": "labels"} | body)
        assert cause in assert_problem(response, 422)
