"""Decides which turns a rule judges, for live turns, backfills and previews alike.

Selection goes by workspace, outcome and time, and needs only the index of turns. Matching then
applies the sample and the filter to the selected turns, and reads their contexts.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

from artifactr.core import ThreadTarget, TurnTarget
from evalr.core import split_bucket

from app.base.times import MIN_TIMESTAMP
from app.cel.expressions import CelRuntime, Expression, ExpressionFailed
from app.db.pool import Connection
from app.inputs.context import CONTEXT_VARIABLES, Context, build_context_variables
from app.inputs.queries import fetch_contexts
from app.log.followers import LogRange
from app.log.workspaces import Workspace
from app.rules.queries import Rule
from app.rules.schemas import RuleDefinition, RuleStatus

SCAN_PAGE_SIZE = 1000
FILTER_VARIABLES = (*CONTEXT_VARIABLES, "labels", "agent", "workspace_id")

LAST_ACTIVITY_SQL = """
    SELECT seq, ts FROM envelopes
    WHERE workspace = thread.workspace AND thread_id = thread.thread_id AND seq > thread.seq
      AND role <> 'system' AND type <> 'feedback_given'
    ORDER BY seq DESC LIMIT 1"""
"""A lateral subquery for the last envelope from a person or an agent after `thread.seq`.

Feedback is excluded, since judges do not read it.
"""

_SELECT_TURNS_SQL = """
    SELECT turns.workspace, workspaces.id AS workspace_id, thread_id, run_id, agent, status,
           start_seq, end_seq, ended_at, pause.seq AS pause_seq, pause.ts AS paused_at,
           (SELECT labels FROM webhooks WHERE workspace = turns.workspace AND run_id = turns.run_id)
    FROM turns JOIN workspaces ON workspaces.key = turns.workspace
    LEFT JOIN LATERAL (
        SELECT seq, ts FROM envelopes
        WHERE $2 AND workspace = turns.workspace AND run_id = turns.run_id
          AND seq <= turns.end_seq AND type = 'run_paused'
        ORDER BY seq DESC LIMIT 1
    ) pause ON true
    WHERE turns.workspace = $1"""
"""Selects the `Turn`s of workspace `$1`, and looks up their last pauses if `$2` is true."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnEnd:
    """The envelope at which a turn paused or ended."""

    workspace: int
    workspace_id: str
    thread_id: str
    run_id: str
    outcome: str
    seq: int
    ended_at: datetime
    agent: str | None
    labels: dict[str, str] | None
    """`None` until the turn's webhook has arrived."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """A row of `turns`, with its last pause and its webhook's labels."""

    workspace: int
    workspace_id: str
    thread_id: str
    run_id: str
    agent: str | None
    status: str
    start_seq: int
    end_seq: int | None
    ended_at: datetime | None
    pause_seq: int | None
    paused_at: datetime | None
    labels: dict[str, str] | None

    def list_ends(self) -> list[TurnEnd]:
        """Return the turn's end and its last pause, where it has them, the latest first."""
        ends = []
        if self.status != "running" and self.end_seq and self.ended_at:
            ends.append(self._build_end(self.status, self.end_seq, self.ended_at))
        if self.status != "paused" and self.pause_seq and self.paused_at:
            ends.append(self._build_end("paused", self.pause_seq, self.paused_at))
        return ends

    def _build_end(self, outcome: str, seq: int, ended_at: datetime) -> TurnEnd:
        """Build the `TurnEnd` for this turn's end or pause at `seq`."""
        return TurnEnd(
            workspace=self.workspace,
            workspace_id=self.workspace_id,
            thread_id=self.thread_id,
            run_id=self.run_id,
            outcome=outcome,
            seq=seq,
            ended_at=ended_at,
            agent=self.agent,
            labels=self.labels,
        )


class ScanPosition(NamedTuple):
    """A keyset cursor over a tenant's turns. `rule_backfills` stores it as a JSON array."""

    workspace: int = 0
    ended_at: datetime = MIN_TIMESTAMP
    run_id: str = ""


@dataclass(frozen=True, slots=True)
class Exclusion:
    """Why a selected turn is not passed to the rule's judges."""

    status: RuleStatus
    reason: str


def get_subject_id(rule: Rule, turn_end: TurnEnd) -> str:
    """Return the id of what the rule judges: the turn's thread, or its run."""
    return turn_end.thread_id if rule.is_on_threads else turn_end.run_id


def build_target(rule: Rule, turn_end: TurnEnd) -> ThreadTarget | TurnTarget:
    """Return the target of the rule's verdicts: the turn's thread, or the turn."""
    if rule.is_on_threads:
        return ThreadTarget(thread_id=turn_end.thread_id)
    return TurnTarget(run_id=turn_end.run_id)


def build_workspace(rule: Rule, turn_end: TurnEnd) -> Workspace:
    """Return the turn's workspace, with its `head_seq` at `turn_end`."""
    return Workspace(
        key=turn_end.workspace, tenant=rule.tenant, id=turn_end.workspace_id, head_seq=turn_end.seq
    )


def get_skip_reason(rule: Rule, turn_end: TurnEnd) -> str | None:
    """Return why the rule does not select `turn_end`, or `None` if it does."""
    workspace_ids, outcomes = rule.definition.workspaces, rule.definition.outcomes
    if workspace_ids is not None and turn_end.workspace_id not in workspace_ids:
        return "Its workspace is not among the rule's `workspaces`."
    if turn_end.ended_at <= rule.since:
        return "It ended before the rule's `since`."
    if turn_end.outcome not in outcomes:
        return f"Its outcome is {turn_end.outcome}, and the rule judges {' and '.join(outcomes)}."
    return None


def select_turn_end(rule: Rule, turn: Turn) -> TurnEnd | None:
    """Return the latest of the turn's ends that the rule selects, if any.

    The result does not depend on how the log was split into deliveries.
    """
    return next((end for end in turn.list_ends() if not get_skip_reason(rule, end)), None)


def select_turn_ends(rule: Rule, turns: Sequence[Turn]) -> list[TurnEnd]:
    """Return the end of each of `turns` that the rule selects."""
    return [turn_end for turn in turns if (turn_end := select_turn_end(rule, turn))]


def select_latest_per_subject(rule: Rule, turn_ends: Sequence[TurnEnd]) -> list[TurnEnd]:
    """Return the turn end with the highest `seq` for each thread or run that the rule judges."""
    latest = {
        (turn_end.workspace, get_subject_id(rule, turn_end)): turn_end
        for turn_end in sorted(turn_ends, key=lambda turn_end: turn_end.seq)
    }
    return list(latest.values())


async def fetch_ended_turns(
    conn: Connection, log_range: LogRange, rules: Sequence[Rule]
) -> list[Turn]:
    """Return the turns that pause or end in `log_range`, after the earliest `since` of `rules`."""
    # `IS TRUE` keeps the planner off the index on time, whose range may be the whole workspace.
    rows = await conn.fetch(
        f"{_SELECT_TURNS_SQL} AND end_seq > $3 AND end_seq <= $4 AND (ended_at > $5) IS TRUE",
        log_range.workspace.key,
        any(map(_is_judging_pauses, rules)),
        log_range.after_seq,
        log_range.last_seq,
        min(rule.since for rule in rules),
    )
    return [Turn(**row) for row in rows]


async def fetch_turns_by_id(conn: Connection, workspace_key: int, run_ids: list[str]) -> list[Turn]:
    """Return the workspace's turns that have one of `run_ids`."""
    rows = await conn.fetch(
        f"{_SELECT_TURNS_SQL} AND run_id = ANY($3)", workspace_key, True, run_ids
    )
    return [Turn(**row) for row in rows]


async def scan_turn_ends(
    conn: Connection, rule: Rule, position: ScanPosition
) -> tuple[list[TurnEnd], ScanPosition | None]:
    """Read the next page of stored turns, and return those selected and the next `position`.

    A page is within one workspace, and has no turn from before the rule's `since`. The position is
    `None` when the scan is complete.
    """
    workspace_key = await conn.fetchval(
        """SELECT min(key) FROM workspaces
           WHERE tenant = $1 AND key >= $2 AND newest_at > $3
             AND ($4::text[] IS NULL OR id = ANY($4))""",
        rule.tenant,
        position.workspace,
        rule.since,
        rule.definition.workspaces,
    )
    if workspace_key is None:
        return [], None
    position = max(position, ScanPosition(workspace_key, rule.since))
    rows = await conn.fetch(
        f"""{_SELECT_TURNS_SQL} AND (ended_at, run_id) > ($3, $4)
            ORDER BY ended_at, run_id LIMIT $5""",
        workspace_key,
        _is_judging_pauses(rule),
        position.ended_at,
        position.run_id,
        SCAN_PAGE_SIZE,
    )
    turn_ends = select_turn_ends(rule, [Turn(**row) for row in rows])
    if len(rows) < SCAN_PAGE_SIZE:
        return turn_ends, ScanPosition(workspace_key + 1)
    return turn_ends, ScanPosition(workspace_key, rows[-1]["ended_at"], rows[-1]["run_id"])


async def select_thread_ends(
    conn: Connection, rule: Rule, turn_ends: Sequence[TurnEnd]
) -> list[TurnEnd]:
    """Return those of one workspace's `turn_ends` that are the last selected in their threads.

    Each has its `seq` advanced to its thread's last activity.
    """
    if not turn_ends:
        return []
    workspace_key = turn_ends[0].workspace
    rows = await conn.fetch(
        f"{_SELECT_TURNS_SQL} AND thread_id = ANY($3)",
        workspace_key,
        _is_judging_pauses(rule),
        {turn_end.thread_id for turn_end in turn_ends},
    )
    run_ids = {turn_end.run_id for turn_end in turn_ends}
    all_ends = select_turn_ends(rule, [Turn(**row) for row in rows])
    last_ends = [end for end in select_latest_per_subject(rule, all_ends) if end.run_id in run_ids]
    rows = await conn.fetch(
        f"""SELECT thread.thread_id, activity.seq
            FROM (SELECT $1::bigint, * FROM unnest($2::text[], $3::bigint[]))
                     AS thread (workspace, thread_id, seq),
                 LATERAL ({LAST_ACTIVITY_SQL}) activity""",
        workspace_key,
        [end.thread_id for end in last_ends],
        [end.seq for end in last_ends],
    )
    activity_seqs = {row["thread_id"]: row["seq"] for row in rows}
    return [replace(end, seq=activity_seqs.get(end.thread_id, end.seq)) for end in last_ends]


async def compile_rule_filter(cel: CelRuntime, definition: RuleDefinition) -> Expression | None:
    """Compile the rule's `filter`, if it has one, or raise `InvalidRequest`."""
    if definition.filter is None:
        return None
    return await cel.compile_filter(definition.filter, FILTER_VARIABLES)


def find_early_exclusion(rule: Rule, turn_end: TurnEnd) -> Exclusion | None:
    """Return an exclusion that needs no context: the rule has changed, or its sample omits it."""
    if reason := get_skip_reason(rule, turn_end):
        return Exclusion("filtered", f"The rule changed while it was queued. {reason}")
    sample_rate = rule.definition.sample_rate
    if split_bucket(get_subject_id(rule, turn_end), rule.definition.salt) >= sample_rate:
        return Exclusion("sampled_out", f"It is outside the sample of {sample_rate * 100:g}%.")
    return None


async def match_turn_ends(
    conn: Connection, cel: CelRuntime, rule: Rule, turn_ends: Sequence[TurnEnd]
) -> list[Context | Exclusion]:
    """Apply the rule's sample and filter, and return each turn's context or exclusion, in order."""
    results: dict[int, Context | Exclusion] = {}
    indexes_by_workspace = defaultdict[int, list[int]](list)
    for index, turn_end in enumerate(turn_ends):
        if exclusion := find_early_exclusion(rule, turn_end):
            results[index] = exclusion
        else:
            indexes_by_workspace[turn_end.workspace].append(index)
    for indexes in indexes_by_workspace.values():
        workspace = build_workspace(rule, turn_ends[indexes[0]])
        targets = [
            (build_target(rule, turn_ends[index]), turn_ends[index].seq) for index in indexes
        ]
        contexts = await fetch_contexts(conn, workspace, targets)
        for index, context in zip(indexes, contexts, strict=True):
            results[index] = context or Exclusion(
                "failed", "The log lacks its start, so it cannot be read."
            )
    matches = [results[index] for index in range(len(turn_ends))]
    expression = await compile_rule_filter(cel, rule.definition)
    if expression:
        variables = await asyncio.to_thread(_build_filter_variables, expression, turn_ends, matches)
        for index, values in variables.items():
            matches[index] = await _apply_filter(expression, values) or matches[index]
    return matches


def _build_filter_variables(
    expression: Expression, turn_ends: Sequence[TurnEnd], matches: Sequence[Context | Exclusion]
) -> dict[int, dict[str, Any]]:
    """Return the filter's variables for each of `matches` that is a context, by index."""
    return {
        index: {
            **build_context_variables(context, expression.variables),
            "labels": turn_end.labels or {},
            "agent": turn_end.agent,
            "workspace_id": turn_end.workspace_id,
        }
        for index, (turn_end, context) in enumerate(zip(turn_ends, matches, strict=True))
        if not isinstance(context, Exclusion)
    }


async def _apply_filter(expression: Expression, values: dict[str, Any]) -> Exclusion | None:
    """Return an exclusion if the filter is false or fails for `values`."""
    try:
        if await expression.matches(values):
            return None
    except ExpressionFailed as error:
        return Exclusion("failed", f"The filter failed: {error}")
    return Exclusion("filtered", f"The filter `{expression.source}` is false for it.")


def _is_judging_pauses(rule: Rule) -> bool:
    """Return whether the rule also judges a turn when it pauses."""
    return "paused" in rule.definition.outcomes
