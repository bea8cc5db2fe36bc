"""The `/judges` routes."""

from typing import Annotated

from fastapi import APIRouter, Query

from app.auth.authorization import Admin, Reader, create_authenticated_router
from app.base.identifiers import Name
from app.http.dependencies import CurrentService, RequestedPage, Transaction
from app.judges import queries, trials, versions
from app.judges.agreement.live import compute_live_agreement
from app.judges.agreement.schemas import LiveAgreement, LiveAgreementQuery
from app.judges.definitions import Definition
from app.judges.measurements.routes import router as measurements_router
from app.judges.schemas import (
    JudgeDetails,
    JudgePage,
    JudgeRef,
    SelectionRequest,
    Trial,
    TrialRequest,
)
from app.judges.training.routes import router as trainings_router

_router = create_authenticated_router("judges")


def create_router(find_rule: queries.RuleFinder) -> APIRouter:
    """Create the router of judges, their measurements and their trainings.

    `find_rule` is a parameter because rules depend on judges, so this package cannot import them.
    """
    deletion_router = create_authenticated_router("judges")

    @deletion_router.delete("/judges/{name}", status_code=204)
    async def delete_judge(name: JudgeRef, caller: Admin, conn: Transaction) -> None:
        """Delete every version, or only `name@version`, with its measurements. Verdicts remain.

        A judge that a chain or a rule uses cannot be deleted.
        """
        await queries.delete_judge(conn, caller.tenant, name, find_rule)

    router = APIRouter()
    for child_router in (_router, deletion_router, measurements_router, trainings_router):
        router.include_router(child_router)
    return router


@_router.put("/judges/{name}")
async def put_judge(
    name: Name, body: Definition, caller: Admin, service: CurrentService
) -> JudgeDetails:
    """Validate a definition, store the version that it produces, and select that version."""
    return await versions.save_judge(service, caller.tenant, name, body)


@_router.get("/judges")
async def list_judges(caller: Reader, conn: Transaction, page: RequestedPage) -> JudgePage:
    """List each judge's selected version, by name."""
    return JudgePage.from_page(await queries.list_judges(conn, caller.tenant, page))


@_router.get("/judges/{name}")
async def get_judge(name: JudgeRef, caller: Reader, conn: Transaction) -> JudgeDetails:
    """Return a judge's selected version, or `name@version`."""
    return await queries.get_judge_details(conn, caller.tenant, name)


@_router.get("/judges/{name}/versions")
async def list_judge_versions(
    name: Name, caller: Reader, conn: Transaction, page: RequestedPage
) -> JudgePage:
    """List a judge's versions, newest first."""
    return JudgePage.from_page(await queries.list_versions(conn, caller.tenant, name, page))


@_router.put("/judges/{name}/selection")
async def select_judge_version(
    name: Name, body: SelectionRequest, caller: Admin, conn: Transaction
) -> JudgeDetails:
    """Select the version that the judge's name alone means, in rules and everywhere else."""
    return await queries.select_version(conn, caller.tenant, name, body.version)


@_router.post("/judges/{name}/try")
async def try_judge(
    name: JudgeRef, body: TrialRequest, caller: Admin, service: CurrentService
) -> Trial:
    """Evaluate one input or one target now. Nothing is recorded, but a model charges for it."""
    return await trials.try_judge(service, caller.tenant, name, body)


@_router.get("/judges/{name}/agreement")
async def get_live_agreement(
    name: str,
    query: Annotated[LiveAgreementQuery, Query()],
    caller: Reader,
    service: CurrentService,
) -> LiveAgreement:
    """Return each version's agreement with people, on the targets that both have rated."""
    return await compute_live_agreement(service, caller.tenant, name, query)
