"""Delivery of one workspace's envelopes and turn-ended webhooks, from the service's `head_seq`."""

import asyncio
import json
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from typing import NamedTuple

from artifactr.core import Envelope, Rejection, RunEnded, RunPaused
from artifactr.workspace import Workspace

from evalr_connector.artifact_versions import VersionCache
from evalr_connector.client import ServiceClient
from evalr_connector.errors import ErrorLogger, RequestRejectedError, logger
from evalr_connector.serialization import JsonObject, encode_json, serialize_envelopes

MAX_BATCH_ENVELOPES = 250
"""SQL storage parses a whole read on the application's event loop, so reads must be short."""
TARGET_BATCH_BYTES = 4 * 1024 * 1024
"""A batch ends with the envelope that brings it to this size."""
ENVELOPES_PER_YIELD = 25
"""How many envelopes are encoded between two yields to the application's event loop."""
LABELS_TIMEOUT_SECONDS = 2.0
"""How long a turn's last envelope is delayed until the `Runner` submits the turn's labels."""


class _TurnKey(NamedTuple):
    """Identifies a turn. A run's pause and its end are two turns, each with its own labels."""

    run_id: str | None
    is_paused: bool


class LogSender:
    """Sends one workspace's log and turn-ended webhooks to the service.

    Calls to `send_batch` must not overlap. `refresh_head` may run at any time.

    Args:
        workspace: The workspace, opened as the connector's actor.
        pending_webhooks: The unsent webhooks, oldest first. The caller appends to this queue.
        has_labels: Whether webhooks carry labels, and so must not arrive after their turn's end.

    Attributes:
        visible_head_seq: The last `seq` visible to the connector's actor, when last read.
        service_head_seq: The last `seq` that the service has, as of its last response.
    """

    def __init__(
        self,
        workspace: Workspace,
        pending_webhooks: deque[JsonObject],
        client: ServiceClient,
        version_cache: VersionCache,
        *,
        has_labels: bool,
    ) -> None:
        self.visible_head_seq = 0
        self.service_head_seq = 0
        self._workspace = workspace
        self._pending_webhooks = pending_webhooks
        self._client = client
        self._version_cache = version_cache
        self._has_labels = has_labels
        self._error_logger = ErrorLogger(f"the webhooks of workspace {workspace.workspace_id!r}")
        self._log_head_seq = 0
        """The log's last `seq`, hidden or not, as of the last `refresh_head`."""
        self._verified_seq = 0
        """The last `seq` that this sender delivered, at which both logs are known to match."""
        self._dequeued_turns: deque[_TurnKey] = deque(maxlen=MAX_BATCH_ENVELOPES)

    @property
    def has_pending_work(self) -> bool:
        """Whether anything is unsent, or the service has a longer log that may have diverged."""
        if self._pending_webhooks or self.service_head_seq < self.visible_head_seq:
            return True
        is_verified = self.visible_head_seq == self._verified_seq
        return self.service_head_seq > self.visible_head_seq and not is_verified

    def create_handle(self) -> Workspace:
        """Return a new handle on the workspace, as the connector's actor.

        A handle caches the result of the `hidden` hook, so an old one would expose whatever has
        been hidden since.
        """
        return self._workspace.as_actor(self._workspace.actor)

    async def refresh_head(self) -> bool:
        """Update `visible_head_seq`, and return whether the log has changed since the last call.

        An unchanged log costs one query.
        """
        log_head_seq = await self._workspace.head_seq()
        if log_head_seq == self._log_head_seq:
            return False
        last_visible = await self.create_handle().read(before_seq=log_head_seq + 1, last=1)
        self._log_head_seq = log_head_seq
        self.visible_head_seq = last_visible[0].seq if last_visible else 0
        return True

    async def send_batch(self) -> bool:
        """Send the pending webhooks and the next batch of envelopes.

        Returns whether that made progress, so that it is useful to call this again at once.
        """
        # The head is read before the `hidden` hook runs, so that the hook's result is newer than
        # every envelope in the batch.
        log_head_seq = await self._workspace.head_seq()
        handle = self.create_handle()
        expected_service_seq = self.service_head_seq
        after_seq = self._get_after_seq()
        envelopes = await handle.read(
            after_seq=after_seq, before_seq=log_head_seq + 1, limit=MAX_BATCH_ENVELOPES
        )
        if len(envelopes) == MAX_BATCH_ENVELOPES:
            await self.refresh_head()
        elif envelopes:
            self.visible_head_seq = max(self.visible_head_seq, envelopes[-1].seq)
        elif self.visible_head_seq > after_seq:  # The log's tail was hidden since the last refresh.
            self._log_head_seq = 0
            await self.refresh_head()
        batch = await _encode_batch(handle, envelopes, self._version_cache)
        last_webhook = await self._send_webhooks_except_last(handle, envelopes)
        batch = batch[: self._count_sendable_envelopes(envelopes, last_webhook)]
        if not batch and last_webhook is None:
            return False
        try:
            await self._deliver_batch(after_seq, batch, last_webhook)
        except RequestRejectedError as error:
            # If `service_head_seq` was stale, even `diverged` may only mean that another process
            # sent this range while less of it was visible. Retry from the service's position.
            if error.problem.get("head_seq") in (None, expected_service_seq):
                raise
            self.service_head_seq = error.problem["head_seq"]
            return True
        if not batch:
            return True
        self._verified_seq = envelopes[len(batch) - 1].seq
        return self.service_head_seq >= self._verified_seq

    def _get_after_seq(self) -> int:
        """Return the `seq` after which the next batch starts.

        The last envelope common to both logs is resent unless this sender delivered it, so that
        the service can detect a diverged log.
        """
        common_seq = min(self.service_head_seq, self.visible_head_seq)
        return common_seq if common_seq == self._verified_seq else max(common_seq - 1, 0)

    async def _send_webhooks_except_last(
        self, handle: Workspace, envelopes: Sequence[Envelope]
    ) -> JsonObject | None:
        """Send the pending webhooks except the last, which is returned to be sent with the batch.

        The webhook of a run that is hidden from the connector is discarded.
        """
        run_ids = {envelope.run_id for envelope in envelopes}
        while self._pending_webhooks:
            webhook = self._pending_webhooks[0]
            run_id = webhook["run_id"]
            if run_id not in run_ids and not await _is_run_visible(handle, run_id):
                self._dequeue_webhook(webhook)
            elif len(self._pending_webhooks) > 1:
                await self._send_webhook(webhook)
            else:
                return webhook
        return None

    def _count_sendable_envelopes(
        self, envelopes: Sequence[Envelope], webhook: JsonObject | None
    ) -> int:
        """Return how many of `envelopes` precede the first turn end that awaits its labels."""
        if not self._has_labels:
            return len(envelopes)
        labelled_turns = set(self._dequeued_turns)
        if webhook is not None:
            labelled_turns.add(_get_turn_key(webhook))
        now = time.time()
        for index, envelope in enumerate(envelopes):
            if (
                isinstance(envelope.event, RunEnded | RunPaused)
                and envelope.seq > self.service_head_seq
                and abs(now - envelope.ts.timestamp()) < LABELS_TIMEOUT_SECONDS
                and _TurnKey(envelope.run_id, isinstance(envelope.event, RunPaused))
                not in labelled_turns
            ):
                return index
        return len(envelopes)

    async def _deliver_batch(
        self, after_seq: int, batch: list[bytes], webhook: JsonObject | None
    ) -> None:
        """Send `webhook` and `batch` in one request, or separately if it is large or rejected."""
        if webhook is not None and batch and sum(map(len, batch)) < TARGET_BATCH_BYTES:
            try:
                self.service_head_seq = await self._client.post_webhook(
                    webhook, after_seq=after_seq, batch=batch
                )
            except RequestRejectedError as error:
                if not error.is_caused_by_body:
                    raise
            else:
                self._dequeue_webhook(webhook)
                return
        if webhook is not None:
            await self._send_webhook(webhook)
        if batch:
            await self._send_with_bisection(after_seq, batch)

    async def _send_with_bisection(self, after_seq: int, batch: list[bytes]) -> None:
        """Send `batch`. If its body is rejected, bisect it and replace each rejected envelope."""
        try:
            await self._send_envelopes(after_seq, batch)
        except RequestRejectedError as error:
            if not error.is_caused_by_body:
                raise
            if len(batch) == 1:
                await self._send_placeholder(after_seq, json.loads(batch[0]), error)
                return
            middle = len(batch) // 2
            await self._send_with_bisection(after_seq, batch[:middle])
            await self._send_with_bisection(json.loads(batch[middle - 1])["seq"], batch[middle:])

    async def _send_placeholder(
        self, after_seq: int, envelope: JsonObject, original_error: RequestRejectedError
    ) -> None:
        """Send the most complete placeholder for `envelope` that the service accepts."""
        reason = f"the service rejected it ({original_error.status} {original_error.code})"
        for placeholder in _build_placeholders(envelope, reason):
            try:
                await self._send_envelopes(after_seq, [encode_json(placeholder)])
            except RequestRejectedError as error:
                if not error.is_caused_by_body:
                    raise
            else:
                logger.error(
                    "workspace %r: envelope %d was replaced with a placeholder: %s",
                    self._workspace.workspace_id,
                    envelope["seq"],
                    reason,
                )
                return
        raise original_error

    async def _send_envelopes(self, after_seq: int, batch: list[bytes]) -> None:
        """Post the `batch` that follows `after_seq`, and update `service_head_seq`."""
        self.service_head_seq = await self._client.post_envelopes(
            self._workspace.workspace_id, after_seq, batch
        )

    async def _send_webhook(self, webhook: JsonObject) -> None:
        """Send `webhook` without envelopes. If its body is rejected, log that and discard it."""
        try:
            self.service_head_seq = await self._client.post_webhook(webhook)
        except RequestRejectedError as error:
            if not error.is_caused_by_body:
                raise
            self._error_logger.log_exception(error)
        self._dequeue_webhook(webhook)

    def _dequeue_webhook(self, webhook: JsonObject) -> None:
        """Remove `webhook` from the queue, so that its turn's end no longer waits for labels."""
        self._dequeued_turns.append(_get_turn_key(webhook))
        if self._pending_webhooks[0] is webhook:  # The bounded queue may have evicted it already.
            self._pending_webhooks.popleft()


def _get_turn_key(webhook: JsonObject) -> _TurnKey:
    """Return the run id and paused flag that match `webhook` to the envelope ending its turn."""
    return _TurnKey(webhook["run_id"], is_paused=webhook["outcome"] == "paused")


async def _is_run_visible(workspace: Workspace, run_id: str) -> bool:
    """Return whether the run has an envelope in a thread that the workspace's actor can see."""
    try:
        await workspace.run(run_id)
    except Rejection:
        return False
    return True


async def _encode_batch(
    workspace: Workspace, envelopes: Sequence[Envelope], version_cache: VersionCache
) -> list[bytes]:
    """Encode `envelopes` in order, stopping once their total size reaches `TARGET_BATCH_BYTES`."""
    batch: list[bytes] = []
    byte_count = 0
    async with aclosing(serialize_envelopes(workspace, envelopes, version_cache)) as stream:
        async for envelope in stream:
            batch.append(encode_json(envelope))
            byte_count += len(batch[-1])
            if byte_count >= TARGET_BATCH_BYTES:
                break
            if len(batch) % ENVELOPES_PER_YIELD == 0:
                await asyncio.sleep(0)
    return batch


def _build_placeholders(envelope: JsonObject, reason: str) -> Iterator[JsonObject]:
    """Yield progressively smaller replacements for a rejected `envelope`, with its `seq` and `id`.

    The first drops only the content of `rendered`. The others have an `envelope_left_out` event,
    which the service stores without interpreting it.
    """
    if "rendered" in envelope:
        yield envelope | {"rendered": {"error": reason}}
    event = {"type": "envelope_left_out", "was": envelope["event"]["type"], "reason": reason}
    header = {key: envelope[key] for key in ("seq", "id", "ts", "workspace_id")}
    yield header | {"thread_id": envelope["thread_id"], "actor": envelope["actor"], "event": event}
    yield header | {"actor": {"kind": "system", "name": "evalr-connector"}, "event": event}
