"""Delivery of scores to Langfuse and to a collector, through errors, outages and crashes."""

from math import inf

import pytest
from artifactr.core import EvaluatorActor, UserActor

from tests.harness.concurrency import wait_until
from tests.harness.configuration import SHORT_LEASE_ENV
from tests.harness.simulation import Rating, read_wire_log, simulate_workspace
from tests.scores.helpers import (
    TURN,
    Chat,
    compute_mirror_scores,
    get_langfuse_scores,
    index_by_id,
    list_scores,
    wait_for_status,
    wait_until_delivered,
)
from tests.stubs.collector import run_collector
from tests.stubs.langfuse import run_langfuse_stub


async def wait_for_mirror_error(api, text, mirror="langfuse"):
    """Return the status of `mirror` once its `last_error` contains `text`."""
    status = await wait_for_status(api, lambda status: text in (status[mirror]["last_error"] or ""))
    return status[mirror]


async def test_scores_are_delivered_after_a_401_a_503_and_a_lost_response(mirrored_api, project):
    workspace = await simulate_workspace(400, seed=1)
    expected = await compute_mirror_scores(workspace, mirrored_api.tenant)
    project.fail_requests(401, times=inf)
    await mirrored_api.register_feedback_types(Rating)
    await mirrored_api.send_envelopes(await read_wire_log(workspace))

    failing_status = await wait_for_mirror_error(mirrored_api, "401. Check the tenant's keys")
    assert (
        failing_status["pending"]
        == len(expected)
        == len(await list_scores(mirrored_api, langfuse="pending"))
    )
    assert failing_status["lag"] > 0
    assert failing_status["last_success_at"] is None
    project.clear_failures()
    project.fail_requests(503, path="ingestion", times=inf, applied=True)
    await wait_for_mirror_error(mirrored_api, "503")
    project.clear_failures()

    final_status = await wait_until_delivered(mirrored_api)
    assert len(await list_scores(mirrored_api, langfuse="delivered")) == len(expected)
    assert (final_status["lag"], final_status["refused"], final_status["retry_at"]) == (0, 0, None)
    assert index_by_id(get_langfuse_scores(project)) == index_by_id(expected)


async def test_no_worker_retries_before_retry_after(mirrored_api, project):
    project.fail_requests(429, path="ingestion", retry_after=2)
    await mirrored_api.register_feedback_types(Rating)
    await (await Chat.start(mirrored_api)).give_rating()
    await wait_until_delivered(mirrored_api)
    rate_limited_request, accepted_request = [
        request for request in project.requests if request.path == "/ingestion"
    ]
    assert accepted_request.received_at - rate_limited_request.received_at >= 2
    assert len(project.scores) == 1


async def test_refused_score_blocks_no_other_and_can_be_retried(mirrored_api, project):
    project.get_rejection_status = lambda score: {"rating.flaw": 400, "rating.comment": 500}.get(
        score["name"]
    )
    await mirrored_api.register_feedback_types(Rating)
    await (await Chat.start(mirrored_api)).give_rating(stars=2, flaw="long", comment="Too long")
    status = await wait_for_mirror_error(mirrored_api, "Langfuse answered")
    assert (status["pending"], status["refused"]) == (1, 1)
    assert [score["value"] for score in project.scores] == [2]
    [refused_score] = await list_scores(mirrored_api, langfuse="refused")
    assert refused_score["langfuse_error"] == "Langfuse answered 400: Invalid request data"

    project.clear_failures()
    await wait_until_delivered(mirrored_api)
    assert [score["value"] for score in project.scores] == [2, "Too long"]
    await mirrored_api.request_json("POST", "/scores/retry")
    assert (await wait_until_delivered(mirrored_api))["refused"] == 0
    assert [score["value"] for score in project.scores] == [2, "Too long", "long"]


async def test_configs_are_created_once_and_an_invalid_one_blocks_nothing(mirrored_api, project):
    async def list_config_names():
        return sorted(config["name"] for config in project.configs)

    long_name = "a_field_whose_name_is_too_long_for_langfuse"
    fields = {
        long_name: {"type": "boolean"},
        "one": {"type": "integer", "minimum": 1, "maximum": 1},
    }
    odd_type = {
        "targets": ["thread"],
        "schema": {"properties": fields | {"ok": {"type": "boolean"}}},
    }
    await mirrored_api.register_feedback_types(Rating)
    await wait_until(list_config_names, lambda names: "rating.comment" in names)
    await mirrored_api.request_json("PUT", "/feedback-types/odd", odd_type)
    await wait_for_mirror_error(mirrored_api, f"odd.{long_name}, odd.one", "langfuse_configs")

    assert await list_config_names() == [
        *("odd.ok", "rating.comment", "rating.flaw", "rating.stars"),
        *("task_completion.completed", "task_completion.quality", "task_completion.reason"),
    ]
    [stars_config] = [config for config in project.configs if config["name"] == "rating.stars"]
    assert (stars_config["dataType"], stars_config["minValue"], stars_config["maxValue"]) == (
        "NUMERIC",
        1,
        5,
    )
    project.fail_requests(503, path="score-configs", times=inf)
    await (await Chat.start(mirrored_api)).give_rating(
        event_overrides={"feedback_type": "odd", "value": {long_name: True}}
    )
    await wait_until_delivered(mirrored_api)
    assert [score["name"] for score in project.scores] == [f"odd.{long_name}"]


async def test_outage_of_one_tenant_delays_no_other_and_resending_adds_no_duplicates(
    server, mirrored_api, project, unused_projects
):
    failing_project = next(unused_projects)
    failing_project.fail_requests(429, times=inf, retry_after=3000)
    async with server.create_client(failing_project.tenant) as failing_api:
        for api, stars in ((failing_api, 1), (mirrored_api, 5)):
            await api.register_feedback_types(Rating)
            await (await Chat.start(api)).give_rating(stars=stars)
        await wait_for_mirror_error(failing_api, "429")
    await wait_until_delivered(mirrored_api)
    assert (await mirrored_api.run_job("/scores/resend"))["result"] == {"queued": 1}
    await wait_until_delivered(mirrored_api)
    assert len([request for request in project.requests if request.path == "/ingestion"]) == 2
    assert [score["value"] for score in project.scores] == [5]
    assert failing_project.scores == []


@pytest.mark.slow
async def test_project_configured_later_receives_every_score_despite_a_crash(
    server, api, launch_server
):
    workspace = await simulate_workspace(400, seed=2)
    expected = await compute_mirror_scores(workspace, api.tenant)
    await api.register_feedback_types(Rating)
    await api.send_envelopes(await read_wire_log(workspace))
    initial_status = (await wait_for_status(api))["langfuse"]
    assert (initial_status["configured"], initial_status["pending"], initial_status["lag"]) == (
        False,
        len(expected),
        None,
    )

    with run_langfuse_stub() as langfuse:
        project = langfuse.add_project(api.tenant)
        options = {
            "config": langfuse.config,
            "env": langfuse.env | SHORT_LEASE_ENV,
            "with_worker": False,
        }
        with launch_server(database_url=server.database_url, **options) as configured_server:
            with langfuse.lock:  # The worker is killed while its request is in flight.
                worker = configured_server.start_worker()
                lease_query = "SELECT FROM score_mirrors WHERE tenant = $1 AND mirror = 'langfuse'"
                await wait_until(lambda: server.fetch_rows(lease_query, api.tenant), len)
                worker.kill()
            configured_server.start_worker()
            await wait_until_delivered(api)
    assert index_by_id(get_langfuse_scores(project)) == index_by_id(expected)


async def test_scores_are_emitted_as_evaluation_events_once_the_collector_accepts_them(
    launch_server,
):
    with (
        run_collector() as collector,
        launch_server(
            env={"OTEL_EXPORTER_OTLP_LOGS_ENDPOINT": f"{collector.url}/v1/logs"}
        ) as server,
    ):
        async with server.create_client() as api:
            collector.status = 308
            chat = await Chat.start(api)
            await chat.run_until_paused("a" * 32)
            await chat.give_rating(TURN, stars=1, comment="Wrong town")
            await chat.give_rating(TURN, stars=2, actor=UserActor(id="silent"))
            await chat.give_rating(stars=3, actor=EvaluatorActor(name="judge", version="v1"))
            await api.register_feedback_types(Rating)
            await wait_for_mirror_error(api, "collector", "opentelemetry")
            collector.status = 200
            await wait_until_delivered(api, "opentelemetry")
            score_ids = [score["id"] for score in await list_scores(api)]

    assert sorted(event["evalr.score.id"] for event in collector.events) == sorted(score_ids)
    assert {event["name"] for event in collector.events} == {"gen_ai.evaluation.result"}
    events_by_stars = {
        event.get("gen_ai.evaluation.score.value"): event for event in collector.events
    }
    assert events_by_stars[1]["gen_ai.evaluation.explanation"] == "comment: Wrong town"
    assert events_by_stars[1]["trace_id"] == "a" * 32
    assert "gen_ai.evaluation.explanation" not in events_by_stars[2]
    assert (events_by_stars[3]["evalr.evaluator.name"], events_by_stars[3]["session.id"]) == (
        "judge",
        "t",
    )
