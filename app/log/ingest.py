"""Stores deliveries. Each envelope is stored once, even if deliveries repeat, overlap or race."""

from bisect import bisect_right
from collections.abc import Awaitable, Callable, Sequence
from itertools import pairwise

from app.base.errors import Conflict
from app.db.pool import Connection
from app.log.batches import Batch
from app.log.envelopes import EnvelopeRow
from app.log.schemas import Receipt, TurnEnded, TurnReceipt
from app.log.tombstones import filter_erased_envelopes, is_thread_erased
from app.log.workspaces import (
    WORKSPACE_CLEARED_TOPIC,
    LockedWorkspace,
    Workspace,
    WorkspaceBusy,
    lock_workspace,
)
from app.service import Service

LOG_APPENDED_TOPIC = "log"
"""Notified with a workspace's key after each delivery to it."""

BUSY_TIMEOUT_SECONDS = 30
"""How long a delivery waits for a reset or an erasure. The connector's timeout is twice this."""


async def ingest_batch(
    service: Service, tenant: str, workspace_id: str, batch: Batch, after_seq: int | None
) -> Receipt:
    """Append `batch` to a workspace's log in one transaction, creating the workspace if it is new.

    With `after_seq`, the sender declares that any later `seq` that `batch` skips is hidden from it.

    Raises:
        Conflict: The batch leaves a gap in the log, or differs from the stored envelopes.
        WorkspaceBusy: A reset or an erasure did not end within `BUSY_TIMEOUT_SECONDS`.
    """

    async def store_batch(conn: Connection, workspace: LockedWorkspace) -> Receipt:
        return await _append_batch(conn, workspace, batch, after_seq)

    return await _run_delivery(service, tenant, workspace_id, store_batch)


async def ingest_turn(service: Service, tenant: str, turn: TurnEnded, batch: Batch) -> TurnReceipt:
    """Store a webhook's `batch` as `ingest_batch` does, with the turn's labels and `traceparent`.

    The labels and `traceparent` of a turn in an erased thread are discarded.
    """

    async def store_turn(conn: Connection, workspace: LockedWorkspace) -> TurnReceipt:
        receipt = await _append_batch(conn, workspace, batch, turn.after_seq)
        if workspace.has_erasures and await is_thread_erased(conn, workspace.key, turn.thread_id):
            return TurnReceipt(**vars(receipt), turn="recorded")
        has_turn_end = await _save_webhook(conn, workspace, turn)
        return TurnReceipt(**vars(receipt), turn="recorded" if has_turn_end else "waiting_for_log")

    return await _run_delivery(service, tenant, turn.workspace_id, store_turn)


async def _run_delivery[T](
    service: Service,
    tenant: str,
    workspace_id: str,
    store_delivery: Callable[[Connection, LockedWorkspace], Awaitable[T]],
) -> T:
    """Call `store_delivery` in a transaction that locks the workspace, then notify the followers.

    While the workspace is being reset or erased, it waits without holding a connection.
    """

    async def attempt_delivery() -> T | WorkspaceBusy:
        try:
            async with service.db.transaction() as conn:
                workspace = await lock_workspace(conn, tenant, workspace_id)
                receipt = await store_delivery(conn, workspace)
        except WorkspaceBusy as error:
            return error
        service.notifier.queue_notification(LOG_APPENDED_TOPIC, workspace.key)
        return receipt

    result = await service.notifier.poll_until(
        WORKSPACE_CLEARED_TOPIC,
        tenant,
        attempt_delivery,
        timeout=BUSY_TIMEOUT_SECONDS,
        is_done=lambda result: not isinstance(result, WorkspaceBusy),
    )
    if isinstance(result, WorkspaceBusy):
        raise result
    return result


async def _append_batch(
    conn: Connection, workspace: LockedWorkspace, batch: Batch, after_seq: int | None
) -> Receipt:
    """Insert the envelopes after `head_seq`, and verify that the others are duplicates."""
    head_seq = workspace.head_seq
    _check_for_gaps(batch.rows, head_seq, after_seq)
    duplicate_count = bisect_right(batch.rows, head_seq, key=lambda row: row.seq)
    duplicate_rows, new_rows = batch.rows[:duplicate_count], batch.rows[duplicate_count:]
    if duplicate_rows:
        await _check_for_divergence(conn, workspace, duplicate_rows)
    sender_head_seq = batch.rows[-1].seq if batch.rows else after_seq
    accepted_rows = new_rows
    if new_rows:
        head_seq = new_rows[-1].seq
        if workspace.has_erasures:
            accepted_rows = await filter_erased_envelopes(conn, workspace.key, new_rows)
        await _insert_envelopes(conn, workspace, accepted_rows, head_seq)
    elif sender_head_seq == head_seq:
        await conn.execute(
            "UPDATE workspaces SET complete_at = greatest(complete_at, now()) WHERE key = $1",
            workspace.key,
        )
    warnings = list(batch.warnings)
    if dropped_count := len(new_rows) - len(accepted_rows):
        warnings.append(f"{dropped_count} of the envelopes belong to erased data and were dropped")
    return Receipt(
        head_seq=head_seq,
        accepted=len(accepted_rows),
        duplicates=duplicate_count,
        warnings=warnings,
    )


def _check_for_gaps(rows: Sequence[EnvelopeRow], head_seq: int, after_seq: int | None) -> None:
    """Raise `Conflict` if `rows` skip a `seq` that `after_seq` does not declare hidden."""

    def build_error(detail: str) -> Conflict:
        return Conflict(detail, code="gap", head_seq=head_seq)

    if after_seq is not None:
        if after_seq > head_seq:
            raise build_error(
                f"`after_seq` is {after_seq}, but the workspace's `head_seq` is {head_seq}. "
                f"Send the envelopes after `seq` {head_seq}."
            )
        return
    hint = "If artifactr hides the missing envelopes from the sender, set `after_seq`."
    if rows and rows[0].seq > head_seq + 1:
        raise build_error(
            f"The batch starts at `seq` {rows[0].seq}, but the workspace's `head_seq` is "
            f"{head_seq}. Send envelopes from `seq` {head_seq + 1}. {hint}"
        )
    for previous, row in pairwise(rows):
        if row.seq != previous.seq + 1:
            raise build_error(f"The batch skips from `seq` {previous.seq} to {row.seq}. {hint}")


async def _check_for_divergence(
    conn: Connection, workspace: Workspace, rows: Sequence[EnvelopeRow]
) -> None:
    """Raise `Conflict` unless each row's `seq` and `id` match a stored envelope or a tombstone."""
    stored_rows = await conn.fetch(
        """SELECT seq, id FROM envelopes WHERE workspace = $1 AND seq = ANY($2)
           UNION ALL
           SELECT seq, id FROM erased_envelopes WHERE workspace = $1 AND seq = ANY($2)""",
        workspace.key,
        [row.seq for row in rows],
    )
    stored_identities = {(row["seq"], row["id"]) for row in stored_rows}
    for row in rows:
        if (row.seq, row.id) not in stored_identities:
            raise Conflict(
                f"The envelope at seq {row.seq} differs from the stored log. If the application's "
                f"log was replaced, POST /workspaces/{workspace.id}/reset and send it again.",
                code="diverged",
                head_seq=workspace.head_seq,
            )


async def _insert_envelopes(
    conn: Connection, workspace: Workspace, rows: Sequence[EnvelopeRow], head_seq: int
) -> None:
    """Insert `rows`, which may be empty, and set the workspace's `head_seq`, in one statement."""
    columns = zip(*rows, strict=True) if rows else [()] * len(EnvelopeRow._fields)
    await conn.execute(
        """WITH updated_workspace AS (
               UPDATE workspaces
               SET head_seq = $2, newest_at = greatest(newest_at, $3),
                   complete_at = greatest(complete_at, now(), $3), hidden = hidden AND $3 IS NULL
               WHERE key = $1
           )
           INSERT INTO envelopes (workspace, seq, ts, id, type, role, thread_id, run_id, ref, body)
           SELECT $1, * FROM unnest(
               $4::bigint[], $5::timestamptz[], $6::text[], $7::text[], $8::text[],
               $9::text[], $10::text[], $11::text[], $12::json[]
           )""",
        workspace.key,
        head_seq,
        max((row.ts for row in rows), default=None),
        *columns,
    )


async def _save_webhook(conn: Connection, workspace: Workspace, turn: TurnEnded) -> bool:
    """Store the turn's labels and `traceparent`, and return whether the log has the turn's end."""
    return await conn.fetchval(
        """WITH saved_webhook AS (
               INSERT INTO webhooks AS old (workspace, run_id, thread_id, traceparent, labels)
               VALUES ($1, $2, $3, $4, coalesce($5::json, '{}'))
               ON CONFLICT (workspace, run_id) DO UPDATE
               SET traceparent = coalesce($4, old.traceparent), labels = coalesce($5, old.labels)
           )
           SELECT EXISTS (
               SELECT FROM envelopes WHERE workspace = $1 AND run_id = $2 AND type = $6
           )""",
        workspace.key,
        turn.run_id,
        turn.thread_id,
        turn.traceparent,
        turn.labels or None,
        "run_paused" if turn.outcome == "paused" else "run_ended",
    )
