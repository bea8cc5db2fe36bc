"""A blocking client of the service's HTTP API, which retries while the service restarts."""

from dataclasses import replace
from typing import Any

import httpx

from app.base.retries import RetryPolicy

type JsonObject = dict[str, Any]

OUTAGE_TIMEOUT_SECONDS = 120.0
"""How long a request is retried, once the service has responded to an earlier one."""


class CommandError(Exception):
    """The command cannot continue. The message gives the user the cause."""


class _ServiceUnavailable(Exception):
    """The service is unreachable, or it or its proxy responded with 502, 503 or 504."""


class ApiClient(httpx.Client):
    """An HTTP client that sends an API key, and reports every failure as a `CommandError`."""

    def __init__(self, url: str, api_key: str) -> None:
        headers = {"Authorization": f"Bearer {api_key.strip()}"}
        try:
            super().__init__(base_url=url, headers=headers, timeout=httpx.Timeout(300, connect=10))
        except httpx.InvalidURL, UnicodeError:
            raise CommandError("EVALR_URL or EVALR_API_KEY is malformed.") from None
        self._retry_policy = RetryPolicy(
            is_retryable=lambda error: isinstance(error, _ServiceUnavailable),
            initial_delay_seconds=1,
            max_delay_seconds=1,
            timeout_seconds=0,  # Until the first response, the URL may simply be wrong.
        )

    def request_json(self, method: str, path: str, **options: Any) -> JsonObject:
        """Send an idempotent request with httpx's `options`, and return its JSON response."""
        try:
            response = self._retry_policy.call_blocking(
                lambda: self._send_request(method, path, **options)
            )
        except _ServiceUnavailable as error:
            message = f"No service at {self.base_url} ({error}). Check EVALR_URL."
            raise CommandError(message) from None
        self._retry_policy = replace(self._retry_policy, timeout_seconds=OUTAGE_TIMEOUT_SECONDS)
        try:
            if response.is_success:
                return response.json()
            raise CommandError(response.json()["detail"])
        except ValueError, KeyError, TypeError:
            raise CommandError(
                f"{self.base_url} responded with status {response.status_code} and a body that is "
                "not evalr-server's. Check EVALR_URL."
            ) from None

    def _send_request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Send one request. Raise `_ServiceUnavailable` on a network error, 502, 503 or 504."""
        try:
            response = self.request(method, path, **options)
        except httpx.RequestError as error:
            raise _ServiceUnavailable(type(error).__name__) from error
        if response.status_code in (502, 503, 504):
            raise _ServiceUnavailable(f"status {response.status_code}")
        return response
