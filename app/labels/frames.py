"""Sampling frames: the verdicts that each review's sample was drawn from, with their scores.

A verdict has one row, which lists every review whose frame includes it. Callers that write hold
`Lock.REVIEWS`, and `Lock.WORKSPACE` in shared mode.
"""

from collections.abc import Mapping, Sequence
from string.templatelib import Template

from evalr.core import FieldKind, VerdictField, verdict_fields

from app.catalog.feedback_types import FeedbackType
from app.db.pool import Connection
from app.db.statements import execute_statement
from app.labels.reviews import StoredReview, SubjectKind

MAX_SCORE = 1e100
"""Scores are clamped to this magnitude, so that sums of their squares do not overflow."""


def get_score_fields(feedback_type: FeedbackType) -> list[VerdictField]:
    """Return the boolean and numeric fields, in the order of `review_frames.scores`."""
    excluded_kinds = (FieldKind.TEXT, FieldKind.CATEGORICAL)
    fields = verdict_fields(feedback_type.model)
    return [field for field in fields if field.kind not in excluded_kinds]


def extract_score(value: Mapping[str, object] | None, field: VerdictField) -> float | None:
    """Return `field` of a feedback value as a clamped number, or `None` if it has none."""
    number = value and value.get(field.name)
    if not isinstance(number, int | float):
        return None
    return float(max(-MAX_SCORE, min(number, MAX_SCORE)))


def build_latest_frames_query(
    workspace_keys: Sequence[int], kind: SubjectKind, score_index: int
) -> Template:
    """Return a query of each subject's latest verdict in any frame, for each judge version.

    Its columns are `workspace`, `subject`, `evaluator`, `version`, `verdict`, `review_keys`,
    `frame_seq` and `score`, which is the field at `score_index` of `get_score_fields`.
    """
    return t"""
        SELECT workspace, subject, evaluator, version, verdict, reviews AS review_keys,
               seq AS frame_seq, scores[{score_index + 1}] AS score
        FROM review_frames
        WHERE workspace = ANY({workspace_keys}::bigint[]) AND kind = {kind} AND latest"""


def build_frame_subjects_query(review: StoredReview, workspace_keys: Sequence[int]) -> Template:
    """Return a query of the `workspace` and `subject` of each verdict in the review's frame."""
    return t"""
        SELECT workspace, subject FROM review_frames
        WHERE workspace = ANY({workspace_keys}::bigint[]) AND {review.key}::bigint = ANY(reviews)"""


async def insert_frame(conn: Connection, review: StoredReview, verdicts_query: Template) -> int:
    """Store the rows of `verdicts_query` as the review's frame, and return their number.

    The query has the columns `id`, `workspace`, `seq`, `subject`, `thread_id` and `value`.
    """
    scores = t""
    for index, field in enumerate(get_score_fields(review.feedback_type)):
        scores += (t", " if index else t"") + _build_score_expression(field.name)
    return await execute_statement(
        conn,
        t"""INSERT INTO review_frames AS stored (verdict, workspace, seq, subject, thread_id,
                                                 evaluator, version, latest, kind, reviews, scores)
            SELECT id, workspace, seq, subject, thread_id, {review.evaluator}, {review.version},
                   true, {review.kind}, ARRAY[{review.key}]::bigint[], ARRAY[{scores}]::float8[]
            FROM ({verdicts_query}) population
            ON CONFLICT (verdict) DO UPDATE SET reviews = stored.reviews || excluded.reviews""",
    )


async def delete_frame(
    conn: Connection, review: StoredReview, workspace_keys: Sequence[int]
) -> None:
    """Delete the rows of a deleted review's frame that are in no other review's frame.

    The other rows keep its key, since its sample changed what later reviews could draw.
    """
    await conn.execute(
        """DELETE FROM review_frames WHERE workspace = ANY($1) AND $2::bigint = ANY(reviews)
           AND NOT reviews && ARRAY(SELECT key FROM reviews WHERE tenant = $3)""",
        workspace_keys,
        review.key,
        review.tenant,
    )


async def update_latest_flags(
    conn: Connection, review: StoredReview, workspace_keys: Sequence[int]
) -> None:
    """Flag each subject's latest row for the review's judge version, so that it counts once."""
    await conn.execute(
        """UPDATE review_frames SET latest = NOT latest WHERE verdict = ANY(ARRAY(
               SELECT verdict FROM (
                   SELECT verdict, latest, seq,
                          max(seq) OVER (PARTITION BY workspace, kind, subject) AS max_seq
                   FROM review_frames WHERE workspace = ANY($1) AND evaluator = $2 AND version = $3
               ) frames WHERE latest <> (seq = max_seq)))""",
        workspace_keys,
        review.evaluator,
        review.version,
    )


def _build_score_expression(field_name: str) -> Template:
    """Return the SQL equivalent of `extract_score`, over the column `value`."""
    return t"""CASE json_typeof(value -> {field_name})
        WHEN 'boolean' THEN (value ->> {field_name})::boolean::int
        WHEN 'number' THEN greatest(
            {-MAX_SCORE}::numeric, least((value ->> {field_name})::numeric, {MAX_SCORE}::numeric))
        END"""
