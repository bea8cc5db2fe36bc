"""Erases a thread or a whole workspace from the log, and leaves tombstones that keep it out.

An artifact that no other thread wrote or followed is erased with its thread. A shared artifact
keeps its history, without the erased thread's id, runs and traces.
"""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import batched
from string.templatelib import Template
from typing import Any, NamedTuple

import sqlalchemy as sa
from artifactr.core import Visibility

from app.db.lifecycles import Condition, Lifecycle, TablePolicy, build_batch_delete
from app.db.notifications import send_notification
from app.db.pool import Connection, Row
from app.db.statements import execute_statement, fetch_rows, fetch_value
from app.log.envelopes import EnvelopeRow, SentEnvelope, parse_stored_envelope
from app.log.mentions import build_mentions_query
from app.log.tables import (
    cursors,
    envelopes,
    erased_envelopes,
    erased_names,
    mentions,
    revisions,
    turns,
    webhooks,
    workspaces,
)
from app.log.tombstones import find_unshared_artifacts, record_erased_ids, redact_envelope
from app.log.workspaces import WORKSPACE_CLEARED_TOPIC, Workspace

TABLE_POLICIES = [
    TablePolicy(turns, Lifecycle.DERIVED),
    TablePolicy(revisions, Lifecycle.DERIVED, is_deleted_by_thread=False),
    TablePolicy(
        mentions, Lifecycle.DERIVED, is_deleted_by_thread=False, rebuilt_rows=mentions.c.seq > 0
    ),
    TablePolicy(cursors, Lifecycle.DERIVED, is_deleted_by_thread=False),
    TablePolicy(webhooks, Lifecycle.RECORDED),
    TablePolicy(envelopes, Lifecycle.RECORDED, is_deleted_by_thread=False),
    TablePolicy(erased_envelopes, Lifecycle.TOMBSTONE),
    TablePolicy(erased_names, Lifecycle.TOMBSTONE),
    TablePolicy(workspaces, Lifecycle.TENANT),
]

STRIP_BATCH_SIZE = 100


@dataclass(frozen=True)
class ErasureScope:
    """One thread of a workspace or, if `thread_id` is `None`, the whole workspace."""

    workspace: Workspace
    thread_id: str | None

    def build_condition(self, table: sa.Table) -> Condition:
        """Build the condition that a row of `table` is in this scope."""
        in_workspace = table.c.workspace == self.workspace.key
        if self.thread_id is None:
            return in_workspace
        return in_workspace & (table.c.thread_id == self.thread_id)


@dataclass(frozen=True)
class ErasedThread:
    """A thread that is being erased, with the artifacts that it wrote or followed."""

    workspace: Workspace
    id: str
    own_artifact_ids: frozenset[str]
    shared_artifact_ids: frozenset[str]

    @property
    def visibility(self) -> Visibility:
        """What the erasure hides, as artifactr describes it."""
        return Visibility(threads=frozenset([self.id]), artifacts=self.own_artifact_ids)


class ArtifactVersionId(NamedTuple):
    """Identifies one version of an artifact."""

    artifact_id: str
    version: int


class TombstoneCounts(NamedTuple):
    """The result of `replace_mentions_with_tombstones`."""

    deleted_mentions: int
    erased_artifacts: int


async def has_thread(conn: Connection, workspace: Workspace, thread_id: str) -> bool:
    """Return whether the log names a thread, or did before a reset or an erasure."""
    return await conn.fetchval(
        """SELECT EXISTS (SELECT FROM envelopes WHERE workspace = $1 AND thread_id = $2)
               OR EXISTS (SELECT FROM webhooks WHERE workspace = $1 AND thread_id = $2)
               OR EXISTS (SELECT FROM mentions WHERE workspace = $1 AND thread_id = $2)
               OR EXISTS (SELECT FROM erased_names
                          WHERE workspace = $1 AND kind = 'thread' AND id = $2)""",
        workspace.key,
        thread_id,
    )


async def begin_thread_erasure(
    conn: Connection, workspace: Workspace, thread_id: str
) -> ErasedThread:
    """Find a thread's artifacts, and write the tombstones of the thread and of its own artifacts.

    The indexer must have reached `head_seq`.
    """
    await conn.execute("UPDATE workspaces SET has_erasures = true WHERE key = $1", workspace.key)
    artifact_ids = await conn.fetchval(
        """SELECT ARRAY(SELECT DISTINCT artifact_id FROM mentions
                        WHERE workspace = $1 AND thread_id = $2 AND artifact_id <> '')""",
        workspace.key,
        thread_id,
    )
    own_ids = await find_unshared_artifacts(conn, workspace.key, artifact_ids, thread_id)
    thread = ErasedThread(workspace, thread_id, own_ids, frozenset(artifact_ids) - own_ids)
    await record_erased_ids(conn, workspace.key, thread.visibility)
    return thread


async def write_thread_tombstones(
    conn: Connection, workspace: Workspace, thread_ids: Collection[str]
) -> None:
    """Record threads as erased, so that their envelopes and examples are dropped on arrival."""
    await record_erased_ids(conn, workspace.key, Visibility(threads=frozenset(thread_ids)))


async def list_artifact_feedback(
    conn: Connection, workspace: Workspace, artifact_ids: Collection[str]
) -> list[SentEnvelope]:
    """Return the `feedback_given` envelopes that mention any of `artifact_ids`."""
    rows = await conn.fetch(
        """SELECT body, type FROM mentions, LATERAL (
               SELECT * FROM envelopes WHERE workspace = $1 AND seq = mentions.seq OFFSET 0
           ) envelope
           WHERE mentions.workspace = $1 AND artifact_id = ANY($2) AND type = 'feedback_given'""",
        workspace.key,
        artifact_ids,
    )
    return [parse_stored_envelope(row["body"], row["type"]) for row in rows]


async def detach_shared_revisions(conn: Connection, thread: ErasedThread) -> set[ArtifactVersionId]:
    """Remove a thread's id, runs and traces from shared artifacts' revisions, and return those."""

    def build_detached_actor(actor: sa.Column[Any]) -> Template:
        """Build the SQL equivalent of artifactr's `seen_actor`."""
        return t"""CASE WHEN {actor} ->> 'thread_id' = {thread.id}
                   THEN ({actor}::jsonb || '{{"thread_id": "", "run_id": null}}')::json
                   ELSE {actor} END"""

    rows = await fetch_rows(
        conn,
        t"""UPDATE {revisions}
            SET thread_id = nullif(thread_id, {thread.id}),
                run_id = CASE WHEN thread_id IS DISTINCT FROM {thread.id} THEN run_id END,
                trace_id = CASE WHEN thread_id IS DISTINCT FROM {thread.id} THEN trace_id END,
                actor = {build_detached_actor(revisions.c.actor)},
                author = {build_detached_actor(revisions.c.author)}
            WHERE workspace = {thread.workspace.key}
              AND artifact_id = ANY({list(thread.shared_artifact_ids)})
              AND {thread.id} IN (thread_id, actor ->> 'thread_id', author ->> 'thread_id')
            RETURNING artifact_id, version""",
    )
    return {ArtifactVersionId(**row) for row in rows}


async def strip_shared_envelopes(conn: Connection, thread: ErasedThread) -> None:
    """Remove a thread's id and runs from its envelopes about shared artifacts, which remain."""
    key = thread.workspace.key

    def strip_rows(rows: Sequence[Row]) -> list[EnvelopeRow]:
        stripped = (redact_envelope(row["body"], row["type"], thread.visibility) for row in rows)
        return [envelope for envelope in stripped if envelope]

    seqs = await conn.fetchval(
        """SELECT ARRAY(SELECT DISTINCT seq FROM mentions
                        WHERE workspace = $1 AND thread_id = $2 AND artifact_id = ANY($3))""",
        key,
        thread.id,
        thread.shared_artifact_ids,
    )
    for batch in batched(seqs, STRIP_BATCH_SIZE):
        rows = await conn.fetch(
            "SELECT body, type FROM envelopes WHERE workspace = $1 AND seq = ANY($2)", key, batch
        )
        await conn.executemany(
            """WITH stripped AS (
                   UPDATE envelopes SET thread_id = $4, run_id = $5, body = $6
                   WHERE workspace = $1 AND seq = $3
               )
               UPDATE mentions SET thread_id = ''
               WHERE workspace = $1 AND thread_id = $2 AND seq = $3""",
            [
                (key, thread.id, envelope.seq, envelope.thread_id, envelope.run_id, envelope.body)
                for envelope in await asyncio.to_thread(strip_rows, rows)
            ],
        )


async def delete_thread_envelopes(conn: Connection, thread: ErasedThread) -> list[int]:
    """Replace the envelopes of a thread and of its own artifacts with tombstones.

    Also deletes those artifacts' revisions. Returns each deleted envelope's `seq`.
    """
    key = thread.workspace.key
    [deleted] = await conn.fetch(
        """WITH by_thread AS (
               DELETE FROM mentions WHERE workspace = $1 AND thread_id = $2 RETURNING seq
           ), by_artifact AS (
               DELETE FROM mentions
               WHERE workspace = $1 AND artifact_id = ANY($3) AND thread_id = '' RETURNING seq
           ), deleted_revisions AS (
               DELETE FROM revisions WHERE workspace = $1 AND artifact_id = ANY($3)
           ), deleted AS (
               DELETE FROM envelopes WHERE workspace = $1 AND seq = ANY(ARRAY(
                   SELECT seq FROM envelopes WHERE workspace = $1 AND thread_id = $2
                   UNION TABLE by_thread UNION TABLE by_artifact))
               RETURNING seq, id, ts
           ), tombstones AS (
               INSERT INTO erased_envelopes (workspace, seq, id) SELECT $1, seq, id FROM deleted
               ON CONFLICT DO NOTHING
           )
           SELECT coalesce(array_agg(seq), '{}') AS seqs, max(ts) AS newest_at FROM deleted""",
        key,
        thread.id,
        thread.own_artifact_ids,
    )
    # `ts` has no index, and clock skew reorders far fewer than 1,000 envelopes.
    await conn.execute(
        """UPDATE workspaces SET newest_at = (
               SELECT max(ts) FROM (
                   SELECT ts FROM envelopes WHERE workspace = $1 ORDER BY seq DESC LIMIT 1000
               ) latest)
           WHERE key = $1 AND newest_at <= $2""",
        key,
        deleted["newest_at"],
    )
    return deleted["seqs"]


async def begin_clearing(conn: Connection, workspace: Workspace, *, is_erasure: bool) -> None:
    """Mark a workspace as being reset or erased, which pauses its deliveries and followers.

    The mark lasts until `end_clearing`. A reset sets `head_seq` to 0. An erasure keeps it, so that
    the connector resends nothing.
    """
    changes = {"hidden": True, "has_erasures": True} if is_erasure else {"head_seq": 0}
    await execute_statement(
        conn,
        sa.update(workspaces)
        .where(workspaces.c.key == workspace.key)
        .values(clearings=workspaces.c.clearings + 1, newest_at=None, complete_at=None, **changes),
    )


async def end_clearing(conn: Connection, workspace: Workspace) -> None:
    """Remove one mark of `begin_clearing`. Deliveries and followers resume once none is left."""
    await conn.execute(
        "UPDATE workspaces SET clearings = clearings - 1 WHERE key = $1", workspace.key
    )
    await send_notification(conn, WORKSPACE_CLEARED_TOPIC, workspace.tenant)


async def delete_envelope_batch(
    conn: Connection, workspace: Workspace, limit: int, *, is_erasure: bool
) -> int:
    """Delete up to `limit` of a workspace's envelopes, and return how many there were.

    The ids of their threads and artifacts stay in `mentions`, with `seq` 0, so that a later erasure
    still finds them. With `is_erasure`, each envelope also gets a tombstone.
    """
    key = workspace.key
    deletion = build_batch_delete(envelopes, envelopes.c.workspace == key, limit)
    deleted_mentions = sa.text(build_mentions_query("deleted"))
    return await fetch_value(
        conn,
        t"""WITH deleted AS ({deletion} RETURNING *), retained_ids AS (
                INSERT INTO {mentions} (workspace, artifact_id, thread_id, seq)
                SELECT {key}, artifact_id, thread_id, 0 FROM ({deleted_mentions}) mention
                UNION SELECT {key}, '', thread_id, 0 FROM deleted WHERE thread_id IS NOT NULL
                ON CONFLICT DO NOTHING
            ), tombstones AS (
                INSERT INTO {erased_envelopes} (workspace, seq, id)
                SELECT {key}, seq, id FROM deleted WHERE {is_erasure} ON CONFLICT DO NOTHING
            )
            SELECT count(*) FROM deleted""",
    )


async def replace_mentions_with_tombstones(
    conn: Connection, workspace: Workspace
) -> TombstoneCounts:
    """Delete a batch of a workspace's mentions, and write a tombstone for each id in them."""
    key = workspace.key
    deletion = build_batch_delete(mentions, mentions.c.workspace == key)
    [row] = await fetch_rows(
        conn,
        t"""WITH deleted AS ({deletion} RETURNING *), tombstones AS (
                INSERT INTO {erased_names} (workspace, kind, id)
                SELECT {key}, 'thread', thread_id FROM deleted WHERE thread_id <> ''
                UNION SELECT {key}, 'artifact', artifact_id FROM deleted WHERE artifact_id <> ''
                ON CONFLICT DO NOTHING RETURNING kind
            )
            SELECT (SELECT count(*) FROM deleted) AS deleted_mentions, count(*) AS erased_artifacts
            FROM tombstones WHERE kind = 'artifact'""",
    )
    return TombstoneCounts(**row)


async def delete_workspace(conn: Connection, workspace: Workspace) -> None:
    """Delete a workspace's own row. Its other rows must have been deleted."""
    await conn.execute("DELETE FROM workspaces WHERE key = $1", workspace.key)
