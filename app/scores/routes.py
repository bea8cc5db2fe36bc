"""The `/scores` routes."""

from typing import Annotated
from uuid import UUID

from fastapi import Query

from app.auth.authorization import Admin, Reader, create_authenticated_router
from app.http.dependencies import CurrentService, Transaction, WaitSeconds
from app.integrations.langfuse.clients import require_project
from app.jobs.dependencies import CurrentJobSubmitter
from app.jobs.schemas import Job
from app.scores import queries
from app.scores.outbox import reset_retry_delays
from app.scores.schemas import (
    ScoreAggregates,
    ScoreFilter,
    ScorePage,
    ScoreQuery,
    ScoreStatus,
    StoredScore,
)
from app.scores.scorer import wait_for_scoring
from app.scores.tasks import RESEND_JOB

router = create_authenticated_router("scores")


@router.get("/scores")
async def list_scores(
    query: Annotated[ScoreQuery, Query()], caller: Reader, service: CurrentService
) -> ScorePage:
    """List scores, newest first. They come from the log and verdicts, and are erased with them."""
    progress = await wait_for_scoring(service, caller.tenant, query.workspace, timeout=query.wait)
    async with service.db.snapshot() as conn:
        page = await queries.list_scores(conn, caller.tenant, progress.workspaces, query)
    return ScorePage.from_page(page, settled=progress.is_settled)


@router.get("/scores/aggregates")
async def aggregate_scores(
    query: Annotated[ScoreFilter, Query()], caller: Reader, service: CurrentService
) -> ScoreAggregates:
    """Aggregate each score name, for people and for each version of each judge.

    Only an actor's latest feedback on a target counts.
    """
    progress = await wait_for_scoring(service, caller.tenant, query.workspace, timeout=query.wait)
    async with service.db.snapshot() as conn:
        items = await queries.aggregate_scores(conn, caller.tenant, progress.workspaces, query)
    return ScoreAggregates(items=items, settled=progress.is_settled)


@router.get("/scores/status")
async def get_score_status(
    caller: Reader, service: CurrentService, wait: WaitSeconds = 0
) -> ScoreStatus:
    """Report what is not scored or mirrored yet, and why. `wait` waits for `settled`."""
    progress = await wait_for_scoring(service, caller.tenant, [], timeout=wait)
    async with service.db.snapshot() as conn:
        return await queries.get_score_status(
            conn, service.config, caller.tenant, is_settled=progress.is_settled
        )


@router.post("/scores/retry", status_code=204)
async def retry_scores(caller: Admin, conn: Transaction) -> None:
    """Send refused scores again, and end any backoff after a failure."""
    await reset_retry_delays(conn, caller.tenant)


@router.post("/scores/resend", status_code=202)
async def resend_scores(submitter: CurrentJobSubmitter, service: CurrentService) -> Job:
    """Queue every score for Langfuse again, for example after moving to another project."""
    require_project(service, submitter.tenant)
    return await submitter.submit_job(RESEND_JOB.name, {}, resource="/scores/status")


@router.get("/scores/{score_id}")
async def get_score(score_id: UUID, caller: Reader, conn: Transaction) -> StoredScore:
    """Return a score."""
    return await queries.get_score(conn, caller.tenant, score_id)
