"""Write-back of the service's verdicts to the application's log, as feedback."""

from contextlib import AsyncExitStack

from artifactr.core import EvaluatorActor, Feedback, FeedbackGiven, Visibility
from artifactr.workspace import InMemoryStorage
from pydantic import Field, field_validator
from starlette.responses import Response

from app.demo.application import Usefulness
from tests.connector.service_state import wait_for_replication
from tests.harness.concurrency import wait_until
from tests.harness.verdicts import build_thread_verdict, record_verdicts, simulate_restore


class RaisingFeedback(Feedback, name="connector_raising", targets={"thread"}):
    rating: int

    @field_validator("rating")
    @classmethod
    def raise_key_error(cls, rating):
        raise KeyError(rating)


class AliasedFeedback(Feedback, name="connector_aliased", targets={"thread"}):
    on_topic: bool = Field(alias="onTopic")


def build_verdict(rating=4, thread_id="t", **fields):
    """Return a `Usefulness` verdict on a thread, with `fields` overriding the defaults."""
    defaults = {"feedback_type": Usefulness.feedback_type, "value": {"rating": rating}}
    return build_thread_verdict(thread_id, **defaults) | fields


async def list_feedback(application):
    """Return the `feedback_given` envelopes in the application's log."""
    workspace = await application.open()
    log = await workspace.read()
    return [envelope for envelope in log if isinstance(envelope.event, FeedbackGiven)]


async def list_feedback_versions(application):
    """Return the evaluator version of each feedback in the application's log."""
    return [envelope.actor.version for envelope in await list_feedback(application)]


async def wait_for_write_back(api):
    """Return the tenant's verdicts once each has a final `write_back` status."""

    def is_complete(verdicts):
        return all(verdict["write_back"] in ("written", "rejected", "off") for verdict in verdicts)

    return await wait_until(lambda: api.list_items("/verdicts"), is_complete)


async def deliver_turn(application):
    """Run one turn in the thread `t`, and wait until the service has it."""
    await application.run_turn("Hello")
    await application.flush()


async def test_verdict_is_committed_as_feedback_and_marked_written(server, api, start_application):
    application = await start_application()
    await deliver_turn(application)
    await record_verdicts(
        server, api, build_verdict(5), build_verdict(1, version="v2", write_back=False)
    )
    written, disabled = await wait_for_write_back(api)
    [feedback] = await list_feedback(application)
    assert feedback.actor == EvaluatorActor(name="judge", version="v1")
    assert feedback.event.value == {"rating": 5, "reason": None}
    assert (written["write_back"], written["envelope_seq"]) == ("written", feedback.seq)
    assert disabled["write_back"] == "off"


async def test_check_in_precedes_a_workspaces_first_delivery(start_application, proxy):
    await deliver_turn(await start_application(url=proxy.url, poll_interval=600))
    first_path, first_body = next((path, body) for path, body in proxy.calls if b'"w"' in body)
    assert first_path == "/check-ins"
    assert b'"write_back":true' in first_body


async def test_aliased_field_is_registered_and_written_by_field_name(
    server, api, start_application
):
    application = await start_application()
    await deliver_turn(application)
    schema = (await api.get_json("/feedback-types/connector_aliased"))["schema"]
    verdict = build_verdict(feedback_type="connector_aliased", value={"on_topic": True})
    await record_verdicts(server, api, verdict)
    await wait_for_write_back(api)
    [feedback] = await list_feedback(application)
    assert list(schema["properties"]) == list(feedback.event.value) == ["on_topic"]


async def test_rule_verdict_on_a_turn_is_written_back(api, start_application):
    application = await start_application()
    await deliver_turn(application)
    judge = {
        "kind": "expression",
        "feedback_type": "usefulness",
        "input": "transcript",
        "fields": {"rating": "size(turns)"},
    }
    await api.request_json("PUT", "/judges/length", judge)
    await api.request_json("PUT", "/rules/every-turn", {"judges": ["length"]})
    run_id = await application.run_turn("Plan 2 days in Rome")
    [feedback] = await wait_until(lambda: list_feedback(application))
    [verdict] = await wait_for_write_back(api)
    assert (feedback.event.target.run_id, feedback.event.value["rating"]) == (run_id, 4)
    assert (feedback.actor.version, feedback.seq) == (verdict["version"], verdict["envelope_seq"])


async def test_rejected_verdicts_are_reported_and_do_not_block_later_ones(
    server, api, start_application
):
    hidden_thread_ids = set()

    async def get_visibility(tenant, workspace_id, actor):
        return Visibility(threads=hidden_thread_ids if actor.kind == "system" else ())

    application = await start_application(hooks={"hidden": get_visibility})
    await application.run_turn("Hello", "later-hidden")
    await deliver_turn(application)
    hidden_thread_ids.add("later-hidden")
    await record_verdicts(
        server,
        api,
        build_verdict(version="a", feedback_type="unregistered_type"),
        build_verdict(9, version="b"),
        build_verdict(thread_id="later-hidden"),
        build_verdict(version="d", feedback_type="connector_raising"),
        build_verdict(version="c"),
    )
    verdicts = await wait_for_write_back(api)
    unknown_type, invalid_value, hidden_target, validator_error, valid = verdicts
    assert "unregistered_type" in unknown_type["rejection"]
    assert "rating: Input should be less than or equal to 5" in invalid_value["rejection"]
    assert hidden_target["rejection"].startswith("not_found")
    assert "KeyError" in validator_error["rejection"]
    [feedback] = await list_feedback(application)
    assert feedback.seq == valid["envelope_seq"]


async def test_verdict_is_rejected_when_authorize_denies_the_claim(server, api, start_application):
    async def is_authorized(tenant, workspace_id, actor, access):
        return actor.display_name != "evalr-connector" or access.action != "artifactr:claim_thread"

    await deliver_turn(await start_application(hooks={"authorize": is_authorized}))
    await record_verdicts(server, api, build_verdict())
    [verdict] = await wait_for_write_back(api)
    assert "artifactr:claim_thread is refused" in verdict["rejection"]


async def test_concurrent_connectors_write_each_verdict_once_and_in_order(
    server, api, start_application, open_sql_storage
):
    applications = [await start_application(await open_sql_storage()) for _ in range(4)]
    await deliver_turn(applications[0])
    for application in applications:
        await application.flush()
    for seq in range(4):
        batch = [build_verdict(seq + 1, seq=seq, version=f"v{index}") for index in range(5)]
        await record_verdicts(server, api, *batch)
    expected = [
        (verdict["envelope_seq"], verdict["version"], verdict["value"]["rating"])
        for verdict in await wait_for_write_back(api)
    ]
    actual = [
        (envelope.seq, envelope.actor.version, envelope.event.value["rating"])
        for envelope in await list_feedback(applications[0])
    ]
    assert actual == expected


async def test_restart_before_feedback_is_delivered_does_not_duplicate_it(
    server, api, start_application, proxy
):
    def fail_feedback_delivery(path, body):
        return Response(None, 503) if b"feedback_given" in body else None

    storage = InMemoryStorage()
    async with AsyncExitStack() as lifespan:
        application = await start_application(storage, url=proxy.url, scope=lifespan)
        await deliver_turn(application)
        proxy.interceptor = fail_feedback_delivery
        await record_verdicts(server, api, build_verdict())
        await wait_until(lambda: list_feedback(application))
    proxy.calls.clear()

    application = await start_application(storage, url=proxy.url)
    await record_verdicts(server, api, build_verdict(version="v2"))
    await wait_until(lambda: list_feedback(application), lambda feedback: len(feedback) > 1)
    proxy.interceptor = lambda *_: None
    await wait_for_write_back(api)
    assert await list_feedback_versions(application) == ["v1", "v2"]


async def test_verdict_recorded_again_after_a_restore_is_not_duplicated(
    server, api, start_application
):
    application = await start_application()
    await deliver_turn(application)
    await record_verdicts(server, api, build_verdict())
    [original] = await wait_for_write_back(api)
    await simulate_restore(server, api, head_seq=3)
    await record_verdicts(server, api, build_verdict(), build_verdict(version="v2"))
    repeated, _ = await wait_for_write_back(api)
    await wait_for_replication(api, await application.open())
    assert (repeated["id"], repeated["envelope_seq"]) == (original["id"], original["envelope_seq"])
    assert await list_feedback_versions(application) == ["v1", "v2"]


async def test_connector_writes_verdicts_recorded_before_it_started(server, api, start_application):
    storage = InMemoryStorage()
    await deliver_turn(await start_application(storage, write_back=False))
    await record_verdicts(server, api, build_verdict())
    [verdict] = await api.list_items("/verdicts")
    assert verdict["write_back"] == "no_connector"
    application = await start_application(storage, poll_interval=0.01)
    await wait_for_write_back(api)
    assert len(await list_feedback(application)) == 1
