"""Retries, redirects, timeouts, prices and budget charges of requests to models."""

import asyncio
import time
from email.utils import formatdate

import pytest
from genai_prices import Usage, calc_price

from app.budgets.queries import Budget, get_spending
from app.integrations.errors import CallFailed
from app.integrations.meter import open_meter
from app.integrations.models.chat import ChatRequest, complete_chat
from app.integrations.models.prices import compute_cost, compute_max_cost, parse_usage
from app.service import open_service
from app.settings import Settings
from tests.harness.servers import create_database, execute_sql, find_free_port
from tests.stubs.models import Reply

HELLO = ChatRequest("Hello")


@pytest.fixture(scope="module")
def database_url(postgres):
    url = create_database(postgres, "template1")
    execute_sql(url, "INSERT INTO tenants (name) VALUES ('acme')")
    return url


async def get_error_code(model):
    """Return the code of the `CallFailed` that a request to `model` must raise."""
    with pytest.raises(CallFailed) as raised:
        await complete_chat(model, HELLO)
    return raised.value.code


async def test_request_outside_a_meter_is_an_error(stub, build_model):
    with pytest.raises(RuntimeError, match="open_meter"):
        await complete_chat(build_model(), HELLO)

    assert stub.calls == []


async def test_rate_limits_do_not_count_as_attempts(stub, build_model, meter):
    stub.script = lambda call: "Hi" if len(stub.calls) > 8 else Reply(status=429)

    assert await complete_chat(build_model(), HELLO) == "Hi"


async def test_rate_limit_pauses_other_calls_to_the_model(stub, build_model, meter):
    rate_limit_reply = Reply(status=429, headers={"retry-after-ms": "300"})
    stub.script = lambda call: "Hi" if len(stub.calls) > 1 else rate_limit_reply
    model = build_model(max_concurrency=1)

    with open_meter(meter.service, retry_timeout=0):
        assert await get_error_code(model) == "rate_limited"
    completions = await asyncio.gather(complete_chat(model, HELLO), complete_chat(model, HELLO))

    assert completions == ["Hi", "Hi"]
    assert min(call.received_at for call in stub.calls[1:]) - stub.calls[0].received_at >= 0.29


async def test_retry_delay_is_recorded_as_waiting(stub, build_model, meter):
    rate_limit_reply = Reply(status=429, headers={"retry-after-ms": "200"})
    stub.script = lambda call: Reply("Hi", delay=0.1) if len(stub.calls) > 1 else rate_limit_reply
    started_at = time.monotonic()

    await complete_chat(build_model(), HELLO)

    assert 0.19 <= meter.wait_seconds <= time.monotonic() - started_at - 0.09


@pytest.mark.parametrize(
    "retry_after",
    ["3600", formatdate(time.time() + 7200, usegmt=True)],
    ids=["seconds", "http-date"],
)
async def test_retry_after_beyond_the_timeout_fails_immediately(
    stub, build_model, meter, retry_after
):
    stub.script = lambda call: Reply(status=503, headers={"retry-after": retry_after})

    assert await get_error_code(build_model()) == "unavailable"
    assert len(stub.calls) == 1


@pytest.mark.parametrize(
    ("reply", "expected_code", "expected_call_count"),
    [
        (Reply(status=500), "unavailable", 5),
        (Reply(status=529, headers={"retry-after": "soon"}), "unavailable", 5),
        (Reply("insufficient_quota", status=429), "no_credit", 1),
        (Reply(status=404), "not_found", 1),
        (Reply(status=307, headers={"location": "/v1/messages"}), "redirected", 1),
        (Reply(body=b"<html>"), "unreadable", 1),
        (Reply(body=b'{"choices": []}'), "unreadable", 1),
    ],
)
async def test_only_transient_errors_are_retried(
    stub, build_model, meter, reply, expected_code, expected_call_count
):
    stub.script = lambda call: reply

    assert await get_error_code(build_model()) == expected_code
    assert len(stub.calls) == expected_call_count


async def test_timeout_and_connection_error_have_different_codes(stub, build_model, meter):
    stub.script = lambda call: Reply(delay=2)
    unused_url = f"http://127.0.0.1:{find_free_port()}"

    assert await get_error_code(build_model(timeout=0.05)) == "timed_out"
    assert await get_error_code(build_model(base_url=unused_url)) == "unreachable"


async def test_response_without_usage_has_an_unknown_cost(stub, build_model, meter):
    stub.script = lambda call: Reply("Hi", usage=None)

    await complete_chat(build_model(), HELLO)

    assert (meter.cost, meter.input_tokens) == (None, None)


@pytest.mark.parametrize(
    ("reply", "expected_call_count", "expected_cost"),
    [(Reply(status=504), 2, 0.8), (Reply("Hi", usage=None), 2, 0.8), (Reply(status=503), 15, 0)],
)
async def test_attempt_that_may_have_been_billed_is_charged_its_maximum_cost(
    database_url, stub, build_model, request, reply, expected_call_count, expected_cost
):
    stub.script = lambda call: reply
    model = build_model(input_price=0, output_price=1000, max_output_tokens=400)
    budget = Budget("acme", request.node.name, max_cost=1)

    async with open_service(Settings(), database_url) as service:
        with open_meter(service, budget):
            calls = [complete_chat(model, HELLO) for _ in range(3)]
            results = await asyncio.gather(*calls, return_exceptions=True)
        async with service.db.connection() as conn:
            spending = await get_spending(conn, budget)

    assert any(isinstance(result, CallFailed) for result in results)
    assert len(stub.calls) == expected_call_count
    assert spending.cost == expected_cost


@pytest.mark.parametrize(
    ("model_name", "reported_usage"),
    [
        (
            "openai:gpt-5-mini",
            {
                "prompt_tokens": 900,
                "completion_tokens": 50,
                "prompt_tokens_details": {"cached_tokens": 600},
            },
        ),
        (
            "anthropic:claude-haiku-4-5",
            {"input_tokens": 300, "cache_read_input_tokens": 600, "output_tokens": 50},
        ),
    ],
)
def test_model_without_configured_prices_is_priced_by_genai_prices(
    build_model, model_name, reported_usage
):
    model = build_model(model=model_name, input_price=None, output_price=None, max_output_tokens=50)
    usage = Usage(input_tokens=900, cache_read_tokens=600, output_tokens=50)

    cost = compute_cost(model, parse_usage({"usage": reported_usage}))

    assert cost == calc_price(usage, model.model_name, provider_id=model.provider).total_price
    assert 0 < cost < compute_max_cost(model, 900)
