"""The follower that derives the rows of `threads`, `drafts` and `completions` from the log."""

from app.db.pool import Connection
from app.log.followers import Follower, LogRange
from app.log.indexer import INDEXER
from app.measures.completions import record_feedback_completions
from app.measures.drafts import record_rejected_proposals, refresh_drafts

# Stores, for each thread in the range, the timestamps that decide its drop-off for any window.
# The whole thread is reread, since with clock skew a new envelope can precede any earlier one.
# As in evalr, order is by time, and a person's activity at the agent's timestamp is not a reply.
_REFRESH_THREADS_SQL = """
    INSERT INTO threads (workspace, thread_id, at, agent_at, reply_delay, proposal_at, completed,
                         last_turn, agent, run_id, artifact_kind)
    SELECT $1, changed.thread_id, at, agent_at,
           (SELECT extract(epoch FROM min(ts) - agent_at) * 1000000
            FROM unnest(people_at) AS ts WHERE ts > agent_at),
           (SELECT min(ts) FROM unnest(proposed, proposed_at) AS proposal (id, ts)
            WHERE id <> ALL(coalesce(resolved, '{}'))),
           completed, turns.status, turns.agent, turns.run_id,
           (SELECT body -> 'event' ->> 'kind' FROM envelopes
            WHERE workspace = $1 AND seq = last_change)
    FROM (
        SELECT DISTINCT thread_id FROM envelopes
        WHERE workspace = $1 AND seq > $2 AND seq <= $3 AND thread_id IS NOT NULL
    ) changed
    CROSS JOIN LATERAL (
        SELECT (array_agg(ts ORDER BY seq))[1] AS at,
               max(ts) FILTER (WHERE role = 'agent') AS agent_at,
               array_agg(ts) FILTER (WHERE role = 'person') AS people_at,
               array_agg(ref) FILTER (WHERE type = 'proposal_created') AS proposed,
               array_agg(ts) FILTER (WHERE type = 'proposal_created') AS proposed_at,
               array_agg(ref) FILTER (WHERE type = 'proposal_resolved') AS resolved,
               (array_agg((body -> 'event' -> 'value' -> 'completed')::text = 'true'
                          ORDER BY seq DESC)
                FILTER (WHERE type = 'feedback_given' AND ref = 'task_completion'
                          AND role = 'person'
                          AND json_typeof(body -> 'event' -> 'value' -> 'completed') = 'boolean')
               )[1] AS completed,
               (array_agg(run_id ORDER BY seq DESC) FILTER (WHERE type = 'run_started'))[1]
                   AS last_run,
               max(seq) FILTER (WHERE type IN ('artifact_created', 'artifact_changed'))
                   AS last_change
        FROM envelopes WHERE workspace = $1 AND thread_id = changed.thread_id AND seq <= $3
    ) activity
    LEFT JOIN LATERAL (
        SELECT * FROM turns WHERE workspace = $1 AND run_id = last_run LIMIT 1
    ) turns ON true
    ON CONFLICT (workspace, thread_id) DO UPDATE
    SET agent_at = excluded.agent_at, reply_delay = excluded.reply_delay,
        proposal_at = excluded.proposal_at, completed = excluded.completed,
        last_turn = excluded.last_turn, agent = excluded.agent, run_id = excluded.run_id,
        artifact_kind = excluded.artifact_kind"""


async def _project_range(conn: Connection, log_range: LogRange) -> None:
    """Update `threads`, `drafts` and `completions` from the envelopes in `log_range`."""
    await conn.execute(_REFRESH_THREADS_SQL, *log_range.bounds)
    await refresh_drafts(conn, log_range)
    await record_rejected_proposals(conn, log_range)
    # Last, since rules that store verdicts wait for the rows that it locks.
    await record_feedback_completions(conn, log_range)


MEASURES_FOLLOWER = Follower("measures", _project_range, upstream=INDEXER)
