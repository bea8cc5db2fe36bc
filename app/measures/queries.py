"""Lists the threads and the revisions that a measure counts, newest first."""

from collections.abc import Mapping
from datetime import datetime
from operator import itemgetter
from string.templatelib import Template
from typing import Any

import sqlalchemy as sa

from app.db.pagination import PageRequest, build_page, decode_cursor
from app.db.pool import Connection
from app.db.statements import fetch_rows
from app.measures.schemas import (
    DROPPED_OUTCOMES,
    MeasuredRevision,
    MeasuredRevisionPage,
    MeasuredThread,
    MeasuredThreadPage,
    RevisionsQuery,
    ThreadsQuery,
)
from app.measures.selection import Selection

_THREAD_SORT_KEY = {"at": datetime, "workspace": int, "thread_id": str}
_REVISION_SORT_KEY = {"at": datetime, "workspace": int, "seq": int, "as_proposed": bool}


async def list_threads(
    conn: Connection, selection: Selection, query: ThreadsQuery
) -> MeasuredThreadPage:
    """Return a page of the selected threads that match the filters of `query`."""
    page_query = _build_page_query(
        selection,
        selection.build_threads_query(),
        _build_thread_condition(query),
        _THREAD_SORT_KEY,
        query.page_request,
    )
    rows = await fetch_rows(
        conn,
        t"""SELECT workspace, thread_id, at, outcome, last_turn, completed, agent, artifact_kind,
                   (SELECT CASE type WHEN 'thread_created' THEN body -> 'event' ->> 'title' END
                    FROM envelopes WHERE workspace = page.workspace
                      AND thread_id = page.thread_id ORDER BY seq LIMIT 1) AS title
            FROM ({page_query}) page""",
    )
    page = build_page(rows, query.page_request, itemgetter(*_THREAD_SORT_KEY))
    items = [
        MeasuredThread(
            **row, workspace_id=selection.workspaces[row["workspace"]].id, started_at=row["at"]
        )
        for row in page.items
    ]
    return MeasuredThreadPage(items=items, next_cursor=page.next_cursor)


async def list_revisions(
    conn: Connection, selection: Selection, query: RevisionsQuery
) -> MeasuredRevisionPage:
    """Return a page of the selected revisions, optionally only those with `query.outcome`."""
    page_query = _build_page_query(
        selection,
        selection.build_drafts_query(),
        t"outcome = {query.outcome}" if query.outcome else t"true",
        _REVISION_SORT_KEY,
        query.page_request,
    )
    rows = await fetch_rows(
        conn,
        t"""SELECT workspace, seq, artifact_id, artifact_kind, version, as_proposed, at, thread_id,
                   agent, outcome, edits[edit_index] AS edit_version,
                   shares[edit_index] AS share_changed
            FROM ({page_query}) page""",
    )
    page = build_page(rows, query.page_request, itemgetter(*_REVISION_SORT_KEY))
    items = [
        MeasuredRevision(**row, workspace_id=selection.workspaces[row["workspace"]].id)
        for row in page.items
    ]
    return MeasuredRevisionPage(items=items, next_cursor=page.next_cursor)


def _build_thread_condition(query: ThreadsQuery) -> Template:
    """Build the SQL condition for the filters `completed`, `evaluator`, `outcome`, `last_turn`."""
    condition = t"true" if query.completed is None else t"completed = {query.completed}"
    if query.evaluator:
        name, _, version = query.evaluator.partition("@")
        # In the subquery, `completed` is the evaluator's verdict instead of people's.
        condition = t"""EXISTS (
            SELECT FROM completions
            WHERE workspace = selected.workspace AND thread_id = selected.thread_id
              AND evaluator = {name} AND version = {version} AND {condition})"""
    if query.outcome:
        outcomes = list(DROPPED_OUTCOMES) if query.outcome == "dropped" else [query.outcome]
        condition += t" AND outcome = ANY({outcomes}::text[])"
    if query.last_turn:
        condition += t" AND last_turn = {query.last_turn}"
    return condition


def _build_page_query(
    selection: Selection,
    rows_query: Template,
    condition: Template,
    sort_key: Mapping[str, type[Any]],
    request: PageRequest,
) -> Template:
    """Return a query of one page, plus one row, in descending order of the columns of `sort_key`.

    It reads a page from each workspace's index on `at` and merges those. `fetch_page` cannot do
    that, since the cursor and the limit must apply inside the lateral subquery. Callers select
    columns by name: `*` would include `labels`, and so force the join with `webhooks`.
    """
    columns = [sa.column(name) for name in sort_key]
    if request.cursor:
        last_key = decode_cursor(request.cursor, tuple[tuple(sort_key.values())])
        # The separate condition on `at` lets the index scan start at the cursor.
        condition += t" AND at <= {last_key[0]} AND {sa.tuple_(*columns) < last_key}"
    ordering = sa.ClauseList(*(column.desc() for column in columns))
    order_and_limit = t"ORDER BY {ordering} LIMIT {request.limit + 1}"
    return t"""
        SELECT candidates.* FROM unnest({selection.workspace_keys}::bigint[]) AS key, LATERAL (
            SELECT * FROM ({rows_query}) selected
            WHERE workspace = key AND {condition} {order_and_limit}
        ) candidates {order_and_limit}"""
