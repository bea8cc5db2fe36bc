"""The tables of tenants and their API keys."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from app.db.tables import (
    Id,
    Time,
    define_column,
    define_created_at_column,
    define_nullable_column,
    define_tenant_column,
    metadata,
)

tenants = sa.Table(
    "tenants", metadata, define_column("name", Id, primary_key=True), define_created_at_column()
)

keys = sa.Table(
    "keys",
    metadata,
    define_column("id", Id, primary_key=True),
    define_tenant_column(),
    define_column("hash", sa.LargeBinary, unique=True),
    define_column("name", sa.Text),
    define_column("scopes", ARRAY(sa.Text)),
    define_created_at_column(),
    define_nullable_column("revoked_at", Time),
)
