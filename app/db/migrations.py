"""Migrates a database to the schema that this release expects."""

import asyncio
from pathlib import Path

import asyncpg

from app.base.errors import ConfigurationError
from app.db.pool import DRIVER_ERRORS

MIN_POSTGRES_VERSION = 15

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
MIGRATIONS_DIRECTORY = next(
    directory
    for directory in (_PACKAGE_DIRECTORY / "migrations", _PACKAGE_DIRECTORY.parent / "migrations")
    if directory.exists()
)
"""Inside the package in a wheel, and beside it in a checkout."""

REVISIONS = sorted(
    path.name.partition("_")[0] for path in MIGRATIONS_DIRECTORY.glob("versions/[0-9]*.py")
)


def migrate_database(url: str) -> None:
    """Apply any pending migrations, or raise `ConfigurationError`.

    Several processes may call it at once. Alembic is imported only if a migration is pending.
    """
    revision = asyncio.run(_read_schema_revision(url))
    if revision == REVISIONS[-1]:
        return
    if revision is not None and revision not in REVISIONS:
        raise ConfigurationError(
            f"The database has schema {revision}, which is a newer release's or another program's; "
            "upgrade, or give evalr-server a database of its own"
        )
    from alembic import command
    from alembic.config import Config
    from sqlalchemy.exc import DBAPIError

    config = Config(attributes={"url": url})
    config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
    try:
        command.upgrade(config, "head")
    except (DBAPIError, *DRIVER_ERRORS) as error:
        cause = str(getattr(error, "driver_exception", error)).partition("\n")[0]
        raise ConfigurationError(
            f"EVALR_DATABASE_URL: cannot migrate: {cause}; "
            "the service needs a database of its own, which its user owns"
        ) from None


async def _read_schema_revision(url: str) -> str | None:
    """Return the database's Alembic revision, or `None` if it has never been migrated.

    Raises:
        ConfigurationError: Postgres is unreachable or too old, or the database is unreadable or
            not UTF8.
    """
    try:
        conn = await asyncpg.connect(url, timeout=10)
    except (*DRIVER_ERRORS, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split()) or "no response"
        raise ConfigurationError(
            f"EVALR_DATABASE_URL: cannot connect to Postgres: {cause}"
        ) from None
    try:
        if (major := conn.get_server_version().major) < MIN_POSTGRES_VERSION:
            raise ConfigurationError(
                f"Postgres {major} is too old; use {MIN_POSTGRES_VERSION} or later"
            )
        if (encoding := await conn.fetchval("SHOW server_encoding")) != "UTF8":
            raise ConfigurationError(f"The database's encoding is {encoding}; create it as UTF8")
        return await conn.fetchval("SELECT version_num FROM alembic_version")
    except asyncpg.UndefinedTableError:
        return None
    except DRIVER_ERRORS as error:
        raise ConfigurationError(f"EVALR_DATABASE_URL: cannot read the database: {error}") from None
    finally:
        conn.terminate()
