"""Meters the model calls of an optimizer's search, and stops the search after a fatal error."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from app.base.errors import Problem
from app.budgets.queries import Budget
from app.integrations.errors import PERMANENT_ERROR_CODES
from app.integrations.meter import open_meter
from app.service import Service

MAX_CONCURRENT_CALLS = 16

_FATAL_ERROR_CODES = {
    "over_budget",
    "rate_limited",
    "unavailable",
    "unreachable",
    *PERMANENT_ERROR_CODES,
}


@dataclass
class Search:
    """One run of an optimizer, within a budget.

    Once `stop_error` is set, every call fails at once, so the optimizer ends with its best result.
    """

    service: Service
    budget: Budget
    stop_error: Problem | None = None

    async def call_model[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        """Await `operation()` within the budget. A fatal error also stops the search."""
        if self.stop_error:
            raise Problem(self.stop_error.detail, code=self.stop_error.code)
        try:
            with open_meter(self.service, self.budget):
                return await operation()
        except Problem as error:
            if error.code in _FATAL_ERROR_CODES:
                self.stop_error = error
            raise

    def raise_permanent_error(self) -> None:
        """Raise `stop_error` if it is permanent, such as a wrong key.

        Optimizers treat a failed call as a low score, so they would hide it.
        """
        if self.stop_error and self.stop_error.code in PERMANENT_ERROR_CODES:
            raise self.stop_error
