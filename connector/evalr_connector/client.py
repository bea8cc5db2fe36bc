"""The HTTP client for evalr-server, with one exponential backoff shared by all requests."""

import asyncio
import gzip
import logging
import random
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal
from urllib.parse import quote

import httpx

from evalr_connector.errors import ErrorLogger, RequestRejectedError, ServiceUnavailableError
from evalr_connector.serialization import JsonObject, encode_json

MAX_RETRY_AFTER_SECONDS = 300.0
MAX_BACKOFF_FACTOR = 30
"""The maximum backoff, as a multiple of the initial one."""
MIN_GZIP_BYTES = 4096
MAX_REQUEST_BYTES = 60_000_000
"""A larger batch is not sent, because a server may close the connection without a response."""


class ServiceClient:
    """Sends one connector's requests to evalr-server.

    No method retries: after a failure, callers call `wait_for_backoff` and send the request again.
    Every request method raises `ServiceUnavailableError` for a failure that affects all requests,
    and `RequestRejectedError` for one that is specific to the request.
    """

    def __init__(self, url: str, api_key: str, *, initial_backoff_seconds: float) -> None:
        base_url = httpx.URL(url)
        if base_url.scheme not in ("http", "https") or not base_url.host:
            raise ValueError("url must be evalr-server's base URL, such as http://127.0.0.1:8000")
        api_key = (api_key or "").strip()
        if not api_key or not api_key.isascii() or not api_key.isprintable():
            raise ValueError("api_key must be a key from `evalr-server keys create --scope ingest`")
        self._base_url = base_url
        self._api_key = api_key
        self._http: httpx.AsyncClient | None = None
        self._error_logger = ErrorLogger(f"evalr-server at {base_url.copy_with(userinfo=b'')}")
        self._initial_backoff_seconds = initial_backoff_seconds
        self._backoff_seconds = initial_backoff_seconds
        self._backoff_deadline = 0.0

    def open(self) -> None:
        """Create the connection pool. A closed client can be opened again."""
        self._http = httpx.AsyncClient(
            base_url=self._base_url,
            headers={
                "authorization": f"Bearer {self._api_key}",
                "content-type": "application/json",
            },
            timeout=httpx.Timeout(60, connect=5),
        )

    async def aclose(self) -> None:
        """Close the connection pool."""
        if self._http is not None:
            await self._http.aclose()

    @property
    def is_backing_off(self) -> bool:
        """Whether the service has been unavailable since the last successful request."""
        return self._backoff_seconds > self._initial_backoff_seconds

    async def wait_for_backoff(self) -> None:
        """Sleep until the current backoff ends, including any extension made meanwhile."""
        while time.monotonic() < self._backoff_deadline:  # noqa: ASYNC110
            await asyncio.sleep(self._backoff_deadline - time.monotonic())

    async def put_type(
        self, collection: Literal["feedback-types", "artifact-types"], name: str, body: JsonObject
    ) -> None:
        """Register or replace the feedback or artifact type `name`."""
        await self._send_request("PUT", f"/{collection}/{_quote_segment(name)}", encode_json(body))

    async def post_check_in(
        self, head_seqs: Mapping[str, int], *, write_back: bool
    ) -> dict[str, int]:
        """Report the application's `head_seqs` and return the service's, both by workspace id."""
        workspaces = [
            {"id": workspace_id, "head_seq": head_seq}
            for workspace_id, head_seq in head_seqs.items()
        ]
        body = encode_json({"workspaces": workspaces, "write_back": write_back})
        check_in = await self._send_request("POST", "/check-ins", body)
        return {workspace["id"]: workspace["head_seq"] for workspace in check_in["workspaces"]}

    async def post_envelopes(
        self, workspace_id: str, after_seq: int, batch: Sequence[bytes]
    ) -> int:
        """Append the encoded envelopes that follow `after_seq`, and return the new `head_seq`."""
        if sum(map(len, batch)) > MAX_REQUEST_BYTES:
            raise RequestRejectedError(413, {"code": "too_large"})
        receipt = await self._send_request(
            "POST",
            f"/workspaces/{_quote_segment(workspace_id)}/events",
            _join_json_array(batch),
            params={"after_seq": after_seq},
            is_delivery=True,
        )
        return receipt["head_seq"]

    async def post_webhook(
        self, webhook: JsonObject, *, after_seq: int = 0, batch: Sequence[bytes] = ()
    ) -> int:
        """Post a turn-ended webhook, and return the service's `head_seq` for its workspace.

        `batch`, the encoded envelopes that follow `after_seq`, is sent in the same request.
        """
        if batch:
            # The envelopes are already encoded, so they are spliced into the encoded object.
            prefix = encode_json(webhook | {"after_seq": after_seq}).removesuffix(b"}")
            body = prefix + b',"envelopes":' + _join_json_array(batch) + b"}"
        else:
            body = encode_json(webhook)
        receipt = await self._send_request("POST", "/webhooks/turn-ended", body, is_delivery=True)
        return receipt["head_seq"]

    async def get_awaiting_verdicts(
        self, *, cursor: int | None, wait_seconds: float, limit: int
    ) -> JsonObject:
        """Return a page of the verdicts that await write-back, long-polling for `wait_seconds`."""
        params = {"write_back": "awaiting", "wait": f"{wait_seconds:.3f}", "limit": limit}
        if cursor is not None:
            params["cursor"] = cursor
        return await self._send_request("GET", "/verdicts", params=params)

    async def post_rejection(self, verdict_id: str, reason: str) -> None:
        """Report that the application rejected a verdict. An erased verdict is ignored."""
        path = f"/verdicts/{verdict_id}/rejection"
        try:
            await self._send_request("POST", path, encode_json({"reason": reason}), allow_404=True)
        except RequestRejectedError as error:
            if error.status != 404:
                raise

    async def _send_request(
        self,
        method: str,
        path: str,
        body: bytes = b"",
        *,
        params: Mapping[str, Any] | None = None,
        is_delivery: bool = False,
        allow_404: bool = False,
    ) -> JsonObject:
        """Send one request and return the response's JSON object. Success resets the backoff.

        Args:
            is_delivery: Whether `body` has users' text, which a proxy or firewall may reject.
            allow_404: Whether a 404 can mean a missing resource. Otherwise it means a wrong URL.
        """
        assert self._http is not None, "open() must be called before any request"
        headers = {}
        if len(body) >= MIN_GZIP_BYTES:
            body = await asyncio.to_thread(gzip.compress, body, compresslevel=1)
            headers["content-encoding"] = "gzip"
        try:
            response = await self._http.request(
                method, path, content=body, params=params or {}, headers=headers
            )
        except httpx.HTTPError as error:
            raise self._start_backoff(
                "is unreachable. Check the url. Requests are retried, so nothing is lost",
                logging.WARNING,
            ) from error
        payload = self._parse_response(response, is_delivery=is_delivery, allow_404=allow_404)
        self._backoff_seconds = self._initial_backoff_seconds
        self._error_logger.log_recovery()
        return payload

    def _parse_response(
        self, response: httpx.Response, *, is_delivery: bool, allow_404: bool
    ) -> JsonObject:
        """Return the JSON object of a successful `response`, or raise the matching error."""
        status = response.status_code
        try:
            payload = response.json()
        except ValueError:
            payload = None
        if isinstance(payload, dict) and response.is_success:
            return payload
        # An error response without problem details did not come from evalr-server.
        problem = payload if isinstance(payload, dict) and "code" in payload else None
        if is_delivery and not problem and status in (400, 403, 406, 413):
            # A proxy's size limit, or a firewall rule that matches a user's text.
            raise RequestRejectedError(status, {"code": "refused_by_proxy"})
        if status in (401, 403):
            raise self._start_backoff("rejected the api_key. Use a key with the scope `ingest`")
        if status in (408, 429, 503) or (status >= 500 and not problem):
            raise self._start_backoff(
                "is overloaded or down. Requests are retried, so nothing is lost",
                logging.WARNING,
                min_seconds=_parse_retry_after(response),
            )
        if problem and (status != 404 or allow_404):
            raise RequestRejectedError(status, problem)
        raise self._start_backoff(f"returned an unexpected response (HTTP {status}). Check the url")

    def _start_backoff(
        self, message: str, level: int = logging.ERROR, *, min_seconds: float = 0
    ) -> ServiceUnavailableError:
        """Log `message`, back off for at least `min_seconds`, and return the error to raise."""
        self._error_logger.log_message(message, level)
        now = time.monotonic()
        if now >= self._backoff_deadline:  # Concurrent failures double the backoff only once.
            self._backoff_deadline = now + self._backoff_seconds * random.uniform(0.5, 1)
            max_backoff_seconds = self._initial_backoff_seconds * MAX_BACKOFF_FACTOR
            self._backoff_seconds = min(self._backoff_seconds * 2, max_backoff_seconds)
        self._backoff_deadline = max(self._backoff_deadline, now + min_seconds)
        return ServiceUnavailableError(message)


def _parse_retry_after(response: httpx.Response) -> float:
    """Return the capped `Retry-After` in seconds, or 0 if the header is absent or a date."""
    header = response.headers.get("retry-after", "")
    return min(float(header), MAX_RETRY_AFTER_SECONDS) if header.isdecimal() else 0


def _quote_segment(name: str) -> str:
    """Percent-encode `name` as one path segment, including dots, so that `..` is not resolved."""
    return quote(name, safe="").replace(".", "%2E")


def _join_json_array(encoded_items: Sequence[bytes]) -> bytes:
    return b"[" + b",".join(encoded_items) + b"]"
