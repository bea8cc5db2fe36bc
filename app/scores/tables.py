"""The tables of scores, of the scorer's progress, and of the mirrors' outbox and state."""

import sqlalchemy as sa

from app.db.tables import (
    Id,
    Time,
    define_column,
    define_nullable_column,
    define_tenant_column,
    metadata,
)

score_series = sa.Table(
    "score_series",
    metadata,
    define_column("id", sa.BigInteger, primary_key=True, autoincrement=False, comment="A hash"),
    define_tenant_column(),
    define_column("name", Id),
    define_column("data_type", sa.Text),
    define_column("source", sa.Text, comment="people, judge or other"),
    define_nullable_column("evaluator", Id),
    define_nullable_column("version", Id),
    sa.Index("score_series_by_tenant", "tenant"),
    comment="The scores that are aggregated together",
)

scores = sa.Table(
    "scores",
    metadata,
    define_column("id", sa.Uuid, primary_key=True),
    define_column("workspace", sa.BigInteger, primary_key=True),
    define_column("tenant", Id),
    define_column("series", sa.BigInteger),
    define_column("value", sa.JSON),
    define_nullable_column(
        "number", sa.Numeric, comment="What it adds to a mean, exactly and without overflow"
    ),
    define_nullable_column("label", Id, comment="What it counts as in a distribution"),
    define_column("inferred", sa.Boolean, comment="Its type has no field that the value fits"),
    define_nullable_column("confidence", sa.Double),
    define_column("feedback_type", Id),
    define_column("target", sa.JSON),
    define_nullable_column("thread_id", Id),
    define_nullable_column("run_id", Id),
    define_nullable_column("trace_id", sa.Text),
    define_column("actor", sa.Text),
    define_column("actor_kind", sa.Text),
    define_column("at", Time),
    define_nullable_column(
        "seq", sa.BigInteger, comment="Of its envelope, unless it is scored directly"
    ),
    define_nullable_column("verdict_id", sa.Uuid),
    define_column("awaiting", sa.Boolean, comment="It stands in for a verdict's envelope"),
    define_column("opinion", sa.Uuid, comment="A hash of its workspace, type, target and actor"),
    define_column("rank", sa.BigInteger, comment="The highest of an opinion supersedes the others"),
    define_column("superseded", sa.Boolean),
    sa.Index("scores_by_time", "tenant", "at", "id", "workspace"),
    sa.Index("scores_by_thread", "workspace", "thread_id"),
    sa.Index("scores_by_opinion", "opinion"),
    sa.Index("scores_awaiting", "tenant", postgresql_where=sa.text("awaiting")),
    sa.Index(
        "scores_that_count",
        "series",
        "workspace",
        "at",
        postgresql_include=["label", "number"],
        postgresql_where=sa.text("NOT superseded"),
    ),
    comment="Derived from the log and the verdicts",
)

score_cursors = sa.Table(
    "score_cursors",
    metadata,
    define_tenant_column(),
    define_column("position", sa.BigInteger, comment="How far the tenant's verdicts are scored"),
    sa.PrimaryKeyConstraint("tenant"),
)

untyped_feedback = sa.Table(
    "untyped_feedback",
    metadata,
    define_column("opinion", sa.Uuid, primary_key=True),
    define_column("rank", sa.BigInteger, primary_key=True),
    define_column("tenant", Id),
    define_column("workspace", sa.BigInteger),
    define_nullable_column("thread_id", Id),
    define_column("feedback_type", Id),
    define_column(
        "tried", Id, comment="A hash of the schema that it did not fit; empty without one"
    ),
    define_column("feedback", sa.JSON),
    sa.Index("untyped_feedback_by_type", "tenant", "feedback_type", "tried", "rank"),
    sa.Index("untyped_feedback_by_thread", "workspace", "thread_id"),
    comment="Feedback to score again when its type is registered or changes",
)

score_outbox = sa.Table(
    "score_outbox",
    metadata,
    define_column("score_id", sa.Uuid, primary_key=True),
    define_column("workspace", sa.BigInteger, primary_key=True),
    define_column("mirror", Id, primary_key=True),
    define_column("tenant", Id),
    define_column(
        "ticket", sa.BigInteger, sa.Identity(), comment="New each time that it is queued"
    ),
    define_column("queued_at", Time, server_default=sa.func.now()),
    define_nullable_column(
        "due_at", Time, server_default=sa.func.now(), comment="Null once refused for good"
    ),
    define_column("attempts", sa.Integer, server_default="0"),
    define_nullable_column("refusal", sa.Text),
    sa.ForeignKeyConstraint(
        ["score_id", "workspace"], ["scores.id", "scores.workspace"], ondelete="CASCADE"
    ),
    sa.Index("score_outbox_by_turn", "tenant", "mirror", "due_at", "ticket"),
    comment="Scores that a mirror's destination has not confirmed yet",
)

score_mirrors = sa.Table(
    "score_mirrors",
    metadata,
    define_tenant_column(),
    define_column("mirror", Id, comment="langfuse, langfuse_configs or opentelemetry"),
    define_column("held_until", Time, comment="The lease of the worker that is sending"),
    define_nullable_column("retry_at", Time),
    define_column("failures", sa.Integer, server_default="0", comment="In a row"),
    define_nullable_column("last_error", sa.Text),
    define_nullable_column("last_error_at", Time),
    define_nullable_column("last_success_at", Time),
    define_nullable_column(
        "synced", sa.Text, comment="For configs: a hash of the project and the types"
    ),
    sa.PrimaryKeyConstraint("tenant", "mirror"),
)
