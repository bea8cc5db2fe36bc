"""Signed calls to an application's `evaluation_router`."""

from urllib.parse import quote

import httpx2
from opentelemetry import propagate
from pydantic import BaseModel, ValidationError

from app.config import EndpointConfig
from app.integrations.errors import CallFailed
from app.integrations.meter import get_current_meter, open_meter
from app.integrations.transport import (
    ConnectionPool,
    RetryableError,
    get_connection_pool,
    send_with_retries,
)
from app.service import Service
from evalr_connector.protocol import (
    EndpointListing,
    EndpointProblem,
    JudgeCall,
    JudgeReply,
    ReplayCall,
    ReplayReply,
)
from evalr_connector.signatures import build_signature_headers

LISTING_TIMEOUT_SECONDS = 10.0
LISTING_RETRY_TIMEOUT_SECONDS = 2.0
REPLAY_GRACE_SECONDS = 30.0
"""The application stops a replay at its timeout, and then has this long to respond."""


async def fetch_endpoint_listing(service: Service, endpoint: EndpointConfig) -> EndpointListing:
    """Return the judges and candidates that `endpoint` serves, or raise `CallFailed`.

    Its timeouts are short, because an API request may be waiting for it.
    """
    with open_meter(service, retry_timeout=LISTING_RETRY_TIMEOUT_SECONDS):
        return await _call_endpoint(
            endpoint, "/", None, EndpointListing, timeout=LISTING_TIMEOUT_SECONDS
        )


async def call_judge(endpoint: EndpointConfig, name: str, call: JudgeCall) -> JudgeReply:
    """Return the reply of the remote judge `name`, or raise `CallFailed`. Needs an open meter."""
    return await _call_endpoint(endpoint, f"/judges/{quote(name, safe='')}", call, JudgeReply)


async def call_candidate(
    service: Service, endpoint: EndpointConfig, name: str, call: ReplayCall
) -> ReplayReply:
    """Replay a turn on the remote candidate `name` and return its reply, or raise `CallFailed`.

    A replay runs the agent's tools, so one that may have started is never retried.
    """
    path = f"/candidates/{quote(name, safe='')}"
    timeout = call.timeout + REPLAY_GRACE_SECONDS
    with open_meter(service):
        return await _call_endpoint(
            endpoint, path, call, ReplayReply, timeout=timeout, is_idempotent=False
        )


async def _call_endpoint[Reply: BaseModel](
    endpoint: EndpointConfig,
    path: str,
    call: BaseModel | None,
    reply_type: type[Reply],
    *,
    timeout: float | None = None,
    is_idempotent: bool = True,
) -> Reply:
    """POST `call` to `path`, or GET `path` if `call` is `None`, and parse the response."""
    meter = get_current_meter()
    pool = get_connection_pool(meter.service, endpoint)
    method, body = ("POST", call.model_dump_json().encode()) if call else ("GET", b"")

    async def send_attempt() -> httpx2.Response:
        async with pool.acquire_client(meter) as client:
            # The signature has a timestamp, so it is computed after the wait for a slot.
            headers = build_signature_headers(endpoint.secret, body)
            headers["content-type"] = "application/json"
            propagate.inject(headers)
            request = httpx2.Request(method, endpoint.url + path, headers=headers, content=body)
            try:
                response = await pool.send_request(client, request, meter, timeout)
            except RetryableError as error:
                if error.was_sent and not is_idempotent:
                    raise error.failure from None
                raise
        if not response.is_success:
            raise _convert_error_response(pool, response, is_idempotent=is_idempotent)
        return response

    response = await send_with_retries(meter, send_attempt)
    try:
        return reply_type.model_validate_json(response.content)
    except ValidationError:
        detail = f"{pool.callee_label} answered, but not as an `evaluation_router` does."
        raise CallFailed("unreadable", detail, raw=response.text) from None


def _convert_error_response(
    pool: ConnectionPool, response: httpx2.Response, *, is_idempotent: bool
) -> CallFailed | RetryableError:
    """Return the error for a 4xx or 5xx. One that the router itself reports is never retried."""
    status = response.status_code
    try:
        problem = EndpointProblem.model_validate_json(response.content)
    except ValidationError:
        if status in (429, 503) or (status >= 500 and is_idempotent):
            return pool.handle_transient_status(response, response.text)
        code = {401: "wrong_key", 403: "wrong_key", 404: "not_found"}.get(status, "refused")
        detail = (
            f"{pool.callee_label} answered {status}, which is not an `evaluation_router`'s answer."
        )
        return CallFailed(code, detail, raw=response.text)
    code = "wrong_key" if problem.code == "invalid_signature" else problem.code
    return CallFailed(code, f"{pool.callee_label} answered: {problem.detail[:1000]}")
