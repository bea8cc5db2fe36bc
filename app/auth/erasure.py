"""The erasure policy of tenants and their keys."""

from app.auth.tables import keys, tenants
from app.db.lifecycles import Lifecycle, TablePolicy
from app.db.pool import Connection

TABLE_POLICIES = [TablePolicy(tenants, Lifecycle.TENANT), TablePolicy(keys, Lifecycle.TENANT)]


async def delete_keys(conn: Connection, tenant: str) -> None:
    """Delete all of a tenant's API keys."""
    await conn.execute("DELETE FROM keys WHERE tenant = $1", tenant)


async def lock_tenant(conn: Connection, tenant: str) -> None:
    """Lock a tenant's row, which blocks the insertion of rows that reference it."""
    await conn.execute("SELECT FROM tenants WHERE name = $1 FOR UPDATE", tenant)


async def delete_tenant(conn: Connection, tenant: str) -> None:
    """Delete a tenant and, by foreign keys, every row that references it."""
    await conn.execute("DELETE FROM tenants WHERE name = $1", tenant)
