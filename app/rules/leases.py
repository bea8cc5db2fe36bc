"""Leases on queued turns. A lease expires unless the worker that claimed the turn renews it.

The lease's token fences every write, so a worker writes nothing for a turn that has been requeued,
erased or claimed by another worker.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from uuid import UUID, uuid4

from app.db.pool import Connection
from app.log.followers import fetch_cursors
from app.rules.queries import Rule
from app.rules.queue import RULE_FOLLOWER
from app.rules.selection import LAST_ACTIVITY_SQL, TurnEnd

MIN_RECLAIM_DELAY = timedelta(milliseconds=25)
MAX_RECLAIM_BACKOFF = timedelta(seconds=0.5)

_IS_DUE_SQL = """status = 'queued' AND due_at <= now()
                 AND (claimed_until IS NULL OR claimed_until < now())"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Lease:
    """A worker's lease on a row of `rule_outcomes`, with the turn that the row refers to."""

    outcome_id: int
    token: UUID
    turn_end: TurnEnd
    attempts: int
    """Including this one. Each earlier attempt ended with an expired lease."""
    queued_for: timedelta
    traceparent: str | None
    """From the turn's webhook."""
    trace_id: str | None
    """From the log."""


async def fetch_rules_with_due_turns(conn: Connection, *, is_live: bool) -> list[Rule]:
    """Return every tenant's unpaused rules that have a due turn in the live or backfill queue."""
    rows = await conn.fetch(
        f"""SELECT rules.* FROM rules, LATERAL (
                SELECT FROM rule_outcomes WHERE rule = rules.key AND live = $1 AND {_IS_DUE_SQL}
                ORDER BY due_at LIMIT 1
            ) due WHERE NOT paused""",
        is_live,
    )
    return [Rule.from_row(row) for row in rows]


async def claim_turns(
    conn: Connection,
    rule: Rule,
    *,
    is_live: bool,
    limit: int,
    excluded_ids: Collection[int],
    duration: timedelta,
) -> list[Lease]:
    """Lease up to `limit` of the rule's due turns for `duration`, the longest due first.

    `excluded_ids` are the outcome ids that this worker is still processing.
    """
    token = uuid4()
    rows = await conn.fetch(
        f"""WITH claimed AS (
                UPDATE rule_outcomes
                SET claim = $5, claimed_until = now() + $6, attempts = attempts + 1
                WHERE id = ANY(ARRAY(
                    SELECT id FROM rule_outcomes
                    WHERE rule = $1 AND live = $2 AND {_IS_DUE_SQL} AND id <> ALL($4)
                    ORDER BY due_at, seq LIMIT $3 FOR NO KEY UPDATE SKIP LOCKED
                )) RETURNING *
            )
            SELECT id, workspace, thread_id, run_id, outcome, seq, ended_at, attempts,
                   (SELECT id FROM workspaces WHERE key = claimed.workspace) AS workspace_id,
                   now() - updated_at AS queued_for, agent, trace_id, labels, traceparent
            FROM claimed LEFT JOIN LATERAL (
                SELECT agent, trace_id FROM turns
                WHERE workspace = claimed.workspace AND run_id = claimed.run_id LIMIT 1
            ) turn ON true LEFT JOIN LATERAL (
                SELECT labels, traceparent FROM webhooks
                WHERE workspace = claimed.workspace AND run_id = claimed.run_id LIMIT 1
            ) webhook ON true
            ORDER BY due_at, seq""",
        rule.key,
        is_live,
        limit,
        excluded_ids,
        token,
        duration,
    )
    return [
        Lease(
            outcome_id=row["id"],
            token=token,
            turn_end=TurnEnd(**{field.name: row[field.name] for field in fields(TurnEnd)}),
            attempts=row["attempts"],
            queued_for=row["queued_for"],
            traceparent=row["traceparent"],
            trace_id=row["trace_id"],
        )
        for row in rows
    ]


async def renew_leases(
    conn: Connection, leases: Collection[Lease], duration: timedelta
) -> list[Lease]:
    """Extend `leases` to `duration` from now, and return those that have been lost.

    A locked row is skipped: it is about to lose its lease, or the next renewal extends it.
    """
    await conn.execute(
        """UPDATE rule_outcomes SET claimed_until = now() + $3 WHERE id = ANY(ARRAY(
               SELECT id FROM rule_outcomes WHERE id = ANY($1) AND claim = ANY($2)
               FOR NO KEY UPDATE SKIP LOCKED
           ))""",
        [lease.outcome_id for lease in leases],
        {lease.token for lease in leases},
        duration,
    )
    rows = await conn.fetch(
        "SELECT id, claim FROM rule_outcomes WHERE id = ANY($1)",
        [lease.outcome_id for lease in leases],
    )
    tokens = {row["id"]: row["claim"] for row in rows}
    return [lease for lease in leases if tokens.get(lease.outcome_id) != lease.token]


async def lock_leased_rows(conn: Connection, leases: Collection[Lease]) -> dict[int, UUID | None]:
    """Lock the rows of `leases` until the commit, and return their current tokens by outcome id."""
    rows = await conn.fetch(
        """SELECT id, claim FROM rule_outcomes WHERE id = ANY($1)
           ORDER BY workspace, thread_id, subject FOR NO KEY UPDATE""",
        {lease.outcome_id for lease in leases},
    )
    return {row["id"]: row["claim"] for row in rows}


async def release_leases(conn: Connection, leases: Collection[Lease]) -> timedelta:
    """Return one or more turns to the queue, without counting the attempt.

    Returns the delay before they can be claimed again, which grows with their time in the queue.
    A locked row is skipped, and its lease expires.
    """
    queued_for = min(lease.queued_for for lease in leases)
    delay = MIN_RECLAIM_DELAY + min(queued_for / 4, MAX_RECLAIM_BACKOFF)
    await conn.execute(
        """UPDATE rule_outcomes
           SET claim = NULL, claimed_until = now() + $3, attempts = attempts - 1
           WHERE id = ANY(ARRAY(
               SELECT id FROM rule_outcomes WHERE id = ANY($1) AND claim = ANY($2)
               FOR NO KEY UPDATE SKIP LOCKED
           ))""",
        [lease.outcome_id for lease in leases],
        {lease.token for lease in leases},
        delay,
    )
    return delay


async def select_quiet_threads(
    conn: Connection, rule: Rule, leases: Sequence[Lease]
) -> list[Lease]:
    """Return the leases whose threads have had no activity for the rule's `quiet_for`.

    Each thread's `seq` advances to its last activity, and its `due_at` to `quiet_for` after that.
    Activity that the follower has not processed moves neither, and the thread is not quiet.
    """
    enqueued_seqs = await fetch_cursors(
        conn, RULE_FOLLOWER, {lease.turn_end.workspace for lease in leases}
    )
    rows = await conn.fetch(
        f"""WITH active AS (
                SELECT thread.id, activity.seq, least(activity.ts, now()) + $3 AS quiet_at,
                       activity.seq <= (
                           SELECT seq FROM unnest($4::bigint[], $5::bigint[]) AS enqueued (key, seq)
                           WHERE key = thread.workspace
                       ) AS is_processed
                FROM rule_outcomes thread, LATERAL ({LAST_ACTIVITY_SQL}) activity
                WHERE thread.id = ANY($1) AND thread.claim = ANY($2)
                ORDER BY thread.workspace, thread.thread_id FOR NO KEY UPDATE OF thread
            )
            UPDATE rule_outcomes thread
            SET seq = CASE WHEN is_processed THEN active.seq ELSE thread.seq END,
                due_at = CASE WHEN is_processed THEN greatest(quiet_at, due_at) ELSE due_at END
            FROM active WHERE thread.id = active.id
            RETURNING thread.id, thread.seq, is_processed AND quiet_at <= now() AS is_quiet""",
        [lease.outcome_id for lease in leases],
        {lease.token for lease in leases},
        rule.definition.quiet_for,
        list(enqueued_seqs),
        list(enqueued_seqs.values()),
    )
    rows_by_id = {row["id"]: row for row in rows}
    quiet_leases = []
    for lease in leases:
        row = rows_by_id.get(lease.outcome_id)
        if row is None:  # No activity since the turn.
            quiet_leases.append(lease)
        elif row["is_quiet"]:
            quiet_leases.append(replace(lease, turn_end=replace(lease.turn_end, seq=row["seq"])))
    return quiet_leases


async def reserve_verdicts(conn: Connection, leases: Mapping[UUID, Lease]) -> set[UUID]:
    """Reserve each verdict id for its lease, unless another lease has it. Return those reserved.

    This stops two rules from paying for one verdict. A reservation ends when its verdict is
    stored, so look for stored verdicts after this call, and not before.
    """
    rows = await conn.fetch(
        """INSERT INTO verdicts_under_way AS reservation (verdict, outcome, claim)
           SELECT * FROM unnest($1::uuid[], $2::bigint[], $3::uuid[])
               AS requested (verdict, outcome_id, claim)
           WHERE EXISTS (SELECT FROM rule_outcomes WHERE id = requested.outcome_id FOR KEY SHARE)
           ORDER BY verdict
           ON CONFLICT (verdict) DO UPDATE
           SET outcome = excluded.outcome, claim = excluded.claim, created_at = now()
           WHERE reservation.claim = excluded.claim
              OR reservation.created_at < now() AND NOT EXISTS (
                  SELECT FROM rule_outcomes WHERE id = reservation.outcome
                    AND claim = reservation.claim AND claimed_until > now()
              )
           RETURNING verdict""",
        list(leases),
        [lease.outcome_id for lease in leases.values()],
        [lease.token for lease in leases.values()],
    )
    return {row["verdict"] for row in rows}


async def release_verdicts(
    conn: Connection, verdict_ids: Collection[UUID], leases: Collection[Lease]
) -> None:
    """Delete the reservations that `leases` have on `verdict_ids`."""
    await conn.execute(
        """DELETE FROM verdicts_under_way WHERE verdict = ANY(ARRAY(
               SELECT verdict FROM verdicts_under_way WHERE verdict = ANY($1) AND claim = ANY($2)
               ORDER BY verdict FOR UPDATE
           ))""",
        verdict_ids,
        {lease.token for lease in leases},
    )
