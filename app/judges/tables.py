"""The tables of judges, their versions, their measurements and their trainings."""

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

judges = sa.Table(
    "judges",
    metadata,
    define_tenant_column(),
    define_column("name", Id),
    define_column("selected", Id, comment="The version that the name alone means"),
    sa.PrimaryKeyConstraint("tenant", "name"),
)

judge_versions = sa.Table(
    "judge_versions",
    metadata,
    define_column("tenant", Id, primary_key=True),
    define_column("name", Id, primary_key=True),
    define_column("version", Id, primary_key=True),
    define_column("definition", sa.JSON),
    define_column("feedback_type", sa.JSON),
    define_nullable_column("input", sa.JSON),
    define_column("pins", sa.JSON),
    define_column("members", ARRAY(sa.Text), comment="A chain's, as name@version"),
    define_created_at_column(),
    sa.ForeignKeyConstraint(
        ["tenant", "name"], ["judges.tenant", "judges.name"], ondelete="CASCADE"
    ),
)

measurements = sa.Table(
    "measurements",
    metadata,
    define_column("id", Id, primary_key=True),
    define_column("tenant", Id),
    define_column("judge", Id),
    define_column("version", Id),
    define_column("job_id", Id),
    define_column("dataset", Id),
    define_column("dataset_version", Id),
    define_nullable_column("split", sa.Text),
    define_column("concurrency", sa.Integer),
    define_column("budget", sa.JSON),
    define_nullable_column(
        "report", sa.JSON, comment="Its errors may quote items: see `forget_items`"
    ),
    define_created_at_column(),
    sa.ForeignKeyConstraint(
        ["tenant", "judge", "version"],
        ["judge_versions.tenant", "judge_versions.name", "judge_versions.version"],
        ondelete="CASCADE",
    ),
    sa.Index("measurements_by_judge", "tenant", "judge", "id"),
)

measurement_items = sa.Table(
    "measurement_items",
    metadata,
    define_column(
        "measurement", Id, sa.ForeignKey("measurements.id", ondelete="CASCADE"), primary_key=True
    ),
    define_column("example_id", Id, primary_key=True),
    define_nullable_column("workspace", sa.BigInteger),
    define_nullable_column("thread_id", Id),
    define_column("status", sa.Text),
    define_nullable_column("agreement", sa.Double),
    define_column("expected", sa.JSON),
    define_column("evaluation", sa.JSON),
    sa.Index(
        "measurement_items_by_agreement",
        "measurement",
        sa.text("coalesce(agreement, 2)"),
        "example_id",
    ),
    sa.Index("measurement_items_by_thread", "workspace", "thread_id"),
)

trainings = sa.Table(
    "trainings",
    metadata,
    define_column("id", Id, primary_key=True),
    define_column("tenant", Id),
    define_column("judge", Id),
    define_column("base_version", Id),
    define_column("job_id", Id),
    define_column("dataset", Id),
    define_column("dataset_version", Id),
    define_column("request", sa.JSON),
    define_nullable_column("version", Id, comment="That it made"),
    define_nullable_column("report", sa.JSON),
    define_created_at_column(),
    sa.ForeignKeyConstraint(
        ["tenant", "judge"], ["judges.tenant", "judges.name"], ondelete="CASCADE"
    ),
    sa.Index("trainings_by_judge", "tenant", "judge", "id"),
)

training_examples = sa.Table(
    "training_examples",
    metadata,
    define_column(
        "training", Id, sa.ForeignKey("trainings.id", ondelete="CASCADE"), primary_key=True
    ),
    define_column("example_id", Id, primary_key=True),
    define_column("split", sa.Text),
    define_nullable_column("workspace", sa.BigInteger),
    define_nullable_column("thread_id", Id),
    sa.Index("training_examples_by_thread", "workspace", "thread_id"),
    comment="Instructions that were learned from the `train` split may quote it",
)
