"""Runs the items of the task queue in a worker."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import timedelta

from pgqueuer import Job as QueueItem
from pgqueuer.errors import RetryRequested
from pydantic_core import from_json

from app.db.pool import TRANSIENT_DATABASE_ERRORS, open_database
from app.integrations.pgqueuer.driver import (
    DriverAbortedError,
    RetryingDriver,
    create_queue_manager,
    run_queue_manager,
)
from app.jobs.queue import QueueTask
from app.service import Service

logger = logging.getLogger(__name__)

DRAIN_TIMEOUT_SECONDS = 5.0
"""How long a stopping worker lets its items run, before it returns them to the queue."""

OUTAGE_RETRY_DELAY = timedelta(seconds=0.5)


async def consume_queue(
    service: Service, tasks: Sequence[QueueTask], stop_requested: asyncio.Event
) -> None:
    """Run the queued items of `tasks` until `stop_requested` is set, then drain them."""
    # A separate pool, so that busy jobs never delay the heartbeats.
    async with open_database(service.database_url, size=2) as db:
        service.notifier.timeout_callbacks.append(db.terminate_connections)
        driver = RetryingDriver(db, service.notifier)
        manager = create_queue_manager(driver)
        running_items: set[asyncio.Task[None]] = set()
        for task in tasks:
            manager.entrypoint(task.name)(_build_item_handler(service, task, running_items))
        lease_duration = timedelta(seconds=service.settings.lease_duration)
        manager_task = asyncio.create_task(run_queue_manager(manager, lease_duration))
        manager_task.add_done_callback(lambda _: stop_requested.set())
        await stop_requested.wait()
        manager.shutdown.set()
        await asyncio.wait([manager_task], timeout=DRAIN_TIMEOUT_SECONDS)
        for item_task in running_items:
            item_task.cancel()
        await asyncio.wait([manager_task], timeout=DRAIN_TIMEOUT_SECONDS)
        driver.abort()
        with suppress(DriverAbortedError):
            await manager_task


def _build_item_handler(
    service: Service, task: QueueTask, running_items: set[asyncio.Task[None]]
) -> Callable[[QueueItem], Awaitable[None]]:
    """Build pgqueuer's handler for `task`, which requeues an item that fails or is cancelled."""

    async def handle_item(item: QueueItem) -> None:
        item_task = asyncio.ensure_future(task.run(service, from_json(item.payload or b"null")))
        running_items.add(item_task)
        try:
            await item_task
        except asyncio.CancelledError:  # pgqueuer would drop the item.
            raise RetryRequested(reason="the worker is stopping") from None
        except TRANSIENT_DATABASE_ERRORS:
            # Retry through the queue, since another worker may have the item by now.
            raise RetryRequested(OUTAGE_RETRY_DELAY, reason="an outage") from None
        except Exception:
            logger.exception("A task failed, and will be retried", extra={"task": task.name})
            raise RetryRequested(timedelta(seconds=2 ** min(item.attempts, 6))) from None
        finally:
            running_items.discard(item_task)

    return handle_item
