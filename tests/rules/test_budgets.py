"""A rule's budget is enforced exactly, with two workers."""

import asyncio
from typing import Literal

import pytest
from artifactr import core

from tests.harness.api import assert_problem
from tests.harness.chats import ChatSimulator
from tests.harness.concurrency import wait_until
from tests.harness.rules import DISTANT_PAST, put_judge, put_model_judge, put_rule, wait_for_rule
from tests.stubs.models import Reply

COST_PER_CALL = (100 * 1 + 20 * 2) / 1e6


class Tone(core.Feedback, name="rule_tone", targets={"turn"}):
    tone: Literal["warm", "cold"]


@pytest.fixture
async def chats(api, stub):
    await put_model_judge(api)
    return await ChatSimulator.open(api)


async def test_max_evaluations_is_exact_with_200_concurrent_turns(api, chats, stub):
    stub.script = lambda _: Reply(delay=0.1)
    await put_rule(api, judges=["llm"], budget={"max_evaluations": 10})
    workspaces = [await ChatSimulator.open(api, f"w{index}") for index in range(20)]
    for workspace in workspaces:
        await workspace.add_turns(10)

    await asyncio.gather(*(workspace.send_envelopes() for workspace in workspaces))

    assert await wait_for_rule(api) == {"judged": 10, "over_budget": 190}
    assert len(stub.calls) == len(await api.list_items("/verdicts")) == 10
    rule = await api.get_json("/rules/r")
    assert rule["spending"]["evaluations"] == rule["total_evaluations"] == 10
    assert rule["spending"]["cost"] == pytest.approx(10 * COST_PER_CALL)
    assert rule["total_cost"] == pytest.approx(10 * COST_PER_CALL)
    [outcome] = (await api.get_json("/rules/r/outcomes", status="over_budget", limit=1))["items"]
    assert "max_evaluations" in outcome["reason"]


async def test_a_raised_budget_retains_its_spending_and_a_retry_uses_the_rest(api, chats):
    await put_judge(api)
    await put_rule(api, budget={"max_evaluations": 3})
    await chats.add_turns(10)
    await chats.send_envelopes()
    await wait_for_rule(api)

    await put_rule(api, budget={"max_evaluations": 8})

    assert await api.request_json("POST", "/rules/r/retry") == {"queued": 7}
    assert await wait_for_rule(api) == {"judged": 8, "over_budget": 2}


async def test_each_judge_of_a_turn_is_an_evaluation(api, chats):
    await put_judge(api)
    await put_judge(api, "other", marks="1")
    await put_rule(api, judges=["length", "other"], budget={"max_evaluations": 5})
    await chats.add_turns(4)
    await chats.send_envelopes()

    assert await wait_for_rule(api) == {"judged": 2, "over_budget": 2}
    assert len(await chats.list_verdicts()) == 5


async def test_a_new_period_resets_the_spending(api, chats):
    await put_judge(api)
    await put_rule(api, budget={"max_evaluations": 1, "period": "1h"})
    await chats.add_turns(2)
    await chats.send_envelopes()
    assert await wait_for_rule(api) == {"judged": 1, "over_budget": 1}

    await put_rule(api, budget={"max_evaluations": 1, "period": "200ms"})
    await wait_until(
        lambda: api.get_json("/rules/r"), lambda rule: not rule["spending"]["evaluations"]
    )
    await api.request_json("POST", "/rules/r/retry")

    assert await wait_for_rule(api) == {"judged": 2}


async def test_max_cost_is_not_exceeded_when_every_response_has_the_maximum_length(
    api, chats, stub
):
    costs = []

    def build_longest_reply(call):
        usage = (len(call.system + call.prompt) // 2, 100)
        costs.append((usage[0] + 2 * usage[1]) / 1e6)
        return Reply("Unreadable" if len(costs) % 3 == 0 else None, usage=usage, delay=0.02)

    stub.script = build_longest_reply
    await put_rule(api, judges=["llm"], budget={"max_cost": 0.02})
    await chats.add_turns(80)
    await chats.send_envelopes()

    counts = await wait_for_rule(api)

    assert 0.01 < sum(costs) <= 0.02
    assert counts["judged"] + counts["failed"] + counts["over_budget"] == 80
    rule = await api.get_json("/rules/r")
    assert rule["spending"]["cost"] == pytest.approx(sum(costs))
    assert rule["total_cost"] == pytest.approx(sum(costs))
    assert rule["spending"]["reserved"] == 0
    assert rule["last_error"]["results"][0]["raw"] == "Unreadable"


async def test_reservations_exclude_no_turn_when_the_budget_covers_the_actual_cost(
    api, chats, stub
):
    stub.script = lambda _: Reply(delay=0.02)
    await put_rule(api, judges=["llm"], budget={"max_cost": 0.015})
    await chats.add_turns(20)
    await chats.send_envelopes()

    assert await wait_for_rule(api) == {"judged": 20}


async def test_every_member_of_a_fallback_is_charged_and_a_hand_off_is_an_outcome(api, chats, stub):
    await api.register_feedback_types(Tone)
    tone_fields = {"feedback_type": Tone.feedback_type}
    await put_judge(
        api, "quick", kind="decision", model="decider", min_confidence=0.8, **tone_fields
    )
    await put_model_judge(api, "careful", **tone_fields)
    await put_judge(api, "chain", kind="fallback", judges=["quick", "careful"], **tone_fields)
    stub.scripts["decider"] = lambda _: {"tone": ("warm", 0.6)}
    await put_rule(api, judges=["chain"], budget={"max_cost": 1})
    await put_rule(api, "alone", judges=["quick"])
    await chats.post_webhook(await chats.add_turn())

    assert await wait_for_rule(api) == {"judged": 1}
    assert await wait_for_rule(api, "alone") == {"handed_off": 1}
    spending = (await api.get_json("/rules/r"))["spending"]
    assert (spending["evaluations"], spending["requests"]) == (1, 2)
    assert spending["cost"] == pytest.approx(2 * COST_PER_CALL)
    [verdict] = await chats.list_verdicts()
    assert verdict["evaluator"] == "chain"
    assert verdict["answered_by"].startswith("careful@")


async def test_max_cost_is_rejected_for_a_model_without_a_price(api, chats, stub):
    await put_model_judge(api, "unknown", "unpriced")
    body = {"judges": ["unknown"], "budget": {"max_cost": 1}}

    assert "budget.max_cost" in assert_problem(await api.put("/rules/r", json=body), 422)

    await put_rule(api, judges=["llm"], budget={"max_cost": 1})
    await put_model_judge(api, "llm", "unpriced")
    await chats.post_webhook(run_id := await chats.add_turn())
    assert "max_cost" in (await chats.wait_for_outcome(run_id))["reason"]
    assert stub.calls == []


async def test_a_preview_estimates_the_cost_without_calling_the_model(api, chats, stub):
    await put_model_judge(api, "unknown", "unpriced")
    await chats.add_turns(10)
    await chats.send_envelopes()

    async def estimate_cost(**rule):
        return (await api.run_job("/rules/r/preview", rule))["result"]["estimated_cost"]

    assert (
        10 * COST_PER_CALL
        < await estimate_cost(judges=["llm"], since=DISTANT_PAST)
        < 100 * COST_PER_CALL
    )
    assert await estimate_cost(judges=["llm", "unknown"]) is None
    assert stub.calls == []
