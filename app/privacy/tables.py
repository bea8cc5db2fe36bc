"""The table of erasures and resets that are in progress."""

import sqlalchemy as sa

from app.db.tables import Id, define_column, define_nullable_column, define_tenant_column, metadata

erasures = sa.Table(
    "erasures",
    metadata,
    define_column("id", Id, primary_key=True, comment="Its job's, if it has one"),
    define_tenant_column(),
    define_column("kind", sa.Text, comment="thread, workspace, reset or tenant"),
    define_nullable_column("workspace", sa.BigInteger),
    define_nullable_column("thread_id", Id),
    define_column("cleared", sa.Boolean, server_default="false", comment="Its rows have all gone"),
    define_column("tally", sa.JSON),
    comment="Those that have begun. Each is finished whatever becomes of its job",
)
