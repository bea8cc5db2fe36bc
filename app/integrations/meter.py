"""The meter, which totals the usage of the calls in a block and charges them to a budget.

It is a context variable, because the calls are made from inside evalr, DSPy and providers' SDKs.
"""

import math
from collections.abc import AsyncGenerator, Generator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal

from genai_prices import Usage

from app.budgets.queries import Budget
from app.budgets.reservations import BudgetLimitError, Charge, reserve_cost
from app.config import ModelConfig
from app.integrations.errors import CallFailed, OverBudget
from app.integrations.models.prices import compute_cost, compute_max_cost
from app.service import Service

DEFAULT_RETRY_TIMEOUT_SECONDS = 600.0


@dataclass
class Meter:
    """The limits and total usage of a block's calls. A total is `None` if a part is unknown."""

    service: Service
    budget: Budget | None
    retry_timeout: float
    """For how many seconds rate limits and retries may delay one call."""
    request_timeout: float = math.inf
    """Seconds that one request may take, if that is less than its callee's `timeout`."""
    request_count: int = 0
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    cost: float | None = 0.0
    wait_seconds: float = 0.0
    """Time that is not latency: spent in queues, in failed attempts, and between attempts."""
    last_response_text: str | None = None
    """The body of the last response from a model, to report when an SDK cannot parse it."""

    def add_cost(self, cost: float | Decimal | None) -> None:
        """Add `cost`, in USD, to the total. `None` makes the total unknown."""
        self.cost = None if cost is None or self.cost is None else self.cost + float(cost)

    def record_usage(self, model: ModelConfig, usage: Usage | None, charge: Charge) -> None:
        """Add one response's `usage` to the totals, and set its `charge`.

        If `usage` is `None`, the totals become unknown and `charge` is left as it is.
        """
        if usage is None:
            self.cost = self.input_tokens = self.output_tokens = None
            return
        cost = compute_cost(model, usage)
        self.add_cost(cost)
        charge.cost = cost or Decimal()
        charge.input_tokens = int(usage.input_tokens)
        charge.output_tokens = int(usage.output_tokens)
        if self.input_tokens is not None and self.output_tokens is not None:
            self.input_tokens += charge.input_tokens
            self.output_tokens += charge.output_tokens

    @asynccontextmanager
    async def charge_request(
        self, model: ModelConfig, request_bytes: int
    ) -> AsyncGenerator[Charge]:
        """Reserve one request's maximum cost in the budget, if any, and commit its charge at exit.

        Raises:
            OverBudget: The request would exceed a limit of the budget.
            CallFailed: The budget has a `max_cost`, but the model has no known price.
        """
        if self.budget is None:
            yield Charge()
            return
        max_cost = compute_max_cost(model, request_bytes)
        if max_cost is None and self.budget.max_cost is not None:
            raise CallFailed(
                "not_configured",
                f"The price of the model `{model.name}` is unknown, so `max_cost` cannot be "
                "enforced. The operator can set its input_price and output_price.",
            )
        try:
            async with reserve_cost(self.service, self.budget, max_cost or Decimal()) as charge:
                yield charge
        except BudgetLimitError as error:
            raise OverBudget(error.limit_name) from None


_current_meter: ContextVar[Meter] = ContextVar("meter")


@contextmanager
def open_meter(
    service: Service,
    budget: Budget | None = None,
    *,
    retry_timeout: float = DEFAULT_RETRY_TIMEOUT_SECONDS,
) -> Generator[Meter]:
    """Meter the calls in the block, including those of the tasks and threads that it starts."""
    meter = Meter(service, budget, retry_timeout)
    token = _current_meter.set(meter)
    try:
        yield meter
    finally:
        _current_meter.reset(token)


def get_current_meter() -> Meter:
    """Return the meter of the innermost `open_meter` block. Raise `RuntimeError` outside one."""
    try:
        return _current_meter.get()
    except LookupError:
        raise RuntimeError("Models and judges must be called inside `open_meter`.") from None
