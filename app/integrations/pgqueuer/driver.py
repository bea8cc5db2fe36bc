"""The driver and the manager through which a worker consumes the queue."""

from collections.abc import Callable
from datetime import timedelta

from pgqueuer import AsyncpgPoolDriver, Queries, QueueManager

from app.db.notifications import Notifier
from app.db.pool import Database, retry_on_outage
from app.integrations.pgqueuer.queries import create_queue_settings


class DriverAbortedError(Exception):
    """The worker is stopping. Other workers take its items when their heartbeats expire."""


class RetryingDriver(AsyncpgPoolDriver):
    """A pgqueuer driver that retries queries during a database outage.

    pgqueuer's own driver fails on an outage, and does not `LISTEN` again after one.
    """

    def __init__(self, db: Database, notifier: Notifier) -> None:
        super().__init__(db.pool)
        self._db = db
        self._notifier = notifier
        self._is_aborted = False

    def abort(self) -> None:
        """Fail pending and future queries, so that a stopping worker does not wait for Postgres."""
        self._is_aborted = True
        self._db.terminate_connections()

    async def fetch(self, query: str, *args: object) -> list[dict[str, object]]:
        """Return the rows of `query`, retrying until Postgres responds or `abort` is called."""

        async def fetch_once() -> list[dict[str, object]]:
            if self._is_aborted:
                raise DriverAbortedError
            async with self._db.connection() as conn:
                return [dict(row) for row in await conn.fetch(query, *args)]

        return await retry_on_outage(fetch_once)

    async def execute(self, query: str, *args: object) -> str:
        """Run `query` as `fetch` does. The command tag is empty, since pgqueuer never reads it."""
        await self.fetch(query, *args)
        return ""

    async def notify(self, channel: str, payload: str) -> None:
        """Send a notification on `channel`."""
        await self.fetch("SELECT pg_notify($1, $2)", channel, payload)

    async def add_listener(self, channel: str, callback: Callable[[str], None]) -> None:
        """Subscribe `callback` to `channel` on the process's listener, which reconnects."""
        await self._notifier.add_channel_handler(channel, callback)


def create_queue_manager(driver: RetryingDriver) -> QueueManager:
    """Return a queue manager that reaches Postgres through `driver`."""
    return QueueManager(Queries(driver, create_queue_settings()))


async def run_queue_manager(manager: QueueManager, heartbeat_timeout: timedelta) -> None:
    """Dispatch items until `manager.shutdown` is set and the running items have ended.

    An item whose heartbeat is older than `heartbeat_timeout` is dispatched again.
    """
    await manager.run(
        dequeue_timeout=timedelta(seconds=1),
        heartbeat_timeout=heartbeat_timeout,
        # No limit. With the default of 100, one tenant's long items could block all others.
        max_concurrent_tasks=0,
    )
