"""Runs migrations on the database that the service would use, one process at a time."""

import asyncio
from contextlib import nullcontext

import asyncpg
from alembic import context
from sqlalchemy import Connection, NullPool, func, select
from sqlalchemy.ext.asyncio import create_async_engine

import app.tables  # noqa: F401
from app.cli.database import provide_database
from app.db.locks import Lock
from app.db.tables import metadata
from app.integrations.pgqueuer.queries import pin_initial_queue_schema
from app.settings import read_settings


def run_migrations(conn: Connection) -> None:
    """Run Alembic's command on `conn`, holding the migration lock."""
    conn.execute(select(func.pg_advisory_xact_lock(Lock.MIGRATION.compute_key())))
    context.configure(
        connection=conn,
        target_metadata=metadata,
        include_name=lambda name, _kind, _parents: not (name or "").startswith("pgqueuer"),
    )
    pin_initial_queue_schema(context.script)
    context.run_migrations()


async def connect_and_migrate(url: str) -> None:
    """Run the migrations in one transaction on the database at `url`."""
    # asyncpg reads the URL itself, since it knows libpq's options and SQLAlchemy does not.
    engine = create_async_engine(
        "postgresql+asyncpg://", async_creator=lambda: asyncpg.connect(url), poolclass=NullPool
    )
    async with engine.begin() as conn:
        await conn.run_sync(run_migrations)


configured_url = context.config.attributes.get("url")
database = (
    nullcontext(configured_url)
    if configured_url
    else provide_database(read_settings(), exclusive=True)
)
with database as url:
    asyncio.run(connect_and_migrate(url))
