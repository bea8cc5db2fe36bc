"""Publishing an experiment to Langfuse."""

import json

import pytest

from tests.experiments.helpers import run_experiment, set_up_tenant
from tests.experiments.scripted_app import raise_error
from tests.harness.api import assert_problem
from tests.harness.datasets import import_prompts


async def test_publication_reaches_only_its_tenants_project(server, langfuse, scripted_app):
    project, other_project = langfuse.projects["acme"], langfuse.projects["globex"]
    scripted_app.scripts["new"] = lambda prompt: raise_error("a secret") if prompt == "0" else 4
    other_request_count = len(other_project.requests)
    project.fail_requests(429, times=1, path="ingestion", retry_after=0)
    async with server.create_client("acme") as api:
        await import_prompts(await set_up_tenant(api), 60)
        experiment = await run_experiment(api)
        job = await api.run_job(f"/experiments/{experiment['id']}/publications")
    assert job["result"] == {"run_name": f"try - {experiment['id']}", "items": 60}
    assert len(scripted_app.prompts) == 60
    task_spans = {
        span["id"]: span for span in project.spans if span["name"] == "experiment-item-task"
    }
    assert len({span["traceId"] for span in task_spans.values()}) == 60
    assert len({span["attributes"]["langfuse.experiment.id"] for span in task_spans.values()}) == 1
    assert [(score["name"], score["value"]) for score in project.scores] == [
        ("quality.rating", 4)
    ] * 59
    for score in project.scores:
        task_span = task_spans[score["observationId"]]
        assert task_span["traceId"] == score["traceId"]
        assert json.loads(task_span["attributes"]["langfuse.observation.output"])["message"] == "4"
    assert len(other_project.requests) == other_request_count
    assert "a secret" not in server.log


@pytest.mark.parametrize(
    ("path", "expected_detail"), [("otel", "the traces"), ("ingestion", "answered 401")]
)
async def test_publication_fails_if_langfuse_rejects_it(
    server, langfuse, scripted_app, path, expected_detail
):
    langfuse.projects["globex"].clear_failures()
    langfuse.projects["globex"].fail_requests(401, times=100, path=path)
    async with server.create_client("globex") as api:
        await import_prompts(await set_up_tenant(api), 1)
        publications_path = f"/experiments/{(await run_experiment(api))['id']}/publications"
        job = await api.wait_for_job(await api.request_json("POST", publications_path))
    assert expected_detail in job["error"]["detail"]


async def test_publication_requires_a_langfuse_project(api, scripted_app):
    await import_prompts(api, 1)
    response = await api.post(f"/experiments/{(await run_experiment(api))['id']}/publications")
    assert_problem(response, 409, "langfuse_not_configured")
