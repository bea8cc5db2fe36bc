"""Running, cancelling, retrying, listing and deleting experiments."""

import asyncio
import json

import pytest
from starlette.responses import JSONResponse

from tests.experiments.helpers import (
    RECORDED_CANDIDATE,
    build_counts,
    build_remote_candidate,
    build_request,
    judge_experiment,
    list_items,
    retry_experiment,
    run_experiment,
    save_expression_judge,
    save_llm_judge,
    start_experiment,
)
from tests.experiments.scripted_app import PAUSE, raise_error
from tests.harness.api import assert_problem
from tests.harness.chats import ScriptedThread
from tests.harness.concurrency import wait_until
from tests.harness.datasets import import_examples, import_prompts


async def raise_cancellation(_):
    """A script that cancels the agent's run."""
    raise asyncio.CancelledError


async def test_every_item_ends_and_a_failure_affects_only_its_item(api, scripted_app):
    scripts_by_prompt = {
        "0": raise_error,
        "1": lambda _: PAUSE,
        "2": raise_error,
        "3": raise_cancellation,
    }
    scripted_app.scripts["new"] = lambda prompt: scripts_by_prompt.get(prompt, lambda _: 4)(prompt)
    await import_prompts(api, 6)
    experiment = await run_experiment(api, labels={"commit": "abc"})
    assert experiment["counts"] == build_counts(completed=2, paused=1, failed=3)
    assert (experiment["total"], experiment["pending"], experiment["unscored"]) == (6, 0, 0)
    [score] = experiment["scores"]
    assert (score["judge"], score["name"], score["mean"], score["n"]) == (
        "echo",
        "quality.rating",
        3,
        3,
    )
    assert experiment["labels"] == {"commit": "abc"}
    assert experiment["dataset_version"] == (await api.get_json("/datasets/d"))["version"]
    crashed, paused, _, _, completed, _ = await list_items(api, experiment, limit=4)
    assert (crashed["verdicts"], crashed["errors"][0]["detail"]) == (
        [],
        "RuntimeError: cannot do 0",
    )
    assert paused["output"]["questions"][0]["asked"] == {"question": "Which one?"}
    assert (completed["output"]["message"], completed["verdicts"][0]["value"]) == (
        "4",
        {"rating": 4},
    )
    assert completed["usage"]["input_tokens"] > 0
    failed = await list_items(api, experiment, status="failed")
    assert [item["example_id"] for item in failed] == ["e0", "e2", "e3"]
    details = await api.get_json(f"/experiments/{experiment['id']}/items/{completed['position']}")
    assert details["events"][-1]["event"]["type"] == "run_ended"


async def test_turn_is_cancelled_at_its_timeout(api, scripted_app):
    scripted_app.scripts["new"] = scripted_app.wait_for_release
    await import_prompts(api, 2)
    experiment = await run_experiment(api, timeout="200ms")
    assert (experiment["counts"], experiment["scores"][0]["mean"]) == (
        build_counts(timed_out=2),
        None,
    )
    assert [item["errors"][0]["code"] for item in await list_items(api, experiment)] == [
        "timed_out"
    ] * 2
    await wait_until(lambda: scripted_app.active_count == 0)


async def test_split_is_replayed_with_its_repetitions(api, scripted_app):
    await import_prompts(api, 12)
    test_example_ids = [
        example["id"] for example in await api.list_items("/datasets/d/examples", split="test")
    ]
    experiment = await run_experiment(api, split="test", repetitions=2)
    item_keys = [
        (item["example_id"], item["repetition"]) for item in await list_items(api, experiment)
    ]
    assert item_keys == [
        (example_id, repetition) for example_id in test_example_ids for repetition in (1, 2)
    ]


async def test_imported_example_replays_from_its_seed_or_fails_with_the_cause(api, scripted_app):
    trip = {"id": "trip", "kind": "itinerary", "data": {"text": "Rome"}}
    seed = {"prompt": "Go on", "messages": [{"role": "person", "text": "Hi"}], "artifacts": [trip]}
    unknown_kind_seed = {"prompt": "x", "artifacts": [trip | {"kind": "unheard_of"}]}
    seeds = [seed, json.dumps(seed), {"messages": []}, None, unknown_kind_seed]
    await import_examples(api, [{"seed": value} for value in seeds])
    await save_expression_judge(
        api, rating='size(conversation) + (artifacts_before[0].text == "Rome" ? 2 : 0)'
    )
    first, second, *failed = await list_items(api, await run_experiment(api))
    assert first["verdicts"][0]["value"] == second["verdicts"][0]["value"] == {"rating": 3}
    error_details = [item["errors"][0]["detail"] for item in failed]
    assert "seed.prompt: Field required" in error_details[0]
    assert "needs a `seed`, or a `prompt`" in error_details[1]
    assert "cannot load the seed" in error_details[2]


async def test_thread_example_is_judged_as_recorded_but_is_not_replayable(api, scripted_app):
    chat = await ScriptedThread.create()
    await chat.add_turn("r1")
    await chat.add_rating({"kind": "thread", "thread_id": "t"}, 4)
    await chat.send_envelopes(api)
    await api.run_job("/datasets", {"name": "d", "feedback_type": "rating", "input": "transcript"})
    await save_expression_judge(api, "turns", "size(turns)", input="transcript")
    assert (await run_experiment(api, RECORDED_CANDIDATE, judges=["turns"]))["scores"][0][
        "mean"
    ] == 2
    [item] = await list_items(api, await run_experiment(api))
    assert "Only turns can be replayed" in item["errors"][0]["detail"]
    assert (item["workspace_id"], item["thread_id"], scripted_app.prompts) == ("w", "t", [])


async def test_items_appear_as_they_end_within_the_concurrency_limit(api, scripted_app):
    scripted_app.scripts["new"] = lambda prompt: (
        5 if int(prompt) < 4 else scripted_app.wait_for_release(prompt)
    )
    await import_prompts(api, 12)
    job = await start_experiment(api, concurrency=3)
    await wait_until(
        lambda: api.get_json(f"/jobs/{job['id']}"),
        lambda polled_job: polled_job["progress"]["done"] == 4,
    )
    await wait_until(lambda: scripted_app.active_count == 3)
    experiment = await api.get_json(job["resource"])
    assert (experiment["status"], experiment["pending"]) == ("running", 8)
    assert len(await list_items(api, experiment)) == 4
    assert_problem(await api.post(f"{job['resource']}/retries"), 409, "experiment_running")
    scripted_app.release_event.set()
    ended_job = await api.wait_for_job(job)
    assert ended_job["progress"] == {"done": 12, "total": 12}
    assert ended_job["result"]["counts"] == build_counts(completed=12)
    assert scripted_app.max_active_count == 3


async def test_cancellation_stops_replays_and_a_retry_runs_only_the_remaining_items(
    api, scripted_app
):
    scripted_app.scripts["new"] = lambda prompt: (
        5 if int(prompt) < 2 else scripted_app.wait_for_release(prompt)
    )
    await import_prompts(api, 8)
    job = await start_experiment(api, concurrency=2)
    await wait_until(
        lambda: api.get_json(job["resource"]),
        lambda experiment: experiment["pending"] == 6 and scripted_app.active_count == 2,
    )
    await api.request_json("POST", f"/jobs/{job['id']}/cancel")
    await wait_until(lambda: scripted_app.active_count == 0)
    experiment = await api.get_json(job["resource"])
    assert (experiment["status"], experiment["counts"]) == (
        "cancelled",
        build_counts(completed=2, failed=6),
    )
    assert (experiment["total"], experiment["pending"]) == (8, 0)
    cancelled_items = await list_items(api, experiment, status="failed")
    assert [item["errors"][0]["code"] for item in cancelled_items] == ["cancelled"] * 6
    response = await api.post(f"{job['resource']}/judgings", json={"judges": ["echo"]})
    assert_problem(response, 409, "experiment_unfinished")
    assert len(scripted_app.prompts) == 4
    scripted_app.release_event.set()
    assert (await retry_experiment(api, experiment))["counts"] == build_counts(completed=8)
    assert sorted(scripted_app.prompts[4:]) == list("234567")


async def test_retry_repeats_failed_replays_and_failed_evaluations(api, scripted_app, stub):
    scripted_app.scripts["new"] = lambda prompt: (
        raise_error(prompt) if prompt == "0" else f"reply {prompt}"
    )
    stub.script = lambda call: "no idea" if "reply 1" in call.prompt else {"rating": 2}
    await import_prompts(api, 3)
    await save_llm_judge(api)
    experiment = await run_experiment(api, judges=["llm"])
    assert (experiment["counts"]["failed"], experiment["unscored"]) == (1, 1)
    [error] = (await list_items(api, experiment, example_id="e1"))[0]["errors"]
    assert (error["judge"], error["raw"]) == ("llm", "no idea")
    scripted_app.reset()
    stub.reset()
    stub.script = lambda _: {"rating": 5}
    experiment = await retry_experiment(api, experiment)
    assert (experiment["counts"], experiment["unscored"]) == (build_counts(completed=3), 0)
    assert experiment["scores"][0]["mean"] == 4
    assert (scripted_app.prompts, len(stub.calls)) == (["0"], 2)


@pytest.mark.parametrize("candidate", [RECORDED_CANDIDATE, "new"])
async def test_added_judge_reads_the_stored_turns_without_a_replay(api, scripted_app, candidate):
    chat = await ScriptedThread.create()
    for run_id in ("r1", "r2"):
        await chat.add_turn(run_id)
    await chat.send_envelopes(api)
    await api.run_job("/datasets", {"name": "d", "input": "turn"})
    await save_expression_judge(api, rating="1")
    experiment = await run_experiment(api, candidate)
    replay_count = len(scripted_app.prompts)
    await api.request_json("DELETE", "/judges/echo")
    await api.request_json(
        "PUT", "/inputs/contents", {"fields": {"contents": "transcript.map(e, e.event.content)"}}
    )
    await save_expression_judge(api, "length", "size(contents)", input="contents")
    experiment = await judge_experiment(api, experiment, ["length"])
    assert [(score["judge"], score["mean"]) for score in experiment["scores"]] == [
        ("echo", 1),
        ("length", 3),
    ]
    assert len(scripted_app.prompts) == replay_count


async def test_changed_candidate_version_fails_the_job(api, scripted_app):
    scripted_app.scripts["new"] = lambda prompt: raise_error(prompt) if prompt == "0" else 5
    await import_prompts(api, 2)
    experiment = await run_experiment(api)
    scripted_app.reset("v2")
    job = await api.wait_for_job(
        await api.request_json("POST", f"/experiments/{experiment['id']}/retries")
    )
    assert (job["error"]["code"], scripted_app.prompts) == ("version_changed", [])
    scripted_app.reset("v1")
    assert (await retry_experiment(api, experiment))["counts"] == build_counts(completed=2)
    scripted_app.scripts["new"] = lambda _: scripted_app.deploy_candidates("v3") or 5
    mixed_job = await api.wait_for_job(await start_experiment(api))
    for route, body in [("retries", {}), ("judgings", {"judges": ["echo"]})]:
        assert_problem(
            await api.post(f"{mixed_job['resource']}/{route}", json=body), 409, "versions_mixed"
        )
    assert mixed_job["error"]["code"] == "versions_mixed"
    assert (await api.get_json(mixed_job["resource"]))["status"] == "failed"


async def test_removed_candidate_fails_the_job_and_every_item(api, scripted_app):
    scripted_app.scripts["new"] = raise_error
    await import_prompts(api, 3)
    experiment = await run_experiment(api)
    scripted_app.deploy_candidates("v1", names=["old"])
    job = await api.wait_for_job(
        await api.request_json("POST", f"/experiments/{experiment['id']}/retries")
    )
    assert "no candidate `new`. It has old" in job["error"]["detail"]
    assert job["result"]["counts"] == build_counts(failed=3)


@pytest.mark.parametrize("candidate", [RECORDED_CANDIDATE, "new"])
async def test_unstorable_result_fails_only_its_item(server, api, scripted_app, candidate):
    await import_examples(api, [{"request": text} for text in ("fine", "unstorable", "fine")])
    await save_expression_judge(
        api, rating="5", input=None if candidate == RECORDED_CANDIDATE else "turn"
    )
    add_constraint = "ADD CONSTRAINT reject_unstorable CHECK (output ->> 'request' <> 'unstorable')"
    await server.fetch_rows(f"ALTER TABLE experiment_items {add_constraint}")
    try:
        experiment = await run_experiment(api, candidate, concurrency=1)
    finally:
        await server.fetch_rows("ALTER TABLE experiment_items DROP CONSTRAINT reject_unstorable")
    assert (experiment["counts"], experiment["unscored"]) == (
        build_counts(completed=2, failed=1),
        0,
    )
    [failed] = await list_items(api, experiment, status="failed")
    assert (failed["example_id"], failed["errors"][0]["code"]) == ("e1", "internal")


async def test_invalid_endpoint_response_fails_only_its_item(api, scripted_app):
    scripted_app.queued_responses = [
        JSONResponse({"status": "completed", "latency": 1}),
        JSONResponse({"status": "completed", "latency": 1, "run_id": "r", "envelopes": [{}]}),
        JSONResponse({"status": "failed", "latency": 1, "error": "a\x00b"}),
        JSONResponse({"status": "failed", "latency": 1, "usage": {"input_tokens": 10**400}}),
        JSONResponse([]),
        JSONResponse({}, 429, {"retry-after": "0"}),
    ]
    await import_prompts(api, 6)
    experiment = await run_experiment(api, concurrency=1)
    assert experiment["counts"] == build_counts(completed=1, failed=5)
    assert (await list_items(api, experiment))[2]["errors"][0]["detail"] == "a\ufffdb"


async def test_max_evaluations_is_exact_and_stops_the_replays(api, scripted_app):
    await import_prompts(api, 40)
    experiment = await run_experiment(api, budget={"max_evaluations": 10}, concurrency=4)
    assert experiment["scores"][0]["n"] == experiment["spending"]["evaluations"] == 10
    assert sum(experiment["counts"].values()) == 40
    assert len(scripted_app.prompts) < 25
    assert (await list_items(api, experiment))[-1]["errors"][0]["code"] == "over_budget"
    experiment = await retry_experiment(api, experiment, budget={"max_evaluations": 40})
    assert (experiment["scores"][0]["n"], len(scripted_app.prompts)) == (40, 40)


async def test_invalid_request_is_rejected_before_an_experiment_is_created(api, scripted_app):
    await import_prompts(api, 1)
    await save_expression_judge(api, "as-is", "size(prompt)", input=None)
    await save_expression_judge(api, "misspelled", "size(promt)", input=None)
    await save_llm_judge(api, model="unpriced")
    model = {"kind": "model", "model": "unpriced"}
    for overrides, status, expected_detail in [
        ({"dataset": "nope"}, 404, "no dataset `nope`"),
        ({"judges": ["nope"]}, 404, "no judge `nope`"),
        ({"judges": []}, 422, "judges"),
        ({"judges": ["as-is"]}, 422, "would never see the replay"),
        ({"judges": ["misspelled"], "candidate": RECORDED_CANDIDATE}, 422, "promt"),
        (
            {"candidate": build_remote_candidate("new") | {"endpoint": "nope"}},
            422,
            "no endpoint `nope`",
        ),
        (
            {"candidate": build_remote_candidate("newer")},
            422,
            "no candidate `newer`. It has old, new",
        ),
        ({"candidate": model | {"model": "jev"}}, 422, "has no tools"),
        ({"timeout": 0}, 422, "timeout"),
        ({"budget": {"max_cost": 1}}, 422, "would limit nothing"),
        ({"budget": {"max_cost": 1}, "judges": ["llm"]}, 422, "price"),
        ({"budget": {"max_cost": 1}, "candidate": model}, 422, "price"),
    ]:
        assert expected_detail in assert_problem(
            await api.post("/experiments", json=build_request() | overrides), status
        )
    assert await api.list_items("/experiments") == []


async def test_experiments_are_listed_and_deleted_only_by_their_tenant(
    api, other_api, scripted_app
):
    scripted_app.scripts["new"] = scripted_app.wait_for_release
    await import_prompts(api, 2)
    first, second = await run_experiment(api, "old", name="first"), await start_experiment(api)
    experiments = await api.list_items("/experiments", limit=1)
    assert [experiment["name"] for experiment in experiments] == ["try", "first"]
    experiments = await api.list_items("/experiments", name="first")
    assert [experiment["id"] for experiment in experiments] == [first["id"]]
    assert await other_api.list_items("/experiments") == []
    for path in ("", "/items", "/items/1", f"/comparison?baseline={first['id']}"):
        assert_problem(await other_api.get(f"/experiments/{first['id']}{path}"), 404)
    assert_problem(await other_api.post(f"/experiments/{first['id']}/retries"), 404)
    assert_problem(await other_api.delete(f"/experiments/{first['id']}"), 404)
    await wait_until(lambda: scripted_app.active_count == 2)
    await api.request_json("DELETE", second["resource"])
    assert (await api.wait_for_job(second))["status"] == "cancelled"
    assert_problem(await api.get(second["resource"]), 404)
    await wait_until(lambda: scripted_app.active_count == 0)
    await api.request_json("DELETE", "/datasets/d")
    assert len(await list_items(api, first)) == 2


async def test_experiments_are_filtered_by_dataset_name_or_version(api, scripted_app):
    await import_prompts(api, 1)
    first = await run_experiment(api, "old")
    await import_prompts(api, 2)
    second = await run_experiment(api, "old")
    for dataset, expected_ids in [
        ("d", [second["id"], first["id"]]),
        (f"d@{first['dataset_version']}", [first["id"]]),
        ("other", []),
    ]:
        experiments = await api.list_items("/experiments", dataset=dataset)
        assert [experiment["id"] for experiment in experiments] == expected_ids
