"""The tables of reviews, their sampling frames and their items."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from app.db.tables import (
    Id,
    Time,
    define_column,
    define_created_at_column,
    define_nullable_column,
    define_tenant_column,
    metadata,
)

reviews = sa.Table(
    "reviews",
    metadata,
    define_column("key", sa.BigInteger, sa.Identity(), primary_key=True),
    define_column("id", Id, unique=True),
    define_tenant_column(),
    define_column("evaluator", Id),
    define_column("version", Id),
    define_column("feedback_type", sa.JSON, comment="The judge version's own copy"),
    define_column("kind", Id, comment="thread or turn"),
    define_nullable_column("since", Time),
    define_nullable_column("until", Time),
    define_nullable_column("workspaces", ARRAY(sa.Text)),
    define_column("population", sa.BigInteger, comment="How many it was drawn from"),
    define_column("left_out", sa.JSON, comment="How many of the period had no verdict, by cause"),
    define_column("hold_for", sa.Interval),
    define_column("simulated", sa.Boolean),
    define_created_at_column(),
    sa.Index("reviews_by_judge", "tenant", "evaluator", "version"),
)

review_frames = sa.Table(
    "review_frames",
    metadata,
    define_column(
        "verdict", sa.Uuid, sa.ForeignKey("verdicts.id", ondelete="CASCADE"), primary_key=True
    ),
    define_column("workspace", sa.BigInteger),
    define_column("seq", sa.BigInteger),
    define_column(
        "latest", sa.Boolean, comment="No review drew from a later verdict on its subject"
    ),
    define_column("kind", Id),
    define_column("subject", Id, comment="The thread's or the run's id"),
    define_column("thread_id", Id),
    define_column("evaluator", Id),
    define_column("version", Id),
    define_column(
        "reviews", ARRAY(sa.BigInteger), comment="All that could have drawn it, even deleted"
    ),
    define_column("scores", ARRAY(sa.Double), comment="Its yes-or-no and numeric fields, in order"),
    sa.Index("review_frames_by_thread", "workspace", "thread_id"),
    comment="The verdicts that reviews were drawn from. Equal `reviews` mean equal chances",
)

review_items = sa.Table(
    "review_items",
    metadata,
    define_column(
        "review", sa.BigInteger, sa.ForeignKey("reviews.key", ondelete="CASCADE"), primary_key=True
    ),
    define_column(
        "position", sa.BigInteger, primary_key=True, comment="In the random order, from 1"
    ),
    define_column(
        "verdict", sa.Uuid, sa.ForeignKey("review_frames.verdict", ondelete="CASCADE"), unique=True
    ),
    define_column("workspace", sa.BigInteger),
    define_column("thread_id", Id),
    define_column("status", sa.Text, server_default="open", comment="open, labelled or skipped"),
    define_nullable_column("hold", Id, comment="The token of whoever took it last"),
    define_nullable_column("held_until", Time),
    define_nullable_column("value", sa.JSON),
    define_column("skips", sa.Integer, server_default="0"),
    define_nullable_column("skip_reason", sa.Text),
    define_nullable_column("reviewer", sa.Text, comment="The id of the key that answered last"),
    define_nullable_column("answered_at", Time),
    sa.Index("review_items_by_thread", "workspace", "thread_id"),
)
