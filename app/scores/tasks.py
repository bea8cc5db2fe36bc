"""The job that resends a tenant's scores, and the periodic tasks that score and mirror."""

from app.catalog.queries import FEEDBACK_TYPE_SAVED_TOPIC
from app.jobs.periodic import PeriodicTask
from app.jobs.runner import JobKind, RunningJob
from app.log.workspaces import get_workspaces
from app.scores.mirrors import dispatch_mirrors
from app.scores.outbox import LANGFUSE_MIRROR, reset_retry_delays
from app.scores.scorer import rescore_untyped_feedback, score_new_verdicts
from app.scores.storage import enqueue_workspace_scores, lock_scores
from app.verdicts.write_back import VERDICTS_TOPIC

SCORING_COOLDOWN_SECONDS = 0.1


async def resend_scores(job: RunningJob) -> dict[str, int]:
    """Enqueue all of a tenant's scores for Langfuse again, one workspace per transaction."""
    db = job.service.db
    async with db.connection() as conn:
        workspaces = await get_workspaces(conn, job.tenant, None)
    queued_count = 0
    for completed_count, workspace in enumerate(workspaces, 1):
        async with db.transaction() as conn:
            await lock_scores(conn, [workspace.key])
            queued_count += await enqueue_workspace_scores(conn, workspace.key, LANGFUSE_MIRROR)
        await job.report_progress(completed_count, len(workspaces))
    async with db.transaction() as conn:
        await reset_retry_delays(conn, job.tenant)
    return {"queued": queued_count}


RESEND_JOB = JobKind("resend_scores", resend_scores)

JOB_KINDS = [RESEND_JOB]
PERIODIC_TASKS = [
    PeriodicTask(
        "score new verdicts",
        score_new_verdicts,
        wake_topic=VERDICTS_TOPIC,
        cooldown_seconds=SCORING_COOLDOWN_SECONDS,
    ),
    PeriodicTask(
        "rescore untyped feedback",
        rescore_untyped_feedback,
        wake_topic=FEEDBACK_TYPE_SAVED_TOPIC,
        cooldown_seconds=SCORING_COOLDOWN_SECONDS,
    ),
    PeriodicTask("dispatch mirrors", dispatch_mirrors),
]
