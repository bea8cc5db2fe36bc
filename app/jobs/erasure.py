"""Removes from job records the messages that may quote erased text. Codes and counts remain."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from app.db.lifecycles import Condition, Lifecycle, TablePolicy
from app.db.notifications import send_notification
from app.db.pool import Connection
from app.db.statements import build_sql, execute_statement, fetch_rows
from app.jobs.queries import JOB_ENDED_TOPIC, cancel_job
from app.jobs.tables import jobs

TABLE_POLICIES = [TablePolicy(jobs, Lifecycle.TENANT)]

REDACTED_MESSAGE = "An erasure removed this message, since it may have quoted what was erased."

type JsonObject = dict[str, Any]


@dataclass(frozen=True)
class JobPolicy:
    """Declares what the result and the error of one kind of job may quote."""

    kind: str
    quotes: Literal["log", "examples", "nothing"]
    definition_parameter: str = ""
    """For `log`: the parameter whose `workspaces` lists the logs that it reads, or null for all."""
    redact_result: Callable[[JsonObject], JsonObject] = dict
    """For `log`: returns the result without the messages that may quote the log."""


async def restart_log_readers(
    conn: Connection, policy: JobPolicy, tenant: str, workspace_id: str
) -> None:
    """Restart the running jobs of a kind that read a workspace, so they discard what they read."""
    await restart_jobs(conn, _build_log_reader_condition(policy, tenant, workspace_id))


async def redact_log_readers(
    conn: Connection, policy: JobPolicy, tenant: str, workspace_id: str
) -> None:
    """Clear the parameters and messages of the ended jobs of a kind that read a workspace.

    A CEL error does not say which thread it quotes, so every message is removed. Call this after
    `restart_log_readers`, so that no job ends between the two.
    """
    is_reader = _build_log_reader_condition(policy, tenant, workspace_id)
    rows = await fetch_rows(
        conn,
        t"""SELECT id, result, error FROM {jobs}
            WHERE {is_reader} AND ended_at IS NOT NULL AND params::text <> '{{}}'""",
    )
    await conn.executemany(
        "UPDATE jobs SET params = '{}', result = $2, error = $3 WHERE id = $1",
        [
            (
                row["id"],
                row["result"] and policy.redact_result(row["result"]),
                row["error"] and {"code": row["error"]["code"], "detail": REDACTED_MESSAGE},
            )
            for row in rows
        ],
    )


async def redact_errors(conn: Connection, column: sa.Column[Any], condition: Condition) -> None:
    """Replace the message of each `JobError` in `column`, in the rows that match `condition`.

    An `over_budget` error keeps its message, which quotes nothing.
    """
    code = column["code"].as_string()
    redacted = sa.func.json_build_object("code", code, "detail", REDACTED_MESSAGE)
    await execute_statement(
        conn,
        sa.update(column.table).where(condition, code != "over_budget").values({column: redacted}),
    )


async def redact_job_errors(conn: Connection, condition: Condition) -> None:
    """Replace the error message of each job that matches `condition`."""
    await redact_errors(conn, jobs.c.error, condition)


async def redact_job_result(
    conn: Connection, job_id: str, redact: Callable[[JsonObject], JsonObject]
) -> None:
    """Replace a job's result, if it has one, with `redact(result)`."""
    if result := await conn.fetchval("SELECT result FROM jobs WHERE id = $1", job_id):
        await conn.execute("UPDATE jobs SET result = $2 WHERE id = $1", job_id, redact(result))


async def restart_jobs(conn: Connection, condition: Condition) -> None:
    """Invalidate the current attempt of each running job that matches `condition`.

    The attempt stores nothing more, and the job starts again. This does not count as a crash.
    """
    rows = await fetch_rows(
        conn,
        sa.update(jobs)
        .where(condition, jobs.c.status == "running")
        .values(starts=jobs.c.starts + 1, interruptions=jobs.c.interruptions + 1)
        .returning(jobs.c.id),
    )
    for row in rows:
        await send_notification(conn, JOB_ENDED_TOPIC, row["id"])


async def cancel_tenant_jobs(conn: Connection, tenant: str) -> None:
    """Cancel every job of a tenant that has not ended."""
    rows = await conn.fetch("SELECT id FROM jobs WHERE tenant = $1 AND ended_at IS NULL", tenant)
    for row in rows:
        await cancel_job(conn, tenant, row["id"])


def _build_log_reader_condition(policy: JobPolicy, tenant: str, workspace_id: str) -> Condition:
    """Build the condition that a tenant's job of `policy.kind` reads the workspace's log."""
    workspace_ids = t"(params -> {policy.definition_parameter})::jsonb -> 'workspaces'"
    reads_workspace = t"coalesce(nullif({workspace_ids}, 'null') ? {workspace_id}, true)"
    return sa.and_(jobs.c.tenant == tenant, jobs.c.kind == policy.kind, build_sql(reads_workspace))
