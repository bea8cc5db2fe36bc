"""A verdict's id and its position in the feed. Connectors store both, so neither may change."""

import json
from uuid import UUID, uuid5

from artifactr.core import FeedbackTarget

from app.db.pool import Connection
from app.log.workspaces import Workspace

_SUBJECT_NAMESPACE = UUID("5b1f0c0e-7a53-4d0b-9d3e-2f6c8a41e7b9")


def compute_subject_hash(
    workspace: Workspace, target: FeedbackTarget, evaluator: str, version: str
) -> UUID:
    """Hash the fields that a verdict shares with the feedback that it is written back as.

    No generated key is hashed, so the result is the same after a restore or a reset.
    """
    parts = [workspace.tenant, workspace.id, target.model_dump(), evaluator, version]
    return uuid5(_SUBJECT_NAMESPACE, json.dumps(parts, sort_keys=True))


def compute_verdict_id(subject_hash: UUID, seq: int) -> UUID:
    """Return the id of the verdict on a subject whose context was read at `seq`."""
    return uuid5(subject_hash, str(seq))


async def allocate_positions(conn: Connection, tenant: str, count: int) -> range:
    """Allocate a tenant's next `count` feed positions, and lock its counter until the commit.

    The lock makes positions commit in order, so a reader with a cursor skips none. A position is
    at least the Unix time in microseconds, so positions still increase after a backup is restored.
    """
    last_position = await conn.fetchval(
        """INSERT INTO verdict_clocks AS clock (tenant, position)
           VALUES ($1, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint + $2)
           ON CONFLICT (tenant) DO UPDATE
           SET position = greatest(clock.position + $2, excluded.position)
           RETURNING position""",
        tenant,
        count,
    )
    return range(last_position - count + 1, last_position + 1)


async def lock_verdicts(conn: Connection, tenant: str) -> None:
    """Block other transactions from recording or rejecting a tenant's verdicts until the commit."""
    await allocate_positions(conn, tenant, 0)
