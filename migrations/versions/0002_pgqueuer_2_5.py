"""Upgrade the queue's schema from that of pgqueuer 1.6 to that of 2.5. No item changes."""

from alembic import op

revision = "0002"
down_revision = "0001"

STATEMENTS = (
    "ALTER TABLE pgqueuer ADD COLUMN cancel_requested timestamp with time zone",
    "DROP INDEX pgqueuer_priority_id_id1_idx",
    "DROP INDEX pgqueuer_updated_id_id1_idx",
    "DROP INDEX pgqueuer_ep_prio_id_idx",
    """CREATE INDEX pgqueuer_ep_prio_id_idx
       ON pgqueuer (entrypoint, priority DESC, execute_after, id) WHERE status = 'queued'""",
    "DROP INDEX pgqueuer_log_status",
    "CREATE INDEX pgqueuer_log_status ON pgqueuer_log (created DESC) WHERE status = 'exception'",
    "CREATE INDEX pgqueuer_statistics_created ON pgqueuer_statistics (created)",
)


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
