"""The state that one process shares between its requests or its jobs."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from app.base.concurrency import run_in_background
from app.cel.expressions import CelRuntime
from app.config import Config, load_config
from app.db.notifications import Notifier
from app.db.pool import Database, open_database
from app.settings import Settings


@dataclass(frozen=True, eq=False)
class Service:
    """A process's settings, configuration, connections and per-feature resources."""

    settings: Settings
    config: Config
    database_url: str
    db: Database
    notifier: Notifier
    cel: CelRuntime
    exit_stack: AsyncExitStack
    """Unwound when the service closes. A resource registers its clean-up here."""
    _resources: dict[object, Any] = field(default_factory=dict)

    def get_resource[T](self, factory: Callable[[Service], T]) -> T:
        """Return this service's one result of `factory(service)`, creating it on first use.

        Features keep their caches, pools and concurrency limits here, not in module globals.
        """
        if factory not in self._resources:
            self._resources[factory] = factory(self)
        return self._resources[factory]


@asynccontextmanager
async def open_service(
    settings: Settings,
    database_url: str,
    *,
    acquire_timeout: float = 5,
    config: Config | None = None,
) -> AsyncGenerator[Service]:
    """Open a `Service`, and close its connections and resources when the block exits.

    `acquire_timeout` is how many seconds to wait for a pooled connection: short for requests, which
    should fail fast, and longer for jobs. `config` replaces the `EVALR_CONFIG` file.
    """
    config = config or load_config(settings.config)
    notifier = Notifier(
        database_url,
        poll_interval=settings.poll_interval,
        response_timeout=settings.database_timeout,
    )
    async with (
        open_database(database_url, size=settings.pool_size, acquire_timeout=acquire_timeout) as db,
        run_in_background(notifier.maintain_connection()),
        aclosing(CelRuntime()) as cel,
        AsyncExitStack() as exit_stack,
    ):
        notifier.timeout_callbacks.append(db.terminate_connections)
        yield Service(settings, config, database_url, db, notifier, cel, exit_stack)
