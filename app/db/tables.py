"""The metadata and the column types with which features declare their tables."""

from datetime import datetime
from typing import Any

import sqlalchemy as sa

metadata = sa.MetaData(
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "fk": "%(table_name)s_%(column_0_N_name)s_fkey",
        "uq": "%(table_name)s_%(column_0_N_name)s_key",
    }
)

Id = sa.Text(collation="C")
"""An id or a name. Comparing bytes is fast, and gives the same order on every server."""

Time = sa.DateTime(timezone=True)


def define_column(name: str, column_type: Any, *args: Any, **options: Any) -> sa.Column[Any]:
    """Define a column that is `NOT NULL`."""
    return sa.Column(name, column_type, *args, nullable=False, **options)


def define_nullable_column(
    name: str, column_type: Any, *args: Any, **options: Any
) -> sa.Column[Any]:
    """Define a column that may be `NULL`."""
    return sa.Column(name, column_type, *args, nullable=True, **options)


def define_tenant_column() -> sa.Column[str]:
    """Define the `tenant` column, whose foreign key deletes the row with its tenant."""
    return define_column("tenant", Id, sa.ForeignKey("tenants.name", ondelete="CASCADE"))


def define_created_at_column() -> sa.Column[datetime]:
    """Define the `created_at` column, which defaults to the transaction's start."""
    return define_column("created_at", Time, server_default=sa.func.now())
