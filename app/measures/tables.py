"""The tables that the measures aggregate. Delays are in microseconds, the log's resolution."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from app.db.tables import Id, Time, define_column, define_nullable_column, metadata

threads = sa.Table(
    "threads",
    metadata,
    define_column("workspace", sa.BigInteger, primary_key=True),
    define_column("at", Time, comment="When it started"),
    define_nullable_column("agent_at", Time, comment="The last activity of an agent"),
    define_nullable_column(
        "reply_delay", sa.BigInteger, comment="From then until a person's next activity"
    ),
    define_nullable_column("proposal_at", Time, comment="The oldest proposal that is still open"),
    define_nullable_column("completed", sa.Boolean, comment="People's latest word"),
    define_nullable_column("last_turn", Id, comment="The status of the turn that started last"),
    define_nullable_column("agent", Id, comment="Of that turn"),
    define_nullable_column("run_id", Id, comment="Of that turn"),
    define_nullable_column(
        "artifact_kind", Id, comment="Of the artifact that was last changed in it"
    ),
    define_column("thread_id", Id, primary_key=True),
    sa.Index("threads_by_time", "workspace", "at"),
    comment="Derived from the log",
)

drafts = sa.Table(
    "drafts",
    metadata,
    define_column("workspace", sa.BigInteger, primary_key=True),
    define_column("seq", sa.BigInteger, primary_key=True),
    define_column("at", Time),
    define_column(
        "as_proposed", sa.Boolean, primary_key=True, comment="Before a reviewer's changes"
    ),
    define_column("state", Id, comment="written, unmeasured or rejected"),
    define_nullable_column(
        "delays", ARRAY(sa.BigInteger), comment="Of people's edits before the next draft"
    ),
    define_nullable_column(
        "shares", ARRAY(sa.Double), comment="What each had changed; null if unmeasurable"
    ),
    define_nullable_column("edits", ARRAY(sa.BigInteger), comment="The version of each"),
    define_nullable_column("version", sa.BigInteger),
    define_column("artifact_id", Id),
    define_nullable_column("artifact_kind", Id),
    define_nullable_column("agent", Id),
    define_nullable_column("run_id", Id),
    define_nullable_column("thread_id", Id),
    sa.Index("drafts_by_artifact", "workspace", "artifact_id", "at"),
    sa.Index("drafts_by_time", "workspace", "at"),
    comment="Derived from the log",
)

completions = sa.Table(
    "completions",
    metadata,
    define_column("workspace", sa.BigInteger, primary_key=True),
    define_column("thread_id", Id, primary_key=True),
    define_column("evaluator", Id, primary_key=True),
    define_column("version", Id, primary_key=True),
    define_column("seq", sa.BigInteger),
    define_column("completed", sa.Boolean),
    define_column("from_log", sa.Boolean, comment="Or else from one of the service's own verdicts"),
    comment="Each evaluator version's latest word on a thread",
)
