"""Stores and reads verdicts."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Self
from uuid import UUID

import sqlalchemy as sa
from artifactr.core import FeedbackTarget
from pydantic import TypeAdapter

from app.base.errors import NotFound
from app.db.notifications import send_notification
from app.db.pool import Connection, Row
from app.db.statements import compile_statement, fetch_row, fetch_rows
from app.log.tables import workspaces
from app.log.workspaces import Workspace
from app.verdicts.identity import allocate_positions, compute_subject_hash, compute_verdict_id
from app.verdicts.schemas import RecordedVerdict, VerdictPage, VerdictQuery, WriteBackState
from app.verdicts.tables import verdicts
from app.verdicts.write_back import HAS_CONNECTOR_SQL, VERDICTS_TOPIC, pair_with_feedback

_FEED_FILTERS = {"evaluator", "version", "feedback_type", "thread_id", "run_id"}
_TARGET_ADAPTER = TypeAdapter[FeedbackTarget](FeedbackTarget)

_SELECT_VERDICTS = sa.select(verdicts, workspaces.c.id.label("workspace_id")).join_from(
    verdicts, workspaces, workspaces.c.key == verdicts.c.workspace
)


@dataclass(frozen=True, kw_only=True)
class NewVerdict:
    """A verdict to record. `RecordedVerdict` describes the fields."""

    workspace: int
    """The workspace's key."""
    target: FeedbackTarget
    seq: int
    evaluator: str
    version: str
    feedback_type: str
    value: Mapping[str, Any]
    thread_id: str | None
    run_id: str | None = None
    confidence: Mapping[str, float] = field(default_factory=dict)
    cost: float | None = None
    latency: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    truncated: bool = False
    answered_by: str | None = None
    trace_id: str | None = None
    span_id: str | None = None
    write_back: bool = True
    """Whether a connector should write it to the application's log."""


@dataclass(frozen=True, kw_only=True)
class StoredVerdict(NewVerdict):
    """A row of `verdicts`, as other features read it."""

    id: UUID
    tenant: str
    position: int
    direct_position: int | None
    """Set if the verdict is scored from this row, and not from its feedback's envelope."""
    envelope_seq: int | None
    created_at: datetime

    @classmethod
    def from_row(cls, row: Row) -> Self:
        """Build a verdict from a row that has every column of `verdicts`."""
        values = {column.name: row[column.name] for column in fields(cls)}
        values["target"] = _TARGET_ADAPTER.validate_python(row["target"])
        values["write_back"] = row["write_back"] != "off"
        return cls(**values)


async def store_verdicts(conn: Connection, new_verdicts: Sequence[NewVerdict]) -> list[UUID]:
    """Store verdicts in the caller's transaction, and return their ids in the same order.

    A verdict with the target, `seq` and judge version of a stored one has the same id, and can only
    turn that one's write-back on. This takes `lock_verdicts`, so call it last, with a whole batch.
    """
    workspace_rows = await conn.fetch(
        f"""SELECT key, tenant, id, head_seq, {HAS_CONNECTOR_SQL} AS has_connector
            FROM workspaces WHERE key = ANY($1)""",
        {verdict.workspace for verdict in new_verdicts},
    )
    workspace_rows_by_key = {row["key"]: row for row in workspace_rows}
    verdict_ids: list[UUID] = []
    rows_by_tenant = defaultdict[str, dict[UUID, dict[str, Any]]](dict)
    for verdict in new_verdicts:
        row = _build_row(verdict, workspace_rows_by_key[verdict.workspace])
        verdict_ids.append(row["id"])
        first_row = rows_by_tenant[row["tenant"]].setdefault(row["id"], row)
        if first_row["write_back"] == "off":
            first_row["write_back"] = row["write_back"]
    for tenant in sorted(rows_by_tenant):  # A fixed lock order prevents deadlocks between batches.
        await _insert_rows(conn, tenant, list(rows_by_tenant[tenant].values()))
    return verdict_ids


async def fetch_stored_verdicts(
    conn: Connection, verdict_ids: Collection[UUID]
) -> dict[UUID, StoredVerdict]:
    """Return the verdicts that exist among `verdict_ids`, by id."""
    rows = await conn.fetch("SELECT * FROM verdicts WHERE id = ANY($1)", verdict_ids)
    return {row["id"]: StoredVerdict.from_row(row) for row in rows}


async def get_verdict(conn: Connection, tenant: str, verdict_id: UUID) -> RecordedVerdict:
    """Return a tenant's verdict, or raise `NotFound`."""
    row = await fetch_row(
        conn, _SELECT_VERDICTS.where(verdicts.c.tenant == tenant, verdicts.c.id == verdict_id)
    )
    if row is None:
        raise NotFound(f"There is no verdict `{verdict_id}`. GET /verdicts lists them.")
    return RecordedVerdict(**row)


async def list_verdicts(
    conn: Connection, tenant: str, workspace: Workspace | None, query: VerdictQuery
) -> VerdictPage:
    """Return a page of the feed of `workspace`, or of the whole tenant if it is `None`.

    Unlike other lists' cursors, this one is not opaque: it is a verdict's `position`.
    """
    filters = {"workspace": workspace.key} if workspace else {"tenant": tenant}
    filters |= query.model_dump(include=_FEED_FILTERS, exclude_none=True)
    sql = _compile_feed_query(tuple(filters), query.write_back)
    rows = await conn.fetch(sql, *filters.values(), int(query.cursor or 0), query.limit + 1)
    items = [RecordedVerdict(**row) for row in rows[: query.limit]]
    has_more = len(rows) > query.limit
    return VerdictPage(items=items, next_cursor=str(items[-1].position) if has_more else None)


async def list_turn_verdicts(
    conn: Connection, workspace: Workspace, *, thread_id: str, run_id: str, start_seq: int
) -> list[RecordedVerdict]:
    """Return the verdicts on a turn, and those on its thread since `start_seq`, oldest first."""
    is_on_thread = sa.text("target ->> 'kind' = 'thread'")
    query = _SELECT_VERDICTS.where(
        verdicts.c.workspace == workspace.key,
        verdicts.c.thread_id == thread_id,
        sa.or_(verdicts.c.run_id == run_id, sa.and_(is_on_thread, verdicts.c.seq >= start_seq)),
    )
    rows = await fetch_rows(conn, query.order_by(verdicts.c.position))
    return [RecordedVerdict(**row) for row in rows]


@lru_cache(maxsize=128)
def _compile_feed_query(filter_columns: tuple[str, ...], write_back: WriteBackState | None) -> str:
    """Return the feed's SQL, which is cached because connectors poll it for every verdict.

    Its parameters are one value for each of `filter_columns`, the cursor's position and the limit.
    """
    conditions = [verdicts.c[name] == sa.bindparam(name, None) for name in filter_columns]
    conditions.append(verdicts.c.position > sa.bindparam("position", None))
    if write_back:  # The planner uses a partial index only for a literal.
        conditions.append(verdicts.c.write_back == sa.literal(write_back, literal_execute=True))
    query = _SELECT_VERDICTS.where(*conditions).order_by(verdicts.c.position)
    sql, _ = compile_statement(query.limit(sa.bindparam("limit", None, sa.Integer)))
    return sql


def _build_row(verdict: NewVerdict, workspace_row: Row) -> dict[str, Any]:
    """Return a verdict's column values, except its positions."""
    workspace = Workspace.from_row(workspace_row)
    subject_hash = compute_subject_hash(
        workspace, verdict.target, verdict.evaluator, verdict.version
    )
    unwritten_state = "awaiting" if workspace_row["has_connector"] else "no_connector"
    return vars(verdict) | {
        "id": compute_verdict_id(subject_hash, verdict.seq),
        "tenant": workspace.tenant,
        "subject": subject_hash,
        "created_at": datetime.now(UTC),
        "write_back": unwritten_state if verdict.write_back else "off",
        "envelope_seq": None,
    }


async def _insert_rows(conn: Connection, tenant: str, rows: list[dict[str, Any]]) -> None:
    """Give a tenant's rows their positions, insert them, and pair them with stored feedback."""
    positions = await allocate_positions(conn, tenant, len(rows))
    for row, position in zip(rows, positions, strict=True):
        row["position"] = position
        row["direct_position"] = None if row["write_back"] == "awaiting" else position
    await conn.execute(
        """INSERT INTO verdicts AS stored
           SELECT * FROM json_populate_recordset(NULL::verdicts, $1)
           ON CONFLICT (id) DO UPDATE SET write_back = excluded.write_back
           WHERE stored.write_back = 'off' AND excluded.write_back <> 'off'""",
        rows,
    )
    subject_hashes = {row["subject"] for row in rows}
    await pair_with_feedback(conn, subject_hashes, first_new_position=positions[0])
    await send_notification(conn, VERDICTS_TOPIC, tenant)
