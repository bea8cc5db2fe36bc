"""Periodic tasks, which every worker runs for as long as it is up."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from app.db.pool import TRANSIENT_DATABASE_ERRORS
from app.service import Service

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PeriodicTask:
    """A function that is called repeatedly, and again after a failure, but never concurrently."""

    name: str
    run: Callable[[Service], Awaitable[bool | None]]
    """Returns `True` to run again at once. A dispatcher with its own loop never returns."""
    poll_intervals: float = 1
    """The time between runs, as a multiple of `Settings.poll_interval`."""
    wake_topic: str | None = None
    """A notification on this topic ends the wait early."""
    cooldown_seconds: float = 0
    """The minimum time between runs, which batches a stream of notifications."""


async def run_periodically(service: Service, task: PeriodicTask) -> None:
    """Run `task` until cancelled. After a failure it runs again in one poll interval."""
    poll_interval = service.settings.poll_interval
    with service.notifier.subscribe(task.wake_topic or "") as subscription:
        while True:
            try:
                has_more = await task.run(service)
            except Exception as error:
                if not isinstance(error, TRANSIENT_DATABASE_ERRORS):
                    logger.exception("A periodic task failed", extra={"task": task.name})
                await asyncio.sleep(poll_interval)
                continue
            if not has_more:
                await subscription.wait_for_keys(task.poll_intervals * poll_interval)
            await asyncio.sleep(task.cooldown_seconds)
