"""The table of jobs. The queue's tables are pgqueuer's."""

import sqlalchemy as sa

from app.db.tables import (
    Id,
    Time,
    define_column,
    define_created_at_column,
    define_nullable_column,
    define_tenant_column,
    metadata,
)

jobs = sa.Table(
    "jobs",
    metadata,
    define_column("id", Id, primary_key=True),
    define_tenant_column(),
    define_column("kind", sa.Text),
    define_column("params", sa.JSON),
    define_column("status", sa.Text, server_default="queued"),
    define_column("done", sa.BigInteger, server_default="0"),
    define_nullable_column("total", sa.BigInteger),
    define_nullable_column("resource", sa.Text),
    define_nullable_column("result", sa.JSON),
    define_nullable_column("error", sa.JSON),
    define_column("starts", sa.Integer, server_default="0"),
    define_column("interruptions", sa.Integer, server_default="0"),
    define_nullable_column("idempotency_key", Id),
    define_nullable_column("request_hash", sa.LargeBinary),
    define_created_at_column(),
    define_nullable_column("started_at", Time),
    define_nullable_column("ended_at", Time),
    sa.Index("jobs_by_tenant", "tenant", "id"),
    sa.UniqueConstraint("tenant", "idempotency_key"),
)
