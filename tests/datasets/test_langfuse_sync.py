"""Syncing a dataset version to its tenant's Langfuse."""

from math import inf

import pytest

from tests.harness.api import assert_problem
from tests.harness.datasets import (
    Grade,
    build_dataset,
    import_file,
    list_examples,
    send_simulated_workspace,
)


@pytest.fixture
async def api_and_project(server, langfuse):
    """A client of a tenant that has Langfuse configured, and that tenant's project."""
    async with server.create_client("sync-source") as api:
        await api.register_feedback_types(Grade)
        yield api, langfuse.projects["sync-source"]
    langfuse.projects["sync-source"].clear_failures()


def format_csv(*texts):
    """Return a CSV file with one row for client text, which is also the row's id."""
    return "id,text,score,is_usable\n" + "".join(f"{text},{text},1,yes\n" for text in texts)


def list_item_texts(project, name):
    """Return the sorted input texts of the Langfuse dataset `name`."""
    return sorted(item["input"]["text"] for item in project.list_items(name))


async def test_sync_writes_each_example_with_its_verdict_and_trace(api_and_project):
    api, project = api_and_project
    await send_simulated_workspace(api, 400)
    build_result = await build_dataset(api)

    job = await api.run_job("/datasets/d/langfuse-syncs")

    assert (job["result"]["version"], job["progress"]["done"]) == (
        build_result["version"],
        build_result["examples"],
    )
    assert {
        item["metadata"]["evalr"]["example_id"]: (
            item["input"],
            item["expectedOutput"]["verdict"],
            item.get("sourceTraceId"),
        )
        for item in project.list_items("d")
    } == {
        example["id"]: (example["input"], example["verdict"], example["trace_id"])
        for example in await list_examples(api)
    }
    await api.run_job("/datasets/d/langfuse-syncs", {"split": "train"})
    assert len(project.list_items("d-train")) == build_result["splits"]["train"]


async def test_second_sync_writes_only_changed_items(api_and_project):
    api, project = api_and_project
    await import_file(api, format_csv("unchanged", "removed"), "changing")
    await api.run_job("/datasets/changing/langfuse-syncs")
    await import_file(api, format_csv("unchanged", "added"), "changing")
    project.requests.clear()

    await api.run_job("/datasets/changing/langfuse-syncs")

    assert list_item_texts(project, "changing") == ["added", "unchanged"]
    assert not any(b"unchanged" in request.body for request in project.requests)


async def test_sync_writes_only_to_its_own_tenants_project(
    api_and_project, server, langfuse, other_api
):
    api, project = api_and_project
    other_project = langfuse.projects["sync-other"]
    async with server.create_client("sync-other") as other_client:
        for client, text in (
            (api, "of-source"),
            (other_client, "of-other"),
            (other_api, "of-unconfigured"),
        ):
            await client.register_feedback_types(Grade)
            await import_file(client, format_csv(text), "same")
        jobs = [
            (client, await client.request_json("POST", "/datasets/same/langfuse-syncs"))
            for client in (api, other_client)
        ]
        for client, job in jobs:
            await client.wait_for_job(job)

    assert_problem(
        await other_api.post("/datasets/same/langfuse-syncs"), 409, "langfuse_not_configured"
    )
    assert (list_item_texts(project, "same"), list_item_texts(other_project, "same")) == (
        ["of-source"],
        ["of-other"],
    )
    assert not any(b"of-other" in request.body for request in project.requests)
    assert not any(b"of-source" in request.body for request in other_project.requests)


async def test_sync_fails_on_401_and_retries_on_429(api_and_project):
    api, project = api_and_project
    await import_file(api, format_csv("a", "b"), "failing")
    project.fail_requests(401, times=inf)
    job = await api.wait_for_job(await api.request_json("POST", "/datasets/failing/langfuse-syncs"))
    assert job["error"]["code"] == "langfuse_failed"
    assert "Check the tenant's keys" in job["error"]["detail"]

    project.clear_failures()
    project.fail_requests(429, times=3, path="dataset-items", retry_after=1)
    await api.run_job("/datasets/failing/langfuse-syncs")

    assert list_item_texts(project, "failing") == ["a", "b"]
