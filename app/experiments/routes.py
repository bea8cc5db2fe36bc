"""The `/experiments` routes."""

from typing import Annotated

from fastapi import Depends, Path, Query

from app.auth.authorization import Admin, Reader, create_authenticated_router
from app.experiments import comparison, queries, results, submission
from app.experiments.candidates import require_served_candidate
from app.experiments.publication import submit_publication
from app.experiments.schemas import (
    MAX_ITEMS,
    Comparison,
    ComparisonQuery,
    ExperimentDetails,
    ExperimentItemDetails,
    ExperimentItemPage,
    ExperimentPage,
    ExperimentRequest,
    JudgingRequest,
    RemoteCandidate,
    RetryRequest,
)
from app.http.dependencies import CurrentService, RequestedPage, Transaction
from app.integrations.langfuse.clients import require_project
from app.jobs.dependencies import CurrentJobSubmitter
from app.jobs.schemas import Job
from evalr_connector.protocol import ReplayStatus

router = create_authenticated_router("experiments")


async def _validate_remote_candidate(
    body: ExperimentRequest, caller: Admin, service: CurrentService
) -> ExperimentRequest:
    """Check a `remote` candidate with its endpoint, before the request's transaction begins."""
    if isinstance(body.candidate, RemoteCandidate):
        await require_served_candidate(service, caller.tenant, body.candidate)
    return body


@router.post("/experiments", status_code=202)
async def start_experiment(
    body: Annotated[ExperimentRequest, Depends(_validate_remote_candidate)],
    submitter: CurrentJobSubmitter,
    service: CurrentService,
) -> Job:
    """Replay a dataset's turns against a candidate, in isolation, and judge what it does."""
    return await submission.submit_experiment(service, submitter, body)


@router.get("/experiments")
async def list_experiments(
    caller: Reader,
    conn: Transaction,
    page: RequestedPage,
    name: str | None = None,
    dataset: Annotated[str | None, Query(description="`name` or `name@version`")] = None,
) -> ExperimentPage:
    """List experiments, newest first."""
    setups = await queries.list_experiments(conn, caller.tenant, page, name=name, dataset=dataset)
    return ExperimentPage.from_page(setups)


@router.get("/experiments/{experiment_id}")
async def get_experiment(
    experiment_id: str, caller: Reader, service: CurrentService
) -> ExperimentDetails:
    """Return an experiment's setup and its results so far."""
    async with service.db.snapshot() as conn:
        experiment = await queries.get_experiment(conn, caller.tenant, experiment_id)
        return await results.get_experiment_details(conn, experiment)


@router.delete("/experiments/{experiment_id}", status_code=204)
async def delete_experiment(experiment_id: str, caller: Admin, conn: Transaction) -> None:
    """Delete an experiment, cancelling its job if it is running."""
    await queries.delete_experiment(conn, caller.tenant, experiment_id)


@router.get("/experiments/{experiment_id}/items")
async def list_experiment_items(
    experiment_id: str,
    caller: Reader,
    service: CurrentService,
    page: RequestedPage,
    status: ReplayStatus | None = None,
    example_id: str | None = None,
) -> ExperimentItemPage:
    """List the items that have ended, in the dataset's order."""
    async with service.db.snapshot() as conn:
        experiment = await queries.get_experiment(conn, caller.tenant, experiment_id)
        items = await results.list_items(
            conn, experiment, page, status=status, example_id=example_id
        )
    return ExperimentItemPage.from_page(items)


@router.get("/experiments/{experiment_id}/items/{position}")
async def get_experiment_item(
    experiment_id: str,
    position: Annotated[int, Path(ge=1, le=MAX_ITEMS)],
    caller: Reader,
    service: CurrentService,
) -> ExperimentItemDetails:
    """Return an item that has ended, with the events of its replay."""
    async with service.db.snapshot() as conn:
        experiment = await queries.get_experiment(conn, caller.tenant, experiment_id)
        return await results.get_item_details(conn, experiment, position)


@router.get("/experiments/{experiment_id}/comparison")
async def compare_experiments(
    experiment_id: str,
    query: Annotated[ComparisonQuery, Query()],
    caller: Reader,
    service: CurrentService,
) -> Comparison:
    """Compare an experiment with a baseline, by example, and decide whether it passes the gate."""
    return await comparison.compare_experiments(service.db, caller.tenant, experiment_id, query)


@router.post("/experiments/{experiment_id}/retries", status_code=202)
async def retry_experiment(
    experiment_id: str,
    submitter: CurrentJobSubmitter,
    service: CurrentService,
    body: RetryRequest | None = None,
) -> Job:
    """Run the items that failed, timed out or never ran, and get the verdicts that are missing."""
    return await submission.submit_retry(service, submitter, experiment_id, body or RetryRequest())


@router.post("/experiments/{experiment_id}/judgings", status_code=202)
async def judge_experiment(
    experiment_id: str,
    body: JudgingRequest,
    submitter: CurrentJobSubmitter,
    service: CurrentService,
) -> Job:
    """Score the stored outputs with more judges, without replaying. Earlier verdicts remain."""
    return await submission.submit_judging(service, submitter, experiment_id, body)


@router.post("/experiments/{experiment_id}/publications", status_code=202)
async def publish_experiment(
    experiment_id: str, submitter: CurrentJobSubmitter, service: CurrentService
) -> Job:
    """Send the stored outputs and verdicts to the tenant's Langfuse, as an experiment's run."""
    require_project(service, submitter.tenant)
    return await submit_publication(submitter, experiment_id)
