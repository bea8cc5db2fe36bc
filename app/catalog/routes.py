"""The `/feedback-types` and `/artifact-types` routes."""

from app.auth.authorization import Admin, Ingester, Reader, create_authenticated_router
from app.base.identifiers import ForeignId
from app.catalog import queries
from app.catalog.feedback_types import FeedbackType
from app.catalog.schemas import (
    ArtifactType,
    ArtifactTypePage,
    ArtifactTypeRequest,
    FeedbackTypeDetails,
    FeedbackTypePage,
    FeedbackTypeRequest,
)
from app.db.pagination import paginate_by_name
from app.http.dependencies import RequestedPage, Transaction

router = create_authenticated_router("types")


@router.put("/feedback-types/{name}")
async def put_feedback_type(
    name: ForeignId, body: FeedbackTypeRequest, caller: Ingester, conn: Transaction
) -> FeedbackTypeDetails:
    """Register a feedback type, or replace it. The connector does this for its application."""
    feedback_type = FeedbackType(name, sorted(set(body.targets)), body.json_schema)
    return (await queries.save_feedback_type(conn, caller.tenant, feedback_type)).build_details()


@router.get("/feedback-types")
async def list_feedback_types(
    caller: Reader, conn: Transaction, page: RequestedPage
) -> FeedbackTypePage:
    """List feedback types by name, including the built-in `task_completion`."""
    feedback_types = await queries.list_feedback_types(conn, caller.tenant)
    result = paginate_by_name(feedback_types, page, lambda feedback_type: feedback_type.name)
    items = [feedback_type.build_details() for feedback_type in result.items]
    return FeedbackTypePage(items=items, next_cursor=result.next_cursor)


@router.get("/feedback-types/{name}")
async def get_feedback_type(name: str, caller: Reader, conn: Transaction) -> FeedbackTypeDetails:
    """Return a feedback type, with the names of its scores."""
    return (await queries.get_feedback_type(conn, caller.tenant, name)).build_details()


@router.delete("/feedback-types/{name}", status_code=204)
async def delete_feedback_type(name: str, caller: Admin, conn: Transaction) -> None:
    """Delete a feedback type.

    Its feedback stays in the log, and judges and datasets keep their copy of the type.
    """
    await queries.delete_feedback_type(conn, caller.tenant, name)


@router.put("/artifact-types/{kind}")
async def put_artifact_type(
    kind: ForeignId, body: ArtifactTypeRequest, caller: Ingester, conn: Transaction
) -> ArtifactType:
    """Register an artifact type, or replace it. The connector does this for its application."""
    return await queries.save_artifact_type(conn, caller.tenant, kind, body)


@router.get("/artifact-types")
async def list_artifact_types(
    caller: Reader, conn: Transaction, page: RequestedPage
) -> ArtifactTypePage:
    """List artifact types by kind. Replays that run inside the service use them."""
    artifact_types = await queries.list_artifact_types(conn, caller.tenant)
    return ArtifactTypePage.from_page(
        paginate_by_name(artifact_types, page, lambda artifact_type: artifact_type.kind)
    )


@router.get("/artifact-types/{kind}")
async def get_artifact_type(kind: str, caller: Reader, conn: Transaction) -> ArtifactType:
    """Return an artifact type."""
    return await queries.get_artifact_type(conn, caller.tenant, kind)


@router.delete("/artifact-types/{kind}", status_code=204)
async def delete_artifact_type(kind: str, caller: Admin, conn: Transaction) -> None:
    """Delete an artifact type."""
    await queries.delete_artifact_type(conn, caller.tenant, kind)
