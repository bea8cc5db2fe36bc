"""Creates a review by drawing its sample, and deletes one."""

from app.base.errors import InvalidRequest
from app.db.locks import Lock, acquire_lock, acquire_workspace_locks
from app.db.pool import Connection
from app.db.statements import fetch_rows
from app.judges.judge import Judge
from app.judges.queries import load_judge
from app.labels.frames import (
    build_frame_subjects_query,
    delete_frame,
    insert_frame,
    update_latest_flags,
)
from app.labels.items import draw_items
from app.labels.reviews import (
    ReviewDefinition,
    StoredReview,
    SubjectKind,
    delete_review_row,
    get_review,
    insert_review,
    record_population,
)
from app.log.followers import catch_up_follower
from app.log.workspaces import get_workspaces
from app.measures.projection import MEASURES_FOLLOWER
from app.measures.schemas import MeasuresQuery
from app.measures.selection import Selection, load_selection, prefer_hash_plans
from app.reviews.queries import describe_review
from app.reviews.schemas import Review, ReviewRequest
from app.service import Service


async def create_review(service: Service, tenant: str, request: ReviewRequest) -> Review:
    """Draw a uniform sample of the period's latest verdicts that no other review has drawn.

    Raises:
        InvalidRequest: No verdict is available, or `request.on` is needed.
    """
    async with service.db.connection() as conn:
        judge = await load_judge(conn, tenant, request.judge)
        workspaces = await get_workspaces(conn, tenant, request.workspaces)
    await catch_up_follower(service, MEASURES_FOLLOWER, workspaces)
    query = MeasuresQuery.model_validate(
        {"workspace": request.workspaces or [], "since": request.since, "until": request.until}
    )
    async with service.db.transaction() as conn:
        await acquire_lock(conn, Lock.REVIEWS, tenant)
        selection = await load_selection(conn, tenant, query)
        workspace_keys = selection.workspace_keys
        await acquire_workspace_locks(conn, Lock.WORKSPACE, workspace_keys, shared=True)
        definition = ReviewDefinition(
            tenant=tenant,
            evaluator=judge.name,
            version=judge.version,
            feedback_type=judge.feedback_type,
            kind=request.on or await _infer_subject_kind(conn, selection, judge),
            since=request.since,
            until=request.until,
            workspace_ids=request.workspaces,
            hold_duration=request.hold_for,
            is_simulated=request.simulated,
        )
        review = await insert_review(conn, definition)
        await prefer_hash_plans(conn)
        population_size = await _store_frame(conn, selection, review)
        if not population_size:
            raise _build_not_judged_error(judge, f"any {review.kind} of that period")
        if not await draw_items(conn, review, workspace_keys, request.size):
            raise InvalidRequest(
                f"Other reviews have drawn all {population_size:,} of the period's {review.kind}s "
                f"that `{judge.ref}` has judged. Label those, or delete a review.",
                code="nothing_to_draw",
            )
        await update_latest_flags(conn, review, workspace_keys)
        unjudged_counts = await _count_unjudged_subjects(conn, selection, review)
        review = await record_population(conn, review, population_size, unjudged_counts)
        return await describe_review(conn, review)


async def delete_review(conn: Connection, tenant: str, review_id: str) -> None:
    """Delete a review with its labels and its sampling frame, or raise `NotFound`."""
    await acquire_lock(conn, Lock.REVIEWS, tenant)
    review = await get_review(conn, tenant, review_id)
    workspace_keys = [workspace.key for workspace in await get_workspaces(conn, tenant, None)]
    await acquire_workspace_locks(conn, Lock.WORKSPACE, workspace_keys, shared=True)
    await delete_review_row(conn, review)
    await delete_frame(conn, review, workspace_keys)
    await update_latest_flags(conn, review, workspace_keys)


async def _infer_subject_kind(conn: Connection, selection: Selection, judge: Judge) -> SubjectKind:
    """Return the one kind of subject that `judge` has judged, or raise `InvalidRequest`."""
    rows = await conn.fetch(
        """SELECT DISTINCT target ->> 'kind' AS kind FROM verdicts
           WHERE workspace = ANY($1) AND evaluator = $2 AND version = $3""",
        selection.workspace_keys,
        judge.name,
        judge.version,
    )
    if len(rows) > 1:
        raise InvalidRequest.for_field(
            "on", f"is needed, since `{judge.ref}` has judged threads and turns"
        )
    if not rows:
        raise _build_not_judged_error(judge, "anything")
    return rows[0]["kind"]


async def _store_frame(conn: Connection, selection: Selection, review: StoredReview) -> int:
    """Store each selected subject's latest verdict as the frame, and return the frame's size."""
    verdicts = selection.build_latest_verdicts_query(review.kind, review.evaluator, review.version)
    return await insert_frame(
        conn,
        review,
        t"""SELECT id, workspace, seq, subject, thread_id, value
            FROM ({selection.build_subjects_query(review.kind)}) selected
            JOIN ({verdicts}) judged USING (workspace, subject)""",
    )


async def _count_unjudged_subjects(
    conn: Connection, selection: Selection, review: StoredReview
) -> dict[str, int]:
    """Count the selected subjects outside the frame, by the outcome that rules recorded."""
    judge_ref = f"{review.evaluator}@{review.version}"
    rows = await fetch_rows(
        conn,
        t"""WITH causes AS (
                SELECT workspace, subject, min(coalesce(
                    (SELECT result ->> 'status' FROM json_array_elements(results) AS result
                     WHERE concat(result ->> 'judge', '@', result ->> 'version') = {judge_ref}
                     LIMIT 1),
                    status)) AS cause
                FROM rule_outcomes JOIN rules ON rules.key = rule
                WHERE {selection.workspace_condition} AND status <> 'judged'
                  AND tenant = {review.tenant} AND definition ->> 'on' = {review.kind}
                  AND coalesce(
                      {judge_ref} = ANY(versions),
                      (definition -> 'judges')::jsonb ?| {[review.evaluator, judge_ref]}::text[])
                GROUP BY workspace, subject
            )
            SELECT coalesce(nullif(cause, 'judged'), 'not_selected') AS cause, count(*)
            FROM ({selection.build_subjects_query(review.kind)}) selected
            LEFT JOIN causes USING (workspace, subject)
            WHERE NOT EXISTS (
                SELECT FROM ({build_frame_subjects_query(review, selection.workspace_keys)}) frame
                WHERE (frame.workspace, frame.subject) = (selected.workspace, selected.subject))
            GROUP BY 1 ORDER BY 1""",
    )
    return {row["cause"]: row["count"] for row in rows}


def _build_not_judged_error(judge: Judge, subjects: str) -> InvalidRequest:
    """Build the error for a review with no verdict to draw. `subjects` is a phrase in its text."""
    return InvalidRequest(
        f"`{judge.ref}` has not judged {subjects}. A rule with an earlier `since` judges what is "
        "stored already.",
        code="nothing_to_draw",
    )
