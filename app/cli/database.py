"""Gives a command a migrated database, whether or not the service is running."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from app.db.embedded import run_embedded_postgres
from app.db.migrations import migrate_database
from app.db.pool import Connection, open_database
from app.settings import Settings, read_settings


def provide_database(settings: Settings, *, exclusive: bool) -> AbstractContextManager[str]:
    """Provide the URL of the configured Postgres, or else run the embedded one for the block."""
    if settings.database_url:
        return nullcontext(settings.database_url.get_secret_value())
    return run_embedded_postgres(settings.data_dir, exclusive=exclusive)


@contextmanager
def provide_migrated_database(settings: Settings, *, exclusive: bool = False) -> Generator[str]:
    """Yield the database's URL, after applying any pending migrations."""
    with provide_database(settings, exclusive=exclusive) as url:
        migrate_database(url)
        yield url


def run_transaction[T](url: str, operation: Callable[[Connection], Awaitable[T]]) -> T:
    """Run `operation` in one transaction, on a new event loop, and return its result."""

    async def connect_and_run() -> T:
        async with open_database(url, size=1) as db, db.transaction() as conn:
            return await operation(conn)

    return asyncio.run(connect_and_run())


def run_in_configured_database[T](operation: Callable[[Connection], Awaitable[T]]) -> T:
    """Run `operation` in one transaction on the database that the settings name."""
    with provide_migrated_database(read_settings(), exclusive=True) as url:
        return run_transaction(url, operation)
