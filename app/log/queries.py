"""Reads stored envelopes and artifact versions for the API."""

from typing import Any

import sqlalchemy as sa

from app.base.errors import NotFound
from app.db.pagination import Page, PageRequest, fetch_page
from app.db.pool import Connection
from app.log.schemas import ArtifactVersion
from app.log.tables import envelopes
from app.log.workspaces import Workspace


async def list_envelopes(
    conn: Connection, workspace: Workspace, page: PageRequest, *, thread_id: str | None
) -> Page[dict[str, Any]]:
    """Return a page of envelopes as they were sent, in order, optionally of one thread only."""
    query = sa.select(envelopes.c.seq, envelopes.c.body).where(
        envelopes.c.workspace == workspace.key
    )
    if thread_id is not None:
        query = query.where(envelopes.c.thread_id == thread_id)
    return await fetch_page(
        conn, query, page, order_by=[envelopes.c.seq], build_item=lambda row: row["body"]
    )


async def get_artifact_version(
    conn: Connection, workspace: Workspace, artifact_id: str, version: int
) -> ArtifactVersion:
    """Return an artifact version that the indexer has stored, or raise `NotFound`."""
    row = await conn.fetchrow(
        "SELECT * FROM revisions WHERE workspace = $1 AND artifact_id = $2 AND version = $3",
        workspace.key,
        artifact_id,
        version,
    )
    if row is None:
        raise NotFound(
            f"There is no version {version} of an artifact `{artifact_id}` in `{workspace.id}`."
        )
    proposed_text = row["proposed_text"] if row["amended"] else None
    return ArtifactVersion(**{**row, "proposed_text": proposed_text})
