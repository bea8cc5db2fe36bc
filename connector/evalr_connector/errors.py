"""The errors of requests to the service, and deduplicated logging of recurring errors."""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

from artifactr.core import Forbidden

logger = logging.getLogger("evalr_connector")

MIN_LOG_INTERVAL_SECONDS = 600.0
"""The minimum time between two log records of one intermittent error."""


class ServiceUnavailableError(Exception):
    """The service is unreachable or overloaded, or the URL or API key is wrong.

    `ServiceClient` has already logged the cause and started its backoff.
    """


class RequestRejectedError(Exception):
    """One request got an error response that does not apply to other requests.

    Attributes:
        status: The HTTP status code.
        code: The error code in `problem`.
        problem: The RFC 9457 problem details.
    """

    def __init__(self, status: int, problem: dict[str, Any]) -> None:
        super().__init__(f"{status} {problem['code']}. {problem.get('detail', '')}".strip())
        self.status = status
        self.code: str = problem["code"]
        self.problem = problem

    @property
    def is_caused_by_body(self) -> bool:
        """Whether the request body caused the error, so that a retry with it would fail too."""
        return self.status in (413, 422) or self.code == "refused_by_proxy"


class ErrorLogger:
    """Logs each recurring error of one operation once, and logs when the operation recovers.

    Args:
        subject: The operation or resource, which prefixes every message.
    """

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._next_log_time_by_key: dict[str, float] = {}
        self._active_keys: set[str] = set()

    def log_message(
        self, message: str, level: int = logging.ERROR, *, key: str | None = None
    ) -> None:
        """Log `message`, unless the same error is still active or was logged recently.

        Messages with the same `key` count as one error. The default key is `message` itself.
        """
        key = key or message
        now = time.monotonic()
        if key in self._active_keys or now < self._next_log_time_by_key.get(key, now):
            return
        logger.log(level, "%s: %s", self._subject, message)
        self._next_log_time_by_key[key] = now + MIN_LOG_INTERVAL_SECONDS
        self._active_keys.add(key)

    def log_exception(self, error: Exception) -> None:
        """Log `error` with `log_message`, unless `ServiceClient` has already logged it.

        An unexpected exception's text and traceback are logged only at DEBUG level, because a
        storage error can quote a conversation.
        """
        if isinstance(error, RequestRejectedError):
            self.log_message(f"the service returned {error}", key=error.code)
        elif isinstance(error, Forbidden):
            self.log_message(
                f"{error.message}. Allow the connector's actor this action in the `authorize` hook"
            )
        elif not isinstance(error, ServiceUnavailableError):
            self.log_message(f"failed with {type(error).__name__}, and will be retried")
            logger.debug("%s failed", self._subject, exc_info=error)

    def log_recovery(self) -> None:
        """Clear the active errors, and log the recovery if there were any."""
        if self._active_keys:
            logger.info("%s: recovered", self._subject)
        self._active_keys.clear()


def format_validation_errors(errors: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return each Pydantic validation error as `path.to.field: message`."""
    return [f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in errors]
