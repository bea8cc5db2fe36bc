"""Failed Langfuse requests, and the policy for retrying them."""

from collections.abc import Generator, Mapping
from contextlib import contextmanager

import httpx

from app.base.retries import RetryPolicy
from app.integrations.headers import parse_retry_after

MAX_RETRY_AFTER_SECONDS = 120


class LangfuseError(Exception):
    """A request to Langfuse failed. The message contains no key and no request content."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        is_transient: bool = False,
        retry_after: float = 0.0,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.is_transient = is_transient
        """Whether the same request may succeed later."""
        self.retry_after = retry_after
        """The response's `Retry-After`, in seconds."""


def build_status_error(status: int, headers: Mapping[str, str]) -> LangfuseError:
    """Return the error for an HTTP `status`, with its likely remedy. 429 and 5xx are transient."""
    remedy = ""
    if status in (401, 403):
        remedy = " Check the tenant's keys, and that they are for this `base_url`."
    elif status == 429:
        remedy = " It limits the rate of requests."
    elif status < 400 or status == 404:
        remedy = " Check `base_url`: redirects are not followed."
    return LangfuseError(
        f"Langfuse answered {status}.{remedy}",
        status=status,
        is_transient=status == 429 or status >= 500,
        retry_after=parse_retry_after(headers),
    )


def build_network_error(cause: httpx.HTTPError) -> LangfuseError:
    """Return the transient error for a request that got no response."""
    message = f"Langfuse could not be reached ({type(cause).__name__})."
    return LangfuseError(message, is_transient=True)


@contextmanager
def translate_sdk_errors() -> Generator[None]:
    """Raise `LangfuseError` in place of the SDK's API errors and network errors."""
    from langfuse.api.core import ApiError

    try:
        yield
    except ApiError as error:
        raise build_status_error(error.status_code or 500, error.headers or {}) from None
    except httpx.HTTPError as error:
        raise build_network_error(error) from None


def _is_transient_error(error: BaseException) -> bool:
    return isinstance(error, LangfuseError) and error.is_transient


def _get_retry_after(error: BaseException) -> float:
    """Return a `LangfuseError`'s `retry_after`, up to `MAX_RETRY_AFTER_SECONDS`, or else 0."""
    seconds = error.retry_after if isinstance(error, LangfuseError) else 0
    return min(seconds, MAX_RETRY_AFTER_SECONDS)


LANGFUSE_RETRY_POLICY = RetryPolicy(
    is_retryable=_is_transient_error,
    initial_delay_seconds=1,
    max_delay_seconds=10,
    max_attempts=10,
    get_retry_after=_get_retry_after,
)
"""How a job retries after a 429, a 5xx or a network error."""
