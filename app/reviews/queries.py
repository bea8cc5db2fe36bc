"""Reads reviews and their items as the API shows them."""

import sqlalchemy as sa

from app.db.pagination import Page, PageRequest, fetch_page
from app.db.pool import Connection, Row
from app.labels.reviews import StoredReview
from app.reviews.schemas import ItemStatus, Review, ReviewCounts, ReviewItem

_ITEM_COUNTS = """
    coalesce(sum(skips), 0) AS skips,
    count(*) FILTER (WHERE status = 'open' AND held_until > now()) AS held,
    count(*) FILTER (WHERE status = 'open' AND (held_until > now()) IS NOT TRUE) AS waiting,
    count(*) FILTER (WHERE status = 'labelled') AS labelled,
    count(*) FILTER (WHERE status = 'skipped') AS skipped"""


async def count_items(conn: Connection, review: StoredReview) -> ReviewCounts:
    """Count a review's items by state."""
    [row] = await conn.fetch(
        f"SELECT {_ITEM_COUNTS} FROM review_items WHERE review = $1", review.key
    )
    return ReviewCounts(**row)


async def describe_review(conn: Connection, review: StoredReview) -> Review:
    """Return a review with the current counts of its items."""
    return _build_review(review, await count_items(conn, review))


async def list_reviews(
    conn: Connection, tenant: str, page: PageRequest, *, judge: str | None
) -> Page[Review]:
    """Return a page of a tenant's reviews, newest first. `judge` is `name` or `name@version`."""
    query = t"""SELECT * FROM reviews, LATERAL (
                    SELECT {sa.text(_ITEM_COUNTS)} FROM review_items WHERE review = key
                ) counts WHERE tenant = {tenant}"""
    if judge is not None:
        query += t" AND {judge} IN (evaluator, evaluator || '@' || version)"

    def build_item(row: Row) -> Review:
        return _build_review(StoredReview.from_row(row), ReviewCounts(**row))

    order_by = [sa.column("id", sa.Text)]
    return await fetch_page(
        conn, query, page, order_by=order_by, build_item=build_item, descending=True
    )


async def list_items(
    conn: Connection, review: StoredReview, page: PageRequest, *, status: ItemStatus | None
) -> Page[ReviewItem]:
    """Return a page of a review's items by position. Only labelled items show their verdict."""
    query = t"""
        SELECT items.position, workspaces.id AS workspace_id, items.thread_id, verdicts.target,
               verdicts.seq, items.status, items.value, verdicts.id AS verdict_id,
               CASE items.status WHEN 'labelled' THEN verdicts.value END AS verdict,
               items.skips, items.skip_reason, items.reviewer, items.answered_at
        FROM review_items items JOIN verdicts ON verdicts.id = items.verdict
        JOIN workspaces ON workspaces.key = items.workspace
        WHERE items.review = {review.key}"""
    if status is not None:
        query += t" AND items.status = {status}"
    return await fetch_page(
        conn,
        query,
        page,
        order_by=[sa.column("position", sa.BigInteger)],
        build_item=lambda row: ReviewItem(**row, simulated=review.is_simulated),
    )


def _build_review(review: StoredReview, counts: ReviewCounts) -> Review:
    """Convert a stored review and the `counts` of its items to the API's `Review`."""
    return Review.model_validate(
        {
            "id": review.id,
            "judge": review.evaluator,
            "version": review.version,
            "feedback_type": {
                "name": review.feedback_type.name,
                "schema": review.feedback_type.schema,
            },
            "on": review.kind,
            "since": review.since,
            "until": review.until,
            "workspaces": review.workspace_ids,
            "size": counts.waiting + counts.held + counts.labelled + counts.skipped,
            "population": review.population_size,
            "left_out": review.unjudged_counts,
            "counts": counts,
            "hold_for": review.hold_duration,
            "simulated": review.is_simulated,
            "created_at": review.created_at,
        }
    )
