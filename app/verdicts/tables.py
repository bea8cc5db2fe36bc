"""The tables of verdicts, of their feed positions, and of feedback that matches no verdict."""

import sqlalchemy as sa

from app.db.tables import (
    Id,
    define_column,
    define_created_at_column,
    define_nullable_column,
    define_tenant_column,
    metadata,
)

verdicts = sa.Table(
    "verdicts",
    metadata,
    define_column("id", sa.Uuid, primary_key=True, comment="A hash of its subject and its seq"),
    define_tenant_column(),
    define_column("workspace", sa.BigInteger),
    define_column(
        "position", sa.BigInteger, comment="Grows, and commits in order, within a tenant"
    ),
    define_column("subject", sa.Uuid, comment="A hash of its workspace, target and judge version"),
    define_column("target", sa.JSON),
    define_column("seq", sa.BigInteger, comment="Where in the log its context was read"),
    define_nullable_column("thread_id", Id),
    define_nullable_column("run_id", Id),
    define_column("evaluator", Id),
    define_column("version", Id),
    define_column("feedback_type", Id),
    define_column("value", sa.JSON),
    define_column("confidence", sa.JSON),
    define_nullable_column("cost", sa.Double),
    define_nullable_column("latency", sa.Double),
    define_nullable_column("input_tokens", sa.BigInteger),
    define_nullable_column("output_tokens", sa.BigInteger),
    define_column("truncated", sa.Boolean),
    define_nullable_column("answered_by", sa.Text),
    define_nullable_column("trace_id", sa.Text),
    define_nullable_column("span_id", sa.Text),
    define_column(
        "write_back", sa.Text, comment="off, no_connector, awaiting, written or rejected"
    ),
    define_nullable_column(
        "envelope_seq", sa.BigInteger, comment="Of the feedback that it came back as"
    ),
    define_nullable_column("rejection", sa.Text),
    define_nullable_column(
        "direct_position",
        sa.BigInteger,
        comment="Set once, like a position, when it is to be scored without its envelope",
    ),
    define_created_at_column(),
    sa.Index("verdicts_by_tenant", "tenant", "position"),
    sa.Index("verdicts_by_workspace", "workspace", "position"),
    sa.Index("verdicts_by_thread", "workspace", "thread_id"),
    sa.Index("verdicts_unreturned", "subject", postgresql_where=sa.text("envelope_seq IS NULL")),
    sa.Index(
        "verdicts_by_envelope",
        "workspace",
        "envelope_seq",
        postgresql_where=sa.text("envelope_seq IS NOT NULL"),
    ),
    sa.Index(
        "verdicts_scored_directly",
        "tenant",
        "direct_position",
        postgresql_where=sa.text("direct_position IS NOT NULL"),
    ),
    sa.Index(
        "verdicts_awaiting",
        "tenant",
        "position",
        postgresql_where=sa.text("write_back = 'awaiting'"),
    ),
    sa.Index(
        "verdicts_without_connector",
        "workspace",
        postgresql_where=sa.text("write_back = 'no_connector'"),
    ),
)

verdict_clocks = sa.Table(
    "verdict_clocks",
    metadata,
    define_tenant_column(),
    define_column("position", sa.BigInteger, comment="The last that was handed out"),
    sa.PrimaryKeyConstraint("tenant"),
)

unclaimed_feedback = sa.Table(
    "unclaimed_feedback",
    metadata,
    define_column("workspace", sa.BigInteger, primary_key=True),
    define_column("seq", sa.BigInteger, primary_key=True),
    define_column("subject", sa.Uuid),
    define_nullable_column("thread_id", Id),
    sa.Index("unclaimed_feedback_by_subject", "subject"),
    sa.Index("unclaimed_feedback_by_thread", "workspace", "thread_id"),
    comment="Evaluators' feedback that is no verdict's. Derived from the log",
)
