"""Stores each tenant's custom inputs, and reads contexts from the stored log."""

import asyncio
from collections.abc import Iterable, Sequence

from artifactr import core
from pydantic_core import from_json

from app.base.errors import Conflict, NotFound
from app.base.identifiers import MAX_BIGINT
from app.db.pool import Connection, Row
from app.inputs.context import ArtifactSnapshot, Context, Target
from app.inputs.definitions import BUILT_IN_INPUTS, Input
from app.inputs.excerpts import THREAD_EVENT_TYPES, ArtifactRef, LogExcerpt, PartialContext
from app.log.envelopes import UNREADABLE_TYPE, parse_stored_envelope
from app.log.workspaces import Workspace
from app.service import Service

type ContextRequest = tuple[Target, int]
"""A target, and the last `seq` that its context may include."""


async def save_input(service: Service, tenant: str, custom_input: Input) -> None:
    """Validate and store a custom input, replacing any with its name.

    Raises:
        Conflict: The name is that of a built-in input.
        InvalidRequest: A field's name, CEL or description is invalid.
    """
    _reject_built_in_name(custom_input.name)
    await custom_input.validate_fields(service.cel)
    async with service.db.connection() as conn:
        await conn.execute(
            """INSERT INTO inputs (tenant, name, fields, descriptions) VALUES ($1, $2, $3, $4)
               ON CONFLICT (tenant, name) DO UPDATE SET fields = $3, descriptions = $4""",
            tenant,
            custom_input.name,
            custom_input.fields,
            custom_input.descriptions,
        )


async def get_input(conn: Connection, tenant: str, name: str) -> Input:
    """Return a built-in input or one of the tenant's custom inputs, or raise `NotFound`."""
    if name in BUILT_IN_INPUTS:
        return BUILT_IN_INPUTS[name]
    row = await conn.fetchrow(
        "SELECT name, fields, descriptions FROM inputs WHERE tenant = $1 AND name = $2",
        tenant,
        name,
    )
    if row is None:
        raise NotFound(
            f"There is no input `{name}`. The built-in ones are {', '.join(BUILT_IN_INPUTS)}; "
            f"PUT /inputs/{name} defines your own."
        )
    return Input(**row)


async def list_inputs(conn: Connection, tenant: str) -> list[Input]:
    """Return the built-in inputs and the tenant's custom inputs, in no particular order."""
    rows = await conn.fetch(
        "SELECT name, fields, descriptions FROM inputs WHERE tenant = $1", tenant
    )
    return [*BUILT_IN_INPUTS.values(), *(Input(**row) for row in rows)]


async def delete_input(conn: Connection, tenant: str, name: str) -> None:
    """Delete a custom input. Raise `NotFound` if it is unknown, or `Conflict` if it is built in."""
    _reject_built_in_name(name)
    await get_input(conn, tenant, name)
    await conn.execute("DELETE FROM inputs WHERE tenant = $1 AND name = $2", tenant, name)


async def fetch_contexts(
    conn: Connection, workspace: Workspace, requests: Sequence[ContextRequest]
) -> list[Context | None]:
    """Return the context for each of `requests`, in order, or `None` if its target is not stored.

    It takes two queries, whose cost depends on the targets' threads and not on the workspace's
    size. The indexer must have reached each request's `seq`.
    """
    if not requests:
        return []
    rows = await _fetch_excerpt_rows(conn, workspace.key, requests)
    partials = await asyncio.to_thread(_build_partial_contexts, rows, requests)
    refs = {ref for partial in partials if partial for ref in partial.artifact_refs}
    snapshots = await _fetch_snapshots(conn, workspace.key, list(refs))
    return [partial.resolve_artifacts(snapshots.get) if partial else None for partial in partials]


def _reject_built_in_name(name: str | None) -> None:
    """Raise `Conflict` if `name` is that of a built-in input, which cannot be changed."""
    if name in BUILT_IN_INPUTS:
        raise Conflict(
            f"`{name}` is built in and cannot change. Give your own input another name.",
            code="built_in",
        )


async def _fetch_excerpt_rows(
    conn: Connection, workspace_key: int, requests: Sequence[ContextRequest]
) -> list[Row]:
    """Fetch the envelopes of the targets' artifact versions, runs and threads, in order."""
    targets = [target for target, _ in requests]
    artifact_targets = [
        target for target in targets if target.kind == "artifact" and target.version <= MAX_BIGINT
    ]
    # Each lookup is lateral and fenced with OFFSET 0, so that it uses its index even when the
    # planner's statistics date from when the workspace was empty.
    return await conn.fetch(
        """WITH changes AS (
               SELECT envelope.* FROM unnest($5::text[], $6::bigint[]) AS requested (id, version),
               LATERAL (
                   SELECT seq, proposal_id FROM revisions
                   WHERE workspace = $1 AND artifact_id = requested.id
                     AND version = requested.version OFFSET 0
               ) revision, LATERAL (
                   SELECT * FROM envelopes WHERE workspace = $1 AND seq = revision.seq
                   UNION ALL
                   SELECT * FROM envelopes WHERE workspace = $1 AND ref = revision.proposal_id
                     AND type = 'proposal_created' OFFSET 0
               ) envelope
           ), runs AS (
               SELECT envelope.* FROM (
                   SELECT unnest($4::text[]) UNION SELECT run_id FROM changes
               ) AS requested (id), LATERAL (
                   SELECT * FROM envelopes WHERE workspace = $1 AND run_id = requested.id OFFSET 0
               ) envelope
               WHERE type <> 'feedback_given'
           ), threads AS (
               SELECT envelope.* FROM (
                   SELECT unnest($3::text[])
                   UNION SELECT thread_id FROM changes
                   UNION SELECT thread_id FROM runs WHERE type = 'run_started'
               ) AS requested (id), LATERAL (
                   SELECT * FROM envelopes
                   WHERE workspace = $1 AND thread_id = requested.id OFFSET 0
               ) envelope
               WHERE type = ANY($7)
           )
           SELECT DISTINCT ON (seq) seq, type, body::text
           FROM (TABLE changes UNION ALL TABLE runs UNION ALL TABLE threads) excerpt
           WHERE seq <= $2 ORDER BY seq""",
        workspace_key,
        max(max_seq for _, max_seq in requests),
        [
            target.thread_id
            for target in targets
            if target.kind == "thread" or target.kind == "message"
        ],
        [target.run_id for target in targets if target.kind == "turn" or target.kind == "message"],
        [target.artifact_id for target in artifact_targets],
        [target.version for target in artifact_targets],
        THREAD_EVENT_TYPES,
    )


def _build_partial_contexts(
    rows: Iterable[Row], requests: Sequence[ContextRequest]
) -> list[PartialContext | None]:
    """Parse the envelope `rows`, and return each request's context, or `None` if they lack it."""
    excerpt = LogExcerpt(
        parse_stored_envelope(from_json(row["body"]), UNREADABLE_TYPE)
        if row["type"] == UNREADABLE_TYPE
        else core.Envelope.model_validate_json(row["body"])
        for row in rows
    )
    return [excerpt.build_partial_context(target, max_seq) for target, max_seq in requests]


async def _fetch_snapshots(
    conn: Connection, workspace_key: int, refs: Sequence[ArtifactRef]
) -> dict[ArtifactRef, ArtifactSnapshot]:
    """Fetch the version that each of `refs` refers to, if any. Each version is read once."""
    if not refs:
        return {}
    rows = await conn.fetch(
        """SELECT requested_seqs, artifact_id AS id, kind, version, text, data, archived, actor,
                  author, proposal_id, trace_id
           FROM (
               SELECT id, latest_version, array_agg(seq) AS requested_seqs
               FROM unnest($2::text[], $3::bigint[]) AS requested (id, seq), LATERAL (
                   SELECT version AS latest_version FROM revisions
                   WHERE workspace = $1 AND artifact_id = requested.id AND seq <= requested.seq
                   ORDER BY seq DESC LIMIT 1
               ) latest GROUP BY id, latest_version
           ) resolved, LATERAL (
               SELECT * FROM revisions WHERE workspace = $1 AND artifact_id = resolved.id
                 AND version = latest_version OFFSET 0
           ) revision""",
        workspace_key,
        [ref.artifact_id for ref in refs],
        [ref.seq for ref in refs],
    )
    snapshots: dict[ArtifactRef, ArtifactSnapshot] = {}
    for row in rows:
        snapshot = ArtifactSnapshot(**row)
        snapshots |= {ArtifactRef(snapshot.id, seq): snapshot for seq in row["requested_seqs"]}
    return snapshots
