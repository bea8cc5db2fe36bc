"""Erases a tenant. It leaves no tombstones, since no key remains that could resend its logs."""

from collections.abc import Iterable
from dataclasses import dataclass

import sqlalchemy as sa

from app.auth import erasure as auth
from app.base.errors import NotFound
from app.db.lifecycles import Condition, Lifecycle, build_batch_delete
from app.db.pool import Connection, Database
from app.db.statements import execute_statement
from app.jobs.erasure import cancel_tenant_jobs
from app.jobs.tables import jobs
from app.log.erasure import begin_clearing, delete_workspace
from app.privacy.policies import list_clearing_order, list_table_policies
from app.privacy.state import ErasureProgress
from app.privacy.workspaces import lock_for_erasure
from app.rules.erasure import pause_tenant_rules


@dataclass(frozen=True)
class TenantSummary:
    """One line of `evalr-server tenants list`."""

    name: str
    workspace_count: int
    key_count: int
    is_being_erased: bool


async def list_tenant_summaries(conn: Connection) -> list[TenantSummary]:
    """Return a summary of every tenant, by name."""
    rows = await conn.fetch(
        """SELECT name,
                  (SELECT count(*) FROM workspaces WHERE tenant = tenants.name AND NOT hidden)
                      AS workspace_count,
                  (SELECT count(*) FROM keys WHERE tenant = tenants.name AND revoked_at IS NULL)
                      AS key_count,
                  EXISTS (SELECT FROM erasures WHERE tenant = tenants.name AND kind = 'tenant')
                      AS is_being_erased
           FROM tenants ORDER BY name"""
    )
    return [TenantSummary(**row) for row in rows]


async def begin_tenant_erasure(conn: Connection, tenant: str) -> None:
    """Delete a tenant's keys and stop its work. From then on, any worker finishes the erasure."""
    if not await conn.fetchval("SELECT true FROM tenants WHERE name = $1", tenant):
        raise NotFound(f"There is no tenant `{tenant}`. `evalr-server tenants list` shows them.")
    await conn.execute(
        """INSERT INTO erasures (id, tenant, kind, tally) VALUES ('tenant ' || $1, $1, 'tenant', $2)
           ON CONFLICT DO NOTHING""",
        tenant,
        ErasureProgress(),
    )
    await auth.delete_keys(conn, tenant)
    await pause_tenant_rules(conn, tenant)
    await cancel_tenant_jobs(conn, tenant)


async def finish_tenant_erasure(db: Database, tenant: str) -> None:
    """Delete all of a tenant's rows, one batch per transaction, if its erasure has begun."""
    has_more = True
    while has_more:
        async with db.transaction() as conn:
            has_more = await _erase_tenant_batch(conn, tenant)


async def _erase_tenant_batch(conn: Connection, tenant: str) -> bool:
    """Delete one batch of a tenant's rows. Return whether any may remain."""
    has_begun = await conn.fetchval(
        "SELECT true FROM erasures WHERE tenant = $1 AND kind = 'tenant' FOR UPDATE", tenant
    )
    if not has_begun:
        return False
    if key := await _find_first_workspace_key(conn, tenant):
        await _erase_workspace_batch(conn, tenant, key)
        return True
    # The tenant's foreign keys would delete these large tables' rows in one transaction.
    large_tables = [
        (policy.table, policy.select_tenant_rows(tenant))
        for policy in list_table_policies(Lifecycle.SNAPSHOT)
        if policy.select_tenant_rows
    ]
    if await _delete_first_batch(conn, [*large_tables, (jobs, jobs.c.tenant == tenant)]):
        return True
    # A delivery that was authenticated before the keys were deleted may still create a workspace.
    await auth.lock_tenant(conn, tenant)
    if await _find_first_workspace_key(conn, tenant):
        return True
    await auth.delete_tenant(conn, tenant)
    return False


async def _find_first_workspace_key(conn: Connection, tenant: str) -> int | None:
    """Return the lowest key of a tenant's workspaces, or `None` if none is left."""
    return await conn.fetchval("SELECT min(key) FROM workspaces WHERE tenant = $1", tenant)


async def _erase_workspace_batch(conn: Connection, tenant: str, key: int) -> None:
    """Delete one batch of the rows of the workspace `key`, or the workspace once it has none."""
    workspace = await lock_for_erasure(conn, tenant, key)
    if workspace is None:
        return
    await begin_clearing(conn, workspace, is_erasure=True)
    policies = list_clearing_order() + list_table_policies(Lifecycle.SNAPSHOT, Lifecycle.TOMBSTONE)
    selections = [(policy.table, policy.table.c.workspace == key) for policy in policies]
    if not await _delete_first_batch(conn, selections):
        await delete_workspace(conn, workspace)


async def _delete_first_batch(
    conn: Connection, selections: Iterable[tuple[sa.Table, Condition]]
) -> bool:
    """Delete a batch from the first table that has matching rows. Return whether any had."""
    for table, condition in selections:
        if await execute_statement(conn, build_batch_delete(table, condition)):
            return True
    return False
