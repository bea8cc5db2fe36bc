"""A verdict is scored from its row if it has a `direct_position`, and else from its envelope."""

import pytest
from artifactr.core import EvaluatorActor, GiveFeedback, ThreadTarget

from tests.harness.concurrency import wait_until
from tests.harness.simulation import read_wire_log
from tests.harness.verdicts import build_thread_verdict, record_verdicts


@pytest.fixture
def scenario(server, api, workspace):
    """The steps of a write-back, for the thread `t` of the workspace `w`."""

    class Scenario:
        async def send_check_in(self):
            check_in = {"workspaces": [{"id": "w", "head_seq": 1}], "write_back": True}
            await api.request_json("POST", "/check-ins", check_in)

        async def give_feedback(self, version="v1"):
            feedback = GiveFeedback(
                feedback_type="rating", target=ThreadTarget(thread_id="t"), value={"stars": 4}
            )
            await workspace.as_actor(EvaluatorActor(name="judge", version=version)).commit(feedback)
            await api.send_envelopes(await read_wire_log(workspace))

        async def reject_verdict(self, verdict_id):
            return await api.request_json(
                "POST", f"/verdicts/{verdict_id}/rejection", {"reason": "no type"}
            )

        async def wait_for_states(self, *expected):
            """Wait for each verdict's `write_back`, `envelope_seq` and `direct_position` flag."""

            async def read_states():
                rows = await server.fetch_rows(
                    "SELECT id FROM verdicts WHERE tenant = $1 AND direct_position IS NOT NULL",
                    api.tenant,
                )
                direct_ids = {str(row["id"]) for row in rows}
                verdicts = await api.list_items("/verdicts")
                return [
                    (verdict["write_back"], verdict["envelope_seq"], verdict["id"] in direct_ids)
                    for verdict in verdicts
                ]

            await wait_until(read_states, lambda states: states == list(expected))

    return Scenario()


async def test_with_a_connector_a_verdict_awaits_its_envelope(server, api, scenario):
    await scenario.send_check_in()
    await record_verdicts(
        server,
        api,
        build_thread_verdict("t"),
        build_thread_verdict("t", version="v2", write_back=False),
    )
    await scenario.wait_for_states(("awaiting", None, False), ("off", None, True))
    await scenario.give_feedback(version="the application's own")
    await scenario.give_feedback()
    await scenario.wait_for_states(("written", 3, False), ("off", None, True))


async def test_a_direct_position_is_retained_when_a_connector_checks_in_later(
    server, api, scenario
):
    await record_verdicts(server, api, build_thread_verdict("t"))
    await scenario.wait_for_states(("no_connector", None, True))
    await scenario.send_check_in()
    await scenario.wait_for_states(("awaiting", None, True))
    await scenario.give_feedback()
    await scenario.wait_for_states(("written", 2, True))


async def test_a_verdict_stops_awaiting_a_day_after_the_last_check_in(server, api, scenario):
    await scenario.send_check_in()
    await record_verdicts(server, api, build_thread_verdict("t"))
    await server.fetch_rows(
        "UPDATE workspaces SET writes_back_at = now() - interval '25h' WHERE tenant = $1",
        api.tenant,
    )
    await scenario.wait_for_states(("no_connector", None, True))


async def test_a_rejected_verdict_is_scored_directly_and_is_paired_last(server, api, scenario):
    await scenario.send_check_in()
    first, second = await record_verdicts(
        server, api, build_thread_verdict("t", 0), build_thread_verdict("t", 1)
    )
    assert (await scenario.reject_verdict(first))["rejection"] == "no type"
    await scenario.give_feedback()
    await scenario.wait_for_states(("rejected", None, True), ("written", 2, False))
    assert (await scenario.reject_verdict(second))["write_back"] == "written"


async def test_a_thread_that_is_judged_twice_has_an_envelope_for_each_verdict(
    server, api, scenario
):
    await scenario.send_check_in()
    await record_verdicts(server, api, build_thread_verdict("t", 0), build_thread_verdict("t", 1))
    await scenario.give_feedback()
    await scenario.give_feedback()
    await scenario.wait_for_states(("written", 2, False), ("written", 3, False))


async def test_feedback_stored_before_its_verdict_is_paired(server, api, scenario):
    await scenario.send_check_in()
    await record_verdicts(server, api, build_thread_verdict("t", version="v0"))
    await scenario.give_feedback()
    await scenario.give_feedback(version="v0")
    await scenario.wait_for_states(("written", 3, False))
    await record_verdicts(server, api, build_thread_verdict("t", 2), build_thread_verdict("t", 1))
    await scenario.wait_for_states(
        ("written", 3, False), ("awaiting", None, False), ("written", 2, False)
    )


async def test_a_verdict_is_written_back_if_any_rule_requests_it(server, api, scenario):
    await scenario.send_check_in()
    await record_verdicts(server, api, build_thread_verdict("t", write_back=False))
    await record_verdicts(server, api, build_thread_verdict("t"))
    await scenario.wait_for_states(("awaiting", None, True))
