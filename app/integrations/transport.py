"""HTTP requests to a callee (a model or an endpoint): its concurrency limit and the retries."""

import asyncio
import ssl
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache

import httpx2

from app.base.retries import RetryPolicy
from app.config import Callee, ModelConfig
from app.integrations.errors import CallFailed
from app.integrations.headers import parse_retry_after
from app.integrations.meter import DEFAULT_RETRY_TIMEOUT_SECONDS, Meter
from app.service import Service

MAX_ATTEMPTS = 5
"""Rate-limited attempts do not count: they are repeated until the meter's `retry_timeout`."""

INITIAL_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 20.0
CONNECT_TIMEOUT_SECONDS = 10.0

_CONNECT_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)


class RetryableError(Exception):
    """An attempt failed, but a later one may succeed. `failure` is raised if none does."""

    def __init__(
        self, failure: CallFailed, *, retry_after: float = 0, was_sent: bool = True
    ) -> None:
        self.failure = failure
        self.retry_after = retry_after
        """The minimum delay before the next attempt, in seconds."""
        self.was_sent = was_sent
        """Whether the callee may have received the request."""


class ConnectionPool:
    """One process's connections to one callee, limited to its `max_concurrency`."""

    def __init__(self, callee: Callee) -> None:
        kind = "model" if isinstance(callee, ModelConfig) else "endpoint"
        self.callee_label = f"The {kind} `{callee.name}`"
        """The start of an error message about the callee."""
        self._timeout = callee.timeout
        self._paused_until = 0.0
        self._slots = asyncio.Semaphore(callee.max_concurrency)
        # One client for each slot, because a shared client scans all its connections per request.
        self._idle_clients: list[httpx2.AsyncClient] = []

    @asynccontextmanager
    async def acquire_client(self, meter: Meter) -> AsyncGenerator[httpx2.AsyncClient]:
        """Wait for a free slot and for the end of any rate limit, then yield the slot's client.

        Raises:
            CallFailed: The rate limit lasts longer than `meter.retry_timeout`.
        """
        while True:
            pause_seconds = self._paused_until - time.monotonic()
            if pause_seconds > meter.retry_timeout:
                raise self._build_rate_limit_failure()
            if pause_seconds > 0:
                await asyncio.sleep(pause_seconds)
            async with self._slots:
                if self._paused_until > time.monotonic():
                    continue
                client = self._idle_clients.pop() if self._idle_clients else _create_client()
                try:
                    yield client
                finally:
                    self._idle_clients.append(client)
                return

    async def send_request(
        self,
        client: httpx2.AsyncClient,
        request: httpx2.Request,
        meter: Meter,
        timeout: float | None = None,
    ) -> httpx2.Response:
        """Send `request` once. `timeout`, in seconds, replaces the callee's.

        Raises:
            RetryableError: The network failed.
            CallFailed: The request timed out, or was redirected. A redirect is never followed,
                since it could lead to a host that the operator did not list.
        """
        request.extensions["timeout"] = {"connect": CONNECT_TIMEOUT_SECONDS}
        timeout = min(timeout or self._timeout, meter.request_timeout)
        try:
            async with asyncio.timeout(timeout):
                response = await client.send(request, follow_redirects=False)
        except TimeoutError:
            detail = f"{self.callee_label} did not respond within {timeout:g} s."
            raise CallFailed("timed_out", detail) from None
        except httpx2.RequestError as error:
            detail = f"{self.callee_label} could not be reached ({type(error).__name__})."
            was_sent = not isinstance(error, _CONNECT_ERRORS)
            raise RetryableError(CallFailed("unreachable", detail), was_sent=was_sent) from error
        if 300 <= response.status_code < 400:
            raise CallFailed(
                "redirected",
                f"{self.callee_label} answered with a redirect, which the service never follows. "
                "The operator must configure its final URL.",
            )
        return response

    def handle_transient_status(self, response: httpx2.Response, raw: str) -> RetryableError:
        """Return the error for a 408, 429 or 5xx. A 429 also pauses all calls to the callee."""
        retry_after = parse_retry_after(response.headers)
        if response.status_code == 429:
            pause_seconds = min(retry_after, DEFAULT_RETRY_TIMEOUT_SECONDS)
            self._paused_until = max(self._paused_until, time.monotonic() + pause_seconds)
            return RetryableError(self._build_rate_limit_failure(raw), retry_after=retry_after)
        detail = f"{self.callee_label} kept answering {response.status_code}. Try again later."
        return RetryableError(CallFailed("unavailable", detail, raw=raw), retry_after=retry_after)

    async def aclose(self) -> None:
        """Close the idle connections."""
        while self._idle_clients:
            await self._idle_clients.pop().aclose()

    def _build_rate_limit_failure(self, raw: str | None = None) -> CallFailed:
        detail = f"{self.callee_label} stayed over its rate limit (429). Try again later."
        return CallFailed("rate_limited", detail, raw=raw)


def get_connection_pool(service: Service, callee: Callee) -> ConnectionPool:
    """Return the service's pool for `callee`, creating it on first use."""
    pools = service.get_resource(_create_pool_registry)
    pool = pools.get(callee)
    if pool is None:
        pool = pools[callee] = ConnectionPool(callee)
        service.exit_stack.push_async_callback(pool.aclose)
    return pool


async def send_with_retries(
    meter: Meter, send_attempt: Callable[[], Awaitable[httpx2.Response]]
) -> httpx2.Response:
    """Return the response of `send_attempt`, retrying it on `RetryableError`.

    All the elapsed time, except the successful request's, is added to `meter.wait_seconds`.

    Raises:
        CallFailed: An attempt failed permanently, or the retries are exhausted.
    """
    policy = RetryPolicy(
        is_retryable=lambda error: isinstance(error, RetryableError),
        initial_delay_seconds=INITIAL_DELAY_SECONDS,
        max_delay_seconds=MAX_DELAY_SECONDS,
        max_attempts=MAX_ATTEMPTS,
        timeout_seconds=meter.retry_timeout,
        get_retry_after=_get_retry_after,
        is_rate_limit=_is_rate_limit,
    )
    started_at, latency = time.monotonic(), 0.0
    try:
        response = await policy.call(send_attempt)
        latency = response.elapsed.total_seconds()
        return response
    except RetryableError as error:
        raise error.failure from None
    finally:
        meter.wait_seconds += time.monotonic() - started_at - latency


def _get_retry_after(error: BaseException) -> float:
    """Return a `RetryableError`'s minimum delay in seconds, or 0 for any other error."""
    return error.retry_after if isinstance(error, RetryableError) else 0


def _is_rate_limit(error: BaseException) -> bool:
    return isinstance(error, RetryableError) and error.failure.code == "rate_limited"


def _create_pool_registry(_service: Service) -> dict[Callee, ConnectionPool]:
    """Create a service's empty map of connection pools, by callee."""
    return {}


def _create_client() -> httpx2.AsyncClient:
    """Create the HTTP client of one concurrency slot, with the shared TLS context."""
    return httpx2.AsyncClient(verify=_load_ssl_context())


@cache
def _load_ssl_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()
