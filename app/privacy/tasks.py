"""The erasure and reset jobs, and the task that finishes interrupted ones."""

from app.jobs.periodic import PeriodicTask
from app.jobs.runner import JobKind, RunningJob
from app.log.followers import catch_up_follower
from app.log.indexer import INDEXER
from app.log.workspaces import find_workspace_by_key
from app.privacy.schemas import ErasureResult
from app.privacy.state import ErasureParams
from app.privacy.tenants import finish_tenant_erasure
from app.privacy.workspaces import finish_erasure
from app.service import Service


async def run_erasure_job(job: RunningJob) -> ErasureResult | None:
    """Erase a thread or a workspace, or reset a workspace."""
    params = ErasureParams(**job.params)
    if params.kind == "thread":  # Index first, so that it does not happen while deliveries wait.
        async with job.service.db.connection() as conn:
            workspace = await find_workspace_by_key(conn, params.workspace)
        if workspace:
            await catch_up_follower(job.service, INDEXER, [workspace])
    return await finish_erasure(job.service, job.tenant, job.id, params, job.report_progress)


async def finish_abandoned_erasures(service: Service) -> None:
    """Finish each erasure whose job or command stopped midway, and delete completed records."""
    async with service.db.connection() as conn:
        rows = await conn.fetch(
            """SELECT erasures.*, status FROM erasures LEFT JOIN jobs ON jobs.id = erasures.id
               WHERE status IS NULL OR ended_at IS NOT NULL"""
        )
    for row in rows:
        if row["kind"] == "tenant":
            await finish_tenant_erasure(service.db, row["tenant"])
        elif row["status"] != "succeeded":
            await finish_erasure(service, row["tenant"], row["id"], ErasureParams(**row))
        async with service.db.connection() as conn:
            await conn.execute("DELETE FROM erasures WHERE id = $1 AND cleared", row["id"])


ERASURE_JOB = JobKind("erasure", run_erasure_job)
RESET_JOB = JobKind("reset", run_erasure_job)

JOB_KINDS = [ERASURE_JOB, RESET_JOB]
PERIODIC_TASKS = [
    PeriodicTask("finish abandoned erasures", finish_abandoned_erasures, poll_intervals=2)
]
