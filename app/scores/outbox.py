"""The outbox: each mirror's queue of scores. An entry stays until its destination confirms it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from uuid import UUID

from evalr.core import Score

from app.db.pool import Connection, Row
from app.integrations.langfuse.scores import SCORE_BATCH_SIZE, ScoreRejection

LANGFUSE_MIRROR = "langfuse"
OPENTELEMETRY_MIRROR = "opentelemetry"

MAX_RETRY_DELAY_SECONDS = 300


class OutboxEntry(NamedTuple):
    """A score that is due to be sent, with its key in the outbox."""

    score: Score
    score_id: UUID
    workspace: int
    ticket: int
    """Changes whenever the score is enqueued again."""
    feedback_key: tuple[UUID, int]
    """The `opinion` and `rank`, which the scores of one piece of feedback share."""


async def fetch_due_entries(conn: Connection, tenant: str, mirror: str) -> list[OutboxEntry]:
    """Return the batch of entries that have been due for longest, in the order of enqueueing."""
    rows = await conn.fetch(
        """SELECT entry.ticket, score.*, workspaces.id AS workspace_id,
                  name, data_type, evaluator, version
           FROM (SELECT * FROM score_outbox WHERE tenant = $1 AND mirror = $2 AND due_at <= now()
                 ORDER BY due_at, ticket LIMIT $3) entry,
               LATERAL (SELECT * FROM scores
                        WHERE id = entry.score_id AND workspace = entry.workspace LIMIT 1) score
           JOIN score_series ON score_series.id = score.series
           JOIN workspaces ON workspaces.key = score.workspace
           ORDER BY entry.ticket""",
        tenant,
        mirror,
        SCORE_BATCH_SIZE,
    )
    return [
        OutboxEntry(
            score=_build_score(row, mirror),
            score_id=row["id"],
            workspace=row["workspace"],
            ticket=row["ticket"],
            feedback_key=(row["opinion"], row["rank"]),
        )
        for row in rows
    ]


async def record_delivery(
    conn: Connection,
    mirror: str,
    entries: Sequence[OutboxEntry],
    rejections: Mapping[str, ScoreRejection],
) -> None:
    """Delete the accepted `entries`, and postpone or suspend those in `rejections`, by score id.

    An entry that was enqueued again since it was fetched has a new ticket, so it stays due.
    """
    accepted_parameters, rejected_parameters = [], []
    for entry in entries:
        key = (mirror, entry.score_id, entry.workspace, entry.ticket)
        if rejection := rejections.get(entry.score.id):
            rejected_parameters.append(
                (*key, rejection.reason, rejection.is_permanent, MAX_RETRY_DELAY_SECONDS)
            )
        else:
            accepted_parameters.append(key)
    await conn.executemany(
        """DELETE FROM score_outbox
           WHERE mirror = $1 AND score_id = $2 AND workspace = $3 AND ticket = $4""",
        accepted_parameters,
    )
    await conn.executemany(
        """UPDATE score_outbox
           SET refusal = $5, attempts = attempts + 1, due_at = CASE WHEN NOT $6 THEN
               now() + least(2 ^ least(attempts, 20), $7) * interval '1 second' END
           WHERE mirror = $1 AND score_id = $2 AND workspace = $3 AND ticket = $4""",
        rejected_parameters,
    )


async def reset_retry_delays(conn: Connection, tenant: str) -> None:
    """Make a tenant's rejected scores due now, end its mirrors' backoff, and resync its configs."""
    await conn.execute(
        """UPDATE score_outbox SET due_at = now(), attempts = 0
           WHERE tenant = $1 AND refusal IS NOT NULL""",
        tenant,
    )
    await conn.execute(
        "UPDATE score_mirrors SET retry_at = NULL, failures = 0, synced = NULL WHERE tenant = $1",
        tenant,
    )


def _build_score(row: Row, mirror: str) -> Score:
    """Convert a row to evalr's score.

    In Langfuse, an envelope's score equals `FeedbackMirror`'s, which names a judge only in `actor`.
    """
    source = {
        "tenant_id": row["tenant"],
        "workspace_id": row["workspace_id"],
        "feedback_type": row["feedback_type"],
        "target": row["target"]["kind"],
        "actor": row["actor"],
        "actor_kind": row["actor_kind"],
    }
    is_from_envelope = row["seq"] is not None
    if is_from_envelope:
        source["seq"] = str(row["seq"])
    omits_judge = is_from_envelope and mirror == LANGFUSE_MIRROR
    return Score(
        id=str(row["id"]),
        name=row["name"],
        value=row["value"],
        data_type=row["data_type"],
        trace_id=row["trace_id"],
        session_id=None if row["trace_id"] else row["thread_id"],
        timestamp=row["at"],
        source=source,
        evaluator=None if omits_judge else row["evaluator"],
        version=None if omits_judge else row["version"],
        confidence=None if omits_judge else row["confidence"],
    )
