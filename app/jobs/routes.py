"""The `/jobs` routes."""

from app.auth.authorization import Admin, Reader, create_authenticated_router
from app.http.dependencies import CurrentService, RequestedPage, Transaction, WaitSeconds
from app.jobs import queries
from app.jobs.schemas import Job, JobPage, JobStatus

router = create_authenticated_router("jobs")


@router.get("/jobs")
async def list_jobs(
    caller: Reader,
    conn: Transaction,
    page: RequestedPage,
    kind: str | None = None,
    status: JobStatus | None = None,
) -> JobPage:
    """List jobs, newest first."""
    jobs = await queries.list_jobs(conn, caller.tenant, page, kind=kind, status=status)
    return JobPage.from_page(jobs)


@router.get("/jobs/{job_id}")
async def get_job(
    job_id: str, caller: Reader, service: CurrentService, wait: WaitSeconds = 0
) -> Job:
    """Return a job. With `wait`, respond as soon as the job ends or the time is up."""

    async def read_job() -> Job:
        async with service.db.connection() as conn:
            return await queries.get_job(conn, caller.tenant, job_id)

    return await service.notifier.poll_until(
        queries.JOB_ENDED_TOPIC, job_id, read_job, timeout=wait, is_done=lambda job: job.ended_at
    )


@router.post("/jobs/{job_id}/cancel")
async def cancel_job(job_id: str, caller: Admin, conn: Transaction) -> Job:
    """Cancel a job. A job that has already ended is unchanged."""
    return await queries.cancel_job(conn, caller.tenant, job_id)


@router.delete("/jobs/{job_id}", status_code=204)
async def delete_job(job_id: str, caller: Admin, conn: Transaction) -> None:
    """Delete the record of a job that has ended. The resource that it created remains."""
    await queries.delete_job(conn, caller.tenant, job_id)
