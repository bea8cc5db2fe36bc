"""The types with which each feature declares what an erasure does to its tables."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from string.templatelib import Template

import sqlalchemy as sa

DELETE_BATCH_SIZE = 10_000
"""The most rows of a workspace or a tenant that one transaction deletes."""

type Condition = sa.ColumnElement[bool]


class Lifecycle(Enum):
    """What happens to a table's rows. Erasing a tenant deletes them all.

    | Lifecycle   | Erasing a thread or a workspace | Reset   | Rebuild   |
    |-------------|---------------------------------|---------|-----------|
    | `DERIVED`   | deleted                         | deleted | recreated |
    | `RECORDED`  | deleted                         | deleted | kept      |
    | `SNAPSHOT`  | deleted                         | kept    | kept      |
    | `TOMBSTONE` | added to                        | kept    | kept      |
    | `TENANT`    | kept                            | kept    | kept      |
    """

    DERIVED = auto()
    """Computed from the log by a follower."""
    RECORDED = auto()
    """Received or paid for once, so it cannot be computed again."""
    SNAPSHOT = auto()
    """Copied into a dataset, or from one."""
    TOMBSTONE = auto()
    """The ids of what was erased, and no text."""
    CASCADED = auto()
    """Deleted by a foreign key, with a row of one of the lifecycles above."""
    TENANT = auto()
    """A tenant's definitions and counters."""


@dataclass(frozen=True, eq=False)
class TablePolicy:
    """How erasures, resets and rebuilds treat one table."""

    table: sa.Table
    lifecycle: Lifecycle
    is_deleted_by_thread: bool = True
    """Whether a thread's rows are deleted by an index on `(workspace, thread_id)`. If not, the
    table has no thread's rows, or its feature erases them in a function of its own."""
    rebuilt_rows: Condition | None = None
    """The rows that come from the log, if only some do."""
    select_tenant_rows: Callable[[str], Condition] | None = None
    """For a `SNAPSHOT` table: builds the condition that a row belongs to a tenant."""


def build_batch_delete(
    table: sa.Table, condition: Condition, limit: int = DELETE_BATCH_SIZE
) -> Template:
    """Build a `DELETE` of up to `limit` rows of `table` that match `condition`."""
    row_limit = sa.literal(limit, literal_execute=True)
    return t"""DELETE FROM {table} WHERE ctid = ANY(ARRAY(
                   SELECT ctid FROM {table} WHERE {condition} LIMIT {row_limit}))"""
