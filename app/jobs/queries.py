"""Submits, reads, cancels and deletes jobs."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from app.base.errors import Conflict, InvalidRequest, NotFound
from app.base.identifiers import generate_id
from app.db.locks import Lock, acquire_lock
from app.db.notifications import send_notification
from app.db.pagination import Page, PageRequest, fetch_page
from app.db.pool import Connection, Row
from app.jobs.queue import enqueue_items
from app.jobs.schemas import Job, JobProgress, JobStatus
from app.jobs.tables import jobs

JOB_TASK_NAME = "job"
"""The queue task that runs jobs. Its payload is a job's id."""

JOB_ENDED_TOPIC = "job-ended"
"""Notified with a job's id when the job ends, or its current attempt loses its lease."""


@dataclass(frozen=True)
class IdempotencyKey:
    """An `Idempotency-Key` header, with a hash of the request that it came with."""

    value: str
    request_hash: bytes


@dataclass(frozen=True)
class JobSubmitter:
    """Submits a tenant's job in the transaction of `conn`."""

    conn: Connection
    tenant: str
    idempotency_key: IdempotencyKey | None = None

    async def submit_job(self, kind: str, params: Any, *, resource: str | None = None) -> Job:
        """Store and enqueue a job, which runs only if the transaction commits.

        `params` is JSON or a Pydantic model. `resource` is the path of what the job creates.
        """
        key = self.idempotency_key
        [row] = await self.conn.fetch(
            """INSERT INTO jobs (id, tenant, kind, params, resource, idempotency_key, request_hash)
               VALUES ($1, $2, $3, $4, $5, $6, $7) RETURNING *""",
            generate_id("job"),
            self.tenant,
            kind,
            params,
            resource,
            key and key.value,
            key and key.request_hash,
        )
        await enqueue_items(self.conn, JOB_TASK_NAME, [row["id"]])
        return _build_job(row)


async def find_job_by_idempotency_key(
    conn: Connection, tenant: str, key: IdempotencyKey
) -> Job | None:
    """Return the job that an earlier request submitted with `key`, if any.

    A concurrent request with the same key waits until this transaction ends.

    Raises:
        InvalidRequest: The key was used for a different request.
    """
    await acquire_lock(conn, Lock.IDEMPOTENCY_KEY, tenant, key.value)
    row = await conn.fetchrow(
        "SELECT * FROM jobs WHERE tenant = $1 AND idempotency_key = $2", tenant, key.value
    )
    if row and row["request_hash"] != key.request_hash:
        raise InvalidRequest(
            "This Idempotency-Key was used for another request. Use a new key for each.",
            code="idempotency_key_reused",
        )
    return _build_job(row) if row else None


async def get_job(conn: Connection, tenant: str, job_id: str) -> Job:
    """Return a tenant's job, or raise `NotFound`."""
    row = await conn.fetchrow("SELECT * FROM jobs WHERE tenant = $1 AND id = $2", tenant, job_id)
    if row is None:
        raise NotFound(f"There is no job `{job_id}`. GET /jobs lists them.")
    return _build_job(row)


async def is_job_active(conn: Connection, job_id: str) -> bool:
    """Return whether a job exists and has not ended."""
    return await conn.fetchval(
        "SELECT EXISTS (SELECT FROM jobs WHERE id = $1 AND ended_at IS NULL)", job_id
    )


async def list_jobs(
    conn: Connection, tenant: str, page: PageRequest, *, kind: str | None, status: JobStatus | None
) -> Page[Job]:
    """Return a page of a tenant's jobs, newest first, optionally filtered by kind and status."""
    query = sa.select(jobs).where(jobs.c.tenant == tenant)
    if kind is not None:
        query = query.where(jobs.c.kind == kind)
    if status is not None:
        query = query.where(jobs.c.status == status)
    return await fetch_page(
        conn, query, page, order_by=[jobs.c.id], build_item=_build_job, descending=True
    )


async def cancel_job(conn: Connection, tenant: str, job_id: str) -> Job:
    """Cancel a job and return it. A job that has already ended is unchanged."""
    await conn.execute(
        """UPDATE jobs SET status = 'cancelled', ended_at = now()
           WHERE tenant = $1 AND id = $2 AND ended_at IS NULL""",
        tenant,
        job_id,
    )
    job = await get_job(conn, tenant, job_id)
    await send_notification(conn, JOB_ENDED_TOPIC, job.id)
    return job


async def delete_job(conn: Connection, tenant: str, job_id: str) -> None:
    """Delete a job's record, or raise `Conflict` if the job has not ended."""
    job = await get_job(conn, tenant, job_id)
    if job.ended_at is None:
        raise Conflict("The job has not ended. Cancel it first.", code="job_running")
    await conn.execute("DELETE FROM jobs WHERE id = $1", job_id)


def _build_job(row: Row) -> Job:
    """Convert a row of `jobs` to the API's `Job`."""
    return Job(**row, progress=JobProgress(done=row["done"], total=row["total"]))
