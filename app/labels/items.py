"""A review's items: drawing them, leasing them to reviewers, and storing the answers.

Items are leased in their random order, so those leased so far are a uniform sample too. A lease is
called a hold, and is identified by a token, since several people may share an API key. A token
stays valid until someone else takes the item, so a late answer is accepted and can be corrected.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from string.templatelib import Template
from typing import Any
from uuid import UUID

from app.base.errors import Conflict
from app.base.identifiers import generate_id
from app.db.pool import Connection, Row
from app.labels.reviews import ReviewProgress, StoredReview


@dataclass(frozen=True)
class Hold:
    """A reviewer's lease on the item at `position`. With a stale `token`, using it raises."""

    review: StoredReview
    position: int
    token: str


@dataclass(frozen=True)
class LeasedItem:
    """An item that has just been taken, or whose hold has just been renewed."""

    hold: Hold
    held_until: datetime
    verdict_id: UUID
    label: dict[str, Any] | None


def build_sample_query(reviews: Sequence[ReviewProgress]) -> Template:
    """Return a query of each review's items up to its last answered position.

    Its columns are `verdict` and `label`, which is NULL for a skipped or open item.
    """
    keys = [progress.review.key for progress in reviews]
    last_positions = [progress.last_position for progress in reviews]
    return t"""
        SELECT verdict, value AS label FROM review_items
        JOIN unnest({keys}::bigint[], {last_positions}::bigint[])
             AS progress (review, last_position) USING (review)
        WHERE review = ANY({keys}::bigint[]) AND position <= last_position"""


async def draw_items(
    conn: Connection, review: StoredReview, workspace_keys: Sequence[int], size: int
) -> int:
    """Draw up to `size` items uniformly from the review's frame, and return their number.

    Verdicts that another review has drawn are excluded.
    """
    return await conn.fetchval(
        """WITH inserted AS (
               INSERT INTO review_items (review, position, verdict, workspace, thread_id)
               SELECT $2, row_number() OVER (ORDER BY random_key), verdict, workspace, thread_id
               FROM (
                   SELECT verdict, workspace, thread_id, gen_random_uuid() AS random_key
                   FROM review_frames frames
                   WHERE workspace = ANY($1) AND $2::bigint = ANY(reviews)
                     AND NOT EXISTS (SELECT FROM review_items WHERE verdict = frames.verdict)
                   ORDER BY random_key LIMIT $3
               ) sample RETURNING 1
           ) SELECT count(*) FROM inserted""",
        workspace_keys,
        review.key,
        size,
    )


async def take_next_item(
    conn: Connection, review: StoredReview, *, skipped: bool
) -> LeasedItem | None:
    """Lease the first open item that nobody holds, or return `None` if there is none.

    With `skipped`, lease the skipped item with the fewest skips instead.
    """
    row = await conn.fetchrow(
        """UPDATE review_items SET hold = $3, held_until = now() + $4
           WHERE review = $1 AND position = (
               SELECT position FROM review_items
               WHERE review = $1 AND status = $2 AND (held_until > now()) IS NOT TRUE
               ORDER BY skips, position LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
           ) RETURNING *""",
        review.key,
        "skipped" if skipped else "open",
        generate_id("hold"),
        review.hold_duration,
    )
    return _build_leased_item(review, row) if row else None


async def renew_hold(conn: Connection, hold: Hold) -> LeasedItem:
    """Extend a hold to the review's hold duration from now, and return its item."""
    row = await _update_held_item(
        conn,
        """UPDATE review_items SET held_until = now() + $4
           WHERE review = $1 AND position = $2 AND hold = $3 RETURNING *""",
        hold,
        hold.review.hold_duration,
    )
    return _build_leased_item(hold.review, row)


async def release_hold(conn: Connection, hold: Hold) -> None:
    """End a hold now, so that another reviewer can take its item."""
    await _update_held_item(
        conn,
        """UPDATE review_items SET held_until = NULL
           WHERE review = $1 AND position = $2 AND hold = $3 RETURNING position""",
        hold,
    )


async def label_item(conn: Connection, hold: Hold, label: Mapping[str, Any], key_id: str) -> None:
    """Store or replace the held item's label, as given with the API key `key_id`."""
    await _update_held_item(
        conn,
        """UPDATE review_items
           SET status = 'labelled', value = $4, reviewer = $5, answered_at = now(),
               held_until = NULL
           WHERE review = $1 AND position = $2 AND hold = $3 RETURNING position""",
        hold,
        label,
        key_id,
    )


async def skip_item(conn: Connection, hold: Hold, reason: str | None, key_id: str) -> None:
    """Mark the held item as skipped and remove any label. A repeated call counts as one skip."""
    await _update_held_item(
        conn,
        """UPDATE review_items
           SET skips = skips + (status <> 'skipped' OR held_until IS NOT NULL)::int,
               status = 'skipped', value = NULL, skip_reason = $4, reviewer = $5,
               answered_at = now(), held_until = NULL
           WHERE review = $1 AND position = $2 AND hold = $3 RETURNING position""",
        hold,
        reason,
        key_id,
    )


async def _update_held_item(conn: Connection, sql: str, hold: Hold, *parameters: object) -> Row:
    """Run `sql` with the hold as its first three parameters. Raise `Conflict` if no row matches."""
    row = await conn.fetchrow(sql, hold.review.key, hold.position, hold.token, *parameters)
    if row is None:
        raise Conflict(
            f"Item {hold.position} is not held with this `hold`: it went back to the queue and "
            "someone else took it, or it was erased. Take the next one.",
            code="not_held",
        )
    return row


def _build_leased_item(review: StoredReview, row: Row) -> LeasedItem:
    """Convert a row of `review_items` to a `LeasedItem`, with the reviewer's hold on it."""
    return LeasedItem(
        hold=Hold(review, row["position"], row["hold"]),
        held_until=row["held_until"],
        verdict_id=row["verdict"],
        label=row["value"],
    )
