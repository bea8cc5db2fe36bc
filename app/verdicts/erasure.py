"""The erasure policy of verdicts."""

from collections.abc import Sequence

from app.db.lifecycles import Lifecycle, TablePolicy
from app.db.pool import Connection, Row
from app.log.erasure import ErasedThread
from app.verdicts.tables import unclaimed_feedback, verdict_clocks, verdicts

TABLE_POLICIES = [
    TablePolicy(verdicts, Lifecycle.RECORDED),
    TablePolicy(unclaimed_feedback, Lifecycle.DERIVED),
    TablePolicy(verdict_clocks, Lifecycle.TENANT),
]


async def delete_unclaimed_feedback(
    conn: Connection, thread: ErasedThread, seqs: Sequence[int]
) -> None:
    """Delete the unmatched evaluator feedback that came from the erased envelopes `seqs`."""
    await conn.execute(
        "DELETE FROM unclaimed_feedback WHERE workspace = $1 AND seq = ANY($2)",
        thread.workspace.key,
        seqs,
    )


async def delete_artifact_verdicts(conn: Connection, thread: ErasedThread) -> list[Row]:
    """Delete and return the verdicts on a thread's own artifacts that belong to no thread."""
    return await conn.fetch(
        """DELETE FROM verdicts
           WHERE workspace = $1 AND thread_id IS NULL AND target ->> 'artifact_id' = ANY($2)
           RETURNING *""",
        thread.workspace.key,
        thread.own_artifact_ids,
    )
