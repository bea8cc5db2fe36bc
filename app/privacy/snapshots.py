"""Erases dataset examples, and their copies in experiments, measurements and trainings."""

import sqlalchemy as sa

from app.datasets import erasure as datasets
from app.datasets.publication import publish_successor
from app.datasets.queries import DatasetVersion
from app.db.lifecycles import Lifecycle
from app.db.pool import Connection
from app.db.statements import execute_statement
from app.experiments.erasure import EXPERIMENT_POLICY
from app.judges import erasure as judges
from app.log.erasure import ErasedThread, ErasureScope
from app.log.tables import erased_names
from app.privacy.policies import RUN_POLICIES, list_table_policies
from app.privacy.schemas import ChangedDataset
from app.privacy.state import ErasureProgress
from app.service import Service


async def assign_imported_rows(conn: Connection, scope: ErasureScope) -> None:
    """Assign to the scope's workspace the rows that name one of its erased threads.

    This applies to imported examples that name no workspace, and to their copies, so that they are
    erased with the scope.
    """
    workspace = scope.workspace
    thread_ids = sa.select(erased_names.c.id).where(
        erased_names.c.workspace == workspace.key, erased_names.c.kind == "thread"
    )
    if scope.thread_id is not None:
        thread_ids = thread_ids.where(erased_names.c.id == scope.thread_id)
    for policy in list_table_policies(Lifecycle.SNAPSHOT):
        assert policy.select_tenant_rows
        table = policy.table
        await execute_statement(
            conn,
            sa.update(table)
            .where(table.c.workspace.is_(None), table.c.thread_id.in_(thread_ids))
            .where(policy.select_tenant_rows(workspace.tenant))
            .values(workspace=workspace.key),
        )


async def assign_artifact_rows(conn: Connection, thread: ErasedThread) -> None:
    """Assign to a thread the examples of its own artifacts, and their copies, to be erased."""
    if thread.own_artifact_ids:
        example_ids = await datasets.assign_artifact_examples(conn, thread)
        for policy in RUN_POLICIES:
            await datasets.assign_artifact_items(conn, policy, thread, example_ids)


async def erase_snapshot_batch(
    conn: Connection, scope: ErasureScope, progress: ErasureProgress
) -> bool:
    """Erase a batch of the scope's examples or of their copies. Return whether there was any.

    Examples go first, since a run in flight stores nothing for an example that is gone.
    """
    if batch := await datasets.lock_example_batch(conn, scope):
        for version in batch.versions:
            progress.versions.add((version.name, version.version, version.key))
            for policy in RUN_POLICIES:
                on_version = datasets.select_runs_on_version(policy.run_key.table, version)
                await policy.redact_failures(conn, on_version)
        await datasets.delete_example_batch(conn, scope.workspace, batch)
        progress.examples += len(batch.digests)
        return True
    progress.trained_judges.update(await judges.list_versions_trained_on(conn, scope))
    await judges.delete_measurement_items(conn, scope)
    run_ids = {
        policy: await datasets.delete_item_batch(conn, policy, scope) for policy in RUN_POLICIES
    }
    progress.experiments.update(run_ids[EXPERIMENT_POLICY])
    return any(run_ids.values())


async def publish_successors(
    service: Service, tenant: str, progress: ErasureProgress
) -> list[ChangedDataset]:
    """Give each dataset version that lost examples a successor, and move its runs there."""
    changed_datasets: list[ChangedDataset] = []
    for name, version, key in sorted(progress.versions):
        await publish_successor(service, key, _move_runs)
        async with service.db.connection() as conn:
            successor = await datasets.find_successor(conn, tenant, name, version)
        changed_datasets.append(ChangedDataset(name=name, version=version, successor=successor))
    return changed_datasets


async def _move_runs(conn: Connection, version: DatasetVersion, successor: str) -> None:
    """Move the experiments, measurements and trainings on a dataset `version` to `successor`."""
    for policy in RUN_POLICIES:
        await policy.move_to_successor(conn, version, successor)
