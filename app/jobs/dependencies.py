"""The dependency through which a route submits a job, and so honours `Idempotency-Key`."""

import hashlib
from typing import Annotated

from fastapi import Depends, Header, Request, Response

from app.auth.authorization import Admin
from app.http.dependencies import Transaction
from app.jobs.queries import IdempotencyKey, JobSubmitter, find_job_by_idempotency_key
from app.jobs.schemas import Job


class JobAlreadySubmitted(Exception):
    """The request repeats an earlier one, so its route is skipped."""

    def __init__(self, job: Job) -> None:
        self.job = job


async def respond_with_existing_job(_request: Request, error: Exception) -> Response:
    """Handle `JobAlreadySubmitted` by returning the earlier request's job."""
    assert isinstance(error, JobAlreadySubmitted)
    return Response(error.job.model_dump_json(), 202, media_type="application/json")


async def _create_job_submitter(
    request: Request,
    caller: Admin,
    conn: Transaction,
    header: Annotated[
        str | None,
        Header(
            alias="Idempotency-Key",
            max_length=255,
            description="Repeating a request with the same key returns the same job",
        ),
    ] = None,
) -> JobSubmitter:
    """Return a request's `JobSubmitter`, or raise `JobAlreadySubmitted` for a repeated request."""
    if not header:
        return JobSubmitter(conn, caller.tenant)
    digest = hashlib.sha256(f"{request.method} {request.url.path}?{request.url.query}\n".encode())
    digest.update(await request.body())
    key = IdempotencyKey(header, digest.digest())
    if job := await find_job_by_idempotency_key(conn, caller.tenant, key):
        raise JobAlreadySubmitted(job)
    return JobSubmitter(conn, caller.tenant, key)


CurrentJobSubmitter = Annotated[JobSubmitter, Depends(_create_job_submitter, scope="function")]
"""Requires the `admin` scope, and submits in the request's `Transaction`."""
