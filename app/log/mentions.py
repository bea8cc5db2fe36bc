"""Mentions: the artifacts that each envelope refers to, and the thread on whose behalf it does.

They are extracted from the JSON in SQL, so that events that fail validation are covered too.
"""

from collections.abc import Sequence
from typing import LiteralString, NamedTuple

from app.base.identifiers import MAX_ID_BYTES
from app.db.pool import Connection
from app.log.envelopes import EnvelopeRow

_TYPES_WITHOUT_MENTIONS = (
    "thread_created",
    "thread_mode_changed",
    "message_posted",
    "run_started",
    "run_paused",
    "run_ended",
    "tool_called",
    "tool_returned",
    "deferred_answered",
)


class Mention(NamedTuple):
    """An envelope's reference to an artifact. `thread_id` is empty outside any thread."""

    seq: int
    artifact_id: str
    thread_id: str
    is_creation: bool
    """Whether the envelope creates the artifact, or proposes to."""


def build_mentions_query(relation: LiteralString) -> str:
    """Return the SQL that selects the fields of `Mention` from the envelopes in `relation`.

    `relation` is a `FROM` item with the columns `seq`, `type`, `thread_id` and `body`. The result
    is plain text, for fixed statements on hot paths.
    """
    excluded_types = ", ".join(f"'{event_type}'" for event_type in _TYPES_WITHOUT_MENTIONS)
    return f"""
        SELECT DISTINCT seq, artifact_id, thread_id, is_creation FROM (
            SELECT seq, event, coalesce(thread_id, nullif(body -> 'actor' ->> 'thread_id', ''),
                                        event -> 'proposed_by' ->> 'thread_id', '') AS thread_id,
                   type = 'artifact_created'
                   OR event -> 'change' ->> 'kind' IS NOT NULL AS is_creation
            FROM (SELECT *, body -> 'event' AS event FROM {relation}
                  WHERE type NOT IN ({excluded_types}) OFFSET 0) events OFFSET 0
        ) events, LATERAL (
            SELECT coalesce(event ->> 'artifact_id', event -> 'change' ->> 'artifact_id',
                            event -> 'target' ->> 'artifact_id')
            UNION ALL
            SELECT json_array_elements_text(event -> 'artifact_ids')
            WHERE json_typeof(event -> 'artifact_ids') = 'array'
        ) artifacts (artifact_id)
        WHERE octet_length(artifact_id) BETWEEN 1 AND {MAX_ID_BYTES}
          AND octet_length(thread_id) <= {MAX_ID_BYTES}"""


_EXTRACT_MENTIONS = build_mentions_query(
    "unnest($1::bigint[], $2::text[], $3::text[], $4::json[]) batch (seq, type, thread_id, body)"
)
_SELECT_RANGE_MENTIONS = build_mentions_query(
    "(SELECT * FROM envelopes WHERE workspace = $1 AND seq > $2 AND seq <= $3) log_range"
)
_INDEX_MENTIONS = f"""
    INSERT INTO mentions (workspace, artifact_id, thread_id, seq)
    SELECT $1, artifact_id, thread_id, seq FROM ({_SELECT_RANGE_MENTIONS}) range_mentions
    ON CONFLICT DO NOTHING"""


async def extract_mentions(conn: Connection, rows: Sequence[EnvelopeRow]) -> list[Mention]:
    """Return the mentions in envelopes that are not stored yet."""
    candidates = [row for row in rows if row.type not in _TYPES_WITHOUT_MENTIONS]
    if not candidates:
        return []
    mention_rows = await conn.fetch(
        _EXTRACT_MENTIONS,
        [row.seq for row in candidates],
        [row.type for row in candidates],
        [row.thread_id for row in candidates],
        [row.body for row in candidates],
    )
    return [Mention(**row) for row in mention_rows]


async def index_mentions(
    conn: Connection, workspace_key: int, after_seq: int, last_seq: int
) -> None:
    """Store the mentions of the envelopes with `after_seq < seq <= last_seq`."""
    await conn.execute(_INDEX_MENTIONS, workspace_key, after_seq, last_seq)
