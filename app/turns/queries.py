"""Reads turns, with their labels, feedback, verdicts and rule outcomes."""

from collections.abc import Collection
from functools import partial

import sqlalchemy as sa
from artifactr.core import TurnTarget

from app.base.errors import NotFound
from app.db.pagination import Page, PageRequest, fetch_page
from app.db.pool import Connection, Row
from app.db.statements import fetch_row
from app.inputs.queries import fetch_contexts
from app.log.tables import turns, webhooks
from app.log.workspaces import Workspace
from app.rules.reports import fetch_turn_outcomes
from app.turns.schemas import TurnDetails, TurnFeedback, TurnStatus, TurnSummary
from app.verdicts.queries import list_turn_verdicts

_SELECT_TURNS = sa.select(turns, webhooks.c.labels).outerjoin_from(
    turns,
    webhooks,
    sa.and_(webhooks.c.workspace == turns.c.workspace, webhooks.c.run_id == turns.c.run_id),
)


async def list_turns(
    conn: Connection,
    workspace: Workspace,
    page: PageRequest,
    *,
    thread_id: str | None,
    status: TurnStatus | None,
) -> Page[TurnSummary]:
    """Return a page of a workspace's turns, the last to start first. Call it in a snapshot."""
    query = _SELECT_TURNS.where(turns.c.workspace == workspace.key)
    if thread_id is not None:
        query = query.where(turns.c.thread_id == thread_id)
    if status is not None:
        query = query.where(turns.c.status == status)
    summaries = await fetch_page(
        conn,
        query,
        page,
        order_by=[turns.c.start_seq],
        build_item=partial(_build_summary, workspace),
        descending=True,
    )
    await _add_rule_outcomes(conn, workspace, summaries.items)
    return summaries


async def get_turn(conn: Connection, workspace: Workspace, run_id: str) -> TurnDetails:
    """Return a turn in full, or raise `NotFound`. Call it in a snapshot."""
    row = await fetch_row(
        conn, _SELECT_TURNS.where(turns.c.workspace == workspace.key, turns.c.run_id == run_id)
    )
    if row is None:
        raise NotFound(
            f"The log of `{workspace.id}` has no turn `{run_id}` so far. "
            f"GET /workspaces/{workspace.id}/turns lists those that it has."
        )
    summary = _build_summary(workspace, row)
    await _add_rule_outcomes(conn, workspace, [summary])
    last_seq = workspace.head_seq if summary.status == "running" else row["end_seq"]
    [context] = await fetch_contexts(conn, workspace, [(TurnTarget(run_id=run_id), last_seq)])
    verdicts = await list_turn_verdicts(
        conn, workspace, thread_id=summary.thread_id, run_id=run_id, start_seq=summary.start_seq
    )
    written_back_seqs = {verdict.envelope_seq for verdict in verdicts}
    return TurnDetails(
        **dict(summary),
        request=context.request if context else "",
        reply=context.reply if context else "",
        feedback=await _fetch_feedback(conn, workspace, run_id, excluded_seqs=written_back_seqs),
        verdicts=verdicts,
    )


def _build_summary(workspace: Workspace, row: Row) -> TurnSummary:
    """Build a turn's summary, with `rules` empty."""
    return TurnSummary.model_validate(
        {**row, "workspace_id": workspace.id, "labels": row["labels"] or {}, "rules": []}
    )


async def _add_rule_outcomes(
    conn: Connection, workspace: Workspace, summaries: list[TurnSummary]
) -> None:
    """Set each summary's `rules` to the outcome of each of the tenant's rules for that turn."""
    outcomes = await fetch_turn_outcomes(conn, workspace, [summary.run_id for summary in summaries])
    for summary in summaries:
        summary.rules = outcomes[summary.run_id]


async def _fetch_feedback(
    conn: Connection, workspace: Workspace, run_id: str, *, excluded_seqs: Collection[int | None]
) -> list[TurnFeedback]:
    """Return the feedback on a turn and on its messages, in the log's order."""
    rows = await conn.fetch(
        """SELECT id, seq, ts, body -> 'actor' AS actor, body -> 'event' AS event FROM envelopes
           WHERE workspace = $1 AND run_id = $2 AND type = 'feedback_given' ORDER BY seq""",
        workspace.key,
        run_id,
    )
    return [
        TurnFeedback.model_validate({"value": {}, **row["event"], **row})
        for row in rows
        if row["seq"] not in excluded_seqs
    ]
