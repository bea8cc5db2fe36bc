"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from pgqueuer.adapters.persistence.qb import QueryBuilderEnvironment
from sqlalchemy.dialects import postgresql

revision = "0001"
down_revision = None


Id = sa.Text(collation="C")
Time = sa.DateTime(timezone=True)


def upgrade() -> None:
    _create_tables()
    _hide_workspaces_from_the_planner()
    _install_queue()


def _hide_workspaces_from_the_planner() -> None:
    """Statistics say that a new workspace has no rows, and any index then seems good enough."""
    tables = op.get_bind().scalars(
        sa.text("""SELECT table_name FROM information_schema.columns
               WHERE table_schema = current_schema() AND column_name = 'workspace'""")
    )
    for table in tables.all():
        op.execute(f"ALTER TABLE {table} ALTER workspace SET STATISTICS 0")


def _install_queue() -> None:
    """Several statements at once need the driver's own connection."""
    connection: Any = op.get_bind().connection.dbapi_connection
    connection.run_async(lambda conn: conn.execute(QueryBuilderEnvironment().build_install_query()))


def _create_tables() -> None:
    op.create_table(
        "completions",
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("thread_id", Id, nullable=False),
        sa.Column("evaluator", Id, nullable=False),
        sa.Column("version", Id, nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("completed", sa.Boolean(), nullable=False),
        sa.Column(
            "from_log",
            sa.Boolean(),
            nullable=False,
            comment="Or else from one of the service's own verdicts",
        ),
        sa.PrimaryKeyConstraint("workspace", "thread_id", "evaluator", "version"),
        comment="Each evaluator version's latest word on a thread",
    )
    op.create_table(
        "cursors",
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("follower", Id, nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("workspace", "follower"),
    )
    op.create_table(
        "drafts",
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("at", Time, nullable=False),
        sa.Column(
            "as_proposed", sa.Boolean(), nullable=False, comment="Before a reviewer's changes"
        ),
        sa.Column("state", Id, nullable=False, comment="written, unmeasured or rejected"),
        sa.Column(
            "delays",
            postgresql.ARRAY(sa.BigInteger()),
            comment="Of people's edits before the next draft",
        ),
        sa.Column(
            "shares",
            postgresql.ARRAY(sa.Double()),
            comment="What each had changed; null if unmeasurable",
        ),
        sa.Column("edits", postgresql.ARRAY(sa.BigInteger()), comment="The version of each"),
        sa.Column("version", sa.BigInteger()),
        sa.Column("artifact_id", Id, nullable=False),
        sa.Column("artifact_kind", Id),
        sa.Column("agent", Id),
        sa.Column("run_id", Id),
        sa.Column("thread_id", Id),
        sa.PrimaryKeyConstraint("workspace", "seq", "as_proposed"),
        comment="Derived from the log",
    )
    op.create_index("drafts_by_artifact", "drafts", ["workspace", "artifact_id", "at"])
    op.create_index("drafts_by_time", "drafts", ["workspace", "at"])
    op.create_table(
        "envelopes",
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("ts", Time, nullable=False),
        sa.Column("id", Id, nullable=False),
        sa.Column(
            "type",
            Id,
            nullable=False,
            comment="The event's type, or `unreadable` if it does not validate",
        ),
        sa.Column(
            "role",
            Id,
            nullable=False,
            comment="person, agent or system, as the measures see the actor",
        ),
        sa.Column("thread_id", Id),
        sa.Column("run_id", Id),
        sa.Column("ref", Id, comment="A proposal event's proposal, or a piece of feedback's type"),
        sa.Column("body", sa.JSON(), nullable=False, comment="The envelope as it was sent"),
        sa.PrimaryKeyConstraint("workspace", "seq"),
    )
    op.create_index(
        "envelopes_by_ref",
        "envelopes",
        ["workspace", "ref", "seq"],
        postgresql_where=sa.text("ref IS NOT NULL"),
    )
    op.create_index(
        "envelopes_by_run",
        "envelopes",
        ["workspace", "run_id", "seq"],
        postgresql_where=sa.text("run_id IS NOT NULL"),
    )
    op.create_index("envelopes_by_thread", "envelopes", ["workspace", "thread_id", "seq"])
    op.create_table(
        "erased_envelopes",
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("id", Id, nullable=False, comment="After a reset, one seq may have had several"),
        sa.PrimaryKeyConstraint("workspace", "seq", "id"),
    )
    op.create_table(
        "erased_names",
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("kind", Id, nullable=False, comment="thread or artifact"),
        sa.Column("id", Id, nullable=False),
        sa.PrimaryKeyConstraint("workspace", "kind", "id"),
        comment="What is dropped if it is sent again",
    )
    op.create_table(
        "mentions",
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("artifact_id", Id, nullable=False, comment="Empty for a thread on its own"),
        sa.Column("thread_id", Id, nullable=False, comment="Empty outside any thread"),
        sa.Column("seq", sa.BigInteger(), nullable=False, comment="0 if it was before a reset"),
        sa.PrimaryKeyConstraint("workspace", "artifact_id", "thread_id", "seq"),
        comment="Which threads wrote or followed each artifact. Derived from the log",
    )
    op.create_index("mentions_by_thread", "mentions", ["workspace", "thread_id"])
    op.create_table(
        "revisions",
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("artifact_id", Id, nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("at", Time, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("thread_id", Id),
        sa.Column("run_id", Id),
        sa.Column("trace_id", sa.Text()),
        sa.Column(
            "actor",
            sa.JSON(),
            nullable=False,
            comment="Who committed it: for a proposal, the reviewer",
        ),
        sa.Column(
            "author",
            sa.JSON(),
            nullable=False,
            comment="Who wrote it: for a proposal, the proposer",
        ),
        sa.Column("proposal_id", Id),
        sa.Column(
            "amended", sa.Boolean(), nullable=False, comment="The reviewer accepted it with changes"
        ),
        sa.Column("archived", sa.Boolean(), nullable=False),
        sa.Column("data", sa.JSON(), comment="Null if it could not be worked out"),
        sa.Column("text", sa.Text(), comment="As the agent sees it; null if that is unknown"),
        sa.Column("proposed_text", sa.Text()),
        sa.Column("rendering", sa.Text(), nullable=False, comment="custom, plain or assumed"),
        sa.PrimaryKeyConstraint("workspace", "artifact_id", "version"),
        comment="Derived from the log",
    )
    op.create_index("revisions_by_seq", "revisions", ["workspace", "artifact_id", "seq"])
    op.create_index("revisions_by_time", "revisions", ["workspace", "artifact_id", "at"])
    op.create_table(
        "scores",
        sa.Column("id", sa.Uuid(), nullable=False),
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("series", sa.BigInteger(), nullable=False),
        sa.Column("value", sa.JSON(), nullable=False),
        sa.Column(
            "number", sa.Numeric(), comment="What it adds to a mean, exactly and without overflow"
        ),
        sa.Column("label", Id, comment="What it counts as in a distribution"),
        sa.Column(
            "inferred",
            sa.Boolean(),
            nullable=False,
            comment="Its type has no field that the value fits",
        ),
        sa.Column("confidence", sa.Double()),
        sa.Column("feedback_type", Id, nullable=False),
        sa.Column("target", sa.JSON(), nullable=False),
        sa.Column("thread_id", Id),
        sa.Column("run_id", Id),
        sa.Column("trace_id", sa.Text()),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("actor_kind", sa.Text(), nullable=False),
        sa.Column("at", Time, nullable=False),
        sa.Column("seq", sa.BigInteger(), comment="Of its envelope, unless it is scored directly"),
        sa.Column("verdict_id", sa.Uuid()),
        sa.Column(
            "awaiting",
            sa.Boolean(),
            nullable=False,
            comment="It stands in for a verdict's envelope",
        ),
        sa.Column(
            "opinion",
            sa.Uuid(),
            nullable=False,
            comment="A hash of its workspace, type, target and actor",
        ),
        sa.Column(
            "rank",
            sa.BigInteger(),
            nullable=False,
            comment="The highest of an opinion supersedes the others",
        ),
        sa.Column("superseded", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id", "workspace"),
        comment="Derived from the log and the verdicts",
    )
    op.create_index("scores_awaiting", "scores", ["tenant"], postgresql_where=sa.text("awaiting"))
    op.create_index("scores_by_opinion", "scores", ["opinion"])
    op.create_index("scores_by_thread", "scores", ["workspace", "thread_id"])
    op.create_index("scores_by_time", "scores", ["tenant", "at", "id", "workspace"])
    op.create_index(
        "scores_that_count",
        "scores",
        ["series", "workspace", "at"],
        postgresql_include=["label", "number"],
        postgresql_where=sa.text("NOT superseded"),
    )
    op.create_table(
        "tenants",
        sa.Column("name", Id, nullable=False),
        sa.Column("created_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "threads",
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("at", Time, nullable=False, comment="When it started"),
        sa.Column("agent_at", Time, comment="The last activity of an agent"),
        sa.Column(
            "reply_delay", sa.BigInteger(), comment="From then until a person's next activity"
        ),
        sa.Column("proposal_at", Time, comment="The oldest proposal that is still open"),
        sa.Column("completed", sa.Boolean(), comment="People's latest word"),
        sa.Column("last_turn", Id, comment="The status of the turn that started last"),
        sa.Column("agent", Id, comment="Of that turn"),
        sa.Column("run_id", Id, comment="Of that turn"),
        sa.Column("artifact_kind", Id, comment="Of the artifact that was last changed in it"),
        sa.Column("thread_id", Id, nullable=False),
        sa.PrimaryKeyConstraint("workspace", "thread_id"),
        comment="Derived from the log",
    )
    op.create_index("threads_by_time", "threads", ["workspace", "at"])
    op.create_table(
        "turns",
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("run_id", Id, nullable=False),
        sa.Column("thread_id", Id, nullable=False),
        sa.Column("agent", sa.Text()),
        sa.Column("start_seq", sa.BigInteger(), nullable=False),
        sa.Column("started_at", Time, nullable=False),
        sa.Column(
            "status",
            sa.Text(),
            nullable=False,
            comment="running, paused, completed, failed or stopped",
        ),
        sa.Column("end_seq", sa.BigInteger(), comment="Of its latest pause or its end"),
        sa.Column("ended_at", Time),
        sa.Column("trace_id", sa.Text(), comment="Of its latest traced attempt"),
        sa.PrimaryKeyConstraint("workspace", "run_id"),
        comment="Derived from the log",
    )
    op.create_index("turns_by_end", "turns", ["workspace", "end_seq"])
    op.create_index("turns_by_start", "turns", ["workspace", "start_seq"])
    op.create_index("turns_by_thread", "turns", ["workspace", "thread_id"])
    op.create_index("turns_by_time", "turns", ["workspace", "ended_at", "run_id"])
    op.create_table(
        "unclaimed_feedback",
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("subject", sa.Uuid(), nullable=False),
        sa.Column("thread_id", Id),
        sa.PrimaryKeyConstraint("workspace", "seq"),
        comment="Evaluators' feedback that is no verdict's. Derived from the log",
    )
    op.create_index("unclaimed_feedback_by_subject", "unclaimed_feedback", ["subject"])
    op.create_index(
        "unclaimed_feedback_by_thread", "unclaimed_feedback", ["workspace", "thread_id"]
    )
    op.create_table(
        "untyped_feedback",
        sa.Column("opinion", sa.Uuid(), nullable=False),
        sa.Column("rank", sa.BigInteger(), nullable=False),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("thread_id", Id),
        sa.Column("feedback_type", Id, nullable=False),
        sa.Column(
            "tried",
            Id,
            nullable=False,
            comment="A hash of the schema that it did not fit; empty without one",
        ),
        sa.Column("feedback", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("opinion", "rank"),
        comment="Feedback to score again when its type is registered or changes",
    )
    op.create_index("untyped_feedback_by_thread", "untyped_feedback", ["workspace", "thread_id"])
    op.create_index(
        "untyped_feedback_by_type", "untyped_feedback", ["tenant", "feedback_type", "tried", "rank"]
    )
    op.create_table(
        "webhooks",
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("run_id", Id, nullable=False),
        sa.Column("thread_id", Id, nullable=False),
        sa.Column("traceparent", sa.Text()),
        sa.Column("labels", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("workspace", "run_id"),
        comment="What only a turn's webhook says",
    )
    op.create_index("webhooks_by_thread", "webhooks", ["workspace", "thread_id"])
    op.create_table(
        "workers",
        sa.Column("id", Id, nullable=False),
        sa.Column("started_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.Column("heartbeat_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "artifact_types",
        sa.Column("tenant", Id, nullable=False),
        sa.Column("kind", Id, nullable=False),
        sa.Column("schema", sa.JSON(), nullable=False),
        sa.Column("write_policy", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("tenant", "kind"),
    )
    op.create_table(
        "budgets",
        sa.Column("tenant", Id, nullable=False),
        sa.Column(
            "scope", Id, nullable=False, comment="What it limits, such as a rule or an experiment"
        ),
        sa.Column(
            "started_at",
            Time,
            server_default=sa.text("now()"),
            nullable=False,
            comment="Of the current period",
        ),
        sa.Column("evaluations", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("requests", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("input_tokens", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("output_tokens", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("cost", sa.Numeric(), server_default="0", nullable=False),
        sa.Column(
            "reserved",
            sa.Numeric(),
            server_default="0",
            nullable=False,
            comment="For open and lost requests",
        ),
        sa.Column(
            "open_until",
            Time,
            server_default=sa.text("now()"),
            nullable=False,
            comment="Renewed while a request is open. After it, what is reserved was lost",
        ),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("tenant", "scope"),
    )
    op.create_table(
        "dataset_versions",
        sa.Column("key", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("name", Id, nullable=False),
        sa.Column("version", Id, comment="evalr's hash of the examples; null while it is a draft"),
        sa.Column("job_id", Id, nullable=False, comment="The latest job that made it"),
        sa.Column("feedback_type", sa.JSON()),
        sa.Column("input", sa.JSON(), nullable=False),
        sa.Column("recipe", sa.JSON(), comment="The request that built it; null for an import"),
        sa.Column(
            "published",
            sa.BigInteger(),
            server_default="0",
            nullable=False,
            comment="The examples that it names",
        ),
        sa.Column("created_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.Column("made_at", Time, comment="When a job last gave it, which decides the latest"),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key"),
        sa.UniqueConstraint("tenant", "name", "version"),
    )
    op.create_table(
        "erased_versions",
        sa.Column("tenant", Id, nullable=False),
        sa.Column("name", Id, nullable=False),
        sa.Column("version", Id, nullable=False),
        sa.Column(
            "successor", Id, nullable=False, comment="The version that has what is left of it"
        ),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("tenant", "name", "version"),
    )
    op.create_table(
        "erasures",
        sa.Column("id", Id, nullable=False, comment="Its job's, if it has one"),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False, comment="thread, workspace, reset or tenant"),
        sa.Column("workspace", sa.BigInteger()),
        sa.Column("thread_id", Id),
        sa.Column(
            "cleared",
            sa.Boolean(),
            server_default="false",
            nullable=False,
            comment="Its rows have all gone",
        ),
        sa.Column("tally", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id"),
        comment="Those that have begun. Each is finished whatever becomes of its job",
    )
    op.create_table(
        "examples",
        sa.Column("digest", sa.LargeBinary(), nullable=False, comment="Of its dataset and record"),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("workspace", sa.BigInteger()),
        sa.Column("thread_id", Id),
        sa.Column("artifact_id", Id),
        sa.Column(
            "record", sa.JSON(), nullable=False, comment="As evalr's `Dataset.records` writes it"
        ),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("digest"),
        comment="Stored once for all the versions of a dataset that have it",
    )
    op.create_index(
        "examples_by_artifact",
        "examples",
        ["workspace", "artifact_id"],
        postgresql_where=sa.text("artifact_id IS NOT NULL"),
    )
    op.create_index("examples_by_thread", "examples", ["workspace", "thread_id"])
    op.create_table(
        "experiments",
        sa.Column("key", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("id", Id, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("job_id", Id, nullable=False, comment="The latest job that ran its items"),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("dataset_version", sa.Text(), nullable=False),
        sa.Column("split", sa.Text()),
        sa.Column("candidate", sa.JSON(), nullable=False),
        sa.Column(
            "judges",
            sa.JSON(),
            nullable=False,
            comment="Each one's name, version and feedback type",
        ),
        sa.Column("repetitions", sa.Integer(), nullable=False),
        sa.Column("concurrency", sa.Integer(), nullable=False),
        sa.Column("timeout", sa.Double(), nullable=False),
        sa.Column("budget", sa.JSON(), nullable=False),
        sa.Column("labels", sa.JSON(), nullable=False),
        sa.Column("halted", sa.JSON(), comment="Why the job starts no more items"),
        sa.Column("created_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key"),
        sa.UniqueConstraint("tenant", "id"),
    )
    op.create_table(
        "feedback_types",
        sa.Column("tenant", Id, nullable=False),
        sa.Column("name", Id, nullable=False),
        sa.Column("targets", postgresql.ARRAY(sa.Text()), nullable=False),
        sa.Column("schema", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("tenant", "name"),
    )
    op.create_table(
        "inputs",
        sa.Column("tenant", Id, nullable=False),
        sa.Column("name", Id, nullable=False),
        sa.Column("fields", sa.JSON(), nullable=False),
        sa.Column("descriptions", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("tenant", "name"),
    )
    op.create_table(
        "jobs",
        sa.Column("id", Id, nullable=False),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("params", sa.JSON(), nullable=False),
        sa.Column("status", sa.Text(), server_default="queued", nullable=False),
        sa.Column("done", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("total", sa.BigInteger()),
        sa.Column("resource", sa.Text()),
        sa.Column("result", sa.JSON()),
        sa.Column("error", sa.JSON()),
        sa.Column("starts", sa.Integer(), server_default="0", nullable=False),
        sa.Column("interruptions", sa.Integer(), server_default="0", nullable=False),
        sa.Column("idempotency_key", Id),
        sa.Column("request_hash", sa.LargeBinary()),
        sa.Column("created_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.Column("started_at", Time),
        sa.Column("ended_at", Time),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("tenant", "idempotency_key"),
    )
    op.create_index("jobs_by_tenant", "jobs", ["tenant", "id"])
    op.create_table(
        "judges",
        sa.Column("tenant", Id, nullable=False),
        sa.Column("name", Id, nullable=False),
        sa.Column("selected", Id, nullable=False, comment="The version that the name alone means"),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("tenant", "name"),
    )
    op.create_table(
        "keys",
        sa.Column("id", Id, nullable=False),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("hash", sa.LargeBinary(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("scopes", postgresql.ARRAY(sa.Text()), nullable=False),
        sa.Column("created_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.Column("revoked_at", Time),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("hash"),
    )
    op.create_table(
        "reviews",
        sa.Column("key", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("id", Id, nullable=False),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("evaluator", Id, nullable=False),
        sa.Column("version", Id, nullable=False),
        sa.Column(
            "feedback_type", sa.JSON(), nullable=False, comment="The judge version's own copy"
        ),
        sa.Column("kind", Id, nullable=False, comment="thread or turn"),
        sa.Column("since", Time),
        sa.Column("until", Time),
        sa.Column("workspaces", postgresql.ARRAY(sa.Text())),
        sa.Column(
            "population", sa.BigInteger(), nullable=False, comment="How many it was drawn from"
        ),
        sa.Column(
            "left_out",
            sa.JSON(),
            nullable=False,
            comment="How many of the period had no verdict, by cause",
        ),
        sa.Column("hold_for", sa.Interval(), nullable=False),
        sa.Column("simulated", sa.Boolean(), nullable=False),
        sa.Column("created_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key"),
        sa.UniqueConstraint("id"),
    )
    op.create_index("reviews_by_judge", "reviews", ["tenant", "evaluator", "version"])
    op.create_table(
        "rules",
        sa.Column("key", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("name", Id, nullable=False),
        sa.Column("definition", sa.JSON(), nullable=False),
        sa.Column("since", Time, nullable=False),
        sa.Column("paused", sa.Boolean(), nullable=False),
        sa.Column("evaluations", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("cost", sa.Double(), server_default="0", nullable=False),
        sa.Column("created_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.Column("updated_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key"),
        sa.UniqueConstraint("tenant", "name"),
    )
    op.create_table(
        "score_cursors",
        sa.Column("tenant", Id, nullable=False),
        sa.Column(
            "position",
            sa.BigInteger(),
            nullable=False,
            comment="How far the tenant's verdicts are scored",
        ),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("tenant"),
    )
    op.create_table(
        "score_mirrors",
        sa.Column("tenant", Id, nullable=False),
        sa.Column(
            "mirror", Id, nullable=False, comment="langfuse, langfuse_configs or opentelemetry"
        ),
        sa.Column(
            "held_until", Time, nullable=False, comment="The lease of the worker that is sending"
        ),
        sa.Column("retry_at", Time),
        sa.Column("failures", sa.Integer(), server_default="0", nullable=False, comment="In a row"),
        sa.Column("last_error", sa.Text()),
        sa.Column("last_error_at", Time),
        sa.Column("last_success_at", Time),
        sa.Column("synced", sa.Text(), comment="For configs: a hash of the project and the types"),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("tenant", "mirror"),
    )
    op.create_table(
        "score_outbox",
        sa.Column("score_id", sa.Uuid(), nullable=False),
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("mirror", Id, nullable=False),
        sa.Column("tenant", Id, nullable=False),
        sa.Column(
            "ticket",
            sa.BigInteger(),
            sa.Identity(always=False),
            nullable=False,
            comment="New each time that it is queued",
        ),
        sa.Column("queued_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.Column(
            "due_at", Time, server_default=sa.text("now()"), comment="Null once refused for good"
        ),
        sa.Column("attempts", sa.Integer(), server_default="0", nullable=False),
        sa.Column("refusal", sa.Text()),
        sa.ForeignKeyConstraint(
            ["score_id", "workspace"], ["scores.id", "scores.workspace"], ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("score_id", "workspace", "mirror"),
        comment="Scores that a mirror's destination has not confirmed yet",
    )
    op.create_index(
        "score_outbox_by_turn", "score_outbox", ["tenant", "mirror", "due_at", "ticket"]
    )
    op.create_table(
        "score_series",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False, comment="A hash"),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("name", Id, nullable=False),
        sa.Column("data_type", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False, comment="people, judge or other"),
        sa.Column("evaluator", Id),
        sa.Column("version", Id),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id"),
        comment="The scores that are aggregated together",
    )
    op.create_index("score_series_by_tenant", "score_series", ["tenant"])
    op.create_table(
        "verdict_clocks",
        sa.Column("tenant", Id, nullable=False),
        sa.Column(
            "position", sa.BigInteger(), nullable=False, comment="The last that was handed out"
        ),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("tenant"),
    )
    op.create_table(
        "verdicts",
        sa.Column("id", sa.Uuid(), nullable=False, comment="A hash of its subject and its seq"),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column(
            "position",
            sa.BigInteger(),
            nullable=False,
            comment="Grows, and commits in order, within a tenant",
        ),
        sa.Column(
            "subject",
            sa.Uuid(),
            nullable=False,
            comment="A hash of its workspace, target and judge version",
        ),
        sa.Column("target", sa.JSON(), nullable=False),
        sa.Column(
            "seq", sa.BigInteger(), nullable=False, comment="Where in the log its context was read"
        ),
        sa.Column("thread_id", Id),
        sa.Column("run_id", Id),
        sa.Column("evaluator", Id, nullable=False),
        sa.Column("version", Id, nullable=False),
        sa.Column("feedback_type", Id, nullable=False),
        sa.Column("value", sa.JSON(), nullable=False),
        sa.Column("confidence", sa.JSON(), nullable=False),
        sa.Column("cost", sa.Double()),
        sa.Column("latency", sa.Double()),
        sa.Column("input_tokens", sa.BigInteger()),
        sa.Column("output_tokens", sa.BigInteger()),
        sa.Column("truncated", sa.Boolean(), nullable=False),
        sa.Column("answered_by", sa.Text()),
        sa.Column("trace_id", sa.Text()),
        sa.Column("span_id", sa.Text()),
        sa.Column(
            "write_back",
            sa.Text(),
            nullable=False,
            comment="off, no_connector, awaiting, written or rejected",
        ),
        sa.Column("envelope_seq", sa.BigInteger(), comment="Of the feedback that it came back as"),
        sa.Column("rejection", sa.Text()),
        sa.Column(
            "direct_position",
            sa.BigInteger(),
            comment="Set once, like a position, when it is to be scored without its envelope",
        ),
        sa.Column("created_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "verdicts_awaiting",
        "verdicts",
        ["tenant", "position"],
        postgresql_where=sa.text("write_back = 'awaiting'"),
    )
    op.create_index(
        "verdicts_by_envelope",
        "verdicts",
        ["workspace", "envelope_seq"],
        postgresql_where=sa.text("envelope_seq IS NOT NULL"),
    )
    op.create_index("verdicts_by_tenant", "verdicts", ["tenant", "position"])
    op.create_index("verdicts_by_thread", "verdicts", ["workspace", "thread_id"])
    op.create_index("verdicts_by_workspace", "verdicts", ["workspace", "position"])
    op.create_index(
        "verdicts_scored_directly",
        "verdicts",
        ["tenant", "direct_position"],
        postgresql_where=sa.text("direct_position IS NOT NULL"),
    )
    op.create_index(
        "verdicts_unreturned",
        "verdicts",
        ["subject"],
        postgresql_where=sa.text("envelope_seq IS NULL"),
    )
    op.create_index(
        "verdicts_without_connector",
        "verdicts",
        ["workspace"],
        postgresql_where=sa.text("write_back = 'no_connector'"),
    )
    op.create_table(
        "workspaces",
        sa.Column("key", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("id", Id, nullable=False),
        sa.Column("head_seq", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("newest_at", Time, comment="The latest time in any envelope"),
        sa.Column("complete_at", Time, comment="When the log was last known to be all here"),
        sa.Column(
            "writes_back_at", Time, comment="The last word from a connector that writes back"
        ),
        sa.Column("has_erasures", sa.Boolean(), server_default="false", nullable=False),
        sa.Column(
            "hidden",
            sa.Boolean(),
            server_default="false",
            nullable=False,
            comment="Erased, or not sent yet",
        ),
        sa.Column(
            "clearings",
            sa.Integer(),
            server_default="0",
            nullable=False,
            comment="Resets and erasures under way",
        ),
        sa.Column("created_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key"),
        sa.UniqueConstraint("tenant", "id"),
    )
    op.create_table(
        "dataset_members",
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("example_id", Id, nullable=False),
        sa.Column("split", sa.Text(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False, comment="Of the record, in bytes"),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["digest"], ["examples.digest"], ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["version"], ["dataset_versions.key"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("version", "position"),
        sa.UniqueConstraint("version", "example_id"),
    )
    op.create_index("dataset_members_by_digest", "dataset_members", ["digest"])
    op.create_table(
        "experiment_items",
        sa.Column("experiment", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("example_id", Id, nullable=False),
        sa.Column("repetition", sa.Integer(), nullable=False),
        sa.Column("workspace", sa.BigInteger()),
        sa.Column("thread_id", Id),
        sa.Column(
            "due",
            sa.Boolean(),
            server_default="true",
            nullable=False,
            comment="It awaits a replay or a judge",
        ),
        sa.Column("lane", sa.Integer(), comment="Which of the job's lanes took it"),
        sa.Column(
            "ended",
            sa.Boolean(),
            server_default="false",
            nullable=False,
            comment="It shows in the results",
        ),
        sa.Column("status", sa.Text(), comment="Set as soon as its replay is stored"),
        sa.Column("conversation", Id, comment="Items that share one are not independent"),
        sa.Column("output", sa.JSON()),
        sa.Column("context", sa.JSON(), comment="Of a replay, for judges that come later"),
        sa.Column("error", sa.JSON()),
        sa.Column("latency", sa.Double()),
        sa.Column("input_tokens", sa.Double()),
        sa.Column("output_tokens", sa.Double()),
        sa.Column("cost", sa.Double()),
        sa.ForeignKeyConstraint(["experiment"], ["experiments.key"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("experiment", "position"),
    )
    op.create_index("experiment_items_by_thread", "experiment_items", ["workspace", "thread_id"])
    op.create_index(
        "experiment_items_due",
        "experiment_items",
        ["experiment", "position"],
        postgresql_where=sa.text("due"),
    )
    op.create_table(
        "experiment_lanes",
        sa.Column("experiment", sa.BigInteger(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("holder", Id, comment="Whoever started it last. The queue may deliver it twice"),
        sa.ForeignKeyConstraint(["experiment"], ["experiments.key"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("experiment", "number"),
    )
    op.create_table(
        "judge_versions",
        sa.Column("tenant", Id, nullable=False),
        sa.Column("name", Id, nullable=False),
        sa.Column("version", Id, nullable=False),
        sa.Column("definition", sa.JSON(), nullable=False),
        sa.Column("feedback_type", sa.JSON(), nullable=False),
        sa.Column("input", sa.JSON()),
        sa.Column("pins", sa.JSON(), nullable=False),
        sa.Column(
            "members",
            postgresql.ARRAY(sa.Text()),
            nullable=False,
            comment="A chain's, as name@version",
        ),
        sa.Column("created_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.ForeignKeyConstraint(
            ["tenant", "name"], ["judges.tenant", "judges.name"], ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("tenant", "name", "version"),
    )
    op.create_table(
        "review_frames",
        sa.Column("verdict", sa.Uuid(), nullable=False),
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column(
            "latest",
            sa.Boolean(),
            nullable=False,
            comment="No review drew from a later verdict on its subject",
        ),
        sa.Column("kind", Id, nullable=False),
        sa.Column("subject", Id, nullable=False, comment="The thread's or the run's id"),
        sa.Column("thread_id", Id, nullable=False),
        sa.Column("evaluator", Id, nullable=False),
        sa.Column("version", Id, nullable=False),
        sa.Column(
            "reviews",
            postgresql.ARRAY(sa.BigInteger()),
            nullable=False,
            comment="All that could have drawn it, even deleted",
        ),
        sa.Column(
            "scores",
            postgresql.ARRAY(sa.Double()),
            nullable=False,
            comment="Its yes-or-no and numeric fields, in order",
        ),
        sa.ForeignKeyConstraint(["verdict"], ["verdicts.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("verdict"),
        comment="The verdicts that reviews were drawn from. Equal `reviews` mean equal chances",
    )
    op.create_index("review_frames_by_thread", "review_frames", ["workspace", "thread_id"])
    op.create_table(
        "rule_backfills",
        sa.Column("rule", sa.BigInteger(), nullable=False),
        sa.Column(
            "position",
            sa.JSON(),
            nullable=False,
            comment="The workspace's key, and the last turn's time and id",
        ),
        sa.ForeignKeyConstraint(["rule"], ["rules.key"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("rule"),
        comment="How far a rule has got through the turns that were stored before it",
    )
    op.create_table(
        "rule_outcomes",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False),
        sa.Column("rule", sa.BigInteger(), nullable=False),
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("thread_id", Id, nullable=False),
        sa.Column(
            "subject",
            Id,
            nullable=False,
            comment="The run's id, or for a rule on threads, the thread's",
        ),
        sa.Column(
            "run_id",
            Id,
            nullable=False,
            comment="For a thread, its latest turn that the rule selects",
        ),
        sa.Column("outcome", sa.Text(), nullable=False, comment="How that turn ended"),
        sa.Column("ended_at", Time, nullable=False),
        sa.Column(
            "seq", sa.BigInteger(), nullable=False, comment="Where in the log the subject is read"
        ),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column(
            "versions", sa.ARRAY(sa.Text()), comment="The rule's judges then, as name@version"
        ),
        sa.Column("results", sa.JSON(), comment="One a judge; null if it reached none"),
        sa.Column(
            "updated_at",
            Time,
            server_default=sa.text("now()"),
            nullable=False,
            comment="When it got its status",
        ),
        sa.Column("live", sa.Boolean(), nullable=False, comment="Not a backfill or a retry"),
        sa.Column("due_at", Time, nullable=False),
        sa.Column("claim", sa.Uuid()),
        sa.Column("claimed_until", Time),
        sa.Column("attempts", sa.Integer(), server_default="0", nullable=False),
        sa.ForeignKeyConstraint(["rule"], ["rules.key"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("workspace", "thread_id", "subject", "rule"),
        comment="What a rule did with each turn or thread that it selects. It is also the queue",
    )
    op.create_index(
        "rule_outcomes_by_status", "rule_outcomes", ["rule", "status", "updated_at", "id"]
    )
    op.create_index(
        "rule_outcomes_queued",
        "rule_outcomes",
        ["rule", "live", "due_at", "seq"],
        postgresql_where=sa.text("status = 'queued'"),
    )
    op.create_table(
        "trainings",
        sa.Column("id", Id, nullable=False),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("judge", Id, nullable=False),
        sa.Column("base_version", Id, nullable=False),
        sa.Column("job_id", Id, nullable=False),
        sa.Column("dataset", Id, nullable=False),
        sa.Column("dataset_version", Id, nullable=False),
        sa.Column("request", sa.JSON(), nullable=False),
        sa.Column("version", Id, comment="That it made"),
        sa.Column("report", sa.JSON()),
        sa.Column("created_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.ForeignKeyConstraint(
            ["tenant", "judge"], ["judges.tenant", "judges.name"], ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("trainings_by_judge", "trainings", ["tenant", "judge", "id"])
    op.create_table(
        "experiment_verdicts",
        sa.Column("experiment", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("judge", Id, nullable=False, comment="name@version"),
        sa.Column(
            "scores",
            postgresql.ARRAY(sa.Double()),
            comment="In the order of the judge's; null for an error",
        ),
        sa.Column("outcome", sa.JSON(), nullable=False, comment="The verdict or the error"),
        sa.ForeignKeyConstraint(
            ["experiment", "position"],
            ["experiment_items.experiment", "experiment_items.position"],
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("experiment", "position", "judge"),
    )
    op.create_table(
        "measurements",
        sa.Column("id", Id, nullable=False),
        sa.Column("tenant", Id, nullable=False),
        sa.Column("judge", Id, nullable=False),
        sa.Column("version", Id, nullable=False),
        sa.Column("job_id", Id, nullable=False),
        sa.Column("dataset", Id, nullable=False),
        sa.Column("dataset_version", Id, nullable=False),
        sa.Column("split", sa.Text()),
        sa.Column("concurrency", sa.Integer(), nullable=False),
        sa.Column("budget", sa.JSON(), nullable=False),
        sa.Column("report", sa.JSON(), comment="Its errors may quote items: see `forget_items`"),
        sa.Column("created_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.ForeignKeyConstraint(
            ["tenant", "judge", "version"],
            ["judge_versions.tenant", "judge_versions.name", "judge_versions.version"],
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("measurements_by_judge", "measurements", ["tenant", "judge", "id"])
    op.create_table(
        "review_items",
        sa.Column("review", sa.BigInteger(), nullable=False),
        sa.Column(
            "position", sa.BigInteger(), nullable=False, comment="In the random order, from 1"
        ),
        sa.Column("verdict", sa.Uuid(), nullable=False),
        sa.Column("workspace", sa.BigInteger(), nullable=False),
        sa.Column("thread_id", Id, nullable=False),
        sa.Column(
            "status",
            sa.Text(),
            server_default="open",
            nullable=False,
            comment="open, labelled or skipped",
        ),
        sa.Column("hold", Id, comment="The token of whoever took it last"),
        sa.Column("held_until", Time),
        sa.Column("value", sa.JSON()),
        sa.Column("skips", sa.Integer(), server_default="0", nullable=False),
        sa.Column("skip_reason", sa.Text()),
        sa.Column("reviewer", sa.Text(), comment="The id of the key that answered last"),
        sa.Column("answered_at", Time),
        sa.ForeignKeyConstraint(["review"], ["reviews.key"], ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["verdict"], ["review_frames.verdict"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("review", "position"),
        sa.UniqueConstraint("verdict"),
    )
    op.create_index("review_items_by_thread", "review_items", ["workspace", "thread_id"])
    op.create_table(
        "training_examples",
        sa.Column("training", Id, nullable=False),
        sa.Column("example_id", Id, nullable=False),
        sa.Column("split", sa.Text(), nullable=False),
        sa.Column("workspace", sa.BigInteger()),
        sa.Column("thread_id", Id),
        sa.ForeignKeyConstraint(["training"], ["trainings.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("training", "example_id"),
        comment="Instructions that were learned from the `train` split may quote it",
    )
    op.create_index("training_examples_by_thread", "training_examples", ["workspace", "thread_id"])
    op.create_table(
        "verdicts_under_way",
        sa.Column("verdict", sa.Uuid(), nullable=False),
        sa.Column("outcome", sa.BigInteger(), nullable=False),
        sa.Column("claim", sa.Uuid(), nullable=False),
        sa.Column("created_at", Time, server_default=sa.text("now()"), nullable=False),
        sa.ForeignKeyConstraint(["outcome"], ["rule_outcomes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("verdict"),
        comment="Who is asking a judge for a verdict, for as long as that outcome's claim lasts",
    )
    op.create_index("verdicts_under_way_by_outcome", "verdicts_under_way", ["outcome"])
    op.create_table(
        "measurement_items",
        sa.Column("measurement", Id, nullable=False),
        sa.Column("example_id", Id, nullable=False),
        sa.Column("workspace", sa.BigInteger()),
        sa.Column("thread_id", Id),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("agreement", sa.Double()),
        sa.Column("expected", sa.JSON(), nullable=False),
        sa.Column("evaluation", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["measurement"], ["measurements.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("measurement", "example_id"),
    )
    op.create_index(
        "measurement_items_by_agreement",
        "measurement_items",
        ["measurement", sa.literal_column("coalesce(agreement, 2)"), "example_id"],
    )
    op.create_index("measurement_items_by_thread", "measurement_items", ["workspace", "thread_id"])
