"""Dataset versions, their examples, and the successors of versions that lost examples."""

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

dataset_versions = sa.Table(
    "dataset_versions",
    metadata,
    define_column("key", sa.BigInteger, sa.Identity(), primary_key=True),
    define_tenant_column(),
    define_column("name", Id),
    define_nullable_column(
        "version", Id, comment="evalr's hash of the examples; null while it is a draft"
    ),
    define_column("job_id", Id, comment="The latest job that made it"),
    define_nullable_column("feedback_type", sa.JSON),
    define_column("input", sa.JSON),
    define_nullable_column(
        "recipe", sa.JSON, comment="The request that built it; null for an import"
    ),
    define_column(
        "published", sa.BigInteger, server_default="0", comment="The examples that it names"
    ),
    define_created_at_column(),
    define_nullable_column(
        "made_at", Time, comment="When a job last gave it, which decides the latest"
    ),
    sa.UniqueConstraint("tenant", "name", "version"),
)

erased_versions = sa.Table(
    "erased_versions",
    metadata,
    define_tenant_column(),
    define_column("name", Id),
    define_column("version", Id),
    define_column("successor", Id, comment="The version that has what is left of it"),
    sa.PrimaryKeyConstraint("tenant", "name", "version"),
)

examples = sa.Table(
    "examples",
    metadata,
    define_column("digest", sa.LargeBinary, primary_key=True, comment="Of its dataset and record"),
    define_tenant_column(),
    define_nullable_column("workspace", sa.BigInteger),
    define_nullable_column("thread_id", Id),
    define_nullable_column("artifact_id", Id),
    define_column("record", sa.JSON, comment="As evalr's `Dataset.records` writes it"),
    sa.Index("examples_by_thread", "workspace", "thread_id"),
    sa.Index(
        "examples_by_artifact",
        "workspace",
        "artifact_id",
        postgresql_where=sa.text("artifact_id IS NOT NULL"),
    ),
    comment="Stored once for all the versions of a dataset that have it",
)

dataset_members = sa.Table(
    "dataset_members",
    metadata,
    define_column(
        "version",
        sa.BigInteger,
        sa.ForeignKey("dataset_versions.key", ondelete="CASCADE"),
        primary_key=True,
    ),
    define_column("position", sa.BigInteger, primary_key=True),
    define_column("example_id", Id),
    define_column("split", sa.Text),
    define_column("size", sa.Integer, comment="Of the record, in bytes"),
    define_column("digest", sa.LargeBinary, sa.ForeignKey("examples.digest", ondelete="CASCADE")),
    sa.UniqueConstraint("version", "example_id"),
    sa.Index("dataset_members_by_digest", "digest"),
)
