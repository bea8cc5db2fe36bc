"""`Connector`, which an artifactr application runs in order to be evaluated by evalr-server."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine, Mapping
from typing import Self

from artifactr.agent import EndedTurn
from artifactr.core import Actor, SystemActor
from artifactr.workspace import Workspaces

from evalr_connector.client import ServiceClient
from evalr_connector.errors import ErrorLogger
from evalr_connector.scheduler import DeliveryScheduler
from evalr_connector.serialization import JsonObject, sanitize_json
from evalr_connector.write_back import VerdictWriter

type Labels = Mapping[str, str] | Callable[[EndedTurn], Mapping[str, str]]

DEFAULT_ACTOR = SystemActor(name="evalr-connector")
SHUTDOWN_TIMEOUT_SECONDS = 5.0


class Connector:
    """Replicates a tenant's logs to evalr-server, and writes its verdicts back as feedback.

    Pass it to the `Runner` in `evaluators`, and enter it with `async with` in the application's
    lifespan. It never blocks or fails a turn, loses no envelope during an outage of the service,
    and can run in any number of server processes at once.

    Args:
        workspaces: The application's workspaces.
        url: The service's base URL.
        api_key: A key with the scope `ingest`. It determines the tenant in the service.
        tenant: The artifactr tenant to replicate. Run one connector for each tenant.
        actor: The actor that the connector reads as. Whatever the `hidden` and `authorize` hooks
            withhold from this actor is never sent.
        labels: Strings to store with each turn, such as the prompt's version, or a function that
            returns them for an ended turn.
        write_back: Whether to write the service's verdicts to their workspaces as feedback.
        poll_interval: Seconds between polls of an active workspace, which detect events outside
            turns. The delay for an idle workspace grows to 60 times this value.

    Raises:
        ValueError: `url`, `api_key` or `poll_interval` is invalid.
    """

    def __init__(
        self,
        workspaces: Workspaces,
        *,
        url: str,
        api_key: str,
        tenant: str = "default",
        actor: Actor = DEFAULT_ACTOR,
        labels: Labels | None = None,
        write_back: bool = True,
        poll_interval: float = 1.0,
    ) -> None:
        if not poll_interval > 0:  # Unlike `<= 0`, this also rejects NaN.
            raise ValueError(f"poll_interval must be greater than 0 seconds, not {poll_interval}")
        self._tenant = tenant
        self._labels = labels
        self._poll_interval = poll_interval
        self._write_back = write_back
        self._client = ServiceClient(url, api_key, initial_backoff_seconds=poll_interval)
        self._scheduler = DeliveryScheduler(
            workspaces,
            self._client,
            tenant=tenant,
            actor=actor,
            poll_interval=poll_interval,
            has_labels=bool(labels),
            write_back=write_back,
        )
        self._verdict_writer = VerdictWriter(
            self._client, self._scheduler, poll_interval=poll_interval
        )
        self._tasks: list[asyncio.Task[None]] = []
        self._setup_error_logger = ErrorLogger("the connector")
        self._labels_error_logger = ErrorLogger("the connector's labels")

    def submit(self, turn: EndedTurn) -> None:
        """Schedule the delivery of `turn` and return at once. The `Runner` calls this.

        A turn of another tenant is ignored.
        """
        workspace = turn.session.workspace
        if not self._tasks:
            self._setup_error_logger.log_message(
                "is not running: enter `async with connector` in the application's lifespan"
            )
        elif workspace.tenant_id == self._tenant:
            self._scheduler.schedule_delivery(workspace.workspace_id, self._build_webhook(turn))
        elif not self._scheduler.has_workspaces:
            self._setup_error_logger.log_message(
                f"tenant={self._tenant!r} has no workspaces, but another tenant does. "
                "Check the `tenant` argument",
                logging.WARNING,
            )

    async def flush(self) -> None:
        """Wait until the service has everything that was in the logs when this was called.

        It retries indefinitely during an outage, so call it under a timeout.

        Raises:
            RuntimeError: The connector is not running.
        """
        if not self._tasks:
            raise RuntimeError(
                "the connector is not running: call flush() inside `async with connector`"
            )
        while True:
            has_polled = await self._scheduler.poll_workspaces(force=True)
            if delivery_tasks := self._scheduler.get_delivery_tasks():
                await asyncio.wait(delivery_tasks)
            if has_polled and self._scheduler.is_caught_up:
                return
            await asyncio.sleep(self._poll_interval)

    async def __aenter__(self) -> Self:
        """Start the background tasks. This succeeds even if the service is unavailable."""
        if self._tasks:
            raise RuntimeError("the connector is already running")
        self._client.open()
        self._start_task(self._run_poll_loop())
        return self

    async def __aexit__(self, *_: object) -> None:
        """Wait up to `SHUTDOWN_TIMEOUT_SECONDS` for deliveries in progress, then stop.

        Envelopes that remain unsent are sent after the next start.
        """
        try:
            delivery_tasks = self._scheduler.get_delivery_tasks()
            if delivery_tasks and not self._client.is_backing_off:
                await asyncio.wait(delivery_tasks, timeout=SHUTDOWN_TIMEOUT_SECONDS)
        finally:
            tasks, self._tasks = self._tasks, []
            await _cancel_tasks(tasks)
            await _cancel_tasks(self._scheduler.get_delivery_tasks())
            await self._client.aclose()

    def _start_task(self, coroutine: Coroutine[None, None, None]) -> None:
        """Run `coroutine` until shutdown, in an empty context that is outside any trace."""
        self._tasks.append(asyncio.create_task(coroutine, context=contextvars.Context()))

    async def _run_poll_loop(self) -> None:
        """Poll the workspaces until cancelled, and start write-back after the first success."""
        should_start_writer = self._write_back
        while True:
            has_polled = await self._scheduler.poll_workspaces()
            # The writer skips unknown workspaces, and only a poll discovers them.
            if has_polled and should_start_writer:
                self._start_task(self._verdict_writer.run_forever())
                should_start_writer = False
            await asyncio.sleep(self._poll_interval)

    def _build_webhook(self, turn: EndedTurn) -> JsonObject:
        """Return the turn-ended webhook for `turn`, without labels if computing them raises."""
        session = turn.session
        webhook: JsonObject = {
            "workspace_id": session.workspace.workspace_id,
            "thread_id": session.thread_id,
            "run_id": session.run_id,
            "outcome": turn.outcome,
        }
        span = turn.span
        if span.is_valid:
            webhook["traceparent"] = (
                f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
            )
        try:
            labels = self._labels(turn) if callable(self._labels) else self._labels
            if labels:
                webhook["labels"] = {str(name): str(value) for name, value in labels.items()}
        except Exception as error:
            self._labels_error_logger.log_message(
                f"the `labels` function raised {type(error).__name__}"
            )
        return sanitize_json(webhook)


async def _cancel_tasks(tasks: list[asyncio.Task[None]]) -> None:
    """Cancel `tasks` and wait for them to finish."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
