"""The task queue, on pgqueuer. Each item is delivered at least once.

An item goes to another worker when its heartbeat expires, so after a stall two workers may run it
at the same time.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pydantic_core import to_json

from app.db.pool import Connection
from app.integrations.pgqueuer.queries import insert_queue_items
from app.service import Service


@dataclass(frozen=True)
class QueueTask:
    """A function that is called with each item's JSON payload, and again if it fails."""

    name: str
    run: Callable[[Service, Any], Awaitable[None]]


async def enqueue_items(
    conn: Connection, task_name: str, payloads: Sequence[Any], *, delay: timedelta | None = None
) -> None:
    """Enqueue one item per payload, in the transaction of `conn`."""
    await insert_queue_items(conn, task_name, [to_json(payload) for payload in payloads], delay)
