"""The `/judges/{name}/measurements` routes."""

from app.auth.authorization import Admin, Reader, create_authenticated_router
from app.http.dependencies import CurrentService, RequestedPage, Transaction
from app.jobs.dependencies import CurrentJobSubmitter
from app.jobs.schemas import Job
from app.judges.measurements.queries import MEASUREMENTS, list_items
from app.judges.measurements.runner import submit_measurement
from app.judges.measurements.schemas import (
    MeasurementDetails,
    MeasurementItemPage,
    MeasurementPage,
    MeasurementRequest,
    MeasurementSummary,
)
from app.judges.schemas import EvaluationStatus, JudgeRef

router = create_authenticated_router("measurements")


@router.post("/judges/{name}/measurements", status_code=202)
async def start_measurement(
    name: JudgeRef,
    body: MeasurementRequest,
    submitter: CurrentJobSubmitter,
    service: CurrentService,
) -> Job:
    """Run a judge over a dataset, and compare it with people. The job's result is the report."""
    return await submit_measurement(service, submitter, name, body)


@router.get("/judges/{name}/measurements")
async def list_measurements(
    name: str, caller: Reader, conn: Transaction, page: RequestedPage
) -> MeasurementPage:
    """List the measurements of every version, or only of `name@version`, newest first."""
    summaries = await MEASUREMENTS.list_runs(conn, caller.tenant, name, page, MeasurementSummary)
    return MeasurementPage.from_page(summaries)


@router.get("/judges/{name}/measurements/{measurement_id}")
async def get_measurement(
    name: str, measurement_id: str, caller: Reader, conn: Transaction
) -> MeasurementDetails:
    """Return a measurement, with its report once it has succeeded."""
    return await MEASUREMENTS.get_run(conn, caller.tenant, name, measurement_id, MeasurementDetails)


@router.get("/judges/{name}/measurements/{measurement_id}/items")
async def list_measurement_items(
    name: str,
    measurement_id: str,
    caller: Reader,
    conn: Transaction,
    page: RequestedPage,
    status: EvaluationStatus | None = None,
) -> MeasurementItemPage:
    """List the examples that have been evaluated, with the largest disagreements first."""
    run = await MEASUREMENTS.get_run(conn, caller.tenant, name, measurement_id, MeasurementSummary)
    return MeasurementItemPage.from_page(await list_items(conn, run.id, page, status=status))


@router.delete("/judges/{name}/measurements/{measurement_id}", status_code=204)
async def delete_measurement(
    name: str, measurement_id: str, caller: Admin, conn: Transaction
) -> None:
    """Delete a measurement, and cancel it if it is running."""
    run = await MEASUREMENTS.get_run(conn, caller.tenant, name, measurement_id, MeasurementSummary)
    await MEASUREMENTS.delete_run(conn, caller.tenant, run)
