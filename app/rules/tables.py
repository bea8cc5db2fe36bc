"""The tables of rules, their backfills, their outcomes and their verdict reservations."""

import sqlalchemy as sa

from app.db.tables import (
    Id,
    Time,
    define_column,
    define_created_at_column,
    define_nullable_column,
    define_tenant_column,
    metadata,
)

rules = sa.Table(
    "rules",
    metadata,
    define_column("key", sa.BigInteger, sa.Identity(), primary_key=True),
    define_tenant_column(),
    define_column("name", Id),
    define_column("definition", sa.JSON),
    define_column("since", Time),
    define_column("paused", sa.Boolean),
    define_column("evaluations", sa.BigInteger, server_default="0"),
    define_column("cost", sa.Double, server_default="0"),
    define_created_at_column(),
    define_column("updated_at", Time, server_default=sa.func.now()),
    sa.UniqueConstraint("tenant", "name"),
)

rule_backfills = sa.Table(
    "rule_backfills",
    metadata,
    define_column(
        "rule", sa.BigInteger, sa.ForeignKey("rules.key", ondelete="CASCADE"), primary_key=True
    ),
    define_column(
        "position", sa.JSON, comment="The workspace's key, and the last turn's time and id"
    ),
    comment="How far a rule has got through the turns that were stored before it",
)

rule_outcomes = sa.Table(
    "rule_outcomes",
    metadata,
    define_column("id", sa.BigInteger, sa.Identity(), primary_key=True),
    define_column("rule", sa.BigInteger, sa.ForeignKey("rules.key", ondelete="CASCADE")),
    define_column("workspace", sa.BigInteger),
    define_column("thread_id", Id),
    define_column("subject", Id, comment="The run's id, or for a rule on threads, the thread's"),
    define_column("run_id", Id, comment="For a thread, its latest turn that the rule selects"),
    define_column("outcome", sa.Text, comment="How that turn ended"),
    define_column("ended_at", Time),
    define_column("seq", sa.BigInteger, comment="Where in the log the subject is read"),
    define_column("status", sa.Text),
    define_nullable_column("reason", sa.Text),
    define_nullable_column(
        "versions", sa.ARRAY(sa.Text), comment="The rule's judges then, as name@version"
    ),
    define_nullable_column("results", sa.JSON, comment="One a judge; null if it reached none"),
    define_column(
        "updated_at", Time, server_default=sa.func.now(), comment="When it got its status"
    ),
    define_column("live", sa.Boolean, comment="Not a backfill or a retry"),
    define_column("due_at", Time),
    define_nullable_column("claim", sa.Uuid),
    define_nullable_column("claimed_until", Time),
    define_column("attempts", sa.Integer, server_default="0"),
    sa.UniqueConstraint("workspace", "thread_id", "subject", "rule"),
    sa.Index("rule_outcomes_by_status", "rule", "status", "updated_at", "id"),
    sa.Index(
        "rule_outcomes_queued",
        "rule",
        "live",
        "due_at",
        "seq",
        postgresql_where=sa.text("status = 'queued'"),
    ),
    comment="What a rule did with each turn or thread that it selects. It is also the queue",
)

verdicts_under_way = sa.Table(
    "verdicts_under_way",
    metadata,
    define_column("verdict", sa.Uuid, primary_key=True),
    define_column("outcome", sa.BigInteger, sa.ForeignKey("rule_outcomes.id", ondelete="CASCADE")),
    define_column("claim", sa.Uuid),
    define_created_at_column(),
    sa.Index("verdicts_under_way_by_outcome", "outcome"),
    comment="Who is asking a judge for a verdict, for as long as that outcome's claim lasts",
)
