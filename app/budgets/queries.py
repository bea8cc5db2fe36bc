"""Budgets, their periods and their counts of evaluations."""

from dataclasses import dataclass
from datetime import timedelta

from app.budgets.schemas import Spending
from app.db.pool import Connection


@dataclass(frozen=True)
class Budget:
    """The key and the limits of a budget. Only spending is stored, so limits may change freely."""

    tenant: str
    scope: str
    """What the budget limits, such as `rule:quality`."""
    max_evaluations: int | None = None
    max_cost: float | None = None
    period: timedelta | None = None
    """As in evalr, a period starts with the first evaluation after the previous period ended."""
    max_requests: int | None = None


async def charge_evaluations(conn: Connection, budget: Budget, count: int = 1) -> int:
    """Charge up to `count` evaluations, and return how many `max_evaluations` allowed."""
    await ensure_current_period(conn, budget)
    return await conn.fetchval(
        """WITH allowance AS (
             SELECT greatest(least($3::bigint, $4 - evaluations), 0) AS charged_count FROM budgets
             WHERE tenant = $1 AND scope = $2 FOR UPDATE)
           UPDATE budgets SET evaluations = evaluations + charged_count FROM allowance
           WHERE tenant = $1 AND scope = $2 RETURNING charged_count""",
        budget.tenant,
        budget.scope,
        count,
        budget.max_evaluations,
    )


async def refund_evaluations(conn: Connection, budget: Budget, count: int = 1) -> None:
    """Refund `count` evaluations that were charged but never started."""
    await conn.execute(
        """UPDATE budgets SET evaluations = greatest(evaluations - $3, 0)
           WHERE tenant = $1 AND scope = $2""",
        budget.tenant,
        budget.scope,
        count,
    )


async def get_spending(conn: Connection, budget: Budget) -> Spending:
    """Return the spending of the current period, or zeros if no period is in progress."""
    row = await conn.fetchrow(
        """SELECT started_at AS since, evaluations, requests, input_tokens, output_tokens, cost,
                  reserved
           FROM budgets
           WHERE tenant = $1 AND scope = $2 AND (started_at + $3 <= now()) IS NOT TRUE""",
        budget.tenant,
        budget.scope,
        budget.period,
    )
    return Spending(**row) if row else Spending()


async def delete_budget(conn: Connection, tenant: str, scope: str) -> None:
    """Delete the spending of the budget `scope`, if it has any."""
    await conn.execute("DELETE FROM budgets WHERE tenant = $1 AND scope = $2", tenant, scope)


async def ensure_current_period(conn: Connection, budget: Budget) -> None:
    """Create the budget's row if it has none, or reset its spending if its period has ended."""
    await conn.execute(
        """INSERT INTO budgets (tenant, scope) VALUES ($1, $2)
           ON CONFLICT (tenant, scope) DO UPDATE
           SET started_at = now(), evaluations = 0, requests = 0, input_tokens = 0,
               output_tokens = 0, cost = 0, reserved = 0
           WHERE budgets.started_at + $3 <= now()""",
        budget.tenant,
        budget.scope,
        budget.period,
    )
