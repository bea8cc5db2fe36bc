"""Tombstones, which keep erased threads, artifacts and envelopes from being stored again.

After an erasure, the stored log equals the view that artifactr gives to a reader from whom the
erased threads and artifacts are hidden. A `Visibility` therefore represents the erased ids.
"""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from artifactr.core import UnknownEvent, Visibility
from pydantic_core import from_json

from app.db.locks import Lock, acquire_lock
from app.db.pool import Connection
from app.integrations.artifactr import apply_visibility
from app.log.envelopes import EnvelopeRow, parse_stored_envelope, serialize_envelope
from app.log.mentions import Mention, extract_mentions

type OriginIds = tuple[str | None, str | None, str | None]
"""The ids of the workspace, thread and artifact that an imported record claims to come from."""


class Origin(NamedTuple):
    """The key of an imported record's workspace, and whether its thread or artifact was erased."""

    workspace: int | None
    is_erased: bool


async def record_erased_ids(conn: Connection, workspace_key: int, erased: Visibility) -> None:
    """Write a tombstone for each thread and artifact in `erased`."""
    await conn.execute(
        """INSERT INTO erased_names (workspace, kind, id)
           SELECT $1::bigint, 'thread', unnest($2::text[])
           UNION ALL SELECT $1, 'artifact', unnest($3::text[])
           ON CONFLICT DO NOTHING""",
        workspace_key,
        erased.threads,
        erased.artifacts,
    )


async def write_tombstones(
    conn: Connection, workspace_key: int, envelopes: Sequence[tuple[int, str]]
) -> None:
    """Store the `(seq, id)` of erased `envelopes`, so that a redelivery counts as a duplicate."""
    if envelopes:
        await conn.execute(
            """INSERT INTO erased_envelopes (workspace, seq, id)
               SELECT $1, * FROM unnest($2::bigint[], $3::text[]) ON CONFLICT DO NOTHING""",
            workspace_key,
            [seq for seq, _ in envelopes],
            [envelope_id for _, envelope_id in envelopes],
        )


async def is_thread_erased(conn: Connection, workspace_key: int, thread_id: str) -> bool:
    """Return whether the thread has a tombstone."""
    erased = await _find_erased_ids(conn, workspace_key, [thread_id], [])
    return thread_id in erased.threads


async def find_unshared_artifacts(
    conn: Connection, workspace_key: int, artifact_ids: Collection[str], thread_id: str = ""
) -> frozenset[str]:
    """Return the `artifact_ids` that no thread other than `thread_id` wrote or followed."""
    rows = await conn.fetch(
        """SELECT id FROM unnest($2::text[]) AS id WHERE NOT EXISTS (
               SELECT FROM mentions WHERE workspace = $1 AND artifact_id = id
                 AND thread_id > '' AND thread_id <> $3 OFFSET 0)""",
        workspace_key,
        artifact_ids,
        thread_id,
    )
    return frozenset(row["id"] for row in rows)


def redact_envelope(
    body: dict[str, Any], stored_type: str, erased: Visibility
) -> EnvelopeRow | None:
    """Remove the `erased` ids from an envelope that mentions them, and return its new row.

    Returns `None` if the whole envelope must be dropped, as any uninterpreted event must.
    """
    envelope = parse_stored_envelope(body, stored_type)
    if type(envelope.event) is UnknownEvent:
        return None
    redacted = apply_visibility(envelope, erased)
    return serialize_envelope(redacted) if redacted else None


async def filter_erased_envelopes(
    conn: Connection, workspace_key: int, rows: Sequence[EnvelopeRow]
) -> list[EnvelopeRow]:
    """Return the newly delivered `rows` that may be stored, redacted where necessary.

    Each row that is dropped gets a tombstone. `rows` must not be empty.
    """
    mentions = await extract_mentions(conn, rows)
    thread_ids = {row.thread_id for row in rows} | {mention.thread_id for mention in mentions}
    artifact_ids = {mention.artifact_id for mention in mentions}
    erased = await _find_erased_ids(conn, workspace_key, thread_ids, artifact_ids)
    erased = await _erase_created_artifacts(conn, workspace_key, mentions, erased)
    affected_seqs = {row.seq for row in rows if row.thread_id in erased.threads} | {
        mention.seq
        for mention in mentions
        if mention.artifact_id in erased.artifacts or mention.thread_id in erased.threads
    }
    tombstone_rows = await conn.fetch(
        "SELECT seq, id FROM erased_envelopes WHERE workspace = $1 AND seq BETWEEN $2 AND $3",
        workspace_key,
        rows[0].seq,
        rows[-1].seq,
    )
    if not affected_seqs and not tombstone_rows:
        return list(rows)

    def redact_rows() -> list[EnvelopeRow]:
        tombstones = {(row["seq"], row["id"]) for row in tombstone_rows}
        redacted_rows = (
            redact_envelope(from_json(row.body), row.type, erased)
            if row.seq in affected_seqs
            else row
            for row in rows
            if (row.seq, row.id) not in tombstones
        )
        return [row for row in redacted_rows if row is not None]

    retained_rows = await asyncio.to_thread(redact_rows)
    retained_seqs = {row.seq for row in retained_rows}
    dropped = [(row.seq, row.id) for row in rows if row.seq not in retained_seqs]
    await write_tombstones(conn, workspace_key, dropped)
    return retained_rows


async def resolve_origins(
    conn: Connection, tenant: str, origins: Sequence[OriginIds]
) -> list[Origin]:
    """Return the workspace key and the erasure state of each imported record's origin, in order.

    An unknown workspace is created hidden, so that its erasure will find the records. No erasure
    of the tenant's data runs until the transaction ends.
    """
    workspace_ids = sorted({workspace_id for workspace_id, _, _ in origins if workspace_id})
    await conn.execute(
        """INSERT INTO workspaces (tenant, id, hidden) SELECT $1, new.id, true
           FROM unnest($2::text[]) AS new (id)
           WHERE NOT EXISTS (SELECT FROM workspaces WHERE tenant = $1 AND id = new.id)
           ON CONFLICT DO NOTHING""",
        tenant,
        workspace_ids,
    )
    workspace_rows = await conn.fetch(
        "SELECT id, key FROM workspaces WHERE tenant = $1 AND id = ANY($2)", tenant, workspace_ids
    )
    keys_by_id = {row["id"]: row["key"] for row in workspace_rows}
    await acquire_lock(conn, Lock.IMPORTS, tenant, shared=True)
    tombstone_rows = await conn.fetch(
        """SELECT workspaces.id AS workspace_id, kind, erased.id
           FROM workspaces JOIN erased_names erased ON erased.workspace = workspaces.key
           WHERE tenant = $1 AND has_erasures AND (kind = 'thread' AND erased.id = ANY($2)
                                                   OR kind = 'artifact' AND erased.id = ANY($3))""",
        tenant,
        {thread_id for _, thread_id, _ in origins},
        {artifact_id for _, _, artifact_id in origins},
    )
    # An origin without a workspace matches the tombstones of every workspace.
    tombstones = {
        (workspace_id, row["kind"], row["id"])
        for row in tombstone_rows
        for workspace_id in (row["workspace_id"], None)
    }
    return [
        Origin(
            workspace=keys_by_id.get(workspace_id),
            is_erased=(workspace_id, "thread", thread_id) in tombstones
            or (workspace_id, "artifact", artifact_id) in tombstones,
        )
        for workspace_id, thread_id, artifact_id in origins
    ]


async def _erase_created_artifacts(
    conn: Connection, workspace_key: int, mentions: Sequence[Mention], erased: Visibility
) -> Visibility:
    """Write tombstones for the artifacts that erased threads create and no other thread uses.

    They belong to the thread, like those that it created before its erasure. Returns `erased`
    with these artifacts added.
    """
    created_ids = {
        mention.artifact_id
        for mention in mentions
        if mention.is_creation and mention.thread_id in erased.threads
    }
    shared_ids = {
        mention.artifact_id
        for mention in mentions
        if mention.thread_id and mention.thread_id not in erased.threads
    }
    candidate_ids = created_ids - shared_ids - erased.artifacts
    if not candidate_ids:
        return erased
    unshared_ids = await find_unshared_artifacts(conn, workspace_key, candidate_ids)
    erased = Visibility(threads=erased.threads, artifacts=erased.artifacts | unshared_ids)
    await record_erased_ids(conn, workspace_key, erased)
    return erased


async def _find_erased_ids(
    conn: Connection,
    workspace_key: int,
    thread_ids: Collection[str | None],
    artifact_ids: Collection[str],
) -> Visibility:
    """Return the `thread_ids` and `artifact_ids` that have tombstones."""
    [row] = await conn.fetch(
        """SELECT ARRAY(SELECT id FROM erased_names
                        WHERE workspace = $1 AND kind = 'thread' AND id = ANY($2)) threads,
                  ARRAY(SELECT id FROM erased_names
                        WHERE workspace = $1 AND kind = 'artifact' AND id = ANY($3)) artifacts""",
        workspace_key,
        thread_ids,
        artifact_ids,
    )
    return Visibility(threads=row["threads"], artifacts=row["artifacts"])
