"""The tables of each tenant's feedback types and artifact types."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from app.db.tables import Id, define_column, define_tenant_column, metadata

feedback_types = sa.Table(
    "feedback_types",
    metadata,
    define_tenant_column(),
    define_column("name", Id),
    define_column("targets", ARRAY(sa.Text)),
    define_column("schema", sa.JSON),
    sa.PrimaryKeyConstraint("tenant", "name"),
)

artifact_types = sa.Table(
    "artifact_types",
    metadata,
    define_tenant_column(),
    define_column("kind", Id),
    define_column("schema", sa.JSON),
    define_column("write_policy", sa.Text),
    sa.PrimaryKeyConstraint("tenant", "kind"),
)
