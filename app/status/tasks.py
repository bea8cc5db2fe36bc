"""The heartbeat by which a worker reports that it is alive."""

import asyncio
import logging
from contextlib import suppress

from app.base.identifiers import generate_id
from app.db.pool import CONNECT_TIMEOUT_SECONDS, TRANSIENT_DATABASE_ERRORS
from app.jobs.periodic import PeriodicTask
from app.service import Service

logger = logging.getLogger(__name__)


async def record_heartbeat(service: Service) -> None:
    """Update this worker's row, and delete those of workers that died over an hour ago.

    It shares the event loop and the pool with the worker's tasks, so it stops if they are stuck.
    """
    async with service.db.connection() as conn:
        await conn.execute(
            """WITH expired AS (
                   DELETE FROM workers WHERE heartbeat_at < now() - interval '1 hour' AND id <> $1
               )
               INSERT INTO workers (id) VALUES ($1)
               ON CONFLICT (id) DO UPDATE SET heartbeat_at = now()""",
            service.get_resource(_register_worker),
        )


def _register_worker(service: Service) -> str:
    """Generate and return this worker's id, and schedule the deletion of its row at shutdown.

    A worker that stops in an orderly way therefore never shows as dead.
    """
    worker_id = generate_id("worker")

    async def delete_worker() -> None:
        with suppress(TimeoutError, *TRANSIENT_DATABASE_ERRORS):
            async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS), service.db.connection() as conn:
                await conn.execute("DELETE FROM workers WHERE id = $1", worker_id)

    logger.info("A worker started", extra={"worker": worker_id})
    service.exit_stack.push_async_callback(delete_worker)
    return worker_id


PERIODIC_TASKS = [PeriodicTask("heartbeat", record_heartbeat, poll_intervals=2)]
