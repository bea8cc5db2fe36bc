"""Invariants after crashes of an API, a worker and Postgres, and model and Langfuse outages."""

import asyncio
import json
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from tests.faults.scenario import (
    COST_PER_CALL_USD,
    EXAMPLE_COUNT,
    MAX_COST_USD,
    MAX_EVALUATIONS,
    MODEL_NAMES,
    RULE_BUDGETS,
    TENANT,
    FaultScenario,
)
from tests.harness.concurrency import wait_until
from tests.harness.measures import compute_expected_measures, select_expected_keys
from tests.harness.rules import wait_for_rule
from tests.stubs.langfuse import run_langfuse_stub
from tests.stubs.models import API_KEY, ModelStub


@pytest.fixture(scope="module")
def scenario(launch_server, disposable_postgres):
    """A `FaultScenario` that has run. Its servers are still running."""
    with ModelStub() as model_stub, run_langfuse_stub() as langfuse:
        project = langfuse.add_project(TENANT)
        config = [model_stub.build_config(name, max_output_tokens=100) for name in MODEL_NAMES]
        options = {
            "database_url": disposable_postgres.create_database(),
            "config": "\n".join([*config, langfuse.config]),
            "env": model_stub.env | langfuse.env,
            "with_worker": False,
        }
        with launch_server(**options) as first_server, launch_server(**options) as second_server:
            servers = [first_server, second_server]
            scenario = FaultScenario(servers, disposable_postgres, model_stub, project)
            asyncio.run(scenario.run(), loop_factory=asyncio.new_event_loop)
            first_server.wait_until_ready()
            yield scenario


@pytest.fixture
def server(scenario):
    """The server whose API process was killed and restarted."""
    return scenario.servers[0]


@pytest.fixture
async def api(server):
    """A client of the scenario's tenant, once no rule has queued turns."""
    async with server.create_client(TENANT) as api:
        for rule in RULE_BUDGETS:
            await wait_for_rule(api, rule)
        yield api


async def test_no_acknowledged_envelope_is_lost(scenario, api):
    stored_log = await api.list_items("/workspaces/w/events", limit=1000)
    assert stored_log[: len(scenario.acknowledged_envelopes)] == scenario.acknowledged_envelopes
    assert stored_log == scenario.log


async def test_every_experiment_completes_all_items(scenario, api):
    for submitted_job in scenario.experiment_jobs:
        job = await api.wait_for_job(submitted_job)
        assert job["status"] == "succeeded", job
        result = job["result"]
        assert result["counts"]["completed"] == result["scores"][0]["n"] == EXAMPLE_COUNT


async def test_every_turn_has_exactly_one_verdict_per_judge(scenario, api):
    verdicts = await api.list_items("/workspaces/w/verdicts", limit=1000)
    verdict_counts = Counter((verdict["evaluator"], verdict["run_id"]) for verdict in verdicts)
    assert set(verdict_counts.values()) == {1}
    judged_run_ids = {run_id for evaluator, run_id in verdict_counts if evaluator == "unlimited"}
    assert judged_run_ids == {webhook["run_id"] for webhook in scenario.webhooks}


async def test_no_budget_is_exceeded(scenario, api):
    count_limited_outcomes = await wait_for_rule(api, "count-limited")
    cost_limited_outcomes = await wait_for_rule(api, "cost-limited")
    assert count_limited_outcomes["over_budget"] and cost_limited_outcomes["over_budget"]
    assert 0 < count_limited_outcomes["judged"] <= MAX_EVALUATIONS
    assert 0 < scenario.billed_call_counts["count-limited"] <= MAX_EVALUATIONS
    assert 0 < scenario.billed_call_counts["cost-limited"] * COST_PER_CALL_USD <= MAX_COST_USD


async def test_langfuse_stores_each_score_exactly_once(scenario, api):
    verdicts = await api.list_items("/workspaces/w/verdicts", limit=1000)

    async def get_mirror_state():
        scores = await api.list_items("/scores", limit=1000)
        attached_scores = [score for score in scores if score["langfuse"] != "unattached"]
        return {
            "rule_score_count": sum(score["evaluator"] in RULE_BUDGETS for score in scores),
            "local_ids": sorted(score["id"] for score in attached_scores),
            "remote_ids": sorted(score["id"] for score in scenario.langfuse_project.scores),
        }

    await wait_until(
        get_mirror_state,
        lambda state: (
            state["rule_score_count"] == len(verdicts) and state["local_ids"] == state["remote_ids"]
        ),
    )


async def test_measures_of_both_api_processes_equal_those_of_evalr(scenario):
    now = datetime.now(UTC)
    expected = await compute_expected_measures(
        scenario.workspace, window=timedelta(hours=1), threshold=0.2, now=now
    )
    for server in scenario.servers:
        async with server.create_client(TENANT) as api:
            measures = await api.get_json("/measures", now=now, wait=60)
            assert select_expected_keys(measures, expected) == expected


async def test_status_lists_the_killed_worker_but_not_the_terminated_one(scenario, api):
    assert await asyncio.to_thread(scenario.workers[1].wait, 60) == 0
    await wait_until(
        lambda: api.get_json("/status"),
        lambda status: (
            sorted(worker["alive"] for worker in status["workers"]) == [False, True]
            and not any(follower["envelopes"] for follower in status["followers"])
        ),
    )


def test_logs_are_json_without_errors_secrets_or_message_content(scenario):
    contents = [envelope["event"].get("content", "") for envelope in scenario.log]
    secrets = [API_KEY, scenario.langfuse_project.secret_key, "evalr_"]
    secrets += [content for content in contents if len(content) > 20]
    for server in scenario.servers:
        json_lines = [line for line in server.log.splitlines() if line.startswith("{")]
        assert {json.loads(line)["level"] for line in json_lines} == {"info", "warning"}
        assert "Traceback" not in server.log
        json_log = "\n".join(json_lines)
        for secret in secrets:
            assert secret not in json_log
