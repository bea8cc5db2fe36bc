"""Selects what a build makes examples from: feedback and review labels, or else ended turns."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from string.templatelib import Template
from typing import Any

from artifactr import core
from pydantic import TypeAdapter

from app.datasets.schemas import DatasetRequest
from app.db.pool import Connection, Row
from app.db.statements import fetch_rows, fetch_value
from app.inputs.context import Target
from app.labels.queries import build_labels_query, build_turn_has_label_condition
from app.log.workspaces import Workspace
from app.service import Service

SOURCE_PAGE_SIZE = 250

_TARGET_ADAPTER = TypeAdapter[Target](core.FeedbackTarget)


@dataclass(frozen=True)
class ExampleSource:
    """The feedback, review label or turn from which one example is built."""

    id: str
    target: Target
    seq: int
    max_context_seq: int
    """The last `seq` of the log that the example's context may include."""
    feedback: dict[str, Any] | None = None
    given_by: core.Actor | None = None
    is_superseded: bool = False


async def count_sources(conn: Connection, workspace: Workspace, recipe: DatasetRequest) -> int:
    """Return how many sources `iterate_source_pages` would yield."""
    queries = [_select_log_sources(workspace, recipe)]
    if recipe.feedback_type:
        queries.append(_select_review_sources(workspace, recipe, recipe.feedback_type))
    return sum(
        [await fetch_value(conn, t"SELECT count(*) FROM ({query}) sources") for query in queries]
    )


async def iterate_source_pages(
    service: Service, workspace: Workspace, recipe: DatasetRequest
) -> AsyncIterator[list[ExampleSource]]:
    """Yield in pages the sources that match `recipe`, up to the workspace's `head_seq`.

    Those of the log come first, in order of `seq`, and then the review labels.
    """
    async for page in _iterate_log_pages(service, workspace, recipe):
        yield page
    if recipe.feedback_type:
        query = _select_review_sources(workspace, recipe, recipe.feedback_type)
        async for page in _iterate_review_pages(service, query):
            yield page


async def describe_logged_feedback(conn: Connection, workspaces: Iterable[Workspace]) -> list[str]:
    """Return a phrase for each of the commonest kinds of feedback, with its count and dates."""
    rows = await conn.fetch(
        """SELECT ref AS feedback_type, body -> 'event' -> 'target' ->> 'kind' AS target_kind,
                  body -> 'actor' ->> 'kind' = 'evaluator' AS is_by_evaluator,
                  count(*), min(ts) AS first_at, max(ts) AS last_at
           FROM envelopes WHERE workspace = ANY($1) AND ref IS NOT NULL AND type = 'feedback_given'
           GROUP BY feedback_type, target_kind, is_by_evaluator
           ORDER BY count DESC, feedback_type, target_kind, is_by_evaluator LIMIT 30""",
        [workspace.key for workspace in workspaces],
    )
    return [
        f"{row['count']} `{row['feedback_type']}` on {row['target_kind']}s"
        f"{' by evaluators' if row['is_by_evaluator'] else ''} "
        f"({row['first_at']:%Y-%m-%d} to {row['last_at']:%Y-%m-%d})"
        for row in rows
    ]


async def _iterate_log_pages(
    service: Service, workspace: Workspace, recipe: DatasetRequest
) -> AsyncIterator[list[ExampleSource]]:
    """Yield in pages, by `seq`, the log's feedback or ended turns that match `recipe`."""
    superseded_seqs: set[int] = set()
    if recipe.feedback_type and not recipe.keep_superseded:
        async with service.db.connection() as conn:
            superseded_seqs = await _fetch_superseded_seqs(conn, workspace, recipe.feedback_type)
    query = _select_log_sources(workspace, recipe)
    after_seq = 0
    while True:
        async with service.db.connection() as conn:
            rows = await fetch_rows(
                conn,
                t"""SELECT * FROM ({query}) sources WHERE seq > {after_seq}
                    ORDER BY seq LIMIT {SOURCE_PAGE_SIZE}""",
            )
        if not rows:
            return
        if recipe.feedback_type:
            yield [_parse_feedback_row(row, superseded_seqs) for row in rows]
        else:
            yield [_parse_turn_row(row) for row in rows]
        after_seq = rows[-1]["seq"]


async def _iterate_review_pages(
    service: Service, query: Template
) -> AsyncIterator[list[ExampleSource]]:
    """Yield in pages the review labels that `query` selects, as example sources."""
    after_review, after_position = 0, 0
    while True:
        async with service.db.connection() as conn:
            rows = await fetch_rows(
                conn,
                t"""SELECT * FROM ({query}) sources
                    WHERE (review, position) > ({after_review}, {after_position})
                    ORDER BY review, position LIMIT {SOURCE_PAGE_SIZE}""",
            )
        if not rows:
            return
        yield [_parse_review_row(row) for row in rows]
        after_review, after_position = rows[-1]["review"], rows[-1]["position"]


def _select_log_sources(workspace: Workspace, recipe: DatasetRequest) -> Template:
    """Build the query of the recipe's feedback, or else ended turns, within its time range."""
    select_rows = _select_feedback if recipe.feedback_type else _select_ended_turns
    rows = select_rows(workspace.key, recipe)
    query = t"SELECT * FROM ({rows}) log_rows WHERE seq <= {workspace.head_seq}"
    if recipe.since:
        query += t" AND ts >= {recipe.since}"
    if recipe.until:
        query += t" AND ts < {recipe.until}"
    return query


def _select_feedback(workspace_key: int, recipe: DatasetRequest) -> Template:
    """Build the query of the feedback envelopes with the recipe's type, targets and authors."""
    query = t"""SELECT seq, ts, body::text FROM envelopes WHERE workspace = {workspace_key}
                AND ref = {recipe.feedback_type} AND type = 'feedback_given'"""
    if not recipe.include_evaluators:
        query += t" AND (role <> 'system' OR body -> 'actor' ->> 'kind' <> 'evaluator')"
    if recipe.targets:
        query += t" AND body -> 'event' -> 'target' ->> 'kind' = ANY({recipe.targets})"
    return query


def _select_ended_turns(workspace_key: int, recipe: DatasetRequest) -> Template:
    """Build the query of ended turns. `only_unrated` excludes those that people have rated."""
    query = t"""
        SELECT end_seq AS seq, ended_at AS ts, run_id,
               (SELECT id FROM envelopes WHERE workspace = {workspace_key} AND seq = start_seq)
        FROM turns WHERE workspace = {workspace_key} AND status <> 'running'"""
    if recipe.only_unrated:
        query += t"""
            AND NOT EXISTS (
                SELECT FROM envelopes WHERE workspace = {workspace_key} AND run_id = turns.run_id
                AND type = 'feedback_given' AND body -> 'actor' ->> 'kind' <> 'evaluator' OFFSET 0)
            AND NOT {build_turn_has_label_condition(workspace_key)}"""
    return query


def _select_review_sources(
    workspace: Workspace, recipe: DatasetRequest, feedback_type: str
) -> Template:
    """Build the query of the review labels of `feedback_type` that match `recipe`."""
    labels = build_labels_query([workspace.key], feedback_type, recipe.since, recipe.until)
    query = t"SELECT * FROM ({labels}) labels WHERE seq <= {workspace.head_seq}"
    if recipe.targets:
        query += t" AND target ->> 'kind' = ANY({recipe.targets})"
    return query


async def _fetch_superseded_seqs(
    conn: Connection, workspace: Workspace, feedback_type: str
) -> set[int]:
    """Return the `seq` of each rating whose author later rated the same target again.

    A thread's ratings are never superseded, since the thread grows between them.
    """
    rows = await conn.fetch(
        """SELECT seq FROM (
               SELECT seq, lead(seq) OVER (PARTITION BY target - 'run_id',
                   CASE target ->> 'kind' WHEN 'turn' THEN target ->> 'run_id' END,
                   CASE actor ->> 'kind' WHEN 'user' THEN actor - 'name'
                        WHEN 'external_agent' THEN coalesce(
                            nullif(actor -> 'on_behalf_of', 'null') - 'name', actor - 'name')
                        ELSE actor END
                   ORDER BY seq) AS next_seq
               FROM (SELECT seq, (body -> 'event' -> 'target')::jsonb AS target,
                            (body -> 'actor')::jsonb AS actor
                     FROM envelopes WHERE workspace = $1 AND ref = $2 AND seq <= $3
                       AND type = 'feedback_given' OFFSET 0) feedback
               WHERE target ->> 'kind' <> 'thread'
           ) ratings WHERE next_seq IS NOT NULL""",
        workspace.key,
        feedback_type,
        workspace.head_seq,
    )
    return {row["seq"] for row in rows}


def _parse_feedback_row(row: Row, superseded_seqs: set[int]) -> ExampleSource:
    """Convert a `feedback_given` envelope's row to a source whose context ends before it."""
    envelope = core.Envelope.model_validate_json(row["body"])
    assert isinstance(envelope.event, core.FeedbackGiven)
    return ExampleSource(
        id=envelope.id,
        target=envelope.event.target,
        seq=envelope.seq,
        max_context_seq=envelope.seq - 1,
        feedback=envelope.event.value,
        given_by=envelope.actor,
        is_superseded=envelope.seq in superseded_seqs,
    )


def _parse_review_row(row: Row) -> ExampleSource:
    """Convert a review label's row to an example source, with the label as its feedback."""
    return ExampleSource(
        id=row["id"],
        target=_TARGET_ADAPTER.validate_python(row["target"]),
        seq=row["seq"],
        max_context_seq=row["seq"],
        feedback=row["value"],
        given_by=core.UserActor(id=row["person"]),
    )


def _parse_turn_row(row: Row) -> ExampleSource:
    """Convert an ended turn's row to an example source that has no feedback."""
    target = core.TurnTarget(run_id=row["run_id"])
    return ExampleSource(id=row["id"], target=target, seq=row["seq"], max_context_seq=row["seq"])
