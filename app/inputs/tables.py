"""The table of each tenant's custom inputs."""

import sqlalchemy as sa

from app.db.tables import Id, define_column, define_tenant_column, metadata

inputs = sa.Table(
    "inputs",
    metadata,
    define_tenant_column(),
    define_column("name", Id),
    define_column("fields", sa.JSON),
    define_column("descriptions", sa.JSON),
    sa.PrimaryKeyConstraint("tenant", "name"),
)
