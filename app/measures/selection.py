"""What a query selects: its workspaces, their clocks, and SQL for their threads, drafts and turns.

Every filter and every breakdown is over a dimension. To add one, extend `build_dimension` and
`_get_filters`.
"""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from string.templatelib import Template

import sqlalchemy as sa

from app.base.errors import InvalidRequest
from app.base.times import convert_to_timestamp
from app.db.pool import Connection
from app.labels.reviews import SubjectKind
from app.log.workspaces import Workspace, get_workspaces
from app.measures.drafts import MICROSECOND
from app.measures.projection import MEASURES_FOLLOWER
from app.measures.schemas import Freshness, MeasuresQuery

type GroupKey = int | str | None
"""A value of the SQL expression that rows are grouped by."""

SINGLE_GROUP = t"NULL::integer"
"""The grouping expression that puts every row in one group, whose key is `None`."""

_COLUMN_DIMENSIONS = {
    "workspace": t"workspace",
    "agent": t"agent",
    "artifact_kind": t"artifact_kind",
}

_ENDED_TURNS = t"""(
    SELECT workspace, run_id, thread_id, turns.agent, ended_at AS at, artifact_kind
    FROM turns LEFT JOIN (SELECT workspace, thread_id, artifact_kind FROM threads) kinds
    USING (workspace, thread_id) WHERE ended_at IS NOT NULL
) ended_turns"""


@dataclass(frozen=True)
class Selection:
    """A query, with the state of the workspaces that it selects."""

    tenant: str
    query: MeasuresQuery
    workspaces: dict[int, Workspace]
    """By key, in ascending order."""
    clocks: dict[int, datetime]
    """The time at which each workspace is measured, in the same order."""
    is_settled: bool
    """The follower has processed every envelope of these workspaces."""

    @property
    def workspace_keys(self) -> list[int]:
        """The keys of the selected workspaces, in ascending order."""
        return list(self.workspaces)

    @property
    def freshness(self) -> Freshness:
        """The `settled` and `as_of` fields of a response."""
        as_of = self.query.now or min(self.clocks.values(), default=None)
        return Freshness(settled=self.is_settled, as_of=as_of)

    @property
    def since(self) -> datetime | None:
        """The inclusive start of the selected period."""
        return self.query.since and convert_to_timestamp(self.query.since, self.query.tz)

    @property
    def until(self) -> datetime | None:
        """The exclusive end of the selected period."""
        return self.query.until and convert_to_timestamp(self.query.until, self.query.tz)

    def build_threads_query(self) -> Template:
        """Return a query of the selected `threads`, each with evalr's drop-off `outcome`."""
        window = self.query.window
        cutoffs = sa.bindparam(None, [clock - window for clock in self.clocks.values()])
        # The keys are sorted, so a binary search finds a workspace's cutoff without a join.
        index = t"width_bucket(workspace, {self._workspace_keys_parameter}::bigint[])"
        cutoff = t"({cutoffs}::timestamptz[])[{index}]"
        return t"""
            SELECT *, CASE
                WHEN proposal_at IS NOT NULL THEN
                    CASE WHEN proposal_at <= {cutoff} THEN 'unresolved_proposal' ELSE 'pending' END
                WHEN agent_at IS NULL OR reply_delay <= {self._window_microseconds} THEN 'continued'
                WHEN reply_delay IS NOT NULL OR agent_at <= {cutoff} THEN 'no_reply'
                ELSE 'pending'
            END COLLATE "C" AS outcome
            FROM threads {self._filter_clauses}"""

    def build_drafts_query(self) -> Template:
        """Return a query of the selected `drafts`, each with evalr's rewrite `outcome`.

        `edit_index` is the position in `edits` of the last one within the window, or 0.
        """
        edit_index = t"width_bucket({self._window_microseconds}, delays)"
        return t"""
            SELECT *, {edit_index} AS edit_index, CASE
                WHEN state <> 'written' THEN state
                WHEN delays IS NULL OR {edit_index} = 0 THEN 'kept'
                WHEN shares[{edit_index}] >= {self.query.threshold} THEN 'rewritten'
                WHEN shares[{edit_index}] IS NULL THEN 'unmeasured'
                ELSE 'kept'
            END COLLATE "C" AS outcome
            FROM drafts {self._filter_clauses}"""

    def build_subjects_query(self, kind: SubjectKind) -> Template:
        """Return a query of the selected threads or ended turns, each with its id as `subject`."""
        if kind == "thread":
            return t"SELECT *, thread_id AS subject FROM threads {self._filter_clauses}"
        return t"SELECT *, run_id AS subject FROM {_ENDED_TURNS} {self._filter_clauses}"

    def build_latest_verdicts_query(
        self, kind: SubjectKind, evaluator: str, version: str
    ) -> Template:
        """Return a query of a judge version's latest verdict on each subject of the workspaces."""
        subject = t"thread_id" if kind == "thread" else t"run_id"
        return t"""
            SELECT DISTINCT ON (workspace, {subject})
                   workspace, {subject} AS subject, evaluator, version, seq, id, value
            FROM verdicts
            WHERE {self.workspace_condition} AND evaluator = {evaluator} AND version = {version}
              AND target ->> 'kind' = {kind}
            ORDER BY workspace, {subject}, seq DESC"""

    @property
    def workspace_condition(self) -> Template:
        """The condition that the column `workspace` is one of the selected workspaces."""
        return t"workspace = ANY({self._workspace_keys_parameter}::bigint[])"

    @cached_property
    def _workspace_keys_parameter(self) -> sa.BindParameter[list[int]]:
        """The workspace keys as one SQL parameter, sent once however often a query uses it."""
        return sa.bindparam(None, self.workspace_keys)

    @cached_property
    def _window_microseconds(self) -> sa.BindParameter[int]:
        """The query's `window` in microseconds, as one SQL parameter."""
        return sa.bindparam(None, self.query.window // MICROSECOND, sa.BigInteger)

    @cached_property
    def _filter_clauses(self) -> Template:
        """The join and the `WHERE` clause that apply the query's filters to a table."""
        condition = self.workspace_condition
        if self.since:
            condition += t" AND at >= {self.since}"
        if self.until:
            condition += t" AND at < {self.until}"
        for name, value in _get_filters(self.query):
            condition += t" AND coalesce({build_dimension(name)}, '') = {value}"
        # Postgres removes the join unless `labels` is used.
        return t"""
            LEFT JOIN (SELECT workspace, run_id, labels FROM webhooks
                       WHERE {self.workspace_condition}) turn_labels USING (workspace, run_id)
            WHERE {condition}"""


def build_dimension(name: str) -> Template:
    """Return the SQL expression of a dimension, such as `agent` or `label:release`."""
    if name in _COLUMN_DIMENSIONS:
        return _COLUMN_DIMENSIONS[name]
    return t'(labels ->> {name.removeprefix("label:")}) COLLATE "C"'


async def load_selection(conn: Connection, tenant: str, query: MeasuresQuery) -> Selection:
    """Read the state of the non-empty workspaces that `query` selects.

    Raises:
        NotFound: The query names an unknown workspace.
        InvalidRequest: `now` is before the newest envelope, or `until` is before `since`.
    """
    # The cursors are read here so that `is_settled` describes the caller's snapshot.
    rows = await conn.fetch(
        """SELECT key, tenant, id, head_seq, newest_at, complete_at,
                  coalesce((SELECT seq FROM cursors WHERE workspace = key AND follower = $3), 0)
                      >= head_seq AS is_settled
           FROM workspaces
           WHERE tenant = $1 AND (id = ANY($2) OR $2 = '{}') AND newest_at IS NOT NULL
           ORDER BY key""",
        tenant,
        query.workspace,
        MEASURES_FOLLOWER.name,
    )
    if len(rows) < len(query.workspace):
        await get_workspaces(conn, tenant, query.workspace)  # Raises if one is unknown.
    newest_at = max((row["newest_at"] for row in rows), default=None)
    if query.now and newest_at and query.now < newest_at:
        raise InvalidRequest.for_field(
            "now",
            f"is before the newest envelope ({newest_at.isoformat()}), which it would not hide; "
            "to look at an earlier period, use `until`",
        )
    selection = Selection(
        tenant,
        query,
        workspaces={row["key"]: Workspace.from_row(row) for row in rows},
        clocks={row["key"]: query.now or row["complete_at"] for row in rows},
        is_settled=all(row["is_settled"] for row in rows),
    )
    if selection.since and selection.until and selection.until < selection.since:
        raise InvalidRequest.for_field("until", "is before `since`")
    return selection


async def prefer_hash_plans(conn: Connection) -> None:
    """Make the planner use hash joins and hash aggregation until the transaction ends.

    They are fastest when every selected row is read, however few rows the planner estimates.
    """
    await conn.execute(
        "SET LOCAL enable_nestloop = off; SET LOCAL enable_sort = off; "
        "SET LOCAL enable_mergejoin = off"
    )


def _get_filters(query: MeasuresQuery) -> list[tuple[str, str]]:
    """Return the query's `(dimension, value)` filters. An empty value matches rows without one."""
    filters = [("agent", query.agent), ("artifact_kind", query.artifact_kind)]
    for label in query.label:
        name, _, value = label.partition(":")
        filters.append((f"label:{name}", value))
    return [(name, value) for name, value in filters if value is not None]
