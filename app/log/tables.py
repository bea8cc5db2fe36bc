"""The log's tables, which any package above this one may read.

A `workspace` column holds a workspace's `key`. It has no foreign key, which would slow each insert.
"""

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

workspaces = sa.Table(
    "workspaces",
    metadata,
    define_column("key", sa.BigInteger, sa.Identity(), primary_key=True),
    define_tenant_column(),
    define_column("id", Id),
    define_column("head_seq", sa.BigInteger, server_default="0"),
    define_nullable_column("newest_at", Time, comment="The latest time in any envelope"),
    define_nullable_column(
        "complete_at", Time, comment="When the log was last known to be all here"
    ),
    define_nullable_column(
        "writes_back_at", Time, comment="The last word from a connector that writes back"
    ),
    define_column("has_erasures", sa.Boolean, server_default="false"),
    define_column("hidden", sa.Boolean, server_default="false", comment="Erased, or not sent yet"),
    define_column(
        "clearings", sa.Integer, server_default="0", comment="Resets and erasures under way"
    ),
    define_created_at_column(),
    sa.UniqueConstraint("tenant", "id"),
)

envelopes = sa.Table(
    "envelopes",
    metadata,
    define_column("workspace", sa.BigInteger, primary_key=True),
    define_column("seq", sa.BigInteger, primary_key=True),
    define_column("ts", Time),
    define_column("id", Id),
    define_column("type", Id, comment="The event's type, or `unreadable` if it does not validate"),
    define_column("role", Id, comment="person, agent or system, as the measures see the actor"),
    define_nullable_column("thread_id", Id),
    define_nullable_column("run_id", Id),
    define_nullable_column(
        "ref", Id, comment="A proposal event's proposal, or a piece of feedback's type"
    ),
    define_column("body", sa.JSON, comment="The envelope as it was sent"),
    sa.Index("envelopes_by_thread", "workspace", "thread_id", "seq"),
    sa.Index(
        "envelopes_by_run",
        "workspace",
        "run_id",
        "seq",
        postgresql_where=sa.text("run_id IS NOT NULL"),
    ),
    sa.Index(
        "envelopes_by_ref", "workspace", "ref", "seq", postgresql_where=sa.text("ref IS NOT NULL")
    ),
)

webhooks = sa.Table(
    "webhooks",
    metadata,
    define_column("workspace", sa.BigInteger, primary_key=True),
    define_column("run_id", Id, primary_key=True),
    define_column("thread_id", Id),
    define_nullable_column("traceparent", sa.Text),
    define_column("labels", sa.JSON),
    sa.Index("webhooks_by_thread", "workspace", "thread_id"),
    comment="What only a turn's webhook says",
)

cursors = sa.Table(
    "cursors",
    metadata,
    define_column("workspace", sa.BigInteger, primary_key=True),
    define_column("follower", Id, primary_key=True),
    define_column("seq", sa.BigInteger),
)

turns = sa.Table(
    "turns",
    metadata,
    define_column("workspace", sa.BigInteger, primary_key=True),
    define_column("run_id", Id, primary_key=True),
    define_column("thread_id", Id),
    define_nullable_column("agent", sa.Text),
    define_column("start_seq", sa.BigInteger),
    define_column("started_at", Time),
    define_column("status", sa.Text, comment="running, paused, completed, failed or stopped"),
    define_nullable_column("end_seq", sa.BigInteger, comment="Of its latest pause or its end"),
    define_nullable_column("ended_at", Time),
    define_nullable_column("trace_id", sa.Text, comment="Of its latest traced attempt"),
    sa.Index("turns_by_start", "workspace", "start_seq"),
    sa.Index("turns_by_end", "workspace", "end_seq"),
    sa.Index("turns_by_time", "workspace", "ended_at", "run_id"),
    sa.Index("turns_by_thread", "workspace", "thread_id"),
    comment="Derived from the log",
)

revisions = sa.Table(
    "revisions",
    metadata,
    define_column("workspace", sa.BigInteger, primary_key=True),
    define_column("artifact_id", Id, primary_key=True),
    define_column("version", sa.BigInteger, primary_key=True),
    define_column("seq", sa.BigInteger),
    define_column("at", Time),
    define_column("kind", sa.Text),
    define_nullable_column("thread_id", Id),
    define_nullable_column("run_id", Id),
    define_nullable_column("trace_id", sa.Text),
    define_column("actor", sa.JSON, comment="Who committed it: for a proposal, the reviewer"),
    define_column("author", sa.JSON, comment="Who wrote it: for a proposal, the proposer"),
    define_nullable_column("proposal_id", Id),
    define_column("amended", sa.Boolean, comment="The reviewer accepted it with changes"),
    define_column("archived", sa.Boolean),
    define_nullable_column("data", sa.JSON, comment="Null if it could not be worked out"),
    define_nullable_column(
        "text", sa.Text, comment="As the agent sees it; null if that is unknown"
    ),
    define_nullable_column("proposed_text", sa.Text),
    define_column("rendering", sa.Text, comment="custom, plain or assumed"),
    sa.Index("revisions_by_seq", "workspace", "artifact_id", "seq"),
    sa.Index("revisions_by_time", "workspace", "artifact_id", "at"),
    comment="Derived from the log",
)

mentions = sa.Table(
    "mentions",
    metadata,
    define_column("workspace", sa.BigInteger, primary_key=True),
    define_column("artifact_id", Id, primary_key=True, comment="Empty for a thread on its own"),
    define_column("thread_id", Id, primary_key=True, comment="Empty outside any thread"),
    define_column("seq", sa.BigInteger, primary_key=True, comment="0 if it was before a reset"),
    sa.Index("mentions_by_thread", "workspace", "thread_id"),
    comment="Which threads wrote or followed each artifact. Derived from the log",
)

erased_envelopes = sa.Table(
    "erased_envelopes",
    metadata,
    define_column("workspace", sa.BigInteger, primary_key=True),
    define_column("seq", sa.BigInteger, primary_key=True),
    define_column(
        "id", Id, primary_key=True, comment="After a reset, one seq may have had several"
    ),
)

erased_names = sa.Table(
    "erased_names",
    metadata,
    define_column("workspace", sa.BigInteger, primary_key=True),
    define_column("kind", Id, primary_key=True, comment="thread or artifact"),
    define_column("id", Id, primary_key=True),
    comment="What is dropped if it is sent again",
)
