"""Stores each evaluator version's latest verdict on whether a thread was completed."""

from collections.abc import Iterable
from typing import NamedTuple

from artifactr import core

from app.base.identifiers import MAX_ID_BYTES
from app.catalog.feedback_types import TASK_COMPLETION
from app.db.pool import Connection
from app.log.followers import LogRange

_MAX_KEY_BYTES = 3 * MAX_ID_BYTES
"""The limit on a thread id, an evaluator and a version together, which must fit an index entry."""


class Completion(NamedTuple):
    """An evaluator version's verdict on whether a thread was completed."""

    workspace: int
    thread_id: str
    evaluator: str
    version: str
    seq: int
    """The log position at which the thread was judged."""
    completed: bool


async def record_verdict_completions(conn: Connection, completions: Iterable[Completion]) -> None:
    """Store the service's own verdicts, which count whether or not they are written back."""
    await _upsert_completions(conn, completions, from_log=False)


async def record_feedback_completions(conn: Connection, log_range: LogRange) -> None:
    """Store the `task_completion` feedback that evaluators gave in `log_range`.

    It never replaces one of the service's own verdicts, so writing those back changes nothing.
    """
    rows = await conn.fetch(
        """SELECT body FROM envelopes
           WHERE workspace = $1 AND seq > $2 AND seq <= $3 AND ref = $4 AND role = 'system'""",
        *log_range.bounds,
        TASK_COMPLETION.name,
    )
    envelopes = (core.Envelope.model_validate(row["body"]) for row in rows)
    completions = (_parse_completion(log_range.workspace.key, envelope) for envelope in envelopes)
    await _upsert_completions(conn, filter(None, completions), from_log=True)


def _parse_completion(workspace_key: int, envelope: core.Envelope) -> Completion | None:
    """Return the evaluator's verdict on a thread that `envelope` holds, if any."""
    actor, event = envelope.actor, envelope.event
    if not (
        isinstance(actor, core.EvaluatorActor)
        and isinstance(event, core.FeedbackGiven)
        and isinstance(event.target, core.ThreadTarget)
    ):
        return None
    thread_id, completed = event.target.thread_id, event.value.get("completed")
    key_bytes = len(f"{thread_id}{actor.participant}".encode())
    if not isinstance(completed, bool) or key_bytes > _MAX_KEY_BYTES:
        return None
    return Completion(workspace_key, thread_id, actor.name, actor.version, envelope.seq, completed)


async def _upsert_completions(
    conn: Connection, completions: Iterable[Completion], *, from_log: bool
) -> None:
    """Store each of `completions`, unless its thread has a later one from that judge version.

    The service's own verdict takes precedence over feedback `from_log`, whatever their `seq`.
    """
    # Sorted, so that concurrent transactions lock rows in the same order.
    rows = [(*completion, from_log) for completion in sorted(completions)]
    if rows:
        await conn.executemany(
            """INSERT INTO completions AS stored
                   (workspace, thread_id, evaluator, version, seq, completed, from_log)
               VALUES ($1, $2, $3, $4, $5, $6, $7)
               ON CONFLICT (workspace, thread_id, evaluator, version) DO UPDATE
               SET seq = $5, completed = $6, from_log = $7
               WHERE (NOT $7, $5) >= (NOT stored.from_log, stored.seq)""",
            rows,
        )
