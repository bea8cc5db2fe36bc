"""Waiting for a follower."""

import asyncio
import secrets

import pytest

from app.auth.queries import create_key
from app.db.locks import Lock, acquire_lock
from app.log.followers import Follower, catch_up_follower, fetch_cursors, wait_for_follower
from app.log.workspaces import Workspace


@pytest.fixture
async def workspace(service):
    """A workspace whose `head_seq` is 5."""
    tenant = secrets.token_hex(4)
    async with service.db.connection() as conn:
        await create_key(conn, tenant, ["admin"])
        key = await conn.fetchval(
            "INSERT INTO workspaces (tenant, id, head_seq) VALUES ($1, 'w', 5) RETURNING key",
            tenant,
        )
    return Workspace(key, tenant, "w", 5)


@pytest.fixture
def steps():
    return []


@pytest.fixture
def follower(steps):
    """A follower with an upstream. Both append their ranges to `steps`."""

    def build_follower(name, upstream):
        async def record_range(_conn, log_range):
            steps.append((name, log_range.after_seq, log_range.last_seq))

        return Follower(name, record_range, upstream)

    return build_follower("downstream", build_follower("upstream", None))


async def test_wait_times_out_without_a_worker(service, follower, workspace, steps):
    assert not await wait_for_follower(service, follower, [workspace], timeout=0.1)
    assert steps == []


async def test_concurrent_catch_ups_run_each_step_once_and_wake_a_waiter(
    service, follower, workspace, steps
):
    waiter = asyncio.create_task(wait_for_follower(service, follower, [workspace], timeout=60))
    await asyncio.gather(*(catch_up_follower(service, follower, [workspace]) for _ in range(6)))
    assert await waiter
    assert steps == [("upstream", 0, 5), ("downstream", 0, 5)]


async def test_waiters_hold_no_connection_while_the_workspace_is_locked(
    service, follower, workspace, steps
):
    async with service.db.transaction() as conn:
        await acquire_lock(conn, Lock.WORKSPACE, workspace.key)
        waiters = asyncio.gather(
            *(catch_up_follower(service, follower, [workspace]) for _ in range(12))
        )
        await asyncio.sleep(0.3)
        async with service.db.connection() as other_conn:  # The pool has 4 connections.
            assert await other_conn.fetchval("SELECT 1") == 1
        assert not await wait_for_follower(
            service, follower, [workspace], timeout=0.1, run_steps=True
        )
        assert (waiters.done(), steps) == (False, [])
    await waiters
    assert len(steps) == 2


async def test_timeout_interrupts_a_blocked_step_and_rolls_it_back(service, workspace):
    async def block_step(conn, _log_range):
        await conn.execute("SELECT pg_sleep(300)")

    follower = Follower("blocked", block_step, None)
    async with asyncio.timeout(60):
        assert not await wait_for_follower(
            service, follower, [workspace], timeout=0.2, run_steps=True
        )
        async with service.db.transaction() as conn:
            await acquire_lock(conn, Lock.WORKSPACE, workspace.key)
            assert await fetch_cursors(conn, follower, [workspace.key]) == {workspace.key: 0}
