"""Reads scores, their aggregates, and the status of scoring and mirroring."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from string.templatelib import Template
from typing import Annotated
from uuid import UUID

import sqlalchemy as sa
from pydantic import Field

from app.base.errors import NotFound
from app.base.identifiers import MAX_BIGINT
from app.base.times import Timestamp
from app.config import Config
from app.db.pagination import Page, PageRequest, build_page, decode_cursor
from app.db.pool import Connection, Row
from app.db.statements import build_any_condition, build_sql, fetch_rows
from app.integrations.evaluation_events import is_event_export_enabled
from app.log.tables import turns
from app.log.workspaces import Workspace
from app.scores.mirrors import CONFIGS_MIRROR
from app.scores.outbox import LANGFUSE_MIRROR, OPENTELEMETRY_MIRROR
from app.scores.schemas import (
    ConfigsStatus,
    DeliveryState,
    MirrorStatus,
    ScoreAggregate,
    ScoreCount,
    ScoreFilter,
    ScoreQuery,
    ScoreStatus,
    StoredScore,
    UnregisteredType,
)
from app.scores.tables import score_series, scores

type _Condition = sa.ColumnElement[bool] | sa.TString
type _SortKey = tuple[Timestamp, UUID, Annotated[int, Field(ge=0, le=MAX_BIGINT)]]


async def get_score(conn: Connection, tenant: str, score_id: UUID) -> StoredScore:
    """Return a tenant's score, or raise `NotFound`."""
    rows = await _fetch_newest_scores(conn, tenant, [scores.c.id == score_id], limit=1)
    if not rows:
        raise NotFound(f"There is no score `{score_id}`. GET /scores lists them.")
    return StoredScore(**rows[0])


async def list_scores(
    conn: Connection, tenant: str, workspaces: Sequence[Workspace], query: ScoreQuery
) -> Page[StoredScore]:
    """Return a page of the scores that match `query`, newest first. Needs a transaction."""
    conditions = _build_scope_conditions(workspaces, query)
    if _build_series_conditions(query):
        series_rows = await _fetch_series(conn, tenant, query)
        conditions.append(build_any_condition(scores.c.series, [row["id"] for row in series_rows]))
    if query.superseded is not None:
        conditions.append(scores.c.superseded if query.superseded else ~scores.c.superseded)
    if query.langfuse:
        conditions.append(build_sql(_build_delivery_condition(tenant, query.langfuse)))
    # `fetch_page` would apply the limit after the joins, and not before them.
    if query.cursor:
        last_key = decode_cursor(query.cursor, _SortKey)  # pyright: ignore[reportArgumentType]
        conditions.append(sa.tuple_(scores.c.at, scores.c.id, scores.c.workspace) < last_key)
    await _disable_generic_plans(conn)
    rows = await _fetch_newest_scores(conn, tenant, conditions, limit=query.limit + 1)
    page = build_page(
        rows, PageRequest(query.limit), lambda row: (row["at"], row["id"], row["workspace"])
    )
    items = [StoredScore(**row) for row in page.items]
    return Page.model_construct(items=items, next_cursor=page.next_cursor)


async def aggregate_scores(
    conn: Connection, tenant: str, workspaces: Sequence[Workspace], score_filter: ScoreFilter
) -> list[ScoreAggregate]:
    """Aggregate each series' matching scores, except superseded ones. Needs a transaction."""
    series_rows = await _fetch_series(conn, tenant, score_filter)
    condition = sa.and_(
        build_any_condition(scores.c.series, [row["id"] for row in series_rows]),
        *_build_scope_conditions(workspaces, score_filter),
    )
    await _disable_generic_plans(conn)
    label_rows = await fetch_rows(
        conn,
        t"""SELECT series, label, count(*) AS score_count, sum(number) AS total FROM scores
            WHERE NOT superseded AND {condition} GROUP BY series, label""",
    )
    label_rows_by_series = defaultdict[int, list[Row]](list)
    for row in label_rows:
        label_rows_by_series[row["series"]].append(row)
    return [
        _build_aggregate(series, label_rows_by_series[series["id"]])
        for series in series_rows
        if series["id"] in label_rows_by_series
    ]


async def get_score_status(
    conn: Connection, config: Config, tenant: str, *, is_settled: bool
) -> ScoreStatus:
    """Return the counts of what is not scored or mirrored yet, and each mirror's last error."""
    state_rows = await conn.fetch(
        """SELECT mirror, last_success_at, last_error, last_error_at, retry_at
           FROM score_mirrors WHERE tenant = $1""",
        tenant,
    )
    states = {row["mirror"]: dict(row) for row in state_rows}

    async def fetch_mirror_status(mirror: str, *, is_configured: bool) -> MirrorStatus:
        [counts] = await conn.fetch(
            """SELECT count(due_at) AS pending, count(*) - count(due_at) AS refused,
                      coalesce(extract(epoch FROM
                          clock_timestamp() - min(queued_at) FILTER (WHERE due_at IS NOT NULL)
                      ), 0) AS lag
               FROM score_outbox WHERE tenant = $1 AND mirror = $2""",
            tenant,
            mirror,
        )
        return MirrorStatus(
            configured=is_configured,
            pending=counts["pending"],
            refused=counts["refused"],
            lag=counts["lag"] if is_configured else None,
            **states.get(mirror, {}),
        )

    unregistered_rows = await conn.fetch(
        """SELECT feedback_type, count(*) AS feedback FROM untyped_feedback
           WHERE tenant = $1 AND tried = '' GROUP BY 1 ORDER BY 1""",
        tenant,
    )
    provisional_count = await conn.fetchval(
        "SELECT count(*) FROM scores WHERE tenant = $1 AND awaiting", tenant
    )
    return ScoreStatus(
        settled=is_settled,
        awaiting_write_back=provisional_count,
        awaiting_type=[UnregisteredType(**row) for row in unregistered_rows],
        langfuse=await fetch_mirror_status(
            LANGFUSE_MIRROR, is_configured=tenant in config.langfuse
        ),
        langfuse_configs=ConfigsStatus(**states.get(CONFIGS_MIRROR, {})),
        opentelemetry=await fetch_mirror_status(
            OPENTELEMETRY_MIRROR, is_configured=is_event_export_enabled()
        ),
    )


async def _disable_generic_plans(conn: Connection) -> None:
    """Plan the transaction's queries by their values, on which the best index depends."""
    await conn.execute("SET LOCAL plan_cache_mode = force_custom_plan")


async def _fetch_series(conn: Connection, tenant: str, score_filter: ScoreFilter) -> list[Row]:
    """Return the series that match `score_filter`, by name and with people's first."""
    condition = sa.and_(score_series.c.tenant == tenant, *_build_series_conditions(score_filter))
    return await fetch_rows(
        conn,
        t"""SELECT id, name, data_type, source, evaluator, version FROM score_series
            WHERE {condition}
            ORDER BY name, source <> 'people', source, evaluator, version, data_type""",
    )


async def _fetch_newest_scores(
    conn: Connection, tenant: str, conditions: Sequence[_Condition], *, limit: int
) -> list[Row]:
    """Return up to `limit` rows with `StoredScore`'s fields. Only those rows are joined."""
    condition = sa.and_(scores.c.tenant == tenant, *conditions)
    return await fetch_rows(
        conn,
        t"""SELECT score.*, at AS timestamp, workspaces.id AS workspace_id,
                   name, data_type, source, evaluator, version, refusal AS langfuse_error,
                   CASE WHEN trace_id IS NULL THEN thread_id END AS session_id,
                   CASE WHEN awaiting THEN 'awaiting_write_back'
                        WHEN trace_id IS NULL AND thread_id IS NULL THEN 'unattached'
                        WHEN ticket IS NULL THEN 'delivered'
                        WHEN due_at IS NULL THEN 'refused' ELSE 'pending' END AS langfuse
            FROM (SELECT * FROM scores WHERE {condition}
                  ORDER BY at DESC, id DESC, workspace DESC LIMIT {limit}) score
            JOIN score_series ON score_series.id = score.series
            JOIN workspaces ON workspaces.key = score.workspace
            LEFT JOIN LATERAL (
                SELECT ticket, due_at, refusal FROM score_outbox
                WHERE score_id = score.id AND workspace = score.workspace
                  AND mirror = {LANGFUSE_MIRROR}
                LIMIT 1
            ) outbox_entry ON true
            ORDER BY score.at DESC, score.id DESC, score.workspace DESC""",
    )


def _build_series_conditions(score_filter: ScoreFilter) -> list[_Condition]:
    """Return the filter's conditions on `score_series`."""
    conditions: list[_Condition] = []
    if score_filter.name:
        conditions.append(build_any_condition(score_series.c.name, score_filter.name))
    if score_filter.source is not None:
        conditions.append(score_series.c.source == score_filter.source)
    if score_filter.evaluator is not None:
        conditions.append(score_series.c.evaluator == score_filter.evaluator)
    if score_filter.version is not None:
        conditions.append(score_series.c.version == score_filter.version)
    return conditions


def _build_scope_conditions(
    workspaces: Sequence[Workspace], score_filter: ScoreFilter
) -> list[_Condition]:
    """Return the filter's conditions on the workspace, thread, run and time of `scores`.

    The workspaces are listed only if the filter needs them, since a redundant condition makes the
    planner underestimate the number of rows.
    """
    workspace_keys = [workspace.key for workspace in workspaces]
    thread_id, run_id = score_filter.thread_id, score_filter.run_id
    conditions: list[_Condition] = []
    if score_filter.workspace or thread_id is not None or run_id is not None:
        conditions.append(build_any_condition(scores.c.workspace, workspace_keys))
    if run_id is not None:
        # Scores are indexed by thread, and not by run.
        run_threads = sa.select(turns.c.thread_id).where(
            build_any_condition(turns.c.workspace, workspace_keys), turns.c.run_id == run_id
        )
        conditions.append(scores.c.run_id == run_id)
        conditions.append(
            scores.c.thread_id == sa.any_(sa.func.array(run_threads.scalar_subquery()))
        )
    if thread_id is not None:
        conditions.append(scores.c.thread_id == thread_id)
    if score_filter.since:
        conditions.append(scores.c.at >= score_filter.since)
    if score_filter.until:
        conditions.append(scores.c.at < score_filter.until)
    return conditions


def _build_delivery_condition(tenant: str, state: DeliveryState) -> Template:
    """Return the condition on `scores` that their delivery to Langfuse is in `state`."""
    is_attached = t"(trace_id IS NOT NULL OR thread_id IS NOT NULL)"
    outbox_entry = t"""SELECT FROM score_outbox entry
                       WHERE entry.tenant = {tenant} AND mirror = {LANGFUSE_MIRROR}
                         AND score_id = scores.id AND entry.workspace = scores.workspace"""
    match state:
        case "awaiting_write_back":
            return t"awaiting"
        case "unattached":
            return t"NOT awaiting AND NOT {is_attached}"
        case "refused":
            return t"EXISTS ({outbox_entry} AND due_at IS NULL)"
        case "pending":
            return t"EXISTS ({outbox_entry} AND due_at IS NOT NULL)"
        case "delivered":
            return t"NOT awaiting AND {is_attached} AND NOT EXISTS ({outbox_entry})"


def _build_aggregate(series: Row, label_rows: Sequence[Row]) -> ScoreAggregate:
    """Combine the counts and totals of a series' labels. The sum is exact, and cannot overflow."""
    data_type = series["data_type"]
    score_count = sum(row["score_count"] for row in label_rows)
    mean = float(sum(Fraction(row["total"] or 0) for row in label_rows) / score_count)
    distribution = None
    if all(row["label"] is not None for row in label_rows):
        label_type = int if data_type == "NUMERIC" else str
        distribution = [
            ScoreCount(
                value=row["label"], n=row["score_count"], share=row["score_count"] / score_count
            )
            for row in sorted(label_rows, key=lambda row: label_type(row["label"]))
        ]
    return ScoreAggregate(
        **series,
        n=score_count,
        mean=mean if data_type == "NUMERIC" else None,
        share=mean if data_type == "BOOLEAN" else None,
        distribution=distribution,
    )
