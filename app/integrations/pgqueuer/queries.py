"""Every query on pgqueuer's tables. The library is slow to import, so it is imported late."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from app.db.pool import Connection

if TYPE_CHECKING:
    from alembic.script import ScriptDirectory
    from pgqueuer import DBSettings


def create_queue_settings() -> DBSettings:
    """Return pgqueuer's default object names, which the migrations create.

    `DBSettings()` would take them from variables as common as `CHANNEL` and `FUNCTION`.
    """
    from pgqueuer import DBSettings

    return DBSettings.model_construct()


async def insert_queue_items(
    conn: Connection, entrypoint: str, payloads: Sequence[bytes], delay: timedelta | None
) -> None:
    """Insert one item for each of `payloads`, due after `delay`, in the transaction of `conn`."""
    from pgqueuer import Queries

    count = len(payloads)
    await Queries.from_asyncpg_connection(conn, create_queue_settings()).enqueue(
        [entrypoint] * count, list(payloads), priority=[0] * count, execute_after=[delay] * count
    )


async def get_oldest_due_item_age(conn: Connection) -> float | None:
    """Return for how many seconds the oldest queued item has been due, or `None` if none is."""
    return await conn.fetchval(
        """SELECT extract(epoch FROM now() - min(execute_after)) FROM pgqueuer
           WHERE status = 'queued' AND execute_after <= now()"""
    )


async def delete_old_queue_history(conn: Connection) -> None:
    """Delete pgqueuer's log entries and statistics that are more than an hour old."""
    for table in ("pgqueuer_log", "pgqueuer_statistics"):
        await conn.execute(f"DELETE FROM {table} WHERE created < now() - interval '1 hour'")


def pin_initial_queue_schema(migrations: ScriptDirectory) -> None:
    """Make migration 0001 install the schema of pgqueuer 1.6, whatever version is installed.

    That migration is released, so it cannot be edited, and it gets its SQL from the library through
    a call that 2.x no longer accepts. With the SQL pinned, later migrations start from the same
    schema in a new database as in an upgraded one.
    """
    revision = migrations.get_revision("0001")
    sql_path = Path(revision.path).with_name("0001_pgqueuer_schema.sql")
    query_builder = SimpleNamespace(build_install_query=sql_path.read_text)
    vars(revision.module)["QueryBuilderEnvironment"] = lambda: query_builder
