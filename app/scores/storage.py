"""Writes scores, and adds them to the mirrors' outbox in the same statement.

The caller of each function holds `lock_scores` for the workspaces that it writes.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

from app.catalog.feedback_types import TASK_COMPLETION
from app.catalog.queries import list_feedback_types
from app.db.locks import Lock, acquire_workspace_locks
from app.db.pool import Connection
from app.integrations.evaluation_events import is_event_export_enabled
from app.scores.feedback import Attachment, Feedback, fetch_attachments
from app.scores.fields import FieldScore, score_fields
from app.scores.outbox import LANGFUSE_MIRROR, OPENTELEMETRY_MIRROR

SCHEMA_HASH_SQL = "md5(schema::text)"
"""The hash of a row of `feedback_types`, as `untyped_feedback.tried` stores it."""

_ENQUEUE_SQL = """
    INSERT INTO score_outbox (score_id, workspace, tenant, mirror)
    SELECT id, workspace, tenant, unnest($1::text[]) FROM scores_to_send
    WHERE NOT awaiting AND (trace_id IS NOT NULL OR thread_id IS NOT NULL)
    ON CONFLICT (score_id, workspace, mirror) DO UPDATE
    SET ticket = excluded.ticket, due_at = now(), attempts = 0, refusal = NULL"""
"""Enqueues the rows of the CTE `scores_to_send`, in order, for the mirrors in `$1`. No mirror sends
a provisional score, or one that has neither a trace nor a session."""


class ResumedRun(NamedTuple):
    """A run that started again, and the trace of its latest attempt."""

    workspace: int
    thread_id: str
    run_id: str
    trace_id: str


class _Series(NamedTuple):
    """A row of `score_series`. Its id is a hash of these fields, in this order."""

    tenant: str
    name: str
    data_type: str
    source: str
    evaluator: str | None
    version: str | None


async def lock_scores(conn: Connection, workspace_keys: Collection[int]) -> None:
    """Block other transactions from scoring or erasing these workspaces until the commit.

    Call it before reading what to score, since a verdict and its envelope may race.
    """
    await acquire_workspace_locks(conn, Lock.WORKSPACE, workspace_keys, shared=True)
    await acquire_workspace_locks(conn, Lock.SCORES, workspace_keys)


async def store_scores(conn: Connection, batch: Sequence[Feedback]) -> None:
    """Score a batch of one tenant's feedback, and supersede its actors' earlier scores.

    It is idempotent. Feedback whose type is unregistered or does not match is also saved in
    `untyped_feedback`, to be scored again when the type changes.
    """
    if not batch:
        return
    tenant = batch[0].tenant
    # The hashes are read first: if a type changes in between, its feedback is merely scored again.
    schema_hashes = await _fetch_schema_hashes(conn, tenant)
    feedback_types = {
        feedback_type.name: feedback_type
        for feedback_type in await list_feedback_types(conn, tenant)
    }
    await _delete_provisional_scores(conn, batch)
    highest_ranks = await _supersede_scores(conn, batch)
    attachments = await fetch_attachments(conn, batch)
    rows: dict[tuple[UUID, int], dict[str, Any]] = {}
    all_series: set[_Series] = set()
    untyped_feedback: list[Feedback] = []
    for feedback, attachment in zip(batch, attachments, strict=True):
        feedback_type = feedback_types.get(feedback.feedback_type)
        field_scores = score_fields(feedback_type, feedback.value) if feedback_type else []
        if feedback_type is None or any(score.is_inferred for score in field_scores):
            untyped_feedback.append(feedback)
        columns = _build_feedback_columns(feedback, attachment, highest_ranks[feedback.opinion])
        for field_score in field_scores:
            series = _build_series(feedback, field_score)
            all_series.add(series)
            row = columns | _build_field_columns(feedback, field_score, series)
            rows.setdefault((row["id"], feedback.workspace), row)
    await _insert_scores(conn, all_series, list(rows.values()))
    await _insert_untyped_feedback(conn, untyped_feedback, schema_hashes)


async def update_run_traces(conn: Connection, runs: Iterable[ResumedRun]) -> None:
    """Move each run's scores to its latest trace, and enqueue those that moved."""
    mirrors = _get_outbox_mirrors()
    await conn.executemany(
        f"""WITH scores_to_send AS (
                UPDATE scores SET trace_id = $5
                WHERE workspace = $2 AND thread_id = $3 AND run_id = $4
                  AND trace_id IS DISTINCT FROM $5
                RETURNING *
            )
            {_ENQUEUE_SQL}""",
        [(mirrors, run.workspace, run.thread_id, run.run_id, run.trace_id) for run in runs],
    )


async def enqueue_workspace_scores(conn: Connection, workspace_key: int, mirror: str) -> int:
    """Enqueue every score of a workspace that `mirror` can send, and return their number."""
    return await conn.fetchval(
        f"""WITH scores_to_send AS (SELECT * FROM scores WHERE workspace = $2),
                 enqueued AS ({_ENQUEUE_SQL} RETURNING 1)
            SELECT count(*) FROM enqueued""",
        [mirror],
        workspace_key,
    )


def _get_outbox_mirrors() -> list[str]:
    """Return the mirrors that new scores are enqueued for: Langfuse always, OTLP if enabled."""
    if is_event_export_enabled():
        return [LANGFUSE_MIRROR, OPENTELEMETRY_MIRROR]
    return [LANGFUSE_MIRROR]


async def _fetch_schema_hashes(conn: Connection, tenant: str) -> dict[str, str]:
    """Return the hash of the schema of each of a tenant's feedback types, by type name."""
    rows = await conn.fetch(
        f"SELECT name, {SCHEMA_HASH_SQL} AS hash FROM feedback_types WHERE tenant = $1", tenant
    )
    return {row["name"]: row["hash"] for row in rows}


async def _delete_provisional_scores(conn: Connection, batch: Sequence[Feedback]) -> None:
    """Delete what was stored for the batch's verdicts while they awaited write-back."""
    verdict_feedback = [feedback for feedback in batch if feedback.verdict_id]
    if not verdict_feedback:
        return
    await conn.execute(
        """WITH deleted_feedback AS (
               DELETE FROM untyped_feedback
               WHERE opinion = ANY($1) AND (feedback ->> 'verdict_id')::uuid = ANY($2)
           )
           DELETE FROM scores
           WHERE opinion = ANY($1) AND verdict_id = ANY($2) AND awaiting IS TRUE""",
        [feedback.opinion for feedback in verdict_feedback],
        [feedback.verdict_id for feedback in verdict_feedback],
    )


async def _supersede_scores(conn: Connection, batch: Sequence[Feedback]) -> dict[UUID, int]:
    """Mark the stored scores that `batch` outranks, and return each opinion's highest rank."""
    highest_ranks: dict[UUID, int] = {}
    for feedback in batch:
        highest_ranks[feedback.opinion] = max(feedback.rank, highest_ranks.get(feedback.opinion, 0))
    rows = await conn.fetch(
        """SELECT opinion, (SELECT max(rank) FROM scores WHERE opinion = batch.opinion) AS rank
           FROM unnest($1::uuid[]) AS batch (opinion)""",
        list(highest_ranks),
    )
    stored_ranks = {row["opinion"]: row["rank"] for row in rows if row["rank"] is not None}
    outranked_opinions = [
        (opinion, highest_ranks[opinion])
        for opinion, stored_rank in stored_ranks.items()
        if stored_rank < highest_ranks[opinion]
    ]
    if outranked_opinions:
        await conn.executemany(
            """UPDATE scores SET superseded = true
               WHERE opinion = $1 AND rank < $2 AND superseded IS NOT TRUE""",
            outranked_opinions,
        )
    return {
        opinion: max(rank, stored_ranks.get(opinion, 0)) for opinion, rank in highest_ranks.items()
    }


def _build_series(feedback: Feedback, field_score: FieldScore) -> _Series:
    """Return the series that groups a score: its tenant, name, data type, source and judge."""
    judge = feedback.judge
    return _Series(
        tenant=feedback.tenant,
        name=f"{feedback.feedback_type}.{field_score.field_name}",
        data_type=field_score.data_type,
        source="judge" if judge else "people" if feedback.actor_kind == "user" else "other",
        evaluator=judge.name if judge else None,
        version=judge.version if judge else None,
    )


@lru_cache(1024)
def _compute_series_id(series: _Series) -> int:
    """Return a signed 64-bit hash of `series`, which is its id in `score_series`."""
    digest = hashlib.sha256(ascii(tuple(series)).encode()).digest()
    return int.from_bytes(digest[:8], signed=True)


def _build_feedback_columns(
    feedback: Feedback, attachment: Attachment, highest_rank: int
) -> dict[str, Any]:
    """Return the columns of `scores` that all the fields of `feedback` share."""
    return {
        "tenant": feedback.tenant,
        "workspace": feedback.workspace,
        "feedback_type": feedback.feedback_type,
        "target": feedback.target,
        "trace_id": attachment.trace_id,
        "thread_id": attachment.thread_id,
        "run_id": attachment.run_id,
        "actor": feedback.actor,
        "actor_kind": feedback.actor_kind,
        "at": feedback.at,
        "seq": feedback.seq,
        "verdict_id": feedback.verdict_id,
        "awaiting": feedback.awaiting,
        "opinion": feedback.opinion,
        "rank": feedback.rank,
        "superseded": feedback.rank < highest_rank,
    }


def _build_field_columns(
    feedback: Feedback, field_score: FieldScore, series: _Series
) -> dict[str, Any]:
    """Return the columns of `scores` that belong to one field."""
    return {
        "id": feedback.compute_score_id(series.name),
        "series": _compute_series_id(series),
        "value": field_score.value,
        "number": field_score.number,
        "label": field_score.label,
        "inferred": field_score.is_inferred,
        "confidence": feedback.confidence.get(field_score.field_name),
    }


async def _insert_scores(
    conn: Connection, all_series: Collection[_Series], rows: list[dict[str, Any]]
) -> None:
    """Insert and enqueue `rows`. On a duplicate id, only a typed score replaces an inferred one."""
    if not rows:
        return
    # The fixed order prevents deadlocks between transactions that insert the same series.
    await conn.execute(
        """INSERT INTO score_series SELECT * FROM json_populate_recordset(NULL::score_series, $1)
           ORDER BY id ON CONFLICT DO NOTHING""",
        [series._asdict() | {"id": _compute_series_id(series)} for series in all_series],
    )
    await conn.execute(
        f"""WITH scores_to_send AS (
                INSERT INTO scores SELECT * FROM json_populate_recordset(NULL::scores, $2)
                ON CONFLICT (id, workspace) DO UPDATE
                SET series = excluded.series, value = excluded.value, number = excluded.number,
                    label = excluded.label, inferred = false
                WHERE scores.inferred AND NOT excluded.inferred
                RETURNING *
            )
            {_ENQUEUE_SQL}""",
        _get_outbox_mirrors(),
        rows,
    )


async def _insert_untyped_feedback(
    conn: Connection, batch: Sequence[Feedback], schema_hashes: Mapping[str, str]
) -> None:
    """Store `batch` with its types' `schema_hashes`, to be rescored when a hash changes."""
    rows = [
        {
            "opinion": feedback.opinion,
            "rank": feedback.rank,
            "tenant": feedback.tenant,
            "workspace": feedback.workspace,
            "thread_id": feedback.thread_id,
            "feedback_type": feedback.feedback_type,
            "tried": schema_hashes.get(feedback.feedback_type, ""),
            "feedback": feedback,
        }
        for feedback in batch
        if feedback.feedback_type != TASK_COMPLETION.name  # This built-in type never changes.
    ]
    if rows:
        await conn.execute(
            """INSERT INTO untyped_feedback
               SELECT * FROM json_populate_recordset(NULL::untyped_feedback, $1)
               ON CONFLICT DO NOTHING""",
            rows,
        )
