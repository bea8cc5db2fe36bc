"""In-process retries, with exponential backoff and jitter."""

import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import tenacity


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """Decides which errors are retried, and when. The last error is raised when it gives up."""

    is_retryable: Callable[[BaseException], bool]
    initial_delay_seconds: float
    max_delay_seconds: float
    max_attempts: float = math.inf
    timeout_seconds: float = math.inf
    """No attempt starts later than this after the first."""
    get_retry_after: Callable[[BaseException], float] = lambda _error: 0
    """Returns the minimum delay that an error asks for, such as its `Retry-After` header."""
    is_rate_limit: Callable[[BaseException], bool] = lambda _error: False
    """An attempt that fails with such an error does not count towards `max_attempts`."""

    async def call[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        """Await `operation()` until it succeeds or the policy gives up."""

        async def run_attempt() -> T:  # tenacity does not await a lambda's result.
            return await operation()

        return await tenacity.AsyncRetrying(**self._build_tenacity_options())(run_attempt)

    def call_blocking[T](self, operation: Callable[[], T]) -> T:
        """Call `operation()` until it succeeds or the policy gives up, sleeping in this thread."""
        return tenacity.Retrying(**self._build_tenacity_options())(operation)

    def _build_tenacity_options(self) -> dict[str, Any]:
        """Return tenacity's arguments for one call. A rate limit does not count as an attempt."""
        failure_count = 0

        def is_exhausted(state: tenacity.RetryCallState) -> bool:
            nonlocal failure_count
            error = state.outcome.exception() if state.outcome else None
            if not (error and self.is_rate_limit(error)):
                failure_count += 1
            next_start = (state.seconds_since_start or 0) + state.upcoming_sleep
            return failure_count >= self.max_attempts or next_start > self.timeout_seconds

        return {
            "retry": tenacity.retry_if_exception(self.is_retryable),
            "wait": self._compute_delay,
            "stop": is_exhausted,
            "reraise": True,
        }

    def _compute_delay(self, state: tenacity.RetryCallState) -> float:
        """Return the seconds to sleep: the jittered backoff, or `get_retry_after` if longer."""
        backoff = tenacity.wait_exponential(self.initial_delay_seconds, self.max_delay_seconds)
        error = state.outcome.exception() if state.outcome else None
        retry_after = self.get_retry_after(error) if error else 0
        return max(retry_after, backoff(state) * random.uniform(0.5, 1))
