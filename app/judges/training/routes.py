"""The `/judges/{name}/trainings` routes."""

from app.auth.authorization import Admin, Reader, create_authenticated_router
from app.http.dependencies import CurrentService, RequestedPage, Transaction
from app.jobs.dependencies import CurrentJobSubmitter
from app.jobs.schemas import Job
from app.judges.schemas import JudgeRef
from app.judges.training import queries
from app.judges.training.queries import TRAININGS
from app.judges.training.runner import submit_training
from app.judges.training.schemas import (
    TrainingDetails,
    TrainingExamplePage,
    TrainingPage,
    TrainingRequest,
    TrainingSummary,
)

router = create_authenticated_router("trainings")


@router.post("/judges/{name}/trainings", status_code=202)
async def start_training(
    name: JudgeRef, body: TrainingRequest, submitter: CurrentJobSubmitter, service: CurrentService
) -> Job:
    """Fit a judge to people's labels. The job stores a new `version`, and does not select it."""
    return await submit_training(service, submitter, name, body)


@router.get("/judges/{name}/trainings")
async def list_trainings(
    name: str, caller: Reader, conn: Transaction, page: RequestedPage
) -> TrainingPage:
    """List a judge's trainings, or those that made or started from `name@version`, newest first."""
    summaries = await TRAININGS.list_runs(conn, caller.tenant, name, page, TrainingSummary)
    return TrainingPage.from_page(summaries)


@router.get("/judges/{name}/trainings/{training_id}")
async def get_training(
    name: str, training_id: str, caller: Reader, conn: Transaction
) -> TrainingDetails:
    """Return a training, with its spending so far, and its report once it has succeeded."""
    return await queries.get_training_details(conn, caller.tenant, name, training_id)


@router.get("/judges/{name}/trainings/{training_id}/examples")
async def list_training_examples(
    name: str, training_id: str, caller: Reader, conn: Transaction, page: RequestedPage
) -> TrainingExamplePage:
    """List the examples that a training used, from the `train`, `validate` and `test` splits."""
    run = await TRAININGS.get_run(conn, caller.tenant, name, training_id, TrainingSummary)
    return TrainingExamplePage.from_page(await queries.list_examples(conn, run.id, page))


@router.delete("/judges/{name}/trainings/{training_id}", status_code=204)
async def delete_training(name: str, training_id: str, caller: Admin, conn: Transaction) -> None:
    """Delete a training, and cancel it if it is running. Delete the version that it made first."""
    await queries.delete_training(conn, caller.tenant, name, training_id)
