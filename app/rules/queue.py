"""Enqueues the turns that a rule selects, as rows of `rule_outcomes` with the status `queued`.

A follower enqueues the turns that are indexed after a rule is saved, and a backfill those indexed
before. A turn that both find is enqueued once.

To avoid deadlocks, a transaction locks a row of `rules`, then of `rule_backfills`, then rows of
`rule_outcomes` in the order of `(workspace, thread_id, subject)`.
"""

import asyncio
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from pydantic import TypeAdapter

from app.db.notifications import send_notification
from app.db.pool import Connection
from app.log.followers import Follower, LogRange, wait_for_follower
from app.log.indexer import INDEXER
from app.log.workspaces import Workspace, get_workspaces
from app.rules.queries import Rule
from app.rules.selection import (
    ScanPosition,
    Turn,
    TurnEnd,
    fetch_ended_turns,
    get_subject_id,
    scan_turn_ends,
    select_latest_per_subject,
    select_turn_ends,
)
from app.service import Service

QUEUE_TOPIC = "rules"
"""Notified when a rule may have due turns. It is the follower's name, so each step notifies it."""

BACKFILL_TOPIC = "backfills"
"""Notified when a backfill starts, advances or ends."""

ENQUEUE_TIMEOUT_SECONDS = 2
MAX_LIVE_AGE = timedelta(minutes=10)
MAX_LIVE_SEQ_DISTANCE = 100
MIN_THREAD_DELAY = timedelta(seconds=2)
"""A thread of an old log is quiet at once, so it waits this long for the log's next delivery."""

_POSITION_ADAPTER = TypeAdapter(ScanPosition)


async def _enqueue_new_turns(conn: Connection, log_range: LogRange) -> None:
    """Enqueue the turns that end in `log_range`, for each rule of its tenant that selects them."""
    rows = await conn.fetch(
        "SELECT * FROM rules WHERE tenant = $1 ORDER BY key FOR KEY SHARE",
        log_range.workspace.tenant,
    )
    if not rows:
        return
    rules = [Rule.from_row(row) for row in rows]
    turns = await fetch_ended_turns(conn, log_range, rules)
    live_run_ids = {turn.run_id for turn in turns if _is_live(turn, log_range.workspace)}
    for rule in rules:
        await _enqueue_turn_ends(conn, rule, select_turn_ends(rule, turns), live_run_ids)


RULE_FOLLOWER = Follower(QUEUE_TOPIC, _enqueue_new_turns, upstream=INDEXER, cooldown_seconds=0.025)


async def wait_until_enqueued(
    service: Service, tenant: str, workspaces: Sequence[Workspace] | None = None
) -> bool:
    """Wait until rules have enqueued the stored turns of `workspaces`, by default all.

    It runs the follower's steps and the tenant's backfills itself, so it needs no worker. Returns
    whether they finished within `ENQUEUE_TIMEOUT_SECONDS`.
    """
    deadline = time.monotonic() + ENQUEUE_TIMEOUT_SECONDS
    if workspaces is None:
        async with service.db.connection() as conn:
            workspaces = await get_workspaces(conn, tenant, None)
    if not await wait_for_follower(
        service, RULE_FOLLOWER, workspaces, timeout=ENQUEUE_TIMEOUT_SECONDS, run_steps=True
    ):
        return False

    async def finish_backfills() -> bool:
        while True:
            async with service.db.connection() as conn:
                rows = await conn.fetch(
                    "SELECT rule FROM rule_backfills JOIN rules ON key = rule WHERE tenant = $1",
                    tenant,
                )
            has_advanced = False
            for row in rows:
                while await _advance_backfill(service, row["rule"]):
                    has_advanced = True
            if not has_advanced:
                return not rows

    with suppress(TimeoutError):  # It also interrupts a page that is waiting for a row lock.
        async with asyncio.timeout(deadline - time.monotonic()):
            return await service.notifier.poll_until(
                BACKFILL_TOPIC, tenant, finish_backfills, timeout=ENQUEUE_TIMEOUT_SECONDS
            )
    return False


async def start_backfill(conn: Connection, rule: Rule) -> None:
    """Start the rule's backfill, or restart it from its first turn."""
    await conn.execute(
        """INSERT INTO rule_backfills (rule, position) VALUES ($1, $2)
           ON CONFLICT (rule) DO UPDATE SET position = $2""",
        rule.key,
        ScanPosition(),
    )
    await send_notification(conn, BACKFILL_TOPIC, rule.tenant)


async def advance_backfills(service: Service) -> bool:
    """Enqueue one page of every backfill, and return whether any advanced."""
    async with service.db.connection() as conn:
        rows = await conn.fetch("SELECT rule FROM rule_backfills")
    results = [await _advance_backfill(service, row["rule"]) for row in rows]
    return any(results)


async def _advance_backfill(service: Service, rule_key: int) -> bool:
    """Enqueue a backfill's next page. Return `False` if the backfill has ended or is locked."""
    async with service.db.transaction() as conn:
        if not await conn.fetchval(
            "SELECT true FROM rules WHERE key = $1 FOR KEY SHARE SKIP LOCKED", rule_key
        ):
            return False
        position = await conn.fetchval(
            "SELECT position FROM rule_backfills WHERE rule = $1 FOR UPDATE SKIP LOCKED", rule_key
        )
        if position is None:
            return False
        # Read under the backfill's lock, so that the definition is the one `position` belongs to.
        [row] = await conn.fetch("SELECT * FROM rules WHERE key = $1", rule_key)
        rule = Rule.from_row(row)
        turn_ends, next_position = await scan_turn_ends(
            conn, rule, _POSITION_ADAPTER.validate_python(position)
        )
        await _enqueue_turn_ends(conn, rule, turn_ends, live_run_ids=())
        if next_position is None:
            await conn.execute("DELETE FROM rule_backfills WHERE rule = $1", rule_key)
        else:
            await conn.execute(
                "UPDATE rule_backfills SET position = $2 WHERE rule = $1", rule_key, next_position
            )
    service.notifier.queue_notification(QUEUE_TOPIC)
    service.notifier.queue_notification(BACKFILL_TOPIC, rule.tenant)
    return True


def _is_live(turn: Turn, workspace: Workspace) -> bool:
    """Return whether an ended turn goes in the live queue. Most of an imported log does not."""
    assert turn.ended_at is not None
    assert turn.end_seq is not None
    return (
        turn.labels is not None
        or datetime.now(UTC) - turn.ended_at < MAX_LIVE_AGE
        or workspace.head_seq - turn.end_seq < MAX_LIVE_SEQ_DISTANCE
    )


async def _enqueue_turn_ends(
    conn: Connection, rule: Rule, turn_ends: Sequence[TurnEnd], live_run_ids: Collection[str]
) -> None:
    """Enqueue each thread or run. One that has an outcome is requeued only for a higher `seq`."""
    rows = [
        {
            "workspace": turn_end.workspace,
            "thread_id": turn_end.thread_id,
            "subject": get_subject_id(rule, turn_end),
            "run_id": turn_end.run_id,
            "outcome": turn_end.outcome,
            "ended_at": turn_end.ended_at,
            "seq": turn_end.seq,
            "live": turn_end.run_id in live_run_ids,
        }
        for turn_end in select_latest_per_subject(rule, turn_ends)
    ]
    if not rows:
        return
    quiet_for = rule.definition.quiet_for or timedelta()
    await conn.execute(
        """INSERT INTO rule_outcomes AS stored (rule, workspace, thread_id, subject, run_id,
                                                outcome, ended_at, seq, live, status, due_at)
           SELECT $1, workspace, thread_id, subject, run_id, outcome, ended_at, seq, live, 'queued',
                  greatest(least(ended_at, now()) + $3, now() + $4)
           FROM json_populate_recordset(NULL::rule_outcomes, $2)
           ORDER BY workspace, thread_id, subject
           ON CONFLICT (workspace, thread_id, subject, rule) DO UPDATE
           SET run_id = excluded.run_id, outcome = excluded.outcome, ended_at = excluded.ended_at,
               seq = excluded.seq, live = excluded.live, due_at = excluded.due_at,
               status = 'queued', updated_at = now(), reason = NULL, versions = NULL,
               results = NULL, claim = NULL, claimed_until = NULL, attempts = 0
           WHERE excluded.seq > stored.seq""",
        rule.key,
        rows,
        quiet_for,
        min(quiet_for, MIN_THREAD_DELAY),
    )
