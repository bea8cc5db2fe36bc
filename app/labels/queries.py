"""Reads the labels that reviewers have given."""

from collections.abc import Sequence
from datetime import datetime
from string.templatelib import Template

from app.db.pool import Connection


def build_labels_query(
    workspace_keys: Sequence[int],
    feedback_type: str,
    since: datetime | None,
    until: datetime | None,
) -> Template:
    """Return a query of the labels of `feedback_type` that were given in `[since, until)`.

    Its columns are `id`, `review`, `position`, `workspace`, `thread_id`, `target`, `seq`, `value`,
    `ts` and `person`. `seq` is the log position that both the judge and the reviewer saw.
    """
    query = t"""
        SELECT reviews.id || '-' || position AS id, review, position, workspace, thread_id,
               judged.target, judged.seq, value, answered_at AS ts,
               CASE WHEN simulated THEN 'simulated-reviewer:' ELSE 'reviewer:' END || reviewer
                   AS person
        FROM review_items JOIN reviews ON reviews.key = review,
             LATERAL (SELECT target, seq FROM verdicts WHERE id = verdict OFFSET 0) judged
        WHERE workspace = ANY({list(workspace_keys)}::bigint[]) AND status = 'labelled'
          AND feedback_type ->> 'name' = {feedback_type}"""
    if since:
        query += t" AND answered_at >= {since}"
    if until:
        query += t" AND answered_at < {until}"
    return query


def build_turn_has_label_condition(workspace_key: int) -> Template:
    """Return a condition that the outer query's row of `turns` has a reviewer's label."""
    return t"""EXISTS (
        SELECT FROM review_items items JOIN verdicts ON verdicts.id = items.verdict
        WHERE items.workspace = {workspace_key} AND items.thread_id = turns.thread_id
          AND items.status = 'labelled' AND verdicts.target ->> 'run_id' = turns.run_id OFFSET 0)"""


async def count_labels(conn: Connection, workspace_key: int) -> int:
    """Return the number of labelled items in a workspace, over all reviews."""
    return await conn.fetchval(
        "SELECT count(*) FROM review_items WHERE workspace = $1 AND status = 'labelled'",
        workspace_key,
    )
