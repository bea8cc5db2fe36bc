"""Reads the labels and the verdicts that live agreement compares."""

from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple

from app.db.pool import Connection
from app.db.statements import fetch_rows
from app.labels.queries import build_labels_query


class Label(NamedTuple):
    """A person's feedback on a target, from the log or from a review."""

    workspace_key: int
    thread_id: str | None
    target: dict[str, Any]
    seq: int
    """The position in the log that the person had seen."""
    rater: str
    """A later label of the same target by the same rater replaces this one."""
    value: dict[str, Any]


class LiveVerdict(NamedTuple):
    """A verdict that a judge gave in production."""

    workspace_key: int
    target: dict[str, Any]
    seq: int
    version: str
    value: dict[str, Any]
    confidence: dict[str, float]


async def fetch_labels(
    conn: Connection,
    workspace_keys: list[int],
    feedback_type: str,
    since: datetime | None,
    until: datetime | None,
) -> list[Label]:
    """Return people's labels of `feedback_type` in a period. Each rater's are oldest first."""
    since_condition = t"AND ts >= {since}" if since else t""
    until_condition = t"AND ts < {until}" if until else t""
    log_rows = await fetch_rows(
        conn,
        t"""SELECT workspace AS workspace_key, thread_id, body -> 'event' -> 'target' AS target,
                   seq, ((body -> 'actor')::jsonb - 'name')::text AS rater,
                   body -> 'event' -> 'value' AS value
            FROM envelopes
            WHERE workspace = ANY({workspace_keys}::bigint[]) AND ref = {feedback_type}
              AND type = 'feedback_given' AND role = 'person' {since_condition} {until_condition}
            ORDER BY workspace, seq""",
    )
    review_labels = build_labels_query(workspace_keys, feedback_type, since, until)
    # `seq` is part of the rater: a reviewer who labels a thread again after it has grown does not
    # retract the first label.
    review_rows = await fetch_rows(
        conn,
        t"""SELECT workspace AS workspace_key, thread_id, target, seq,
                   concat(person, '@', seq) AS rater, value
            FROM ({review_labels}) labels ORDER BY ts""",
    )
    return [Label(**row) for row in (*log_rows, *review_rows)]


async def fetch_thread_verdicts(
    conn: Connection, judge_name: str, threads: Collection[tuple[int, str | None]]
) -> list[LiveVerdict]:
    """Return the verdicts of all of a judge's versions in `(workspace_key, thread_id)` threads."""
    rows = await conn.fetch(
        """SELECT verdict.* FROM unnest($2::bigint[], $3::text[]) AS thread (workspace, id),
           LATERAL (
               SELECT workspace AS workspace_key, target, seq, version, value, confidence
               FROM verdicts
               WHERE workspace = thread.workspace AND thread_id = thread.id AND evaluator = $1
               OFFSET 0
           ) verdict""",
        judge_name,
        [workspace_key for workspace_key, _ in threads],
        [thread_id for _, thread_id in threads],
    )
    return [LiveVerdict(**row) for row in rows]
