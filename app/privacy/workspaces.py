"""Erases a thread or a workspace, or resets a workspace, in steps that each commit."""

from collections.abc import Awaitable, Callable
from functools import cache

import sqlalchemy as sa

from app.datasets.erasure import has_thread_examples
from app.db.lifecycles import DELETE_BATCH_SIZE, Lifecycle, build_batch_delete
from app.db.locks import Lock, acquire_lock
from app.db.pool import Connection
from app.db.statements import compile_statement, execute_statement
from app.jobs.erasure import redact_log_readers, restart_log_readers
from app.jobs.queries import is_job_active
from app.log import erasure as log
from app.log.erasure import ErasureScope
from app.log.followers import catch_up_in_transaction
from app.log.indexer import INDEXER
from app.log.tables import envelopes, mentions
from app.log.workspaces import Workspace, find_workspace_by_key
from app.measures import erasure as measures
from app.privacy import snapshots
from app.privacy.policies import LOG_READER_POLICIES, list_clearing_order, list_table_policies
from app.privacy.schemas import ErasureResult
from app.privacy.state import ErasureParams, ErasureProgress
from app.rules.erasure import lock_backfills
from app.scores import erasure as scores
from app.service import Service
from app.verdicts import erasure as verdicts


async def is_thread_known(conn: Connection, workspace: Workspace, thread_id: str) -> bool:
    """Return whether the log or a dataset names a thread, or did before a reset or an erasure."""
    in_log = await log.has_thread(conn, workspace, thread_id)
    return in_log or await has_thread_examples(conn, workspace, thread_id)


async def lock_for_erasure(conn: Connection, tenant: str, key: int) -> Workspace | None:
    """Block every import, follower, backfill and delivery of a workspace, and return it."""
    await acquire_lock(conn, Lock.IMPORTS, tenant)
    await acquire_lock(conn, Lock.WORKSPACE, key)
    await lock_backfills(conn, tenant)
    return await find_workspace_by_key(conn, key, for_update=True)


async def run_erasure_step(
    conn: Connection, tenant: str, erasure_id: str, params: ErasureParams
) -> bool:
    """Begin or continue an erasure or a reset. Return whether it needs another step.

    A thread takes one step, and so does the reset of a small workspace.
    """
    workspace = await lock_for_erasure(conn, tenant, params.workspace)
    row = await conn.fetchrow("SELECT cleared, tally FROM erasures WHERE id = $1", erasure_id)
    # Only an active job begins an erasure, so none is begun twice.
    is_due = not row["cleared"] if row else await is_job_active(conn, erasure_id)
    if workspace is None or not is_due:
        return False
    progress = ErasureProgress(**row["tally"]) if row else ErasureProgress()
    has_more = False
    if params.thread_id is not None:
        await _erase_thread(conn, workspace, params.thread_id, progress)
    else:
        is_erasure = params.kind == "workspace"
        if row is None:
            await log.begin_clearing(conn, workspace, is_erasure=is_erasure)
            await _restart_log_readers(conn, workspace)
        has_more = await _clear_workspace_batch(conn, workspace, progress, is_erasure=is_erasure)
        if not has_more:
            await log.end_clearing(conn, workspace)
    await conn.execute(
        """INSERT INTO erasures (id, tenant, kind, workspace, thread_id, cleared, tally)
           VALUES ($1, $2, $3, $4, $5, $6, $7)
           ON CONFLICT (id) DO UPDATE SET cleared = $6, tally = $7""",
        erasure_id,
        tenant,
        params.kind,
        params.workspace,
        params.thread_id,
        not has_more,
        progress,
    )
    return has_more


async def finish_erasure(
    service: Service,
    tenant: str,
    erasure_id: str,
    params: ErasureParams,
    report_progress: Callable[[int, int | None], Awaitable[None]] | None = None,
) -> ErasureResult | None:
    """Run an erasure's remaining steps and return its result. A reset has none.

    It is idempotent, and several workers may call it at once.
    """
    step_count, has_more = 0, True
    while has_more:
        async with service.db.transaction() as conn:
            has_more = await run_erasure_step(conn, tenant, erasure_id, params)
        step_count += 1
        if report_progress:
            await report_progress(step_count, None if has_more else step_count)
    if params.kind == "reset":
        return None
    async with service.db.transaction() as conn:
        workspace = await lock_for_erasure(conn, tenant, params.workspace)
        counts = await conn.fetchval("SELECT tally FROM erasures WHERE id = $1", erasure_id)
        if workspace is None or counts is None:
            return None
        progress = ErasureProgress(**counts)
        if params.thread_id is not None:
            # An experiment or a backfill that started during the step has rows that it missed.
            scope = ErasureScope(workspace, params.thread_id)
            await _delete_thread_rows(conn, scope)
            await _erase_all_examples(conn, scope, progress)
            await conn.execute("UPDATE erasures SET tally = $2 WHERE id = $1", erasure_id, progress)
    return ErasureResult(
        workspace_id=workspace.id,
        thread_id=params.thread_id,
        envelopes=progress.envelopes,
        artifacts=progress.artifacts,
        shared_artifacts=progress.shared_artifacts,
        examples=progress.examples,
        datasets=await snapshots.publish_successors(service, tenant, progress),
        experiments=sorted(progress.experiments),
        trained_judges=sorted(progress.trained_judges),
    )


async def _erase_thread(
    conn: Connection, workspace: Workspace, thread_id: str, progress: ErasureProgress
) -> None:
    """Erase a thread from every feature. Each query uses an index, so the cost is the thread's."""
    scope = ErasureScope(workspace, thread_id)
    await catch_up_in_transaction(conn, INDEXER, workspace)
    thread = await log.begin_thread_erasure(conn, workspace, thread_id)
    await snapshots.assign_artifact_rows(conn, thread)
    await measures.erase_thread_drafts(conn, thread)
    detached_versions = await log.detach_shared_revisions(conn, thread)
    await scores.detach_version_scores(conn, workspace, detached_versions)
    await scores.delete_artifact_scores(conn, workspace, thread.own_artifact_ids)
    await log.strip_shared_envelopes(conn, thread)
    deleted_seqs = await log.delete_thread_envelopes(conn, thread)
    await _delete_thread_rows(conn, scope)
    await verdicts.delete_unclaimed_feedback(conn, thread, deleted_seqs)
    await scores.delete_verdict_scores(conn, await verdicts.delete_artifact_verdicts(conn, thread))
    await snapshots.assign_imported_rows(conn, scope)
    await _erase_all_examples(conn, scope, progress)
    await _restart_log_readers(conn, workspace)
    await _redact_log_readers(conn, workspace)
    progress.envelopes = len(deleted_seqs)
    progress.artifacts = len(thread.own_artifact_ids)
    progress.shared_artifacts = len(thread.shared_artifact_ids)


async def _delete_thread_rows(conn: Connection, scope: ErasureScope) -> None:
    """Delete the scope's rows from each table whose policy has `is_deleted_by_thread`."""
    for policy in list_table_policies(Lifecycle.RECORDED, Lifecycle.DERIVED):
        if policy.is_deleted_by_thread:
            statement = _compile_thread_deletion(policy.table)
            await conn.execute(statement, scope.workspace.key, scope.thread_id)


@cache
def _compile_thread_deletion(table: sa.Table) -> str:
    """Return the SQL that deletes from `table` the rows of workspace `$1` and thread `$2`."""
    deletion = sa.delete(table).where(table.c.workspace == 0, table.c.thread_id == "")
    sql, _ = compile_statement(deletion)
    return sql


async def _erase_all_examples(
    conn: Connection, scope: ErasureScope, progress: ErasureProgress
) -> None:
    """Erase all of the scope's dataset examples and their copies, and update `progress`."""
    while await snapshots.erase_snapshot_batch(conn, scope, progress):
        pass


async def _clear_workspace_batch(
    conn: Connection, workspace: Workspace, progress: ErasureProgress, *, is_erasure: bool
) -> bool:
    """Delete one batch of a workspace's rows. Return whether any may remain."""
    if await _delete_log_batch(conn, workspace, progress, is_erasure=is_erasure):
        return True
    if not is_erasure:
        return False
    counts = await log.replace_mentions_with_tombstones(conn, workspace)
    progress.artifacts += counts.erased_artifacts
    if counts.deleted_mentions == DELETE_BATCH_SIZE:
        return True
    scope = ErasureScope(workspace, None)
    await snapshots.assign_imported_rows(conn, scope)
    if await snapshots.erase_snapshot_batch(conn, scope, progress):
        return True
    await _redact_log_readers(conn, workspace)
    return False


async def _delete_log_batch(
    conn: Connection, workspace: Workspace, progress: ErasureProgress, *, is_erasure: bool
) -> bool:
    """Delete a batch of the recorded and derived rows. Return whether the batch was full."""
    remaining = DELETE_BATCH_SIZE
    for policy in list_clearing_order():
        table = policy.table
        if table is envelopes:
            row_count = await log.delete_envelope_batch(
                conn, workspace, remaining, is_erasure=is_erasure
            )
            progress.envelopes += row_count
        else:
            condition = table.c.workspace == workspace.key
            if table is mentions:  # Those with `seq` 0 are the ids that a reset retains.
                condition &= mentions.c.seq > 0
            row_count = await execute_statement(
                conn, build_batch_delete(table, condition, remaining)
            )
        remaining -= row_count
        if not remaining:
            return True
    return False


async def _restart_log_readers(conn: Connection, workspace: Workspace) -> None:
    """Restart the running jobs that read the workspace's log, so they discard what they read."""
    for policy in LOG_READER_POLICIES:
        await restart_log_readers(conn, policy, workspace.tenant, workspace.id)


async def _redact_log_readers(conn: Connection, workspace: Workspace) -> None:
    """Clear the parameters and messages of the ended jobs that read the workspace's log."""
    for policy in LOG_READER_POLICIES:
        await redact_log_readers(conn, policy, workspace.tenant, workspace.id)
