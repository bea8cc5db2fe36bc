"""Reads and locks workspaces, and records connectors' check-ins.

The API identifies a workspace by its tenant and `id`. Tables refer to it by its integer `key`.
A workspace is hidden if it was erased, or if only imported examples name it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from app.base.errors import NotFound, Unavailable
from app.db.pagination import Page, PageRequest, fetch_page
from app.db.pool import Connection, Row
from app.log.schemas import CheckIn, StoredHead, WorkspaceDetails
from app.log.tables import workspaces

WORKSPACE_CLEARED_TOPIC = "workspace-cleared"
"""Notified with a tenant's name when a reset or an erasure of one of its workspaces ends."""


@dataclass(frozen=True, slots=True)
class Workspace:
    """A workspace's identity, and the last `seq` of its log when it was read."""

    key: int
    tenant: str
    id: str
    head_seq: int

    @staticmethod
    def from_row(row: Row) -> Workspace:
        """Build a workspace from a row with the columns `key`, `tenant`, `id` and `head_seq`."""
        return Workspace(
            key=row["key"], tenant=row["tenant"], id=row["id"], head_seq=row["head_seq"]
        )


@dataclass(frozen=True, slots=True)
class LockedWorkspace(Workspace):
    """A workspace whose row the current transaction has locked, so `head_seq` is current."""

    has_erasures: bool


class WorkspaceBusy(Unavailable):
    """The workspace is being reset or erased, and accepts no deliveries."""

    code = "workspace_busy"


async def get_workspace(conn: Connection, tenant: str, workspace_id: str) -> Workspace:
    """Return a tenant's workspace, or raise `NotFound` if it is unknown or hidden."""
    [workspace] = await get_workspaces(conn, tenant, [workspace_id])
    return workspace


async def get_workspaces(
    conn: Connection, tenant: str, workspace_ids: Sequence[str] | None
) -> list[Workspace]:
    """Return the workspaces with `workspace_ids`, ordered by id, or raise `NotFound`.

    If `workspace_ids` is empty or `None`, all of the tenant's are returned. Hidden workspaces count
    as unknown.
    """
    if not workspace_ids:
        rows = await conn.fetch(
            """SELECT key, tenant, id, head_seq FROM workspaces
               WHERE tenant = $1 AND NOT hidden ORDER BY id""",
            tenant,
        )
    else:
        rows = await conn.fetch(
            """SELECT key, tenant, id, head_seq FROM workspaces
               WHERE tenant = $1 AND id = ANY($2) AND NOT hidden ORDER BY id""",
            tenant,
            workspace_ids,
        )
        if missing_ids := set(workspace_ids) - {row["id"] for row in rows}:
            raise _build_not_found_error(min(missing_ids))
    return [Workspace.from_row(row) for row in rows]


async def get_workspace_including_hidden(
    conn: Connection, tenant: str, workspace_id: str
) -> Workspace:
    """Return a tenant's workspace, even if it is hidden, or raise `NotFound`."""
    row = await conn.fetchrow(
        "SELECT key, tenant, id, head_seq FROM workspaces WHERE tenant = $1 AND id = $2",
        tenant,
        workspace_id,
    )
    if row is None:
        raise _build_not_found_error(workspace_id)
    return Workspace.from_row(row)


async def find_workspace_by_key(
    conn: Connection, key: int, *, for_update: bool = False, skip_cleared: bool = False
) -> Workspace | None:
    """Return the workspace with `key`, even if it is hidden, or `None`.

    `for_update` locks its row, which blocks deliveries until the transaction ends. With
    `skip_cleared`, a workspace that is being reset or erased gives `None`.
    """
    query = """SELECT key, tenant, id, head_seq FROM workspaces
               WHERE key = $1 AND NOT ($2 AND clearings > 0)"""
    if for_update:
        query += " FOR NO KEY UPDATE"
    row = await conn.fetchrow(query, key, skip_cleared)
    return Workspace.from_row(row) if row else None


async def lock_workspace(conn: Connection, tenant: str, workspace_id: str) -> LockedWorkspace:
    """Lock a workspace's row until the transaction ends, creating the workspace if it is new.

    Raises:
        WorkspaceBusy: It is being reset or erased.
    """
    query = """SELECT key, head_seq, has_erasures, clearings FROM workspaces
               WHERE tenant = $1 AND id = $2 FOR NO KEY UPDATE"""
    while (row := await conn.fetchrow(query, tenant, workspace_id)) is None:
        await conn.execute(
            "INSERT INTO workspaces (tenant, id) VALUES ($1, $2) ON CONFLICT DO NOTHING",
            tenant,
            workspace_id,
        )
    if row["clearings"]:
        raise WorkspaceBusy(f"`{workspace_id}` is being reset or erased. Send this again shortly.")
    return LockedWorkspace(
        key=row["key"],
        tenant=tenant,
        id=workspace_id,
        head_seq=row["head_seq"],
        has_erasures=row["has_erasures"],
    )


async def get_workspace_details(
    conn: Connection, tenant: str, workspace_id: str
) -> WorkspaceDetails:
    """Return the API's representation of a workspace. Raise `NotFound` if unknown or hidden."""
    row = await conn.fetchrow(
        "SELECT * FROM workspaces WHERE tenant = $1 AND id = $2 AND NOT hidden",
        tenant,
        workspace_id,
    )
    if row is None:
        raise _build_not_found_error(workspace_id)
    return WorkspaceDetails(**row)


async def list_workspaces(
    conn: Connection, tenant: str, page: PageRequest
) -> Page[WorkspaceDetails]:
    """Return a page of a tenant's workspaces that are not hidden, ordered by id."""
    query = sa.select(workspaces).where(workspaces.c.tenant == tenant, ~workspaces.c.hidden)
    return await fetch_page(
        conn,
        query,
        page,
        order_by=[workspaces.c.id],
        build_item=lambda row: WorkspaceDetails(**row),
    )


async def record_check_in(conn: Connection, tenant: str, check_in: CheckIn) -> list[StoredHead]:
    """Record a connector's check-in, and return the stored `head_seq` of each workspace in it.

    `complete_at` advances for each workspace whose stored log reaches the connector's `head_seq`.
    An unknown workspace has a `head_seq` of 0. Rows are locked in ascending order of key.
    """
    workspace_ids = [head.id for head in check_in.workspaces]
    if check_in.write_back:  # `writes_back_at` must be set before a workspace's first verdict.
        await conn.execute(
            """INSERT INTO workspaces (tenant, id)
               SELECT $1, new.id FROM unnest($2::text[]) AS new (id)
               WHERE NOT EXISTS (SELECT FROM workspaces WHERE tenant = $1 AND id = new.id)
               ORDER BY new.id ON CONFLICT DO NOTHING""",
            tenant,
            workspace_ids,
        )
    await conn.execute(
        """WITH locked AS (
               SELECT key, workspaces.head_seq >= reported.head_seq AS is_complete
               FROM workspaces JOIN unnest($2::text[], $3::bigint[]) AS reported (id, head_seq)
                 ON tenant = $1 AND workspaces.id = reported.id
               ORDER BY key FOR NO KEY UPDATE OF workspaces
           )
           UPDATE workspaces
           SET complete_at = CASE WHEN is_complete THEN greatest(complete_at, now())
                                  ELSE complete_at END,
               writes_back_at = CASE WHEN $4 THEN now() ELSE writes_back_at END
           FROM locked WHERE workspaces.key = locked.key""",
        tenant,
        workspace_ids,
        [head.head_seq for head in check_in.workspaces],
        check_in.write_back,
    )
    rows = await conn.fetch(
        "SELECT id, head_seq FROM workspaces WHERE tenant = $1 AND id = ANY($2)",
        tenant,
        workspace_ids,
    )
    head_seqs = {row["id"]: row["head_seq"] for row in rows}
    return [
        StoredHead(id=workspace_id, head_seq=head_seqs.get(workspace_id, 0))
        for workspace_id in workspace_ids
    ]


def _build_not_found_error(workspace_id: str) -> NotFound:
    """Build the `NotFound` error for an unknown `workspace_id`."""
    return NotFound(f"There is no workspace `{workspace_id}`. GET /workspaces lists them.")
