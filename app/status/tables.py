"""The table of workers' heartbeats."""

import sqlalchemy as sa

from app.db.tables import Id, Time, define_column, metadata

workers = sa.Table(
    "workers",
    metadata,
    define_column("id", Id, primary_key=True),
    define_column("started_at", Time, server_default=sa.func.now()),
    define_column("heartbeat_at", Time, server_default=sa.func.now()),
)
