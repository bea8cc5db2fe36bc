"""Budget limits under concurrency, on a real Postgres."""

import asyncio
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

import pytest

from app.budgets import reservations
from app.budgets.queries import Budget, charge_evaluations, get_spending
from app.budgets.reservations import BudgetLimitError, reserve_cost
from app.service import open_service
from app.settings import Settings
from tests.harness.servers import create_database, execute_sql


@pytest.fixture(scope="module")
def database_url(postgres):
    url = create_database(postgres, "template1")
    execute_sql(url, "INSERT INTO tenants (name) VALUES ('acme')")
    return url


@pytest.fixture
async def service(database_url):
    async with open_service(Settings(pool_size=4), database_url, acquire_timeout=30) as service:
        yield service


@pytest.fixture
def build_budget(request):
    """A function that returns a budget with the given limits, whose scope is the test's name."""
    return lambda **limits: Budget("acme", request.node.name, **limits)


async def charge_budget(service, budget, count=1):
    async with service.db.connection() as conn:
        return await charge_evaluations(conn, budget, count)


async def fetch_spending(service, budget):
    async with service.db.connection() as conn:
        return await get_spending(conn, budget)


async def test_concurrent_charges_total_exactly_max_evaluations(
    database_url, service, build_budget
):
    budget = build_budget(max_evaluations=10)

    async with open_service(service.settings, database_url, acquire_timeout=30) as other_service:
        charged_counts = await asyncio.gather(
            *(charge_budget(worker, budget, 3) for worker in [service, other_service] * 100)
        )

    assert sum(charged_counts) == (await fetch_spending(service, budget)).evaluations == 10
    assert await charge_budget(service, replace(budget, max_evaluations=12), 5) == 2
    assert await charge_budget(service, replace(budget, max_evaluations=None), 5) == 5


async def test_new_period_starts_at_zero_and_ignores_earlier_requests(service, build_budget):
    budget = build_budget(max_evaluations=1, max_cost=1, period=timedelta(hours=1))
    assert [await charge_budget(service, budget), await charge_budget(service, budget)] == [1, 0]

    async with reserve_cost(service, budget, Decimal(1)) as charge:
        charge.cost = Decimal(1)
        await service.db.pool.execute(
            "UPDATE budgets SET started_at = now() - interval '2 hours' WHERE scope = $1",
            budget.scope,
        )
        assert (await fetch_spending(service, budget)).evaluations == 0
        assert await charge_budget(service, budget) == 1

    spending = await fetch_spending(service, budget)
    assert (spending.cost, spending.reserved) == (0, 0)


async def test_requests_wait_for_reservations_until_the_budget_is_spent(service, build_budget):
    budget = build_budget(max_cost=1)

    async def simulate_request():
        async with reserve_cost(service, budget, Decimal("0.3")) as charge:
            await asyncio.sleep(0.01)
            charge.cost = Decimal("0.1")

    results = await asyncio.gather(*(simulate_request() for _ in range(50)), return_exceptions=True)

    assert results.count(None) == 8
    assert all(isinstance(result, BudgetLimitError) for result in results if result)
    spending = await fetch_spending(service, budget)
    assert (spending.cost, spending.reserved) == (0.8, 0)


async def test_request_lost_in_a_crash_keeps_its_reservation(service, build_budget, monkeypatch):
    monkeypatch.setattr(service.settings, "lease_duration", 0.1)
    budget = build_budget(max_cost=1)
    await charge_budget(service, budget)
    await reservations._try_reserve(service, budget, Decimal("0.8"))

    with pytest.raises(BudgetLimitError, match="max_cost"):
        async with reserve_cost(service, budget, Decimal("0.3")):
            pass

    assert (await fetch_spending(service, budget)).reserved == 0.8
