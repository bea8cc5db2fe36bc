"""Reports what rules did: each rule's totals, its outcomes, and each turn's outcome per rule."""

from typing import get_args

from app.base.times import Timestamp
from app.budgets.queries import get_spending
from app.db.pagination import Page, PageRequest, build_page, decode_cursor
from app.db.pool import Connection, Row
from app.db.statements import fetch_rows
from app.log.followers import fetch_cursors
from app.log.schemas import SequenceNumber
from app.log.workspaces import Workspace
from app.rules.queries import Rule, fetch_all_rules
from app.rules.queue import RULE_FOLLOWER
from app.rules.schemas import RuleCounts, RuleDetails, RuleOutcome, RuleStatus
from app.rules.selection import Turn, fetch_turns_by_id, get_skip_reason, select_turn_end

_SELECT_OUTCOMES = t"""
    SELECT *, (SELECT id FROM workspaces WHERE key = rule_outcomes.workspace) AS workspace_id,
           due_at <= now() AS is_due, claim IS NOT NULL AND claimed_until > now() AS is_leased
    FROM rule_outcomes"""


async def describe_rule(conn: Connection, rule: Rule, *, is_settled: bool) -> RuleDetails:
    """Return a rule with its counts, spending, lag and last error. Call it in a snapshot.

    `is_settled` is whether every stored turn has been enqueued.
    """
    [row] = await conn.fetch(
        """SELECT evaluations AS total_evaluations, cost AS total_cost, created_at, updated_at,
                  (SELECT greatest(extract(epoch FROM now() - min(due_at)), 0)::float
                   FROM rule_outcomes
                   WHERE rule = $1 AND status = 'queued' AND live = true) AS live_lag,
                  (SELECT greatest(extract(epoch FROM now() - min(due_at)), 0)::float
                   FROM rule_outcomes
                   WHERE rule = $1 AND status = 'queued' AND live = false) AS backfill_lag
           FROM rules WHERE key = $1""",
        rule.key,
    )
    count_rows = await conn.fetch(
        "SELECT status, count(*) FROM rule_outcomes WHERE rule = $1 GROUP BY status", rule.key
    )
    counts = RuleCounts(**{count_row["status"]: count_row["count"] for count_row in count_rows})
    last_error = None
    if counts.failed:
        failures = await list_outcomes(conn, rule, PageRequest(limit=1), status="failed")
        last_error = failures.items[0]
    return RuleDetails(
        **rule.definition.model_dump(),
        **row,
        name=rule.name,
        since=rule.since,
        paused=rule.is_paused,
        counts=counts,
        settled=is_settled,
        spending=await get_spending(conn, rule.budget),
        lag=max(row["live_lag"], row["backfill_lag"]),
        last_error=last_error,
    )


async def list_outcomes(
    conn: Connection, rule: Rule, page: PageRequest, *, status: RuleStatus | None
) -> Page[RuleOutcome]:
    """Return a page of a rule's outcomes, the most recently updated first.

    The index starts with the status, so this reads a page of each status and merges them.
    """
    statuses = [status] if status else list(get_args(RuleStatus))
    condition = t"rule = {rule.key} AND status = requested.status"
    if page.cursor:
        updated_at, outcome_id = decode_cursor(page.cursor, tuple[Timestamp, SequenceNumber])
        condition += t" AND (updated_at, id) < ({updated_at}, {outcome_id})"
    order_and_limit = t"ORDER BY updated_at DESC, id DESC LIMIT {page.limit + 1}"
    rows = await fetch_rows(
        conn,
        t"""SELECT outcomes.* FROM unnest({statuses}::text[]) AS requested (status),
                LATERAL ({_SELECT_OUTCOMES} WHERE {condition} {order_and_limit}) outcomes
            {order_and_limit}""",
    )
    row_page = build_page(rows, page, lambda row: (row["updated_at"], row["id"]))
    outcomes = [_build_outcome(rule, row) for row in row_page.items]
    return Page(items=outcomes, next_cursor=row_page.next_cursor)


async def fetch_turn_outcomes(
    conn: Connection, workspace: Workspace, run_ids: list[str]
) -> dict[str, list[RuleOutcome]]:
    """Return one outcome per rule for each of `run_ids`, by run id. Call it in a snapshot."""
    rules = await fetch_all_rules(conn, workspace.tenant)
    if not rules:
        return {run_id: [] for run_id in run_ids}
    turns = await fetch_turns_by_id(conn, workspace.key, run_ids)
    thread_ids = list({turn.thread_id for turn in turns})
    rows = await fetch_rows(
        conn,
        t"""{_SELECT_OUTCOMES} WHERE workspace = {workspace.key}
              AND thread_id = ANY({thread_ids}::text[])
              AND subject = ANY({thread_ids + run_ids}::text[])""",
    )
    rows_by_subject = {(row["rule"], row["subject"]): row for row in rows}
    enqueued_seqs = await fetch_cursors(conn, RULE_FOLLOWER, [workspace.key])
    backfill_rows = await conn.fetch(
        "SELECT rule FROM rule_backfills WHERE rule = ANY($1)", [rule.key for rule in rules]
    )
    backfilling_keys = {row["rule"] for row in backfill_rows}

    def get_outcome(rule: Rule, turn: Turn) -> RuleOutcome:
        row = rows_by_subject.get((rule.key, turn.thread_id if rule.is_on_threads else turn.run_id))
        if row is not None and row["seq"] >= turn.start_seq:
            return _build_outcome(rule, row)
        enqueued_seq = 0 if rule.key in backfilling_keys else enqueued_seqs[workspace.key]
        return _infer_outcome(rule, turn, enqueued_seq)

    return {turn.run_id: [get_outcome(rule, turn) for rule in rules] for turn in turns}


def _build_outcome(rule: Rule, row: Row) -> RuleOutcome:
    """Convert a row of `rule_outcomes` to the API's `RuleOutcome`."""
    is_queued = row["status"] == "queued"
    return RuleOutcome(
        rule=rule.name,
        on=rule.definition.on,
        workspace_id=row["workspace_id"],
        thread_id=row["thread_id"],
        run_id=row["run_id"],
        status=row["status"],
        reason=_get_queued_reason(rule, row) if is_queued else row["reason"],
        results=row["results"] or [],
        ended_at=row["ended_at"],
        updated_at=row["updated_at"],
        due_at=row["due_at"] if is_queued else None,
    )


def _get_queued_reason(rule: Rule, row: Row) -> str:
    """Return the sentence that explains why a row of `rule_outcomes` is still `queued`."""
    if row["is_leased"]:
        return "It is being judged."
    if rule.is_paused:
        return f"The rule is paused. POST /rules/{rule.name}/resume lets it go on."
    if not row["is_due"]:
        return "The thread has not been quiet for long enough yet."
    return "It is waiting for a worker."


def _infer_outcome(rule: Rule, turn: Turn, enqueued_seq: int) -> RuleOutcome:
    """Return the outcome of a turn that has no row: the rule skips it, or has not enqueued it.

    The rule has processed the turn's log up to `enqueued_seq`.
    """
    status, reason = "skipped", "The turn has not ended."
    if select_turn_end(rule, turn) is None:
        if turn.status != "running":
            reason = get_skip_reason(rule, turn.list_ends()[0]) or reason
    elif turn.end_seq is not None and turn.end_seq <= enqueued_seq:
        reason = (
            "It came before the rule was changed to select it. "
            "PUT the rule with its `since` to have it judged."
        )
    else:
        status, reason = "queued", "The rule has not reached this part of the log yet."
    return RuleOutcome(
        rule=rule.name,
        on=rule.definition.on,
        workspace_id=turn.workspace_id,
        thread_id=turn.thread_id,
        run_id=turn.run_id,
        status=status,
        reason=reason,
        ended_at=turn.ended_at,
    )
