"""Erases examples, and describes the runs that copy them: experiments, measurements, trainings."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from app.datasets.queries import DatasetVersion, lock_dataset
from app.datasets.tables import dataset_members, dataset_versions, erased_versions, examples
from app.db.lifecycles import (
    DELETE_BATCH_SIZE,
    Condition,
    Lifecycle,
    TablePolicy,
    build_batch_delete,
)
from app.db.pool import Connection
from app.db.statements import build_any_condition, execute_statement, fetch_rows
from app.jobs.erasure import REDACTED_MESSAGE, JobPolicy, JsonObject
from app.log.erasure import ErasedThread, ErasureScope, write_thread_tombstones
from app.log.tables import envelopes, mentions
from app.log.workspaces import Workspace


def _redact_build_result(result: JsonObject) -> JsonObject:
    """Redact the `first` detail of each skip in a build job's `result`, in place."""
    for skip in result.get("skips", ()):
        skip["first"] = REDACTED_MESSAGE
    return result


TABLE_POLICIES = [
    TablePolicy(
        examples, Lifecycle.SNAPSHOT, select_tenant_rows=lambda tenant: examples.c.tenant == tenant
    ),
    TablePolicy(dataset_members, Lifecycle.CASCADED),
    TablePolicy(dataset_versions, Lifecycle.TENANT),
    TablePolicy(erased_versions, Lifecycle.TENANT),
]
JOB_POLICIES = [
    JobPolicy(
        "dataset_build", "log", definition_parameter="recipe", redact_result=_redact_build_result
    ),
    JobPolicy("dataset_import", quotes="nothing"),
    JobPolicy("dataset_sync", quotes="nothing"),
]


@dataclass(frozen=True, eq=False)
class RunPolicy:
    """How to erase from one kind of run over a dataset version, whose items copy its examples."""

    run_key: sa.Column[Any]
    """The key of the runs' table, which has `id`, `tenant`, `dataset` and `dataset_version`."""
    item_run: sa.Column[Any]
    """The column of the items' table that references `run_key`."""
    redact_failures: Callable[[Connection, Condition], Awaitable[None]]
    """Removes the error messages of the runs that match a condition."""
    move_to_successor: Callable[[Connection, DatasetVersion, str], Awaitable[None]]
    """Points runs from a version that lost examples to its successor."""

    @property
    def item_policy(self) -> TablePolicy:
        """The policy of the items' table."""

        def select_tenant_rows(tenant: str) -> Condition:
            runs = sa.select(self.run_key).where(self.run_key.table.c.tenant == tenant)
            return self.item_run.in_(runs)

        items = self.item_run.table
        return TablePolicy(items, Lifecycle.SNAPSHOT, select_tenant_rows=select_tenant_rows)


class ExampleBatch(NamedTuple):
    """Examples that are about to be deleted, and the published versions that contain them."""

    digests: list[bytes]
    versions: list[DatasetVersion]


def select_runs_on_version(runs: sa.Table, version: DatasetVersion) -> Condition:
    """Build the condition that a row of `runs` is on a dataset `version`."""
    return sa.and_(
        runs.c.tenant == version.tenant,
        runs.c.dataset == version.name,
        runs.c.dataset_version == version.version,
    )


async def has_thread_examples(conn: Connection, workspace: Workspace, thread_id: str) -> bool:
    """Return whether an example of this workspace, or of no workspace, names a thread."""
    return await conn.fetchval(
        """SELECT EXISTS (SELECT FROM examples WHERE workspace = $1 AND thread_id = $2)
               OR EXISTS (SELECT FROM examples
                          WHERE workspace IS NULL AND thread_id = $2 AND tenant = $3)""",
        workspace.key,
        thread_id,
        workspace.tenant,
    )


async def assign_artifact_examples(conn: Connection, thread: ErasedThread) -> list[str]:
    """Assign to a thread the other examples of its own artifacts, so they are erased with it.

    Returns their ids.
    """
    rows = await conn.fetch(
        """UPDATE examples SET thread_id = $2
           WHERE workspace = $1 AND artifact_id = ANY($3) AND thread_id IS DISTINCT FROM $2
           RETURNING record ->> 'id' AS id""",
        thread.workspace.key,
        thread.id,
        thread.own_artifact_ids,
    )
    return [row["id"] for row in rows]


async def assign_artifact_items(
    conn: Connection, policy: RunPolicy, thread: ErasedThread, example_ids: list[str]
) -> None:
    """Assign to a thread the run items of `example_ids`, and of feedback on its own artifacts.

    An example has its feedback envelope's id, which finds an item whose dataset was deleted.
    """
    key, artifact_ids = thread.workspace.key, list(thread.own_artifact_ids)
    await execute_statement(
        conn,
        t"""UPDATE {policy.item_run.table} SET thread_id = {thread.id}
            WHERE workspace = {key} AND thread_id IS NULL
              AND example_id = ANY({example_ids} || ARRAY(
                  SELECT id FROM {mentions}, LATERAL (
                      SELECT id FROM {envelopes}
                      WHERE workspace = {key} AND seq = mentions.seq OFFSET 0
                  ) envelope
                  WHERE mentions.workspace = {key} AND artifact_id = ANY({artifact_ids})))""",
    )


async def lock_example_batch(conn: Connection, scope: ErasureScope) -> ExampleBatch | None:
    """Select a batch of the examples in `scope`, if any, and lock the datasets that have them."""
    query = sa.select(examples.c.digest).where(scope.build_condition(examples))
    digests = [row["digest"] for row in await fetch_rows(conn, query.limit(DELETE_BATCH_SIZE))]
    if not digests:
        return None
    for version in await _list_containing_versions(conn, digests):
        await lock_dataset(conn, version)
    # Read again, since a version may have been published during the wait for a lock.
    versions = await _list_containing_versions(conn, digests)
    return ExampleBatch(digests, [version for version in versions if version.is_published])


async def delete_example_batch(conn: Connection, workspace: Workspace, batch: ExampleBatch) -> None:
    """Delete a batch of a workspace's examples, and write a tombstone for each one's thread."""
    thread_ids = await conn.fetchval(
        """WITH deleted AS (DELETE FROM examples WHERE digest = ANY($1) RETURNING thread_id)
           SELECT ARRAY(SELECT DISTINCT thread_id FROM deleted WHERE thread_id IS NOT NULL)""",
        batch.digests,
    )
    await write_thread_tombstones(conn, workspace, thread_ids)


async def delete_item_batch(conn: Connection, policy: RunPolicy, scope: ErasureScope) -> list[str]:
    """Delete a batch of the run items in `scope`, and redact the errors of their runs.

    Returns those runs' ids.
    """
    items, runs = policy.item_run.table, policy.run_key.table
    deletion = build_batch_delete(items, scope.build_condition(items))
    rows = await fetch_rows(
        conn,
        t"""WITH deleted AS ({deletion} RETURNING {policy.item_run})
            SELECT id FROM {runs} WHERE {policy.run_key} IN (TABLE deleted)""",
    )
    run_ids = [row["id"] for row in rows]
    if run_ids:
        await policy.redact_failures(conn, build_any_condition(runs.c.id, run_ids))
    return run_ids


async def find_successor(conn: Connection, tenant: str, name: str, version: str) -> str | None:
    """Return the version that has the remaining examples of one that lost some to an erasure."""
    return await conn.fetchval(
        "SELECT successor FROM erased_versions WHERE (tenant, name, version) = ($1, $2, $3)",
        tenant,
        name,
        version,
    )


async def _list_containing_versions(conn: Connection, digests: list[bytes]) -> list[DatasetVersion]:
    """Return the dataset versions, published or not, that have an example in `digests`."""
    rows = await conn.fetch(
        """SELECT * FROM dataset_versions
           WHERE key IN (SELECT version FROM dataset_members WHERE digest = ANY($1))
           ORDER BY name""",
        digests,
    )
    return [DatasetVersion.from_row(row) for row in rows]
