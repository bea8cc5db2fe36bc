"""Saves, pauses and retries rules. No change loses a queued turn; only a retry judges one again."""

from string.templatelib import Template

from app.base.errors import Conflict
from app.base.times import MIN_TIMESTAMP
from app.db.locks import Lock, acquire_lock
from app.db.notifications import send_notification
from app.db.pool import Connection
from app.db.statements import execute_statement
from app.rules.evaluations import load_rule_judges
from app.rules.queries import Rule, find_rule
from app.rules.queue import QUEUE_TOPIC, start_backfill
from app.rules.schemas import RuleRequest, RuleRetry
from app.rules.selection import compile_rule_filter
from app.service import Service

_MATCHING_FIELDS = ("outcomes", "workspaces", "sample_rate", "salt", "filter")

_REQUEUE_ASSIGNMENTS = t"""status = 'queued', updated_at = now(), reason = NULL, versions = NULL,
                           results = NULL, live = false, due_at = now(), attempts = 0"""


async def save_rule(
    conn: Connection, service: Service, tenant: str, name: str, request: RuleRequest
) -> None:
    """Create or replace a rule, in the caller's transaction.

    A request with `since` enqueues every later turn that has not reached the rule's judges yet.

    Raises:
        InvalidRequest: The filter is invalid, or the rule cannot use one of its judges.
        Conflict: The request changes `on`.
    """
    definition = request.definition
    await compile_rule_filter(service.cel, definition)
    await acquire_lock(conn, Lock.RULE, tenant, name)
    # Keeps the judges from being deleted between this check and the commit.
    await acquire_lock(conn, Lock.JUDGES, tenant, shared=True)
    await load_rule_judges(conn, service, tenant, definition)
    old_rule = await find_rule(conn, tenant, name)
    if old_rule and old_rule.definition.on != definition.on:
        raise Conflict(
            f"`{name}` is on {old_rule.definition.on}s, and its queue and outcomes would be lost. "
            "Give the new rule another name, or delete this one first."
        )
    [row] = await conn.fetch(
        """INSERT INTO rules AS stored (tenant, name, definition, since, paused)
           VALUES ($1, $2, $3, coalesce($4, now()), coalesce($5, false))
           ON CONFLICT (tenant, name) DO UPDATE
           SET definition = $3, since = coalesce($4, stored.since),
               paused = coalesce($5, stored.paused), updated_at = now()
           RETURNING *""",
        tenant,
        name,
        definition,
        request.since,
        request.paused,
    )
    rule = Rule.from_row(row)
    if old_rule is None or request.since:
        await start_backfill(conn, rule)
    if old_rule and request.since and not _has_same_matching(old_rule, rule):
        is_excluded = t"status <> 'queued' AND results IS NULL AND ended_at > {rule.since}"
        await _update_outcomes(conn, rule, _REQUEUE_ASSIGNMENTS, is_excluded)
    if old_rule and old_rule.definition.quiet_for != definition.quiet_for:
        assignment = t"due_at = due_at - {old_rule.definition.quiet_for} + {definition.quiet_for}"
        await _update_outcomes(conn, rule, assignment, t"status = 'queued'")
    await send_notification(conn, QUEUE_TOPIC)


async def set_paused(conn: Connection, rule: Rule, *, is_paused: bool) -> None:
    """Pause or resume a rule. A paused rule still enqueues turns, but no worker claims them."""
    await conn.execute(
        "UPDATE rules SET paused = $2, updated_at = now() WHERE key = $1", rule.key, is_paused
    )
    await send_notification(conn, QUEUE_TOPIC)


async def retry_outcomes(conn: Connection, rule: Rule, request: RuleRetry) -> int:
    """Move the outcomes that `request` selects to the backfill queue, and return their number."""
    await conn.execute("SELECT FROM rules WHERE key = $1 FOR KEY SHARE", rule.key)
    await send_notification(conn, QUEUE_TOPIC)
    since = max(request.since or MIN_TIMESTAMP, rule.since)
    condition = t"status = ANY({request.statuses}::text[]) AND ended_at > {since}"
    return await _update_outcomes(conn, rule, _REQUEUE_ASSIGNMENTS, condition)


def _has_same_matching(old_rule: Rule, new_rule: Rule) -> bool:
    """Return whether two versions of a rule pass the same turns to their judges."""
    return old_rule.since == new_rule.since and all(
        getattr(old_rule.definition, field) == getattr(new_rule.definition, field)
        for field in _MATCHING_FIELDS
    )


async def _update_outcomes(
    conn: Connection, rule: Rule, assignments: Template, condition: Template
) -> int:
    """Update the rule's outcomes that meet `condition`, in lock order, and return their number."""
    return await execute_statement(
        conn,
        t"""UPDATE rule_outcomes SET {assignments} WHERE id = ANY(ARRAY(
                SELECT id FROM rule_outcomes WHERE rule = {rule.key} AND {condition}
                ORDER BY workspace, thread_id, subject FOR NO KEY UPDATE
            ))""",
    )
