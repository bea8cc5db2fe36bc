"""Tracks each verdict until a connector has written it to the application's log as feedback.

    off, no_connector ──► awaiting ──► written
                ▲            │  └────► rejected
                └────────────┘ the connector stopped checking in

A verdict in any state but `awaiting` and `written` gets a `direct_position`, which is never
cleared. It is scored from its row if it has one, and otherwise from its feedback's envelope.

Feedback names its evaluator and its target but no verdict id, so the two are paired by their
subject hash, in order, and count once. Either may be stored first: a restored service receives the
feedback, and then judges the turn again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from uuid import UUID

from artifactr.core import EvaluatorActor, FeedbackGiven

from app.db.notifications import send_notification
from app.db.pool import Connection, Row
from app.log.followers import Follower, LogRange
from app.log.indexer import INDEXER
from app.service import Service
from app.verdicts.identity import allocate_positions, compute_subject_hash, lock_verdicts
from app.verdicts.schemas import WriteBackState

VERDICTS_TOPIC = "verdicts"
"""Notified with a tenant's name when it has a new verdict or a new `direct_position`."""

HAS_CONNECTOR_SQL = "coalesce(workspaces.writes_back_at > now() - interval '1 day', false)"
"""The interval outlasts an outage, since a `direct_position` is not undone by a later write."""

MAX_UPDATED_VERDICTS = 5000


async def reject_verdict(conn: Connection, tenant: str, verdict_id: UUID, reason: str) -> None:
    """Mark a verdict as `rejected`, if its state is `awaiting` or `no_connector`."""
    await _stop_awaiting(conn, tenant, [verdict_id], "rejected", reason)


async def update_write_back_states(service: Service) -> None:
    """Move verdicts between `no_connector` and `awaiting` as connectors appear and disappear."""
    async with service.db.connection() as conn:
        await conn.execute(
            f"""UPDATE verdicts SET write_back = 'awaiting' WHERE id IN (
                    SELECT unwritten.id FROM workspaces, LATERAL (
                        SELECT id FROM verdicts
                        WHERE workspace = workspaces.key AND write_back = 'no_connector'
                        LIMIT $1 FOR UPDATE SKIP LOCKED
                    ) unwritten
                    WHERE {HAS_CONNECTOR_SQL}
                )""",
            MAX_UPDATED_VERDICTS,
        )
        rows = await conn.fetch(
            f"""SELECT tenant, array_agg(id) AS verdict_ids FROM (
                    SELECT verdicts.tenant, verdicts.id
                    FROM verdicts JOIN workspaces ON workspaces.key = verdicts.workspace
                    WHERE write_back = 'awaiting' AND NOT {HAS_CONNECTOR_SQL} LIMIT $1
                ) disconnected GROUP BY tenant""",
            MAX_UPDATED_VERDICTS,
        )
    for row in rows:
        async with service.db.transaction() as conn:
            await _stop_awaiting(conn, row["tenant"], row["verdict_ids"], "no_connector")


async def pair_with_feedback(
    conn: Connection, subject_hashes: Collection[UUID], *, first_new_position: int | None = None
) -> None:
    """Mark as `written` the verdicts on these subjects whose feedback is in the log.

    The caller holds `lock_verdicts`. Paired verdicts from `first_new_position` on, which this
    transaction inserted, lose their `direct_position`: their feedback was scored before them.
    """
    feedback_rows = await conn.fetch(
        """SELECT workspace, seq, subject FROM unclaimed_feedback
           WHERE subject = ANY($1) ORDER BY seq""",
        subject_hashes,
    )
    if not feedback_rows:
        return
    verdict_rows = await conn.fetch(
        """SELECT id, subject, seq FROM verdicts WHERE subject = ANY($1) AND envelope_seq IS NULL
           ORDER BY write_back = 'rejected', write_back = 'off', position""",
        {row["subject"] for row in feedback_rows},
    )
    if pairs := list(_find_pairs(feedback_rows, verdict_rows)):
        await conn.execute(
            """WITH pairs AS (
                   SELECT * FROM unnest($1::uuid[], $2::bigint[], $3::bigint[])
                       AS pair (verdict_id, workspace, seq)
               ), deleted_feedback AS (
                   DELETE FROM unclaimed_feedback feedback USING pairs
                   WHERE feedback.workspace = pairs.workspace AND feedback.seq = pairs.seq
               )
               UPDATE verdicts
               SET write_back = 'written', envelope_seq = pairs.seq, rejection = NULL,
                   direct_position = CASE WHEN position >= $4 THEN NULL ELSE direct_position END
               FROM pairs WHERE verdicts.id = pairs.verdict_id""",
            [verdict["id"] for verdict, _ in pairs],
            [feedback["workspace"] for _, feedback in pairs],
            [feedback["seq"] for _, feedback in pairs],
            first_new_position,
        )


def _find_pairs(feedback_rows: list[Row], verdict_rows: list[Row]) -> Iterator[tuple[Row, Row]]:
    """Yield `(verdict, feedback)` pairs of one subject, using each row at most once.

    Each feedback row is paired with the first unpaired verdict that has a lower `seq`.
    """
    verdicts_by_subject = defaultdict[UUID, list[Row]](list)
    for verdict in verdict_rows:
        verdicts_by_subject[verdict["subject"]].append(verdict)
    for feedback in feedback_rows:
        candidates = verdicts_by_subject[feedback["subject"]]
        for verdict in candidates:
            if verdict["seq"] < feedback["seq"]:
                candidates.remove(verdict)
                yield verdict, feedback
                break


async def _pair_new_feedback(conn: Connection, log_range: LogRange) -> None:
    """Store the range's feedback from evaluators, and pair it with verdicts."""
    workspace = log_range.workspace
    rows = []
    for envelope in await log_range.fetch_envelopes(conn, "feedback_given"):
        actor, event = envelope.actor, envelope.event
        if isinstance(actor, EvaluatorActor) and isinstance(event, FeedbackGiven):
            subject_hash = compute_subject_hash(workspace, event.target, actor.name, actor.version)
            rows.append((envelope.seq, subject_hash, envelope.thread_id))
    if not rows:
        return
    seqs, subject_hashes, thread_ids = zip(*rows, strict=True)
    await lock_verdicts(conn, workspace.tenant)
    await conn.execute(
        """INSERT INTO unclaimed_feedback (workspace, seq, subject, thread_id)
           SELECT $1, seq, subject, thread_id
           FROM unnest($2::bigint[], $3::uuid[], $4::text[]) AS feedback (seq, subject, thread_id)
           WHERE NOT EXISTS (
               SELECT FROM verdicts WHERE workspace = $1 AND envelope_seq = feedback.seq
           )
           ON CONFLICT DO NOTHING""",
        workspace.key,
        seqs,
        subject_hashes,
        thread_ids,
    )
    await pair_with_feedback(conn, set(subject_hashes))


WRITE_BACK_FOLLOWER = Follower("verdict_returns", _pair_new_feedback, upstream=INDEXER)
"""Its downstream followers can tell which feedback is a verdict that was written back."""


async def _stop_awaiting(
    conn: Connection,
    tenant: str,
    verdict_ids: Sequence[UUID],
    state: WriteBackState,
    rejection: str | None = None,
) -> None:
    """Set the write-back `state` of those verdicts that are `awaiting` or `no_connector`.

    Each gets a `direct_position` if it has none, so it is scored without waiting for its feedback.
    """
    positions = await allocate_positions(conn, tenant, len(verdict_ids))
    await conn.execute(
        """UPDATE verdicts
           SET write_back = $4, rejection = $5,
               direct_position = coalesce(direct_position, allocated.position)
           FROM unnest($2::uuid[], $3::bigint[]) AS allocated (id, position)
           WHERE verdicts.id = allocated.id AND tenant = $1
             AND write_back IN ('awaiting', 'no_connector')""",
        tenant,
        verdict_ids,
        list(positions),
        state,
        rejection,
    )
    await send_notification(conn, VERDICTS_TOPIC, tenant)
