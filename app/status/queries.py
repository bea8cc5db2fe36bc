"""Reads the health of the database, the workers, the queue and the followers."""

import sqlalchemy as sa
from asyncpg import UndefinedTableError

from app.base.errors import Unavailable
from app.db.migrations import REVISIONS
from app.db.pool import Connection
from app.db.statements import fetch_rows
from app.followers import FOLLOWERS
from app.integrations.pgqueuer.queries import get_oldest_due_item_age
from app.log.tables import cursors, workspaces
from app.status.schemas import FollowerLag, QueuedJob, Readiness, ServiceStatus, WorkerStatus

MAX_HEARTBEAT_AGE_SECONDS = 10


async def get_readiness(conn: Connection) -> Readiness:
    """Return the schema revision, the workers and the queue's age.

    Raises:
        Unavailable: The database's schema is not this release's.
    """
    try:
        revision = await conn.fetchval("SELECT version_num FROM alembic_version")
    except UndefinedTableError:
        revision = "none"
    if revision != REVISIONS[-1]:
        raise Unavailable(
            f"The database has schema {revision}, and this release needs {REVISIONS[-1]}.",
            code="not_migrated",
        )
    workers = await conn.fetch(
        """SELECT id, started_at, age AS heartbeat_age, age < $1 AS alive
           FROM workers, extract(epoch FROM now() - heartbeat_at) AS age ORDER BY id""",
        MAX_HEARTBEAT_AGE_SECONDS,
    )
    return Readiness(
        migration=revision,
        workers=[WorkerStatus(**row) for row in workers],
        oldest_queued_age=await get_oldest_due_item_age(conn),
    )


async def get_service_status(conn: Connection, tenant: str) -> ServiceStatus:
    """Return the readiness, with the tenant's oldest queued job and its followers' lag."""
    job = await conn.fetchrow(
        """SELECT id, kind, created_at FROM jobs
           WHERE tenant = $1 AND status = 'queued' ORDER BY id LIMIT 1""",
        tenant,
    )
    return ServiceStatus(
        **vars(await get_readiness(conn)),
        oldest_queued_job=QueuedJob(**job) if job else None,
        followers=await list_follower_lags(conn, tenant),
    )


async def list_follower_lags(conn: Connection, tenant: str | None) -> list[FollowerLag]:
    """Return each follower's lag over one tenant's workspaces, or over all if it is `None`."""
    names = [follower.name for follower in FOLLOWERS]
    in_scope = sa.true() if tenant is None else workspaces.c.tenant == tenant
    rows = await fetch_rows(
        conn,
        t"""SELECT name, coalesce(sum(head_seq - coalesce(seq, 0)), 0) AS envelopes,
                   count(*) FILTER (WHERE head_seq > coalesce(seq, 0)) AS workspaces
            FROM unnest({names}::text[]) AS name
            LEFT JOIN {workspaces} ON {in_scope}
            LEFT JOIN {cursors} ON workspace = key AND follower = name
            GROUP BY name ORDER BY name""",
    )
    return [FollowerLag(**row) for row in rows]
