"""Recomputes everything that is derived from a workspace's log, with no outbound calls."""

import sqlalchemy as sa

from app.db.lifecycles import Lifecycle
from app.db.locks import Lock, acquire_lock
from app.db.pool import Connection, Database
from app.db.statements import build_any_condition, execute_statement
from app.followers import FOLLOWERS
from app.log.followers import catch_up_in_transaction
from app.log.tables import cursors
from app.log.workspaces import find_workspace_by_key
from app.privacy.policies import list_table_policies
from app.rules.queue import RULE_FOLLOWER
from app.scores.erasure import preserve_outbox, rescore_verdicts

REBUILT_FOLLOWERS = [follower for follower in FOLLOWERS if follower is not RULE_FOLLOWER]
"""The rules' follower keeps its cursor: judging the turns again would cost money."""


async def rebuild_workspace(db: Database, key: int) -> None:
    """Delete and recompute a workspace's derived rows, unless it is being reset or erased.

    It is one transaction, so readers see the old rows until they see all the new ones.
    """
    async with db.transaction() as conn:
        await acquire_lock(conn, Lock.WORKSPACE, key)
        workspace = await find_workspace_by_key(conn, key, skip_cleared=True)
        if workspace is None:
            return
        async with preserve_outbox(conn, workspace):
            await _delete_derived_rows(conn, key)
            for follower in REBUILT_FOLLOWERS:
                await catch_up_in_transaction(conn, follower, workspace)
            await rescore_verdicts(conn, workspace)


async def _delete_derived_rows(conn: Connection, key: int) -> None:
    """Delete the rows and follower cursors of the workspace `key` that a rebuild recomputes."""
    for policy in list_table_policies(Lifecycle.DERIVED, Lifecycle.RECORDED):
        deletion = sa.delete(policy.table).where(policy.table.c.workspace == key)
        if policy.table is cursors:
            names = [follower.name for follower in REBUILT_FOLLOWERS]
            deletion = deletion.where(build_any_condition(cursors.c.follower, names))
        elif policy.rebuilt_rows is not None:
            deletion = deletion.where(policy.rebuilt_rows)
        elif policy.lifecycle is Lifecycle.RECORDED:
            continue
        await execute_statement(conn, deletion)
