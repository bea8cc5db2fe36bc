"""The first follower. It derives `turns`, `revisions` and `mentions`, which the others read."""

from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter

from artifactr import core

from app.db.pool import Connection
from app.log.envelopes import SentEnvelope, parse_stored_envelope
from app.log.followers import Follower, LogRange
from app.log.mentions import index_mentions
from app.log.revisions import Revision, build_revision

MAX_BUFFERED_TEXT_LENGTH = 8 * 1024 * 1024
"""Revisions are written once they hold this much text: each edit copies the whole document."""

_REVISION_EVENT_TYPES = (
    "artifact_created",
    "artifact_changed",
    "artifact_archived",
    "proposal_resolved",
)
_REVISION_FIELDS = [field.name for field in fields(Revision)]
_REVISION_COLUMNS = ", ".join(_REVISION_FIELDS)
_INSERT_REVISION = f"""
    INSERT INTO revisions (workspace, {_REVISION_COLUMNS})
    VALUES ($1, {", ".join(f"${index + 2}" for index in range(len(_REVISION_FIELDS)))})
    ON CONFLICT DO NOTHING"""
_get_revision_values = attrgetter(*_REVISION_FIELDS)


async def _index_range(conn: Connection, log_range: LogRange) -> None:
    """Store the turns, mentions and revisions that the envelopes in `log_range` describe."""
    await _index_turns(conn, log_range)
    await index_mentions(conn, *log_range.bounds)
    envelopes = await log_range.fetch_envelopes(conn, *_REVISION_EVENT_TYPES)
    await _index_revisions(conn, log_range.workspace.key, envelopes)
    await _mark_amended_revisions(conn, log_range.workspace.key, envelopes)


INDEXER = Follower("index", _index_range, upstream=None, cooldown_seconds=0.025)


async def _index_turns(conn: Connection, log_range: LogRange) -> None:
    """Insert or update the turn of each run that starts, pauses or ends in `log_range`."""
    await conn.execute(
        """INSERT INTO turns AS old (workspace, run_id, thread_id, agent, start_seq, started_at,
                                     status, end_seq, ended_at, trace_id)
           SELECT $1, run_id, min(thread_id),
                  (array_agg(body -> 'actor' ->> 'name' ORDER BY seq)
                   FILTER (WHERE role = 'agent'))[1],
                  min(seq), (array_agg(ts ORDER BY seq))[1],
                  (array_agg(CASE type WHEN 'run_started' THEN 'running'
                                       WHEN 'run_paused' THEN 'paused'
                                       ELSE event ->> 'status' END ORDER BY seq DESC))[1],
                  max(seq) FILTER (WHERE type <> 'run_started'),
                  (array_agg(ts ORDER BY seq DESC) FILTER (WHERE type <> 'run_started'))[1],
                  (array_agg(event ->> 'trace_id' ORDER BY seq DESC) FILTER (
                      WHERE type = 'run_started' AND event ->> 'trace_id' IS NOT NULL))[1]
           FROM (SELECT *, body -> 'event' AS event FROM envelopes
                 WHERE workspace = $1 AND seq > $2 AND seq <= $3
                   AND type IN ('run_started', 'run_paused', 'run_ended') OFFSET 0) run_events
           WHERE run_id IS NOT NULL AND thread_id IS NOT NULL
           GROUP BY run_id
           ON CONFLICT (workspace, run_id) DO UPDATE
           SET status = excluded.status, agent = coalesce(old.agent, excluded.agent),
               end_seq = coalesce(excluded.end_seq, old.end_seq),
               ended_at = coalesce(excluded.ended_at, old.ended_at),
               trace_id = coalesce(excluded.trace_id, old.trace_id)""",
        *log_range.bounds,
    )


async def _index_revisions(
    conn: Connection, workspace_key: int, envelopes: Sequence[SentEnvelope]
) -> None:
    """Store a revision for each of `envelopes` that creates, changes or archives an artifact."""
    changes = [
        (envelope, envelope.event)
        for envelope in envelopes
        if isinstance(
            envelope.event, core.ArtifactCreated | core.ArtifactChanged | core.ArtifactArchived
        )
    ]
    artifact_ids = {event.artifact_id for _, event in changes if event.version > 1}
    proposal_ids = {event.proposal_id for _, event in changes if event.proposal_id}
    latest_revisions = await _fetch_latest_revisions(conn, workspace_key, artifact_ids)
    proposals = await _fetch_proposals(conn, workspace_key, proposal_ids)
    buffer: list[Revision] = []
    buffered_text_length = 0
    for envelope, event in changes:
        previous = latest_revisions.get(event.artifact_id)
        revision = build_revision(envelope, event, previous, proposals.get(event.proposal_id or ""))
        latest_revisions[event.artifact_id] = revision
        buffer.append(revision)
        buffered_text_length += len(revision.text or "")
        if buffered_text_length > MAX_BUFFERED_TEXT_LENGTH:
            await _insert_revisions(conn, workspace_key, buffer)
            buffer, buffered_text_length = [], 0
    if buffer:
        await _insert_revisions(conn, workspace_key, buffer)


async def _insert_revisions(
    conn: Connection, workspace_key: int, revisions: Sequence[Revision]
) -> None:
    rows = [(workspace_key, *_get_revision_values(revision)) for revision in revisions]
    await conn.executemany(_INSERT_REVISION, rows)


async def _fetch_latest_revisions(
    conn: Connection, workspace_key: int, artifact_ids: set[str]
) -> dict[str, Revision]:
    """Return each artifact's latest stored revision, by artifact id."""
    if not artifact_ids:
        return {}
    rows = await conn.fetch(
        f"""SELECT {_REVISION_COLUMNS} FROM unnest($2::text[]) AS requested (id), LATERAL (
                SELECT * FROM revisions WHERE workspace = $1 AND artifact_id = requested.id
                ORDER BY version DESC LIMIT 1
            ) latest""",
        workspace_key,
        artifact_ids,
    )
    return {row["artifact_id"]: Revision(**row) for row in rows}


async def _fetch_proposals(
    conn: Connection, workspace_key: int, proposal_ids: set[str]
) -> dict[str, SentEnvelope]:
    """Return each proposal's `proposal_created` envelope, by proposal id."""
    if not proposal_ids:
        return {}
    rows = await conn.fetch(
        """SELECT ref, body, type FROM unnest($2::text[]) AS requested (id), LATERAL (
               SELECT * FROM envelopes
               WHERE workspace = $1 AND ref = requested.id AND type = 'proposal_created' LIMIT 1
           ) proposal""",
        workspace_key,
        proposal_ids,
    )
    return {row["ref"]: parse_stored_envelope(row["body"], row["type"]) for row in rows}


async def _mark_amended_revisions(
    conn: Connection, workspace_key: int, envelopes: Sequence[SentEnvelope]
) -> None:
    """Set `amended` on the revision of each proposal that its reviewer accepted with changes."""
    events = (envelope.event for envelope in envelopes)
    amendments = [
        (workspace_key, event.artifact_id, event.version, event.proposal_id)
        for event in events
        if isinstance(event, core.ProposalResolved) and event.changes is not None
    ]
    if amendments:
        await conn.executemany(
            """UPDATE revisions SET amended = true
               WHERE workspace = $1 AND artifact_id = $2 AND version = $3 AND proposal_id = $4""",
            amendments,
        )
