"""The erasure policy of the measures' rows."""

from app.db.lifecycles import Lifecycle, TablePolicy
from app.db.pool import Connection
from app.log.erasure import ErasedThread
from app.measures.tables import completions, drafts, threads

TABLE_POLICIES = [
    TablePolicy(threads, Lifecycle.DERIVED),
    TablePolicy(drafts, Lifecycle.DERIVED, is_deleted_by_thread=False),
    TablePolicy(completions, Lifecycle.RECORDED, rebuilt_rows=completions.c.from_log),
]


async def erase_thread_drafts(conn: Connection, thread: ErasedThread) -> None:
    """Delete the drafts of a thread's own artifacts, and detach it from those of shared ones.

    It reads the thread's turns, so call it before they are deleted.
    """
    key = thread.workspace.key
    await conn.execute(
        """UPDATE drafts SET thread_id = nullif(thread_id, $2), run_id = NULL
           WHERE workspace = $1 AND artifact_id = ANY($3) AND (thread_id = $2 OR run_id IN (
               SELECT run_id FROM turns WHERE workspace = $1 AND thread_id = $2))""",
        key,
        thread.id,
        thread.shared_artifact_ids,
    )
    await conn.execute(
        "DELETE FROM drafts WHERE workspace = $1 AND artifact_id = ANY($2)",
        key,
        thread.own_artifact_ids,
    )
