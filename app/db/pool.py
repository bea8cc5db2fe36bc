"""The asyncpg connection pool. `json` columns map to Python values, and keep their key order."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import asyncpg
from asyncpg.pool import PoolConnectionProxy
from pydantic_core import from_json, to_json

from app.base.errors import Unavailable
from app.base.retries import RetryPolicy

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    type Connection = PoolConnectionProxy[asyncpg.Record]
else:
    Connection = PoolConnectionProxy
type Row = asyncpg.Record

CONNECT_TIMEOUT_SECONDS = 5.0
UNAVAILABLE_MESSAGE = "The database is unreachable or overloaded. Try again shortly."

TRANSIENT_DATABASE_ERRORS = (
    Unavailable,
    ConnectionError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.TransactionRollbackError,
)
"""Outages and deadlocks: the operation is not at fault, and may succeed when it is retried."""

DRIVER_ERRORS = (
    OSError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)

_OUTAGE_RETRY_POLICY = RetryPolicy(
    is_retryable=lambda error: isinstance(error, TRANSIENT_DATABASE_ERRORS),
    initial_delay_seconds=0.25,
    max_delay_seconds=1,
)

_SESSION_SETTINGS = """
    -- JIT compilation takes longer than any of our queries.
    SET jit = off;
    -- The queries depend on these, whatever the server's defaults are.
    SET timezone = 'UTC';
    SET default_transaction_isolation = 'read committed';
    SET statement_timeout = 0;
    SET lock_timeout = 0;
    -- An unreachable machine or a hung process must not keep its locks.
    SET tcp_keepalives_idle = 10;
    SET tcp_keepalives_interval = 5;
    SET tcp_keepalives_count = 4;
    SET idle_in_transaction_session_timeout = '10min'"""


class Database:
    """A connection pool that connects on demand and reports a lost connection as `Unavailable`."""

    def __init__(self, url: str, size: int, acquire_timeout: float) -> None:
        self._acquire_timeout = acquire_timeout
        self._connections: WeakSet[asyncpg.Connection] = WeakSet()
        self._interrupted_pids: set[int] = set()
        self.pool = asyncpg.create_pool(
            url,
            min_size=0,
            max_size=size,
            max_inactive_connection_lifetime=60,
            timeout=CONNECT_TIMEOUT_SECONDS,
            init=self._initialize_connection,
            reset=self._reset_connection,
        )

    @asynccontextmanager
    async def connection(self) -> AsyncGenerator[Connection]:
        """Acquire a connection in autocommit mode, and release it when the block exits."""
        try:
            conn = await self.pool.acquire(timeout=self._acquire_timeout)
        except DRIVER_ERRORS as error:
            raise Unavailable(UNAVAILABLE_MESSAGE) from error
        cancellation_count, backend_pid = _count_cancellations(), conn.get_server_pid()
        self._interrupted_pids.add(backend_pid)
        try:
            yield conn
            self._interrupted_pids.discard(backend_pid)
        except DRIVER_ERRORS as error:
            if isinstance(error, asyncpg.DeadlockDetectedError):  # Callers retry it silently.
                logger.warning("A transaction was rolled back by a deadlock", exc_info=error)
            if isinstance(error, asyncpg.ReadOnlySQLTransactionError) and not _is_closed(conn):
                conn.terminate()  # After a failover, a new connection reaches the new primary.
            if not _is_closed(conn):
                raise
            if _count_cancellations() > cancellation_count:
                # The rollback's failure must not mask the cancellation.
                raise asyncio.CancelledError from error
            raise Unavailable("The database connection was lost. Try again shortly.") from error
        finally:
            with suppress(*DRIVER_ERRORS):  # The pool closes a connection that it cannot reset.
                await self.pool.release(conn, timeout=CONNECT_TIMEOUT_SECONDS)

    @asynccontextmanager
    async def transaction(self) -> AsyncGenerator[Connection]:
        """Begin a transaction, which commits if the block exits without an error."""
        async with self.connection() as conn, conn.transaction():
            yield conn

    @asynccontextmanager
    async def snapshot(self) -> AsyncGenerator[Connection]:
        """Begin a read-only transaction whose queries all see the same snapshot."""
        async with (
            self.connection() as conn,
            conn.transaction(isolation="repeatable_read", readonly=True),
        ):
            yield conn

    def terminate_connections(self) -> None:
        """Close every connection at once. Queries in flight raise `Unavailable`."""
        for conn in list(self._connections):
            conn.terminate()

    async def _reset_connection(self, conn: Any) -> None:
        """Synchronize a connection that an error or a cancellation interrupted.

        A statement that was prepared but never executed leaves a transaction open, unknown to
        asyncpg. Other connections need no round trip.
        """
        backend_pid = conn.get_server_pid()
        if backend_pid in self._interrupted_pids:
            self._interrupted_pids.discard(backend_pid)
            await conn.execute("SELECT")

    async def _initialize_connection(self, conn: Any) -> None:
        """Track a new connection, and set its `json` codec and its session settings."""
        self._connections.add(conn)
        await conn.set_type_codec(
            "json", schema="pg_catalog", format="binary", encoder=_encode_json, decoder=from_json
        )
        await conn.execute(_SESSION_SETTINGS)


@asynccontextmanager
async def open_database(
    url: str, *, size: int, acquire_timeout: float = 30
) -> AsyncGenerator[Database]:
    """Open a pool of `size` connections, each awaited for up to `acquire_timeout` seconds."""
    db = Database(url, size, acquire_timeout)
    await db.pool
    try:
        yield db
    finally:
        with suppress(*DRIVER_ERRORS):
            await asyncio.wait_for(db.pool.close(), 1)


async def retry_on_outage[T](operation: Callable[[], Awaitable[T]]) -> T:
    """Return the result of `operation`, retrying without limit on `TRANSIENT_DATABASE_ERRORS`."""
    return await _OUTAGE_RETRY_POLICY.call(operation)


def _encode_json(value: object) -> bytes:
    """Serialize a `json` parameter. `bytes` are taken as JSON that is already serialized."""
    return value if isinstance(value, bytes) else to_json(value, inf_nan_mode="null")


def _count_cancellations() -> int:
    """Return the number of pending cancellation requests of the current asyncio task."""
    task = asyncio.current_task()
    return task.cancelling() if task else 0


def _is_closed(conn: Connection) -> bool:
    """Return whether `conn` is closed, even if the pool has already reclaimed it."""
    try:
        return conn.is_closed()
    except asyncpg.InterfaceError:  # The pool has already reclaimed the closed connection.
        return True
