"""The dispatcher with two workers: shared verdicts, slow models, backfills and crashes."""

from collections import Counter
from datetime import timedelta

import pytest

from tests.harness.chats import ChatSimulator
from tests.harness.concurrency import wait_until
from tests.harness.rules import (
    DISTANT_PAST,
    get_rule_counts,
    put_judge,
    put_model_judge,
    put_rule,
    wait_for_calls,
    wait_for_rule,
)
from tests.stubs.models import Reply


@pytest.fixture
async def chats(api, stub):
    await put_model_judge(api)
    return await ChatSimulator.open(api)


async def test_rules_that_share_a_judge_version_pay_for_a_verdict_once(api, chats, stub):
    stub.script = lambda _: Reply(delay=0.2)
    for name in "abc":
        await put_rule(api, name, judges=["llm"], write_back=name == "c")
    await chats.add_turns(20)
    await chats.send_envelopes()

    assert [await wait_for_rule(api, name) for name in "abc"] == [{"judged": 20}] * 3
    await put_rule(api, "later", judges=["llm"], since=DISTANT_PAST, budget={"max_evaluations": 0})
    assert await wait_for_rule(api, "later") == {"judged": 20}

    assert len(stub.calls) == 20
    assert [verdict["write_back"] for verdict in await chats.list_verdicts()] == [
        "no_connector"
    ] * 20
    assert sum(rule["total_evaluations"] for rule in await api.list_items("/rules")) == 20


async def test_a_slow_call_delays_no_other_turn_and_no_other_judge(api, chats, slow_call_release):
    await put_judge(api)
    await put_rule(api, judges=["llm", "length"])
    slow_run_id = await chats.add_turn("slow")
    await chats.add_turns(9)
    await chats.send_envelopes()

    await wait_until(chats.list_verdicts, lambda verdicts: len(verdicts) == 19)

    assert await get_rule_counts(api) == {"judged": 9, "queued": 1}
    assert (await chats.get_outcome(slow_run_id))["reason"] == "It is being judged."
    slow_call_release.set()
    assert await wait_for_rule(api) == {"judged": 10}


async def test_a_backfill_starves_neither_live_turns_nor_other_tenants(
    api, other_api, chats, stub, slow_call_release
):
    chats.clock_lag = timedelta(days=1)
    await chats.add_turns(100, "slow")
    await chats.send_envelopes()
    await api.get_json("/workspaces/w/turns")
    await put_model_judge(api, model="narrow")
    await put_rule(api, judges=["llm"], since=DISTANT_PAST)
    await wait_for_calls(stub, 3)
    await put_model_judge(other_api, model="narrow")
    await put_rule(other_api, judges=["llm"])
    await put_judge(other_api)
    other_chats = await ChatSimulator.open(other_api)
    chats.clock_lag = timedelta()

    await chats.post_webhook(live_run_id := await chats.add_turn())
    await other_chats.post_webhook(await other_chats.add_turn())
    await put_rule(other_api, "backfill", since=DISTANT_PAST)

    assert (await chats.wait_for_outcome(live_run_id))["status"] == "judged"
    assert (
        await wait_for_rule(other_api)
        == await wait_for_rule(other_api, "backfill")
        == {"judged": 1}
    )
    assert await get_rule_counts(api) == {"judged": 1, "queued": 100}
    slow_call_release.set()
    assert await wait_for_rule(api) == {"judged": 101}


async def test_a_deleted_rule_makes_no_more_calls(api, chats, stub):
    stub.script = lambda call: Reply(delay=600 if "slow" in call.prompt else 0)
    await put_model_judge(api, model="narrow")
    await put_rule(api, judges=["llm"])
    await chats.add_turns(100, "slow")
    await chats.send_envelopes()
    await wait_for_calls(stub, 8)

    await api.request_json("DELETE", "/rules/r")

    await put_rule(api, judges=["llm"])
    await chats.post_webhook(await chats.add_turn())
    assert await wait_for_rule(api) == {"judged": 1}
    assert len(stub.calls) == 9


async def test_a_thread_with_a_new_turn_during_evaluation_gets_only_its_latest_verdict(
    api, chats, stub, slow_call_release
):
    await put_rule(api, judges=["llm"], on="thread", quiet_for=0)
    await chats.post_webhook(await chats.add_turn("slow", thread="t"))
    await wait_for_calls(stub, 1)

    await chats.post_webhook(await chats.add_turn(thread="t"))
    await get_rule_counts(api)
    slow_call_release.set()

    assert await wait_for_rule(api) == {"judged": 1}
    assert [verdict["seq"] for verdict in await chats.list_verdicts()] == [chats.sent_count]


async def test_an_evaluations_spans_are_in_the_turns_trace(api, chats, collector):
    await put_rule(api, judges=["llm"])
    webhook_trace_id, log_trace_id, parent_span_id = "a1" * 16, "b2" * 16, "c3" * 8
    first_run_id = await chats.add_turn(trace_id=webhook_trace_id)
    await chats.add_turn(trace_id=log_trace_id)
    await chats.send_envelopes()
    await get_rule_counts(api)
    await chats.post_webhook(first_run_id, traceparent=f"00-{webhook_trace_id}-{parent_span_id}-01")
    await wait_for_rule(api)

    async def get_spans_by_trace():
        return {
            span.trace_id.hex(): span
            for span in collector.spans
            if span.name == "evalr.evaluate llm"
        }

    spans = await wait_until(
        get_spans_by_trace, lambda spans: spans.keys() >= {webhook_trace_id, log_trace_id}
    )

    assert spans[webhook_trace_id].parent_span_id.hex() == parent_span_id
    assert {
        (verdict["trace_id"], verdict["span_id"]) for verdict in await chats.list_verdicts()
    } == {
        (webhook_trace_id, parent_span_id),
        (log_trace_id, None),
    }


@pytest.mark.slow
async def test_a_killed_workers_turns_are_judged_once_and_its_calls_stay_reserved(
    server, api, chats, stub, slow_call_release
):
    await put_rule(api, judges=["llm"], budget={"max_cost": 1})
    await chats.add_turns(5)
    await chats.add_turns(5, "slow")
    await chats.send_envelopes()
    await wait_for_calls(stub, 10)
    await wait_until(lambda: get_rule_counts(api), lambda counts: counts.get("judged") == 5)
    reserved = (await api.get_json("/rules/r"))["spending"]["reserved"]

    for worker in server.workers:
        worker.kill()
        worker.wait()
    slow_call_release.set()
    server.workers = [server.start_worker(), server.start_worker()]

    assert await wait_for_rule(api) == {"judged": 10}
    assert set(Counter(verdict["run_id"] for verdict in await chats.list_verdicts()).values()) == {
        1
    }
    assert len(stub.calls) == 15
    assert (await api.get_json("/rules/r"))["spending"]["reserved"] == reserved > 0


@pytest.mark.slow
async def test_a_terminated_worker_stores_the_responses_that_arrive_during_the_drain(
    server, api, chats, stub, slow_call_release
):
    await put_rule(api, judges=["llm"])
    await chats.add_turns(5, "slow")
    await chats.send_envelopes()
    await wait_for_calls(stub, 5)

    for worker in server.workers:
        worker.terminate()
    slow_call_release.set()
    for worker in server.workers:
        worker.wait()

    assert await get_rule_counts(api) == {"judged": 5}
    server.workers = [server.start_worker(), server.start_worker()]
