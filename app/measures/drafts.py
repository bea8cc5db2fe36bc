"""Maintains `drafts`: each text that an agent wrote, with people's edits before its next one.

For any window, the edit that counts is then the last one whose delay is within the window.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import batched
from operator import attrgetter
from typing import Any, NamedTuple

from app.db.pool import Connection, Row
from app.log.followers import LogRange
from app.measures.text_difference import MAX_TEXT_LENGTH, compute_share_changed

MICROSECOND = timedelta(microseconds=1)

_COMPARISON_BATCH_SIZE = 100
_AGENT_KINDS = ("agent", "external_agent")
_INCOMPARABLE_RENDERINGS = {"custom", "assumed"}
"""The application's rendering differs from the one that the service assumes, whatever the edit."""

type _StoredShares = dict[tuple[int, bool, int], float | None]
"""Shares changed, by the draft's `seq` and `is_final`, and the edit's version."""


class _Revision(NamedTuple):
    """One text of an artifact. A proposal that its reviewer amended gives two, with one version."""

    artifact_id: str
    artifact_kind: str | None
    version: int
    seq: int
    at: datetime
    thread_id: str | None
    rendering: str | None
    is_final: bool
    """False for the text of an amended proposal as it was proposed."""
    has_text: bool
    author: Mapping[str, Any]


@dataclass
class _Draft:
    """An agent's revision, people's edits of it, and the share that each edit had changed."""

    revision: _Revision
    edits: list[_Revision] = field(default_factory=list)
    shares: list[float | None] = field(default_factory=list)


async def refresh_drafts(conn: Connection, log_range: LogRange) -> None:
    """Recompute the drafts that the revisions in `log_range` can affect."""
    changed_rows = await _fetch_changed_versions(conn, log_range)
    if not changed_rows:
        return
    workspace_key = log_range.workspace.key
    start_times = await _fetch_start_times(conn, workspace_key, changed_rows)
    histories = await _fetch_histories(conn, log_range, start_times)
    drafts = [draft for history in histories for draft in _group_into_drafts(history)]
    stored_shares = await _delete_drafts(conn, workspace_key, start_times)
    changed_versions = {(row["artifact_id"], row["version"]) for row in changed_rows}
    await _fill_shares(conn, workspace_key, drafts, stored_shares, changed_versions)
    await _insert_drafts(conn, workspace_key, drafts)


async def record_rejected_proposals(conn: Connection, log_range: LogRange) -> None:
    """Store agents' proposals that were rejected in `log_range`, which evalr does not count."""
    await conn.execute(
        """INSERT INTO drafts (workspace, seq, at, as_proposed, state, artifact_id, artifact_kind,
                               agent, run_id, thread_id)
           SELECT $1, seq, ts, true, 'rejected', event ->> 'artifact_id',
                  coalesce(
                      (SELECT kind FROM revisions
                       WHERE workspace = $1 AND artifact_id = event ->> 'artifact_id' LIMIT 1),
                      (SELECT body -> 'event' -> 'change' ->> 'kind' FROM envelopes
                       WHERE workspace = $1 AND ref = resolutions.ref
                         AND type = 'proposal_created' LIMIT 1)),
                  coalesce(event -> 'proposed_by' ->> 'name',
                           event -> 'proposed_by' ->> 'client_id'),
                  event -> 'proposed_by' ->> 'run_id', thread_id
           FROM (SELECT *, body -> 'event' AS event FROM envelopes
                 WHERE workspace = $1 AND seq > $2 AND seq <= $3 AND type = 'proposal_resolved'
                 OFFSET 0) resolutions
           WHERE event ->> 'decision' = 'reject'
             AND event -> 'proposed_by' ->> 'kind' IN ('agent', 'external_agent')""",
        *log_range.bounds,
    )


async def _fetch_changed_versions(conn: Connection, log_range: LogRange) -> list[Row]:
    """Return the versions that were written, or whose proposal was resolved, in `log_range`."""
    return await conn.fetch(
        """SELECT DISTINCT artifact_id, version, at
           FROM (SELECT seq, body -> 'event' ->> 'artifact_id' AS id FROM envelopes
                 WHERE workspace = $1 AND seq > $2 AND seq <= $3
                   AND type IN ('artifact_created', 'artifact_changed', 'proposal_resolved')
                 OFFSET 0) events,
           LATERAL (SELECT * FROM revisions
                    WHERE workspace = $1 AND artifact_id = events.id AND seq <= events.seq
                    ORDER BY seq DESC LIMIT 1) revision""",
        *log_range.bounds,
    )


async def _fetch_start_times(
    conn: Connection, workspace_key: int, changed_rows: Iterable[Row]
) -> dict[str, datetime]:
    """Return, by artifact, the time of its last draft before its earliest changed version.

    Drafts before that time cannot change.
    """
    earliest_times: dict[str, datetime] = {}
    for row in changed_rows:
        artifact_id, at = row["artifact_id"], row["at"]
        earliest_times[artifact_id] = min(at, earliest_times.get(artifact_id, at))
    rows = await conn.fetch(
        """SELECT id, coalesce((
                  SELECT at FROM drafts
                  WHERE workspace = $1 AND artifact_id = changed.id AND at < changed.at
                    AND state <> 'rejected' ORDER BY at DESC LIMIT 1), changed.at) AS start_time
           FROM unnest($2::text[], $3::timestamptz[]) AS changed (id, at)""",
        workspace_key,
        list(earliest_times),
        list(earliest_times.values()),
    )
    return {row["id"]: row["start_time"] for row in rows}


async def _fetch_histories(
    conn: Connection, log_range: LogRange, start_times: Mapping[str, datetime]
) -> Iterable[list[_Revision]]:
    """Return each artifact's revisions, from its start time to the end of `log_range`."""
    rows = await conn.fetch(
        """SELECT history.* FROM unnest($3::text[], $4::timestamptz[]) AS start (id, at), LATERAL (
               SELECT artifact_id, version, seq, at, kind, thread_id, actor, author, amended,
                      rendering, text IS NOT NULL AS has_text,
                      proposed_text IS NOT NULL AS has_proposed_text
               FROM revisions
               WHERE workspace = $1 AND artifact_id = start.id AND at >= start.at
                 AND NOT archived OFFSET 0
           ) history WHERE seq <= $2""",
        log_range.workspace.key,
        log_range.last_seq,
        list(start_times),
        list(start_times.values()),
    )
    histories: dict[str, list[_Revision]] = defaultdict(list)
    for row in rows:
        revision = _Revision(
            artifact_id=row["artifact_id"],
            artifact_kind=row["kind"],
            version=row["version"],
            seq=row["seq"],
            at=row["at"],
            thread_id=row["thread_id"],
            rendering=row["rendering"],
            is_final=not row["amended"],
            has_text=row["has_proposed_text" if row["amended"] else "has_text"],
            author=row["author"],
        )
        history = histories[revision.artifact_id]
        history.append(revision)
        if row["amended"]:
            history.append(
                revision._replace(is_final=True, has_text=row["has_text"], author=row["actor"])
            )
    return histories.values()


def _group_into_drafts(history: Iterable[_Revision]) -> list[_Draft]:
    """Order one artifact's revisions by time, and assign each edit to the draft before it."""
    drafts: list[_Draft] = []
    for revision in sorted(history, key=attrgetter("at", "version", "is_final")):
        if revision.author["kind"] in _AGENT_KINDS:
            drafts.append(_Draft(revision))
        elif revision.author["kind"] == "user" and drafts:
            edits = drafts[-1].edits
            if edits and edits[-1].at == revision.at:
                edits.pop()  # No window can end between two edits with the same timestamp.
            edits.append(revision)
    return drafts


async def _delete_drafts(
    conn: Connection, workspace_key: int, start_times: Mapping[str, datetime]
) -> _StoredShares:
    """Delete each artifact's drafts from its start time on, and return their `shares` for reuse.

    A share is the fraction of a draft's text that an edit changed. Rejected proposals are kept.
    """
    rows = await conn.fetch(
        """DELETE FROM drafts WHERE ctid = ANY(ARRAY(
               SELECT stale.ctid FROM unnest($2::text[], $3::timestamptz[]) AS start (id, at),
               LATERAL (SELECT ctid FROM drafts
                        WHERE workspace = $1 AND artifact_id = start.id AND at >= start.at
                          AND state <> 'rejected' OFFSET 0) stale))
           RETURNING seq, as_proposed, edits, shares""",
        workspace_key,
        list(start_times),
        list(start_times.values()),
    )
    return {
        (row["seq"], not row["as_proposed"], version): share
        for row in rows
        for version, share in zip(row["edits"] or (), row["shares"] or (), strict=True)
    }


async def _fill_shares(
    conn: Connection,
    workspace_key: int,
    drafts: Iterable[_Draft],
    stored_shares: _StoredShares,
    changed_versions: set[tuple[str, int]],
) -> None:
    """Set each draft's `shares`: the fraction of its text that each of its edits changed.

    A value in `stored_shares` is reused, unless the edit is in `changed_versions`.
    """
    pending: list[tuple[_Draft, int]] = []
    for draft in drafts:
        original = draft.revision
        for index, edit in enumerate(draft.edits):
            share_key = (original.seq, original.is_final, edit.version)
            draft.shares.append(stored_shares.get(share_key))
            is_changed = (edit.artifact_id, edit.version) in changed_versions
            is_comparable = {original.rendering, edit.rendering} != _INCOMPARABLE_RENDERINGS
            if is_comparable and (is_changed or share_key not in stored_shares):
                pending.append((draft, index))
    for batch in batched(pending, _COMPARISON_BATCH_SIZE):
        revisions = [
            revision for draft, index in batch for revision in (draft.revision, draft.edits[index])
        ]
        texts = await _fetch_texts(conn, workspace_key, revisions)
        shares = await asyncio.to_thread(_compare_text_pairs, texts)
        for (draft, index), share in zip(batch, shares, strict=True):
            draft.shares[index] = share


async def _fetch_texts(
    conn: Connection, workspace_key: int, revisions: Sequence[_Revision]
) -> list[str | None]:
    """Return each revision's text, truncated just beyond `MAX_TEXT_LENGTH`."""
    rows = await conn.fetch(
        """SELECT (SELECT left(CASE WHEN is_final THEN text ELSE proposed_text END, $5)
                   FROM revisions
                   WHERE workspace = $1 AND artifact_id = requested.artifact_id
                     AND version = requested.version) AS text
           FROM unnest($2::text[], $3::bigint[], $4::boolean[])
                AS requested (artifact_id, version, is_final)""",
        workspace_key,
        [revision.artifact_id for revision in revisions],
        [revision.version for revision in revisions],
        [revision.is_final for revision in revisions],
        MAX_TEXT_LENGTH + 1,
    )
    return [row["text"] for row in rows]


def _compare_text_pairs(texts: Iterable[str | None]) -> list[float | None]:
    """Return the fraction changed, or `None`, for each pair in `[before, after, before, ...]`."""
    return [
        None if before is None or after is None else compute_share_changed(before, after)
        for before, after in batched(texts, 2)
    ]


async def _insert_drafts(conn: Connection, workspace_key: int, drafts: Iterable[_Draft]) -> None:
    """Insert a row of `drafts` for each draft, with its edits' delays, shares and versions."""

    def build_row(draft: _Draft) -> tuple[object, ...]:
        revision = draft.revision
        return (
            workspace_key,
            revision.seq,
            revision.at,
            not revision.is_final,
            "written" if revision.has_text else "unmeasured",
            [(edit.at - revision.at) // MICROSECOND for edit in draft.edits] or None,
            draft.shares or None,
            [edit.version for edit in draft.edits] or None,
            revision.version,
            revision.artifact_id,
            revision.artifact_kind,
            revision.author["name"] or revision.author.get("client_id"),
            revision.author.get("run_id"),
            revision.thread_id,
        )

    await conn.executemany(
        """INSERT INTO drafts (workspace, seq, at, as_proposed, state, delays, shares, edits,
                               version, artifact_id, artifact_kind, agent, run_id, thread_id)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14)""",
        map(build_row, drafts),
    )
