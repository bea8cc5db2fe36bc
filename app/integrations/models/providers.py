"""Sends every request to a model's provider, whichever library built it, and meters it."""

import json
import re
from decimal import Decimal

import httpx2

from app.config import ModelConfig
from app.integrations.errors import CallFailed
from app.integrations.meter import get_current_meter
from app.integrations.models.prices import parse_usage
from app.integrations.transport import (
    ConnectionPool,
    RetryableError,
    get_connection_pool,
    send_with_retries,
)

GATEWAY_ERROR_STATUSES = (502, 504)
"""The model behind the gateway may have processed the request, so it may be billed."""

MIN_REDACTED_KEY_LENGTH = 8
"""A shorter API key is a local server's placeholder, and may be an ordinary word of a response."""

_CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"context[ _](length|size|window)|prompt is too long", re.IGNORECASE
)


async def send_model_request(model: ModelConfig, request: httpx2.Request) -> str:
    """Send `request` with retries, and return the JSON text of the successful response.

    Each attempt is charged to the current meter's budget. One that may have been billed, but
    reports no usage, is charged its maximum cost.

    Raises:
        CallFailed: No attempt succeeded.
    """
    meter = get_current_meter()
    pool = get_connection_pool(meter.service, model)

    async def send_attempt() -> httpx2.Response:
        async with meter.charge_request(model, len(request.content)) as charge:
            async with pool.acquire_client(meter) as client:
                meter.request_count += 1
                charge.cost = charge.reserved_cost
                try:
                    response = await pool.send_request(client, request, meter)
                except RetryableError as error:
                    if not error.was_sent:
                        charge.cost = Decimal()
                    raise
            if not response.is_success:
                if response.status_code not in GATEWAY_ERROR_STATUSES:
                    charge.cost = Decimal()
                raise _convert_error_response(model, pool, response)
            try:
                body = json.loads(response.content)
            except ValueError, RecursionError:
                meter.record_usage(model, None, charge)
                detail = f"{pool.callee_label} did not answer in JSON. Is its base_url right?"
                raw = _redact_api_key(model, response.text)
                raise CallFailed("unreadable", detail, raw=raw) from None
            meter.record_usage(model, parse_usage(body), charge)
            return response

    response = await send_with_retries(meter, send_attempt)
    meter.last_response_text = _redact_api_key(model, response.text)
    return meter.last_response_text


def _redact_api_key(model: ModelConfig, text: str) -> str:
    """Remove the model's API key from `text`, since servers quote the requests that they reject."""
    api_key = model.api_key
    return text.replace(api_key, "[key]") if len(api_key) >= MIN_REDACTED_KEY_LENGTH else text


def _convert_error_response(
    model: ModelConfig, pool: ConnectionPool, response: httpx2.Response
) -> CallFailed | RetryableError:
    """Return a `RetryableError` for a transient 408, 429 or 5xx, or else a `CallFailed`."""
    status, label = response.status_code, pool.callee_label
    raw = _redact_api_key(model, response.text)
    if status in (401, 403):
        # `raw` is omitted, because OpenAI's message has the key's first and last characters.
        remedy = f"check {model.key_variable}" if model.key_variable else "give it an api_key_env"
        detail = f"{label} refused the service's API key ({status}). The operator must {remedy}."
        return CallFailed("wrong_key", detail)
    if status == 402 or "insufficient_quota" in raw:
        return CallFailed("no_credit", f"{label} has no credit left with its provider.", raw=raw)
    if status in (408, 429) or status >= 500:
        return pool.handle_transient_status(response, raw)
    if status == 404:
        detail = f"{label} was not found (404). The operator must check its model and base_url."
        return CallFailed("not_found", detail, raw=raw)
    if status == 413 or _CONTEXT_OVERFLOW_PATTERN.search(raw):
        detail = f"{label} rejected the input as too long. The operator can lower max_input_tokens."
        return CallFailed("too_long", detail, raw=raw)
    return CallFailed("refused", f"{label} refused the request ({status}).", raw=raw)


class ProviderTransport(httpx2.AsyncBaseTransport):
    """Routes an SDK's requests through `send_model_request`. Responses are never streamed."""

    def __init__(self, model: ModelConfig) -> None:
        self.model = model

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Return the provider's successful response, or raise `CallFailed`."""
        await request.aread()
        text = await send_model_request(self.model, request)
        return httpx2.Response(200, content=text, headers={"content-type": "application/json"})
