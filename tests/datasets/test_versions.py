"""Dataset versions: their immutability, splits, successors and isolation."""

import json
from collections import defaultdict

from app.datasets.publication import publish_successor
from app.service import open_service
from app.settings import Settings
from tests.harness.api import assert_problem
from tests.harness.chats import ScriptedThread
from tests.harness.concurrency import wait_until
from tests.harness.datasets import (
    build_dataset,
    export_dataset,
    import_file,
    list_examples,
    send_simulated_workspace,
)
from tests.harness.simulation import Rating, read_wire_log, simulate_workspace


async def count_stored_examples(server, api):
    """Return how many rows the client's tenant has in `examples`."""
    return len(await server.fetch_rows("SELECT FROM examples WHERE tenant = $1", api.tenant))


async def test_version_is_immutable_and_shares_stored_examples_with_the_next(api, server):
    thread = await ScriptedThread.create()
    await thread.add_rating(await thread.add_turn("r1"), 1)
    await thread.send_envelopes(api)
    first = await build_dataset(api)
    first_export = await export_dataset(api)
    await thread.add_turn("r2")
    await thread.send_envelopes(api)
    assert await build_dataset(api) == first

    await thread.add_rating(await thread.add_turn("r3"), 3)
    await thread.send_envelopes(api)
    second = await build_dataset(api)

    versions = [item["version"] for item in await api.list_items("/datasets/d/versions", limit=1)]
    assert versions == [second["version"], first["version"]]
    assert await export_dataset(api, version=first["version"]) == first_export
    assert await export_dataset(api, f"d@{first['version']}") == first_export
    assert await count_stored_examples(server, api) == 2

    await api.request_json("DELETE", f"/datasets/d/versions/{second['version']}")
    assert (await export_dataset(api), await count_stored_examples(server, api)) == (
        first_export,
        1,
    )
    await api.request_json("DELETE", "/datasets/d")
    assert (await api.list_items("/datasets"), await count_stored_examples(server, api)) == ([], 0)


async def test_latest_version_is_the_one_built_last(api):
    await send_simulated_workspace(api)
    first = await build_dataset(api)
    await build_dataset(api, targets=["turn"])

    recipe = (await api.get_json(f"/datasets/d/versions/{first['version']}"))["recipe"]
    await api.run_job("/datasets", recipe)

    assert (await api.get_json("/datasets/d"))["version"] == first["version"]


async def test_version_retains_its_deleted_feedback_type_and_input(api):
    await send_simulated_workspace(api)
    await api.request_json("PUT", "/inputs/custom", {"fields": {"answer": "reply"}})
    await build_dataset(api, input="custom")
    before = await api.get_json("/datasets/d"), await export_dataset(api, format="csv")

    await api.request_json("DELETE", "/inputs/custom")
    await api.request_json("DELETE", "/feedback-types/rating")

    assert (await api.get_json("/datasets/d"), await export_dataset(api, format="csv")) == before


async def test_thread_has_one_split_that_is_stable_as_the_dataset_grows(api):
    log = await read_wire_log(await simulate_workspace(1500, seed=3))
    await api.register_feedback_types(Rating)
    await api.send_envelopes(log[:700])
    await build_dataset(api, keep_superseded=True)
    initial_splits = {example["id"]: example["split"] for example in await list_examples(api)}
    await api.send_envelopes(log)
    result = await build_dataset(api, keep_superseded=True)
    await build_dataset(api, name="turns", feedback_type=None)

    rated_examples = await list_examples(api, limit=7)
    splits_by_thread = defaultdict(set)
    for example in rated_examples + await list_examples(api, "turns"):
        metadata = example["metadata"]
        splits_by_thread[metadata["thread_id"] or metadata["artifact_id"]].add(example["split"])
    assert all(len(splits) == 1 for splits in splits_by_thread.values())
    assert (
        initial_splits.items()
        < {example["id"]: example["split"] for example in rated_examples}.items()
    )
    for split in ("train", "validate", "test"):
        expected = [example for example in rated_examples if example["split"] == split]
        assert await list_examples(api, split=split) == expected != []
        assert len((await export_dataset(api, split=split)).splitlines()) == result["splits"][split]


async def test_version_that_loses_examples_is_replaced_by_a_successor(api, server):
    await send_simulated_workspace(api)
    original = (await build_dataset(api))["version"]
    examples = await list_examples(api)
    thread_ids = list(
        dict.fromkeys(filter(None, (example["metadata"]["thread_id"] for example in examples)))
    )
    [[key]] = await server.fetch_rows(
        "SELECT key FROM dataset_versions WHERE tenant = $1", api.tenant
    )

    async def erase_thread(thread_id):
        query = "DELETE FROM examples WHERE tenant = $1 AND thread_id = $2"
        await server.fetch_rows(query, api.tenant, thread_id)
        async with open_service(Settings(), server.database_url) as service:
            return await publish_successor(service, key)

    assert await erase_thread("another") is None
    first = await erase_thread(thread_ids[0])
    remainder_filter = f"thread == null || !(thread.id in {json.dumps(thread_ids[:2])})"
    rebuilt = (await build_dataset(api, filter=remainder_filter))["version"]
    second = await erase_thread(thread_ids[1])

    assert (first.version, second.version, second.successor) == (original, first.successor, rebuilt)
    assert await list_examples(api) == [
        example for example in examples if example["metadata"]["thread_id"] not in thread_ids[:2]
    ]
    for erased_version in (original, first.successor):
        assert f"d@{rebuilt}" in assert_problem(
            await api.get(f"/datasets/d@{erased_version}"), 410, "erased"
        )


async def test_datasets_are_isolated_between_tenants(api, other_api):
    await send_simulated_workspace(api)
    version = (await build_dataset(api))["version"]
    [first, *_] = await list_examples(api)
    assert await api.get_json(f"/datasets/d/examples/{first['id']}") == first

    assert await other_api.list_items("/datasets") == []
    for path in ("", "/versions", f"/versions/{version}", "/export", f"/examples/{first['id']}"):
        assert_problem(await other_api.get(f"/datasets/d{path}"), 404)
    assert_problem(await other_api.delete("/datasets/d"), 404)
    assert "has no version `x`" in assert_problem(await api.get("/datasets/d?version=x"), 404)


async def test_unpublished_version_is_hidden_and_deleted_when_its_job_is_cancelled(launch_server):
    with launch_server(with_worker=False) as server:
        async with server.create_client() as api:
            path = "/datasets/{}/import?feedback_type="
            completed_job = (
                await api.post(path.format("completed"), content="id,text\n1,a")
            ).json()
            cancelled_job = (
                await api.post(path.format("cancelled"), content="id,text\n2,b")
            ).json()
            assert await api.list_items("/datasets") == []
            await api.request_json("POST", f"/jobs/{cancelled_job['id']}/cancel")

            server.start_worker()

            assert (await api.wait_for_job(completed_job))["result"]["examples"] == 1
            await wait_until(lambda: count_stored_examples(server, api), lambda count: count == 1)
            assert [dataset["name"] for dataset in await api.list_items("/datasets")] == [
                "completed"
            ]


async def test_rebuilding_equal_examples_updates_the_recipe_and_input(api):
    await send_simulated_workspace(api, 200)
    await api.request_json("PUT", "/inputs/custom", {"fields": {"answer": "reply"}})
    first = await build_dataset(api, input="custom", filter="true")
    await api.request_json("PUT", "/inputs/custom", {"fields": {"answer": "reply + ''"}})

    assert await build_dataset(api, input="custom") == first
    await import_file(api, await export_dataset(api), feedback_type="rating")

    latest = await api.get_json("/datasets/d")
    assert (latest["version"], latest["recipe"]["filter"]) == (first["version"], None)
    assert latest["input"]["fields"] == {"answer": "reply + ''"}


async def test_dataset_list_pages_through_the_latest_version_of_each_name(api):
    latest_versions = {}
    for index, name in enumerate(["b", "a", "c", "b"]):
        result = await import_file(api, f"id,text\n1,{index}", name, feedback_type="")
        latest_versions[name] = result["version"]

    datasets = await api.list_items("/datasets", limit=1)

    assert [(item["name"], item["version"]) for item in datasets] == sorted(latest_versions.items())
