"""The `budgets` table: one row for each budget, with the spending of its current period."""

import sqlalchemy as sa

from app.db.tables import Id, Time, define_column, define_tenant_column, metadata

budgets = sa.Table(
    "budgets",
    metadata,
    define_tenant_column(),
    define_column("scope", Id, comment="What it limits, such as a rule or an experiment"),
    define_column(
        "started_at", Time, server_default=sa.func.now(), comment="Of the current period"
    ),
    define_column("evaluations", sa.BigInteger, server_default="0"),
    define_column("requests", sa.BigInteger, server_default="0"),
    define_column("input_tokens", sa.BigInteger, server_default="0"),
    define_column("output_tokens", sa.BigInteger, server_default="0"),
    define_column("cost", sa.Numeric, server_default="0"),
    define_column("reserved", sa.Numeric, server_default="0", comment="For open and lost requests"),
    define_column(
        "open_until",
        Time,
        server_default=sa.func.now(),
        comment="Renewed while a request is open. After it, what is reserved was lost",
    ),
    sa.PrimaryKeyConstraint("tenant", "scope"),
)
