"""Work in flight during an erasure does not store the erased text again."""

import json
import secrets
from contextlib import AsyncExitStack

import pytest

from app.datasets.records import compute_split
from app.db.locks import Lock
from tests.harness.chats import ChatSimulator, ScriptedThread
from tests.harness.concurrency import wait_until
from tests.harness.datasets import build_dataset, import_file, list_examples
from tests.harness.rules import DISTANT_PAST, put_rule, wait_for_calls, wait_for_rule
from tests.harness.simulation import Rating
from tests.privacy.helpers import (
    fetch_workspace_key,
    find_columns_containing,
    hold_lock,
    run_erasure,
)

JUDGE = {"kind": "llm", "feedback_type": "rating", "model": "wide", "input": "transcript"}
ERASURE_SCOPES = pytest.mark.parametrize("thread", ["t", None])


@pytest.fixture
def secret():
    return f"zq{secrets.token_hex(8)}"


async def send_rated_turn(api, secret):
    chat = await ScriptedThread.create()
    await chat.start_turn("run", secret)
    await chat.complete_turn(secret)
    await chat.add_rating({"kind": "turn", "run_id": "run"}, 1, comment=secret)
    await chat.send_envelopes(api)


@pytest.fixture(scope="module")
def server(launch_server, server_options):
    """A server that renews no lease during a test: a renewal cancels an erased turn's call."""
    env = server_options["env"] | {"EVALR_LEASE_DURATION": "3600"}
    with launch_server(config=server_options["config"], env=env) as server:
        yield server


@ERASURE_SCOPES
async def test_model_responses_that_arrive_after_the_erasure_are_not_stored(
    server, api, stub, release_event, secret, thread
):
    async def echo_secret(call):
        await release_event.wait_async()
        return {"stars": 3, "flaw": None, "comment": secret} if call.schema else secret

    stub.script = echo_secret
    await send_rated_turn(api, secret)
    await build_dataset(api)
    await api.request_json("PUT", "/judges/j", JUDGE)
    await put_rule(api, judges=["j"], since=DISTANT_PAST)
    request_body = {"name": "e", "dataset": "d", "judges": ["j"]}
    candidate = {"kind": "model", "model": "wide", "instructions": "Be brief."}
    jobs = [
        await api.request_json("POST", "/judges/j/measurements", {"dataset": "d"}),
        await api.request_json("POST", "/experiments", request_body | {"candidate": candidate}),
        await api.request_json(
            "POST", "/experiments", request_body | {"candidate": {"kind": "recorded"}}
        ),
    ]
    await wait_for_calls(stub, 4)

    await run_erasure(api, thread)
    release_event.set()

    for job in jobs:
        assert (await api.wait_for_job(job))["status"] == "succeeded"
    spent_query = "SELECT evaluations FROM rules WHERE tenant = $1 AND evaluations > 0"
    await wait_until(lambda: server.fetch_rows(spent_query, api.tenant))
    assert await wait_for_rule(api) == {}
    assert await find_columns_containing(server, secret) == set()


@pytest.mark.parametrize(
    "has_earlier_version", [False, True], ids=["to a new version", "to an earlier one"]
)
async def test_running_jobs_move_to_the_successor_with_the_remaining_examples(
    api, stub, release_event, has_earlier_version
):
    async def respond_after_release(_):
        await release_event.wait_async()
        return {"stars": 5, "flaw": None, "comment": None}

    stub.script = respond_after_release
    lines = [
        json.dumps(
            {"id": f"e{index}", "input": {"request": f"Ask {index}"}, "verdict": {"stars": 5}}
            | {"metadata": {"workspace_id": "w", "thread_id": f"t{index}"}}
        )
        for index in range(6)
    ]
    await api.register_feedback_types(Rating)
    for file in [lines[1:], lines] if has_earlier_version else [lines]:
        await import_file(api, "\n".join(file), feedback_type="rating")
    await api.request_json("PUT", "/judges/j", JUDGE | {"input": None})
    request_body = {"dataset": "d", "concurrency": 1}
    measurement_job = await api.request_json("POST", "/judges/j/measurements", request_body)
    request_body |= {"name": "e", "judges": ["j"], "candidate": {"kind": "recorded"}}
    running_job = await api.request_json("POST", "/experiments", request_body)
    await wait_for_calls(stub, 2)

    [changed] = (await run_erasure(api, "t0"))["datasets"]
    release_event.set()

    remaining_ids = [f"e{index}" for index in range(1, 6)]
    for job in (measurement_job, running_job):
        assert (await api.wait_for_job(job))["status"] == "succeeded"
        assert (await api.get_json(job["resource"]))["dataset_version"] == changed["successor"]
        items = await api.list_items(f"{job['resource']}/items")
        assert sorted(item["example_id"] for item in items) == remaining_ids
    requests = [item["output"] and item["output"]["request"] for item in items]
    assert requests == [f"Ask {index}" for index in range(1, 6)]


async def test_dataset_build_that_read_the_thread_restarts_without_it(server, api, secret):
    first, last = await ChatSimulator.open(api), await ChatSimulator.open(api, "x")
    await first.add_turn(secret, thread="t")
    await first.add_turn("Innocent", thread="other")
    await last.add_turn("Innocent", thread="last")
    await first.send_envelopes()
    await last.send_envelopes()
    await api.get_json("/measures", wait=90)
    # The filter fails for the secret, and the build's result would quote it.
    request_body = {"name": "d", "input": "turn", "filter": "{'Innocent': true}[request]"}
    lock_statement = "SELECT pg_advisory_xact_lock($1)"

    async with AsyncExitStack() as lock_stack:
        async with hold_lock(
            server, lock_statement, Lock.DATASET.compute_key(api.tenant, "d")
        ) as wait_for_first_workspace:
            build_job = await api.request_json("POST", "/datasets", request_body)
            await wait_for_first_workspace()
            wait_for_last_workspace = await lock_stack.enter_async_context(
                hold_lock(
                    server,
                    lock_statement,
                    Lock.WORKSPACE.compute_key(await fetch_workspace_key(server, api, "x")),
                )
            )
        await wait_for_last_workspace()
        await run_erasure(api, "t")

    assert (await api.wait_for_job(build_job))["status"] == "succeeded"
    assert [example["metadata"]["thread_id"] for example in await list_examples(api)] == [
        "other",
        "last",
    ]
    assert await find_columns_containing(server, secret) == set()


async def test_unsent_score_of_an_erased_thread_never_reaches_langfuse(server, langfuse, secret):
    project = langfuse.projects["mirrored"]
    project.fail_requests(503, times=10**6, path="ingestion")
    async with server.create_client("mirrored") as api:
        await send_rated_turn(api, secret)
        await wait_until(
            lambda: api.get_json("/scores/status"), lambda status: "503" in str(status)
        )

        await run_erasure(api, "t")
        project.clear_failures()

        chat = await ScriptedThread.create("later")
        await chat.add_rating(await chat.add_turn("run"), 5, comment="Innocent")
        await chat.send_envelopes(api)
        await api.request_json("POST", "/scores/retry")
        await wait_until(
            lambda: api.get_json("/scores"), lambda _: "Innocent" in str(project.scores)
        )
    assert secret not in str(project.scores)
    assert await find_columns_containing(server, secret) == set()


async def test_trained_judge_is_reported_and_a_running_training_fails(
    server, api, stub, release_event, secret
):
    records = [
        {"id": f"e{index}", "input": {"said": f"Reply {index}"}, "verdict": {"stars": 5}}
        | {"metadata": {"workspace_id": "w", "thread_id": f"t{index}"}}
        for index in range(20)
    ]

    async def respond_as_trainable_model(call):
        if "new_instruction" not in call.schema["properties"]:
            return {"stars": 5 if "Learned" in call.system else 1, "flaw": None, "comment": None}
        if "Slowly" in json.dumps(call.body):
            await release_event.wait_async()
            return {"new_instruction": f"Learned {secret}"}
        return {"new_instruction": "Learned"}

    stub.script = respond_as_trainable_model
    await api.register_feedback_types(Rating)
    await import_file(api, "\n".join(map(json.dumps, records)), feedback_type="rating")
    await api.request_json("PUT", "/judges/quick", JUDGE | {"input": None})
    await api.request_json("PUT", "/judges/slow", JUDGE | {"input": None, "instructions": "Slowly"})
    request_body = {"dataset": "d", "max_calls": 90}
    running_job = await api.request_json("POST", "/judges/slow/trainings", request_body)
    trained = (await api.run_job("/judges/quick/trainings", request_body))["result"]["version"]
    await wait_until(
        lambda: api.get_json("/judges"),
        lambda _: any(
            "Slowly" in str(call.body) and "new_instruction" in call.schema["properties"]
            for call in stub.calls
        ),
    )
    threads = {compute_split(record): record["metadata"]["thread_id"] for record in records}

    assert (await run_erasure(api, threads["test"]))["trained_judges"] == []
    assert (await run_erasure(api, threads["train"]))["trained_judges"] == [f"quick@{trained}"]
    release_event.set()

    assert (await api.wait_for_job(running_job))["error"]["code"] == "examples_erased"
    assert await find_columns_containing(server, secret) == set()
