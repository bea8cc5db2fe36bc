"""Reads and writes the rows of `reviews`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from typing import Literal

from app.base.errors import NotFound
from app.base.identifiers import generate_id
from app.catalog.feedback_types import FeedbackType
from app.db.pool import Connection, Row

SubjectKind = Literal["thread", "turn"]
"""What a verdict judges, and so what a review samples."""


@dataclass(frozen=True)
class ReviewDefinition:
    """The judge version and the period that a review samples, and its options."""

    tenant: str
    evaluator: str
    version: str
    feedback_type: FeedbackType
    kind: SubjectKind
    since: datetime | None
    until: datetime | None
    workspace_ids: Sequence[str] | None
    hold_duration: timedelta
    is_simulated: bool


@dataclass(frozen=True)
class StoredReview(ReviewDefinition):
    """A row of `reviews`."""

    key: int
    id: str
    population_size: int
    unjudged_counts: Mapping[str, int]
    """By cause, the period's subjects that had no verdict when the sample was drawn."""
    created_at: datetime

    @staticmethod
    def from_row(row: Row) -> StoredReview:
        """Build a review from a row that has all the columns of `reviews`."""
        return StoredReview(
            tenant=row["tenant"],
            evaluator=row["evaluator"],
            version=row["version"],
            feedback_type=FeedbackType(**row["feedback_type"]),
            kind=row["kind"],
            since=row["since"],
            until=row["until"],
            workspace_ids=row["workspaces"],
            hold_duration=row["hold_for"],
            is_simulated=row["simulated"],
            key=row["key"],
            id=row["id"],
            population_size=row["population"],
            unjudged_counts=row["left_out"],
            created_at=row["created_at"],
        )


@dataclass(frozen=True)
class ReviewProgress:
    """How far reviewers have come through a review's items."""

    review: StoredReview
    last_position: int
    """The highest position that was labelled or skipped, or 0."""
    is_complete: bool
    """No item is open."""


async def get_review(conn: Connection, tenant: str, review_id: str) -> StoredReview:
    """Return a tenant's review, or raise `NotFound`."""
    row = await conn.fetchrow(
        "SELECT * FROM reviews WHERE tenant = $1 AND id = $2", tenant, review_id
    )
    if row is None:
        raise NotFound(f"There is no review `{review_id}`. GET /reviews lists them.")
    return StoredReview.from_row(row)


async def list_review_progress(
    conn: Connection, tenant: str, kind: SubjectKind
) -> list[ReviewProgress]:
    """Return the progress of each of a tenant's reviews of `kind`, oldest first."""
    rows = await conn.fetch(
        """SELECT * FROM reviews, LATERAL (
               SELECT coalesce(max(position) FILTER (WHERE status <> 'open'), 0) AS last_position,
                      coalesce(bool_and(status <> 'open'), true) AS is_complete
               FROM review_items WHERE review = key
           ) progress WHERE tenant = $1 AND kind = $2 ORDER BY key""",
        tenant,
        kind,
    )
    return [
        ReviewProgress(StoredReview.from_row(row), row["last_position"], row["is_complete"])
        for row in rows
    ]


async def insert_review(conn: Connection, definition: ReviewDefinition) -> StoredReview:
    """Insert a review that has no population and no items yet."""
    [row] = await conn.fetch(
        """INSERT INTO reviews (id, tenant, evaluator, version, feedback_type, kind, since, until,
                                workspaces, hold_for, simulated, population, left_out)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, 0, '{}') RETURNING *""",
        generate_id("review"),
        definition.tenant,
        definition.evaluator,
        definition.version,
        asdict(definition.feedback_type),
        definition.kind,
        definition.since,
        definition.until,
        definition.workspace_ids,
        definition.hold_duration,
        definition.is_simulated,
    )
    return StoredReview.from_row(row)


async def record_population(
    conn: Connection, review: StoredReview, size: int, unjudged_counts: dict[str, int]
) -> StoredReview:
    """Store how many subjects the sample was drawn from, and return the updated review."""
    [row] = await conn.fetch(
        "UPDATE reviews SET population = $2, left_out = $3 WHERE key = $1 RETURNING *",
        review.key,
        size,
        unjudged_counts,
    )
    return StoredReview.from_row(row)


async def delete_review_row(conn: Connection, review: StoredReview) -> None:
    """Delete a review and, by cascade, its items. Its sampling frame remains."""
    await conn.execute("DELETE FROM reviews WHERE key = $1", review.key)
