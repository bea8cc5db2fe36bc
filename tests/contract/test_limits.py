"""Input that exceeds a limit is rejected or fails in isolation, and the service keeps working."""

import gzip
import json
from contextlib import aclosing

import pytest

from app.cel.expressions import CelRuntime, ExpressionFailed
from tests.contract.example_tenant import (
    TURN_FEEDBACK,
    WORKSPACE_ID,
    Helpfulness,
    build_example_log,
)
from tests.harness.api import assert_problem
from tests.harness.concurrency import wait_until

EVENTS_PATH = "/workspaces/w/events"
WEBHOOK_PATH = "/webhooks/turn-ended"


def build_iterated_expression(initial_value, step, iteration_count=12):
    """Return CEL that binds `x` to `initial_value`, then to `step` `iteration_count` times."""
    source = "x"
    for _ in range(iteration_count):
        source = f"cel.bind(x, {step}, {source})"
    return f"cel.bind(x, {initial_value}, {source})"


HUGE_STRING_EXPRESSION = build_iterated_expression("'xxxx'", "x.replace('x', x)", 5)


@pytest.mark.parametrize(
    ("path", "prefix", "item", "item_count", "expected_detail"),
    [
        ("/keys", b'{"scopes": [', b"[],", 2_000_000, "1,048,576 keys and values"),
        (EVENTS_PATH, b"[", b"[],", 9_000_000, "16,777,216 keys and values"),
        ("/keys", b'{"scopes": [', b"1,", 200_000, "100,000 fields"),
        (EVENTS_PATH, b'{"event": [', b"1,", 1_000_000, "envelopes[0] has over 1,000,000"),
        (WEBHOOK_PATH, b'{"labels": [', b"1,", 200_000, "100,000 fields"),
        (WEBHOOK_PATH, b'{"envelopes": [', b" ", 200 * 2**20, "128 MB"),
    ],
    ids=["values", "log values", "fields", "envelope fields", "webhook fields", "bytes"],
)
async def test_gzip_body_that_expands_beyond_a_limit_returns_413(
    api, path, prefix, item, item_count, expected_detail
):
    body = gzip.compress(prefix + item * item_count + b"1]}", 1)
    assert expected_detail in assert_problem(await api.post(path, content=body), 413, "too_large")


@pytest.mark.parametrize(
    "body",
    [{"scopes": [1] * 20_000}, {"scopes": ["\0"] * 20_000}, {"scopes": [], "x" * 2**20: 1}],
    ids=["many wrong types", "many NUL characters", "long key"],
)
async def test_validation_error_response_has_a_bounded_size(api, body):
    response = await api.post("/keys", json=body)
    assert "scopes" in assert_problem(response, 422, "invalid")
    assert len(response.content) < 20_000


async def test_webhook_field_limit_excludes_envelopes(api):
    [envelope, *_] = await build_example_log()
    envelope["event"]["data"] = {"numbers": list(range(200_000)), "text": "x" * 9 * 2**20}
    turn = {"workspace_id": WORKSPACE_ID, "thread_id": "t1", "run_id": "r", "outcome": "completed"}
    body = gzip.compress(json.dumps(turn | {"envelopes": [envelope]}).encode(), 1)
    assert (await api.post(WEBHOOK_PATH, content=body)).json()["accepted"] == 1


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        (HUGE_STRING_EXPRESSION, "more than 1 s or 1024 MB"),
        (
            build_iterated_expression("dyn([1])", "dyn([x, x, x, x, x, x])"),
            "more than 1 s or 1024 MB",
        ),
        ("lists.range(200).map(a, lists.range(200).map(b, b))", "budget"),
        (build_iterated_expression("'xxxxxxxxx'", "x.replace('x', x)", 3), "over 16 MB"),
    ],
    ids=["huge string", "huge list", "iterations", "result size"],
)
async def test_cel_runtime_recovers_after_an_expression_exceeds_a_limit(source, expected_message):
    async with aclosing(CelRuntime()) as runtime:
        expensive_expression = await runtime.compile_expression(source, [], field="f")
        with pytest.raises(ExpressionFailed, match=expected_message):
            await expensive_expression.evaluate({})
        next_expression = await runtime.compile_expression("n + 1", ["n"], field="f")
        assert await next_expression.evaluate({"n": 1}) == 2


async def test_expression_that_exceeds_a_limit_during_compilation_returns_422(api):
    fields = {"big": build_iterated_expression("1", "{x: {x: {x: {x: {x: x}}}}}")}
    response = await api.put("/inputs/big", json={"fields": fields})
    assert "fields.big" in assert_problem(response, 422)


async def test_filter_that_exceeds_a_limit_fails_only_that_turn(api):
    await api.register_feedback_types(Helpfulness)
    await api.send_envelopes(await build_example_log())
    await api.request_json(
        "PUT", "/judges/j", TURN_FEEDBACK | {"kind": "expression", "fields": {"rating": "1"}}
    )
    expensive_filter = f"thread.id != 't2' || size({HUGE_STRING_EXPRESSION}) > 0"
    await api.request_json(
        "PUT", "/rules/r", {"judges": ["j"], "filter": expensive_filter, "since": "2000-01-01"}
    )
    rule = await wait_until(
        lambda: api.get_json("/rules/r"),
        lambda rule: rule["settled"] and not rule["counts"]["queued"],
    )
    assert (rule["counts"]["failed"], rule["counts"]["judged"]) == (1, 23)
    assert "make it simpler" in rule["last_error"]["reason"]


async def test_input_size_limit_applies_to_the_sum_of_its_fields(api):
    await api.send_envelopes(await build_example_log())
    five_megabytes = build_iterated_expression("'xxxxxxx'", "x.replace('x', x)", 3)
    ten_megabytes = f"{five_megabytes}.replace('x', 'yy')"
    await api.request_json("PUT", "/inputs/big", {"fields": dict.fromkeys("ab", ten_megabytes)})
    response = await api.get(f"/workspaces/{WORKSPACE_ID}/context?run_id=run_1&input=big")
    assert "fields of `big` are over 16 MB" in assert_problem(response, 422, "input_failed")


@pytest.mark.parametrize(
    "fields",
    [
        {f"f{index}": {"type": "boolean"} for index in range(201)},
        {"f": {"enum": list(range(50_000))}},
    ],
    ids=["many fields", "many choices"],
)
async def test_oversized_feedback_type_returns_422(api, fields):
    body = {"targets": ["turn"], "schema": {"properties": fields}}
    assert "200 fields" in assert_problem(await api.put("/feedback-types/huge", json=body), 422)
