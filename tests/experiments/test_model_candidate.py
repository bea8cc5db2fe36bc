"""Experiments on a `model` candidate."""

import asyncio

import pytest

from tests.experiments.helpers import (
    build_counts,
    list_items,
    run_experiment,
    save_expression_judge,
    set_up_tenant,
)
from tests.harness.datasets import import_examples, import_prompts
from tests.stubs.models import Reply


def build_model_candidate(name="agent"):
    """Return a candidate that calls the configured model `name`."""
    return {"kind": "model", "model": name, "instructions": "Be brief."}


def build_tool_script(*tool_calls):
    """Return a script for the model stub that makes `tool_calls` in order, and then replies 5."""

    def build_reply(call):
        index = len(call.tool_results)
        return Reply(tool_calls=[tool_calls[index]]) if index < len(tool_calls) else "5"

    return build_reply


async def register_card_type(api, write_policy="direct", **properties):
    """Register the artifact type `card` with these schema `properties`."""
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    await api.request_json(
        "PUT", "/artifact-types/card", {"schema": schema, "write_policy": write_policy}
    )


@pytest.mark.parametrize("name", ["agent", "claude"])
async def test_model_edits_the_seed_with_the_generic_tools(api, stub, name):
    note = {"id": "n", "kind": "unregistered", "data": {"text": "Buy milk"}}
    await import_examples(api, [{"seed": {"prompt": "Oat, please", "artifacts": [note]}}])
    stub.script = build_tool_script(
        ("edit_text", {"artifact_id": "n", "old": "milk", "new": "oat milk"})
    )
    experiment = await run_experiment(api, build_model_candidate(name))
    [item] = await list_items(api, experiment)
    assert (item["output"]["message"], item["errors"]) == ("5", [])
    assert [artifact["text"] for artifact in item["output"]["changes"]] == ["Buy oat milk"]
    assert "Be brief." in stub.calls[0].system
    assert "Buy milk" in stub.calls[0].system
    assert item["usage"]["input_tokens"] == 200
    assert item["usage"]["cost"] == experiment["spending"]["cost"] == pytest.approx(0.00028)
    assert "own tools, validators and rendering were absent" in experiment["notes"][0]


async def test_tenants_artifact_types_with_the_same_kind_are_isolated(api, other_api, stub):
    await set_up_tenant(other_api)
    await register_card_type(
        api, owner={"type": "string", "default": "acme"}, size={"type": "integer"}
    )
    await register_card_type(other_api, "propose", colour={"type": "string", "default": "red"})
    create_calls = [
        ("create_artifact", {"kind": "card", "data": data}) for data in ({"size": "L"}, {})
    ]
    stub.script = build_tool_script(*create_calls)
    for client in (api, other_api):
        await import_prompts(client, 3)
    experiment, other_experiment = await asyncio.gather(
        run_experiment(api, build_model_candidate()),
        run_experiment(other_api, build_model_candidate()),
    )
    assert experiment["counts"] == other_experiment["counts"] == build_counts(completed=3)
    for item in await list_items(api, experiment):
        assert [call["status"] for call in item["output"]["tool_calls"]] == ["retry", "ok"]
        assert item["output"]["changes"][0]["text"] == '{\n  "owner": "acme"\n}'
    for item in await list_items(other_api, other_experiment):
        assert item["output"]["changes"] == []
        assert "acme" not in str(item)
        assert len(item["output"]["proposals"]) == 1


async def test_sandbox_does_not_fetch_a_schemas_remote_ref(api, stub):
    await register_card_type(api, size={"$ref": f"{stub.url}/schema"})
    stub.script = build_tool_script(("create_artifact", {"kind": "card", "data": {"size": 1}}))
    await import_prompts(api, 1)
    assert (await run_experiment(api, build_model_candidate()))["counts"] == build_counts(failed=1)
    assert {call.provider for call in stub.calls} == {"openai"}


async def test_each_kind_of_model_response_gives_an_item_result(api, stub):
    replies = {
        "0": Reply(tool_calls=[("ask_user", {"question": "Why?"})]),
        "1": Reply(status=401),
        "2": Reply("No.", status=400),
        "3": Reply("Half an ans", cut_off=True),
        "4": Reply("a\x00b\ud800"),
        "5": Reply(body=b"{}"),
    }
    stub.script = lambda call: replies[call.prompt]
    await import_prompts(api, 6)
    await save_expression_judge(api, rating="1")
    items = await list_items(api, await run_experiment(api, build_model_candidate()))
    assert [(item["status"], *(error["code"] for error in item["errors"])) for item in items] == [
        ("paused",),
        ("failed", "wrong_key"),
        ("failed", "refused"),
        ("failed", "cut_off"),
        ("completed",),
        ("failed", "unreadable"),
    ]
    assert items[4]["output"]["message"] == "a\ufffdb\ufffd"


async def test_slow_model_times_out(api, stub):
    stub.script = lambda _: Reply("5", delay=600)
    await import_prompts(api, 1)
    assert (await run_experiment(api, build_model_candidate(), timeout=0.5))[
        "counts"
    ] == build_counts(timed_out=1)


async def test_rate_limit_wait_counts_toward_neither_latency_nor_timeout(api, stub):
    rate_limit_reply = Reply(status=429, headers={"retry-after": 3})
    stub.script = lambda _: rate_limit_reply if len(stub.calls) == 1 else "5"
    await import_prompts(api, 1)
    [item] = await list_items(api, await run_experiment(api, build_model_candidate(), timeout=2.5))
    assert item["status"] == "completed"
    assert item["usage"]["latency"] < 2.5


async def test_max_cost_is_never_exceeded(api, stub):
    stub.script = lambda _: Reply("5", usage=(1000, 4000))
    await import_prompts(api, 20)
    experiment = await run_experiment(api, build_model_candidate(), budget={"max_cost": 0.05})
    assert 0.025 < experiment["spending"]["cost"] == pytest.approx(0.009 * len(stub.calls))
    assert experiment["spending"]["cost"] <= 0.05
    assert experiment["counts"] == build_counts(
        completed=len(stub.calls), failed=20 - len(stub.calls)
    )
