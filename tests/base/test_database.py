"""A connection returns to the pool with no open transaction."""

import asyncio
from contextlib import suppress

import asyncpg

from app.db.pool import open_database


async def get_snapshot_isolation_level(db):
    """Return the isolation level of a new snapshot, which an open transaction would change."""
    async with db.snapshot() as conn:
        return await conn.fetchval("SHOW transaction_isolation")


async def test_prepared_but_unexecuted_statement_leaves_no_open_transaction(postgres):
    async with open_database(postgres, size=1) as db:
        with suppress(asyncpg.DataError):
            async with db.connection() as conn:
                await conn.fetch("SELECT $1::int", "not a number")
        assert await get_snapshot_isolation_level(db) == "repeatable read"


async def test_cancellation_at_any_point_leaves_no_open_transaction(postgres):
    async def run_query(number):
        async with db.connection() as conn:
            await conn.fetch(f"SELECT $1::int + {number}", 1)

    async with open_database(postgres, size=1) as db:
        for number in range(200):
            task = asyncio.create_task(run_query(number))
            for _ in range(number % 40):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert await get_snapshot_isolation_level(db) == "repeatable read"
