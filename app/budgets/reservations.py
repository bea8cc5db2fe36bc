"""Cost reservations: a request reserves its maximum cost, and commits its actual cost afterwards.

No number of concurrent requests can therefore exceed `max_cost`. A request that is lost in a crash
never commits, so its maximum cost stays reserved.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from weakref import WeakValueDictionary

from app.budgets.queries import Budget, ensure_current_period
from app.db.pool import TRANSIENT_DATABASE_ERRORS
from app.service import Service

POLL_INTERVAL_SECONDS = 0.05
"""How often a waiting request tries again to reserve its cost."""

LEASE_FACTOR = 4 / 3
"""A reservation's lease as a multiple of `settings.lease_duration`, so that it outlasts a claim."""


class BudgetLimitError(Exception):
    """The limit `limit_name` does not allow another request."""

    def __init__(self, limit_name: str) -> None:
        super().__init__(limit_name)
        self.limit_name = limit_name


@dataclass
class Charge:
    """What one request costs a budget. The sender fills it in as the usage becomes known."""

    reserved_cost: Decimal = Decimal()
    cost: Decimal = Decimal()
    input_tokens: int = 0
    output_tokens: int = 0


@asynccontextmanager
async def reserve_cost(service: Service, budget: Budget, cost: Decimal) -> AsyncGenerator[Charge]:
    """Reserve `cost` for one request, and commit the yielded `Charge` when the block exits.

    It waits while the remaining budget is reserved by requests in flight, since most of them cost
    far less than they reserve.

    Raises:
        BudgetLimitError: The request would exceed `max_cost` or `max_requests`.
    """
    locks = service.get_resource(_create_reservation_locks)
    async with locks.setdefault((budget.tenant, budget.scope), asyncio.Lock()):
        while (period_start := await _try_reserve(service, budget, cost)) is None:  # noqa: ASYNC110
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
    charge = Charge(reserved_cost=cost)
    renewal_task = asyncio.create_task(_maintain_lease(service, budget))
    try:
        yield charge
    finally:
        renewal_task.cancel()
        # In an outage the cost stays reserved, which is safe, and the caller keeps its response.
        with suppress(*TRANSIENT_DATABASE_ERRORS):
            await asyncio.shield(_commit_charge(service, budget, period_start, charge))


def _create_reservation_locks(
    _service: Service,
) -> WeakValueDictionary[tuple[str, str], asyncio.Lock]:
    """Return the locks, by tenant and scope, that let only a budget's oldest waiter poll."""
    return WeakValueDictionary()


def _get_lease_duration(service: Service) -> timedelta:
    """Return how long a reservation counts as in flight unless its lease is renewed."""
    return timedelta(seconds=service.settings.lease_duration * LEASE_FACTOR)


async def _try_reserve(service: Service, budget: Budget, cost: Decimal) -> datetime | None:
    """Reserve `cost` and return the period's start, or `None` to retry, or raise at a limit."""
    max_cost = None if budget.max_cost is None else Decimal(str(budget.max_cost))
    async with service.db.connection() as conn:
        period_start = await conn.fetchval(
            """UPDATE budgets
               SET requests = requests + 1, reserved = reserved + $3, open_until = now() + $4
               WHERE tenant = $1 AND scope = $2 AND (started_at + $5 <= now()) IS NOT TRUE
                 AND ($3::numeric = 0 OR cost + reserved + $3 <= $6) IS NOT FALSE
                 AND (requests < $7) IS NOT FALSE
               RETURNING started_at""",
            budget.tenant,
            budget.scope,
            cost,
            _get_lease_duration(service),
            budget.period,
            max_cost,
            budget.max_requests,
        )
        if period_start:
            return period_start
        await ensure_current_period(conn, budget)
        # Once the lease has expired, the reserved cost belongs to lost requests and is never freed.
        request_count, spent_cost = await conn.fetchrow(
            """SELECT requests, cost + CASE WHEN open_until > now() THEN 0 ELSE reserved END
               FROM budgets WHERE tenant = $1 AND scope = $2""",
            budget.tenant,
            budget.scope,
        ) or (0, 0)
    if budget.max_requests is not None and request_count >= budget.max_requests:
        raise BudgetLimitError("max_calls")  # The API's name for `max_requests`.
    if max_cost is not None and cost and spent_cost + cost > max_cost:
        raise BudgetLimitError("max_cost")
    return None


async def _maintain_lease(service: Service, budget: Budget) -> None:
    """Renew `open_until` until cancelled, to show that a request is still in flight."""
    lease_duration = _get_lease_duration(service)
    while True:
        await asyncio.sleep(lease_duration.total_seconds() / 3)
        with suppress(*TRANSIENT_DATABASE_ERRORS):
            async with service.db.connection() as conn:
                await conn.execute(
                    "UPDATE budgets SET open_until = now() + $3 WHERE tenant = $1 AND scope = $2",
                    budget.tenant,
                    budget.scope,
                    lease_duration,
                )


async def _commit_charge(
    service: Service, budget: Budget, period_start: datetime, charge: Charge
) -> None:
    """Replace the reservation with the actual cost, unless a new period has started."""
    async with service.db.connection() as conn:
        await conn.execute(
            """UPDATE budgets
               SET reserved = reserved - $4, cost = cost + $5, input_tokens = input_tokens + $6,
                   output_tokens = output_tokens + $7
               WHERE tenant = $1 AND scope = $2 AND started_at = $3""",
            budget.tenant,
            budget.scope,
            period_start,
            charge.reserved_cost,
            charge.cost,
            charge.input_tokens,
            charge.output_tokens,
        )
