"""Scheduling of polls and deliveries for all of a tenant's workspaces.

A workspace is polled at every interval while it is active, and exponentially less often while it
is idle. A turn's end starts a delivery at once, without waiting for a poll.
"""

import asyncio
import contextvars
import itertools
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from artifactr.core import Actor, Forbidden
from artifactr.telemetry import untraced
from artifactr.workspace import Workspace, Workspaces

from evalr_connector.artifact_versions import VersionCache
from evalr_connector.catalog import TypeCatalog
from evalr_connector.client import ServiceClient
from evalr_connector.errors import ErrorLogger
from evalr_connector.sender import LogSender
from evalr_connector.serialization import JsonObject, sanitize_json

MAX_PENDING_WEBHOOKS = 10_000
"""Per workspace. A long outage drops older ones, whose turns the service still finds in the log."""
IDLE_BACKOFF_FACTOR = 1.5
MAX_IDLE_POLL_INTERVALS = 60
"""The maximum delay between two polls of an idle workspace, in poll intervals."""
DISCOVERY_POLL_INTERVALS = 15
"""The delay between two listings of the tenant's workspaces, in poll intervals."""
WORKSPACE_PAGE_SIZE = 500
MAX_WORKSPACE_ID_BYTES = 500
MAX_LIVE_DELIVERIES = 4
MAX_HISTORY_DELIVERIES = 2


@dataclass
class _WorkspaceState:
    """The polling and delivery state of one tracked workspace."""

    workspace_id: str
    error_logger: ErrorLogger
    pending_webhooks: deque[JsonObject] = field(
        default_factory=lambda: deque(maxlen=MAX_PENDING_WEBHOOKS)
    )
    sender: LogSender | None = None
    """`None` until the workspace has been opened."""
    is_checked_in: bool = False
    """Whether a check-in has returned the service's `head_seq` for the workspace."""
    delivery_task: asyncio.Task[None] | None = None
    is_delivery_requested: bool = False
    next_poll_time: float = 0.0
    poll_delay_seconds: float = 0.0


class DeliveryScheduler:
    """Discovers a tenant's workspaces, polls their logs, and runs one delivery task for each.

    Args:
        has_labels: Whether webhooks carry labels.
        write_back: Whether check-ins tell the service that this connector writes verdicts back.
    """

    def __init__(
        self,
        workspaces: Workspaces,
        client: ServiceClient,
        *,
        tenant: str,
        actor: Actor,
        poll_interval: float,
        has_labels: bool,
        write_back: bool,
    ) -> None:
        self._workspaces = workspaces
        self._client = client
        self._tenant = tenant
        self._actor = actor
        self._poll_interval = poll_interval
        self._has_labels = has_labels
        self._write_back = write_back
        self._catalog = TypeCatalog(client)
        self._version_cache = VersionCache()
        self._states: dict[str, _WorkspaceState] = {}
        self._next_discovery_time = 0.0
        self._poll_error_logger = ErrorLogger(f"polling the tenant {tenant!r}")
        self._id_error_logger = ErrorLogger("a workspace with an unsupported id")
        # Separate limits, so that sending history neither delays a turn's webhook nor exhausts
        # the application's connection pool.
        self._live_semaphore = asyncio.Semaphore(MAX_LIVE_DELIVERIES)
        self._history_semaphore = asyncio.Semaphore(MAX_HISTORY_DELIVERIES)

    @property
    def has_workspaces(self) -> bool:
        """Whether any workspace is tracked."""
        return bool(self._states)

    @property
    def is_caught_up(self) -> bool:
        """Whether the service has every workspace's log and webhooks, as of the last poll."""
        return all(
            state.sender and state.is_checked_in and not state.sender.has_pending_work
            for state in self._states.values()
        )

    def create_handle(self, workspace_id: str) -> Workspace | None:
        """Return a new handle on a workspace, or `None` if this connector has not opened it."""
        state = self._states.get(workspace_id)
        return state.sender.create_handle() if state and state.sender else None

    def schedule_delivery(self, workspace_id: str, webhook: JsonObject | None = None) -> None:
        """Send a workspace's unsent envelopes, and `webhook` if given, in a background task."""
        state = self._track_workspace(workspace_id)
        if state is None:
            return
        if webhook is not None:
            state.pending_webhooks.append(webhook)
        state.is_delivery_requested = True
        if state.delivery_task is None or state.delivery_task.done():
            # An empty context keeps the task's queries out of the calling turn's trace.
            state.delivery_task = asyncio.create_task(
                self._run_delivery(state), context=contextvars.Context()
            )

    def get_delivery_tasks(self) -> list[asyncio.Task[None]]:
        """Return the delivery tasks that have not finished."""
        return [
            state.delivery_task
            for state in self._states.values()
            if state.delivery_task and not state.delivery_task.done()
        ]

    async def poll_workspaces(self, *, force: bool = False) -> bool:
        """Poll the workspaces that are due, check them in, and schedule the deliveries needed.

        With `force`, every workspace is listed and polled, due or not. Returns whether the poll
        succeeded; an error is logged, not raised.
        """
        await self._client.wait_for_backoff()
        now = time.monotonic()
        try:
            with untraced():
                if force or now >= self._next_discovery_time:
                    await self._discover_workspaces()
                await self._catalog.register_types()
                due_states = [
                    state for state in self._states.values() if force or state.next_poll_time <= now
                ]
                for page in itertools.batched(due_states, WORKSPACE_PAGE_SIZE):
                    polled_states = [state for state in page if await self._poll_workspace(state)]
                    await self._check_in_workspaces(polled_states)
        except Exception as error:
            self._poll_error_logger.log_exception(error)
            return False
        self._poll_error_logger.log_recovery()
        return True

    def _track_workspace(self, workspace_id: str) -> _WorkspaceState | None:
        """Return a workspace's state, creating it if new, or `None` if its id is unsupported."""
        if workspace_id not in self._states:
            if not _is_supported_id(workspace_id):
                self._id_error_logger.log_message(
                    f"is skipped: an id must be at most {MAX_WORKSPACE_ID_BYTES} bytes of UTF-8, "
                    "with no NUL"
                )
                return None
            error_logger = ErrorLogger(f"workspace {workspace_id!r}")
            self._states[workspace_id] = _WorkspaceState(workspace_id, error_logger)
        return self._states[workspace_id]

    async def _discover_workspaces(self) -> None:
        """Track the tenant's new workspaces, and untrack any that the actor can no longer open."""
        unlisted_ids = {
            state.workspace_id for state in self._states.values() if not state.pending_webhooks
        }
        last_id = None
        while page := await self._workspaces.list(
            self._tenant, actor=self._actor, after=last_id, limit=WORKSPACE_PAGE_SIZE
        ):
            for workspace_id in page:
                self._track_workspace(workspace_id)
            unlisted_ids.difference_update(page)
            last_id = page[-1]
        for workspace_id in unlisted_ids:
            state = self._states.pop(workspace_id, None)
            if state and state.delivery_task:
                state.delivery_task.cancel()
        delay_seconds = DISCOVERY_POLL_INTERVALS * self._poll_interval
        self._next_discovery_time = time.monotonic() + delay_seconds

    async def _poll_workspace(self, state: _WorkspaceState) -> bool:
        """Read a workspace's head, schedule its next poll, and return whether the read succeeded.

        The delay until the next poll grows each time that the log is unchanged.
        """
        has_changed = False
        has_succeeded = False
        try:
            sender = await self._ensure_sender(state)
            has_changed = await sender.refresh_head()
            has_succeeded = True
        except Exception as error:
            self._handle_workspace_error(state, error)
        delay_seconds = self._poll_interval
        if not has_changed:
            delay_seconds = max(delay_seconds, state.poll_delay_seconds * IDLE_BACKOFF_FACTOR)
        state.poll_delay_seconds = min(delay_seconds, MAX_IDLE_POLL_INTERVALS * self._poll_interval)
        state.next_poll_time = time.monotonic() + state.poll_delay_seconds
        return has_succeeded

    def _handle_workspace_error(self, state: _WorkspaceState, error: Exception) -> None:
        """Log `error`, or silently untrack a workspace that the actor is not allowed to open."""
        if isinstance(error, Forbidden):
            if state.sender is None:
                self._states.pop(state.workspace_id, None)
                return
            state.pending_webhooks.clear()
        state.error_logger.log_exception(error)

    async def _ensure_sender(self, state: _WorkspaceState) -> LogSender:
        """Return the workspace's sender, opening the workspace on first use."""
        if state.sender is not None:
            return state.sender
        workspace = await self._workspaces.open(self._tenant, state.workspace_id, actor=self._actor)
        # A poll and a delivery can open the workspace concurrently. The first one's sender is used.
        state.sender = state.sender or LogSender(
            workspace,
            state.pending_webhooks,
            self._client,
            self._version_cache,
            has_labels=self._has_labels,
        )
        return state.sender

    async def _check_in_workspaces(self, states: Sequence[_WorkspaceState]) -> None:
        """Exchange `head_seq` values with the service, and schedule deliveries of what it lacks."""
        senders = {state.workspace_id: state.sender for state in states if state.sender}
        if not senders:
            return
        previous_service_seqs = {
            workspace_id: sender.service_head_seq for workspace_id, sender in senders.items()
        }
        visible_seqs = {
            workspace_id: sender.visible_head_seq for workspace_id, sender in senders.items()
        }
        try:
            service_seqs = await self._client.post_check_in(
                visible_seqs, write_back=self._write_back
            )
        except Exception:
            for state in states:
                state.next_poll_time = 0
            raise
        for state in states:
            sender = senders[state.workspace_id]
            service_seq = service_seqs[state.workspace_id]
            if service_seq < previous_service_seqs[state.workspace_id]:
                self._handle_service_data_loss()
                sender.service_head_seq = service_seq
            else:  # A concurrent delivery may have returned a newer `head_seq`.
                sender.service_head_seq = max(service_seq, sender.service_head_seq)
            state.is_checked_in = True
            if sender.has_pending_work:
                self.schedule_delivery(state.workspace_id)

    def _handle_service_data_loss(self) -> None:
        """Register the types again and poll every workspace, after a `head_seq` has decreased.

        The workspace was reset, or the service was restored from a backup. After a restore it may
        also lack types and other workspaces' envelopes.
        """
        if self._catalog.is_empty:  # The loss has already been handled.
            return
        self._catalog.clear_registrations()
        for state in self._states.values():
            state.next_poll_time = 0

    async def _run_delivery(self, state: _WorkspaceState) -> None:
        """Send batches until no more are requested. After an error, the next poll retries."""
        try:
            while state.is_delivery_requested:
                await self._client.wait_for_backoff()
                is_live = bool(state.pending_webhooks)
                async with self._live_semaphore if is_live else self._history_semaphore:
                    state.is_delivery_requested = False
                    with untraced():
                        await self._send_next_batch(state)
        except Exception as error:
            self._handle_workspace_error(state, error)
            if self._client.is_backing_off:
                state.next_poll_time = 0
        else:
            state.error_logger.log_recovery()

    async def _send_next_batch(self, state: _WorkspaceState) -> None:
        """Send one batch, checking in first if needed, and request another if more remains."""
        await self._catalog.register_types()
        sender = await self._ensure_sender(state)
        if not state.is_checked_in:
            await sender.refresh_head()
            await self._check_in_workspaces([state])
            state.is_delivery_requested = False
        previous_visible_seq = sender.visible_head_seq
        previous_service_seq = sender.service_head_seq
        has_progressed = await sender.send_batch()
        if has_progressed and sender.has_pending_work:
            state.is_delivery_requested = True
        is_active = (
            sender.visible_head_seq != previous_visible_seq
            or sender.service_head_seq != previous_service_seq
        )
        if is_active:
            state.poll_delay_seconds = 0
            state.next_poll_time = min(state.next_poll_time, time.monotonic() + self._poll_interval)
        if sender.service_head_seq < previous_service_seq:
            state.is_checked_in = False
            self._handle_service_data_loss()


def _is_supported_id(workspace_id: str) -> bool:
    """Return whether the service can store `workspace_id` unchanged."""
    return (
        sanitize_json(workspace_id) == workspace_id
        and len(workspace_id.encode()) <= MAX_WORKSPACE_ID_BYTES
    )
