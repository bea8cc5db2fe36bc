"""Derives scores from their three sources: the log, new verdicts, and changed feedback types.

Every verdict is scored from its row at once. If a connector will write it back, those scores are
provisional and are not mirrored: its envelope replaces them, or its rejection makes them final.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple
from uuid import UUID

from app.catalog.queries import FEEDBACK_TYPE_SAVED_TOPIC
from app.db.locks import Lock, try_acquire_lock
from app.db.pool import TRANSIENT_DATABASE_ERRORS, Connection
from app.log.followers import Follower, LogRange, wait_for_follower
from app.log.workspaces import Workspace, get_workspaces
from app.scores.feedback import (
    Feedback,
    WrittenVerdict,
    build_envelope_feedback,
    build_verdict_feedback,
)
from app.scores.storage import (
    SCHEMA_HASH_SQL,
    ResumedRun,
    lock_scores,
    store_scores,
    update_run_traces,
)
from app.service import Service
from app.verdicts.queries import fetch_stored_verdicts
from app.verdicts.write_back import VERDICTS_TOPIC, WRITE_BACK_FOLLOWER

logger = logging.getLogger(__name__)

SCORING_BATCH_SIZE = 500

BACKLOG_SCORED_TOPIC = "backlog-scored"
"""Notified with a tenant's name when a batch of its verdicts or untyped feedback is scored."""

_STALE_FEEDBACK_SQL = f"""
    SELECT feedback_types.tenant, stale.* FROM feedback_types, LATERAL (
        SELECT opinion, rank, workspace FROM untyped_feedback
        WHERE tenant = feedback_types.tenant AND feedback_type = feedback_types.name
          AND tried < {SCHEMA_HASH_SQL}
        UNION ALL
        SELECT opinion, rank, workspace FROM untyped_feedback
        WHERE tenant = feedback_types.tenant AND feedback_type = feedback_types.name
          AND tried > {SCHEMA_HASH_SQL}
        LIMIT {SCORING_BATCH_SIZE}
    ) stale"""
"""Selects, for each type, a batch of the untyped feedback that was last scored with another schema.
The two ranges can use the index, which `<>` cannot."""


class ScoringProgress(NamedTuple):
    """The workspaces that a request selects, and whether their scores are up to date."""

    workspaces: list[Workspace]
    is_settled: bool


class _Backlog(NamedTuple):
    """The state of a tenant's scoring that does not come from the log."""

    last_position: int
    """The position of the newest verdict."""
    cursor_position: int
    has_stale_feedback: bool

    def is_scored_through(self, position: int) -> bool:
        """Return whether the verdicts up to `position`, and all stale feedback, are scored."""
        return self.cursor_position >= position and not self.has_stale_feedback


async def _score_log_range(conn: Connection, log_range: LogRange) -> None:
    """Score the range's feedback, except the write-backs of verdicts that were scored directly."""
    await _move_resumed_run_scores(conn, log_range)
    envelopes = await log_range.fetch_envelopes(conn, "feedback_given")
    if not envelopes:
        return
    await lock_scores(conn, [log_range.workspace.key])
    rows = await conn.fetch(
        """SELECT envelope_seq, id, seq, confidence, direct_position FROM verdicts
           WHERE workspace = $1 AND envelope_seq > $2 AND envelope_seq <= $3""",
        *log_range.bounds,
    )
    verdicts_by_envelope_seq = {
        row["envelope_seq"]: WrittenVerdict(
            id=row["id"], seq=row["seq"], confidence=row["confidence"]
        )
        for row in rows
    }
    skipped_seqs = {row["envelope_seq"] for row in rows if row["direct_position"] is not None}
    batch = [
        build_envelope_feedback(
            log_range.workspace, envelope, verdicts_by_envelope_seq.get(envelope.seq)
        )
        for envelope in envelopes
        if envelope.seq not in skipped_seqs
    ]
    await store_scores(conn, batch)


SCORER = Follower("scores", _score_log_range, upstream=WRITE_BACK_FOLLOWER)


async def score_verdicts(conn: Connection, verdict_ids: Sequence[UUID]) -> None:
    """Score these verdicts of one tenant from their rows, except those scored from an envelope.

    It is idempotent. The caller holds `lock_scores`, or `Lock.WORKSPACE` exclusively.
    """
    verdicts = await fetch_stored_verdicts(conn, verdict_ids)
    batch = [
        build_verdict_feedback(verdict)
        for verdict in verdicts.values()
        if verdict.direct_position is not None or verdict.envelope_seq is None
    ]
    await store_scores(conn, batch)


async def score_new_verdicts(service: Service) -> bool:
    """Score each tenant's next batch of verdicts, and return whether any batch ran."""
    async with service.db.connection() as conn:
        rows = await conn.fetch(
            """SELECT tenant FROM verdict_clocks LEFT JOIN score_cursors USING (tenant)
               WHERE verdict_clocks.position > coalesce(score_cursors.position, 0)"""
        )
    results = [
        await _try_score_batch(service, VERDICTS_TOPIC, row["tenant"], _score_verdict_batch)
        for row in rows
    ]
    return any(results)


async def rescore_untyped_feedback(service: Service) -> bool:
    """Rescore a batch of each tenant's stale `untyped_feedback`, and return whether any ran."""
    async with service.db.connection() as conn:
        rows = await conn.fetch(f"SELECT DISTINCT tenant FROM ({_STALE_FEEDBACK_SQL}) feedback")
    results = [
        await _try_score_batch(
            service, FEEDBACK_TYPE_SAVED_TOPIC, row["tenant"], _rescore_stale_feedback_batch
        )
        for row in rows
    ]
    return any(results)


async def wait_for_scoring(
    service: Service, tenant: str, workspace_ids: Sequence[str], *, timeout: float
) -> ScoringProgress:
    """Wait up to `timeout` seconds until everything acknowledged before this call is scored.

    That is the logs of `workspace_ids`, or of all workspaces if it is empty, and the tenant's
    verdicts and feedback types. No connection is held while waiting.

    Raises:
        NotFound: One of `workspace_ids` does not exist.
    """
    deadline = time.monotonic() + timeout
    async with service.db.connection() as conn:
        workspaces = await get_workspaces(conn, tenant, workspace_ids)
    # The log is checked before the backlog, because scoring it can add untyped feedback.
    is_log_scored = await wait_for_follower(service, SCORER, workspaces, timeout=0)
    backlog = await _fetch_backlog(service, tenant)
    target_position = backlog.last_position
    if is_log_scored and backlog.is_scored_through(target_position):
        return ScoringProgress(workspaces, is_settled=True)
    if not await wait_for_follower(service, SCORER, workspaces, timeout=timeout):
        return ScoringProgress(workspaces, is_settled=False)

    async def is_backlog_scored() -> bool:
        return (await _fetch_backlog(service, tenant)).is_scored_through(target_position)

    is_settled = await service.notifier.poll_until(
        BACKLOG_SCORED_TOPIC, tenant, is_backlog_scored, timeout=deadline - time.monotonic()
    )
    return ScoringProgress(workspaces, is_settled)


async def _fetch_backlog(service: Service, tenant: str) -> _Backlog:
    """Return a tenant's last and last scored verdict positions, and whether feedback is stale."""
    async with service.db.connection() as conn:
        [row] = await conn.fetch(
            f"""SELECT coalesce((SELECT position FROM verdict_clocks WHERE tenant = $1), 0)
                           AS last_position,
                       coalesce((SELECT position FROM score_cursors WHERE tenant = $1), 0)
                           AS cursor_position,
                       EXISTS ({_STALE_FEEDBACK_SQL} WHERE feedback_types.tenant = $1)
                           AS has_stale_feedback""",
            tenant,
        )
    return _Backlog(**row)


async def _move_resumed_run_scores(conn: Connection, log_range: LogRange) -> None:
    """Move the scores of each run that resumes in `log_range` to the run's latest trace."""
    rows = await conn.fetch(
        """SELECT envelopes.workspace, turn.thread_id, envelopes.run_id, turn.trace_id
           FROM envelopes, LATERAL (
               SELECT thread_id, trace_id, start_seq FROM turns
               WHERE workspace = envelopes.workspace AND run_id = envelopes.run_id LIMIT 1
           ) turn
           WHERE workspace = $1 AND seq > $2 AND seq <= $3 AND type = 'run_started'
             AND seq > turn.start_seq AND turn.trace_id IS NOT NULL""",
        *log_range.bounds,
    )
    if rows:
        await lock_scores(conn, [log_range.workspace.key])
        await update_run_traces(conn, [ResumedRun(**row) for row in rows])


async def _try_score_batch(
    service: Service,
    queue_name: str,
    tenant: str,
    score_batch: Callable[[Connection, str], Awaitable[None]],
) -> bool:
    """Run `score_batch` in a transaction, unless another worker has the tenant's queue locked.

    Returns whether it succeeded. A failure is logged, so that it does not block other tenants.
    """
    try:
        async with service.db.transaction() as conn:
            if not await try_acquire_lock(conn, Lock.SCORING_QUEUE, queue_name, tenant):
                return False
            await score_batch(conn, tenant)
    except TRANSIENT_DATABASE_ERRORS:
        raise
    except Exception:
        logger.exception("Scoring failed", extra={"queue": queue_name, "tenant": tenant})
        return False
    service.notifier.queue_notification(BACKLOG_SCORED_TOPIC, tenant)
    return True


async def _score_verdict_batch(conn: Connection, tenant: str) -> None:
    """Score the verdicts after the tenant's cursor, and advance it.

    A verdict is scored at its `position`, and again at its `direct_position` if it gets one.
    """
    [bounds] = await conn.fetch(
        """SELECT coalesce(score_cursors.position, 0) AS cursor_position,
                  verdict_clocks.position AS last_position
           FROM verdict_clocks LEFT JOIN score_cursors USING (tenant) WHERE tenant = $1""",
        tenant,
    )
    rows = await conn.fetch(
        """(SELECT position, id, workspace FROM verdicts
            WHERE tenant = $1 AND position > $2 AND position <= $3 ORDER BY 1 LIMIT $4)
           UNION
           (SELECT direct_position, id, workspace FROM verdicts
            WHERE tenant = $1 AND direct_position > $2 AND direct_position <= $3
            ORDER BY 1 LIMIT $4)
           ORDER BY 1 LIMIT $4""",
        tenant,
        bounds["cursor_position"],
        bounds["last_position"],
        SCORING_BATCH_SIZE,
    )
    await lock_scores(conn, {row["workspace"] for row in rows})
    await score_verdicts(conn, [row["id"] for row in rows])
    await conn.execute(
        """INSERT INTO score_cursors (tenant, position) VALUES ($1, $2)
           ON CONFLICT (tenant) DO UPDATE SET position = $2""",
        tenant,
        rows[-1]["position"] if len(rows) == SCORING_BATCH_SIZE else bounds["last_position"],
    )


async def _rescore_stale_feedback_batch(conn: Connection, tenant: str) -> None:
    """Rescore a batch of `untyped_feedback` whose type has since been registered or changed."""
    stale_rows = await conn.fetch(
        f"{_STALE_FEEDBACK_SQL} WHERE feedback_types.tenant = $1 LIMIT {SCORING_BATCH_SIZE}", tenant
    )
    await lock_scores(conn, {row["workspace"] for row in stale_rows})
    # All the feedback of an opinion is scored together, since the latest may produce no score, and
    # would then supersede nothing in a later batch.
    rows = await conn.fetch(
        "DELETE FROM untyped_feedback WHERE opinion = ANY($1) RETURNING feedback",
        [row["opinion"] for row in stale_rows],
    )
    await store_scores(conn, [Feedback.model_validate(row["feedback"]) for row in rows])
