"""Database maintenance that every worker performs."""

from app.integrations.pgqueuer.queries import delete_old_queue_history
from app.jobs.periodic import PeriodicTask
from app.service import Service


async def prune_queue_history(service: Service) -> None:
    """Delete pgqueuer's old log entries, which it never prunes itself."""
    async with service.db.connection() as conn:
        await delete_old_queue_history(conn)


async def analyze_grown_tables(service: Service) -> None:
    """Run `ANALYZE` on each table that has tripled in size since its last statistics.

    Autovacuum checks only once a minute, and until then plans made for a tiny table are reused.
    """
    async with service.db.connection() as conn:
        rows = await conn.fetch(
            """SELECT oid::regclass::text AS quoted_name FROM pg_class
               WHERE relkind = 'r' AND relnamespace = to_regnamespace(current_schema())
                 AND pg_relation_size(oid) / 8192 > 3 * relpages + 16"""
        )
        for row in rows:
            await conn.execute(f"ANALYZE (SKIP_LOCKED) {row['quoted_name']}")


PERIODIC_TASKS = [
    PeriodicTask("prune queue history", prune_queue_history, poll_intervals=600),
    PeriodicTask("analyze grown tables", analyze_grown_tables),
]
