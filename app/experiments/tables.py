"""The tables of experiments. A `lane` in the schema is a slot in the code."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from app.db.tables import (
    Id,
    define_column,
    define_created_at_column,
    define_nullable_column,
    define_tenant_column,
    metadata,
)


def _define_experiment_column() -> sa.Column[int]:
    """Define the primary key column `experiment`, a cascading foreign key to `experiments`."""
    foreign_key = sa.ForeignKey("experiments.key", ondelete="CASCADE")
    return define_column("experiment", sa.BigInteger, foreign_key, primary_key=True)


experiments = sa.Table(
    "experiments",
    metadata,
    define_column("key", sa.BigInteger, sa.Identity(), primary_key=True),
    define_tenant_column(),
    define_column("id", Id),
    define_column("name", sa.Text),
    define_column("job_id", Id, comment="The latest job that ran its items"),
    define_column("dataset", sa.Text),
    define_column("dataset_version", sa.Text),
    define_nullable_column("split", sa.Text),
    define_column("candidate", sa.JSON),
    define_column("judges", sa.JSON, comment="Each one's name, version and feedback type"),
    define_column("repetitions", sa.Integer),
    define_column("concurrency", sa.Integer),
    define_column("timeout", sa.Double),
    define_column("budget", sa.JSON),
    define_column("labels", sa.JSON),
    define_nullable_column("halted", sa.JSON, comment="Why the job starts no more items"),
    define_created_at_column(),
    sa.UniqueConstraint("tenant", "id"),
)

experiment_items = sa.Table(
    "experiment_items",
    metadata,
    _define_experiment_column(),
    define_column("position", sa.Integer, primary_key=True),
    define_column("example_id", Id),
    define_column("repetition", sa.Integer),
    define_nullable_column("workspace", sa.BigInteger),
    define_nullable_column("thread_id", Id),
    define_column(
        "due", sa.Boolean, server_default="true", comment="It awaits a replay or a judge"
    ),
    define_nullable_column("lane", sa.Integer, comment="Which of the job's lanes took it"),
    define_column("ended", sa.Boolean, server_default="false", comment="It shows in the results"),
    define_nullable_column("status", sa.Text, comment="Set as soon as its replay is stored"),
    define_nullable_column("conversation", Id, comment="Items that share one are not independent"),
    define_nullable_column("output", sa.JSON),
    define_nullable_column("context", sa.JSON, comment="Of a replay, for judges that come later"),
    define_nullable_column("error", sa.JSON),
    define_nullable_column("latency", sa.Double),
    define_nullable_column("input_tokens", sa.Double),
    define_nullable_column("output_tokens", sa.Double),
    define_nullable_column("cost", sa.Double),
    sa.Index("experiment_items_due", "experiment", "position", postgresql_where=sa.text("due")),
    sa.Index("experiment_items_by_thread", "workspace", "thread_id"),
)

experiment_verdicts = sa.Table(
    "experiment_verdicts",
    metadata,
    define_column("experiment", sa.BigInteger, primary_key=True),
    define_column("position", sa.Integer, primary_key=True),
    define_column("judge", Id, primary_key=True, comment="name@version"),
    define_nullable_column(
        "scores", ARRAY(sa.Double), comment="In the order of the judge's; null for an error"
    ),
    define_column("outcome", sa.JSON, comment="The verdict or the error"),
    sa.ForeignKeyConstraint(
        ["experiment", "position"],
        ["experiment_items.experiment", "experiment_items.position"],
        ondelete="CASCADE",
    ),
)

experiment_lanes = sa.Table(
    "experiment_lanes",
    metadata,
    _define_experiment_column(),
    define_column("number", sa.Integer, primary_key=True),
    define_nullable_column(
        "holder", Id, comment="Whoever started it last. The queue may deliver it twice"
    ),
)
